"""Renders search trees and planned action sequences as side panels."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from plywise.core.action_codec import ActionCodec
from plywise.core.agent_protocols import PlanTrace
from plywise.tools.interactive.notation import EnvSnapshot, Notation
from plywise.tools.video.canvas import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    HEIGHT,
    LIGHT_GREY,
    MARGIN,
    ORANGE,
    PALE_GREY,
    RED,
    WHITE,
    Canvas,
    Colour,
    normalise_range,
)
from plywise.tools.video.search_trace import TreeTrace

WIDTH = 400
RIGHT_EDGE, ROW_HEIGHT = WIDTH - MARGIN, 19
MAX_ROOT_ACTIONS, MAX_VARIATION_LENGTH, MAX_CHARTS, MAX_SEQUENCES = 7, 12, 4, 10


def _make_panel_canvas(title: str) -> Canvas:
    canvas = Canvas(WIDTH, colour=PALE_GREY)
    canvas.draw_text(MARGIN, MARGIN + 2, title, font_suffix="-Bold", max_width=RIGHT_EDGE - MARGIN)
    return canvas


def render_message(text: str) -> Image.Image:
    canvas = Canvas(WIDTH, colour=PALE_GREY)
    canvas.draw_text(WIDTH / 2, HEIGHT / 2, text, GREY, size=16, align=0.5)
    return canvas.to_image()


def _compute_tree_layout(parents: list[int]) -> tuple[NDArray, NDArray]:
    """Returns each node's depth and its x coordinate in [0, 1]. Leaves are evenly spaced."""
    leaf_counts, depths = [0] * len(parents), [0] * len(parents)
    for node in range(len(parents) - 1, 0, -1):
        leaf_counts[node] = leaf_counts[node] or 1
        leaf_counts[parents[node]] += leaf_counts[node]
    leaf_offsets, assigned_leaves = [0] * len(parents), [0] * len(parents)
    for node, parent in enumerate(parents[1:], 1):
        depths[node], leaf_offsets[node] = (
            depths[parent] + 1,
            leaf_offsets[parent] + assigned_leaves[parent],
        )
        assigned_leaves[parent] += leaf_counts[node]
    return np.array(depths), (np.array(leaf_offsets) + np.array(leaf_counts) / 2) / leaf_counts[0]


def _draw_root_actions(
    canvas: Canvas, tree: TreeTrace, notation: Notation, snapshot: EnvSnapshot
) -> None:
    """Draws a table of the root actions with their priors, visit counts and values."""
    root_actions, total_visits = (
        tree.root_actions[:MAX_ROOT_ACTIONS],
        sum(x.visits for x in tree.root_actions),
    )
    if len(root_actions) == len(tree.root_actions) and notation.spec.actions.is_index:
        # A stable row order is easier to read across frames.
        root_actions = sorted(root_actions, key=lambda root_action: int(root_action.action))
    header_offsets = {"move": MARGIN, "prior": 116, "nodes" if tree.rewards else "visits": 222}
    for header, x in header_offsets.items():
        canvas.draw_text(x, 44, header, GREY, size=12)
    canvas.draw_text(RIGHT_EDGE, 44, "value", GREY, size=12, align=1)
    for index, root_action in enumerate(root_actions):
        y, is_selected = 64 + ROW_HEIGHT * index, root_action is tree.root_actions[0]
        font_suffix, colour = ("-Bold", ORANGE) if is_selected else ("", BLUE)
        if is_selected:
            canvas.draw_rectangle(
                (MARGIN - 6, y - ROW_HEIGHT / 2, RIGHT_EDGE + 6, y + ROW_HEIGHT / 2), WHITE
            )
        canvas.draw_text(
            MARGIN,
            y,
            notation.format_action(snapshot, root_action.action),
            font_suffix=font_suffix,
            max_width=96,
        )
        bars = (
            (116, root_action.prior, f"{root_action.prior:.0%}"),
            (222, root_action.visits / total_visits, str(root_action.visits)),
        )
        for x, fraction, label in bars:
            canvas.draw_rectangle((x, y - 5, x + 60 * fraction, y + 5), colour)
            canvas.draw_text(x + 60 * fraction + 4, y, label, GREY, size=11)
        if root_action.value is not None:
            value_text = (
                f"{root_action.value:+.2f}"
                if abs(root_action.value) < 100
                else f"{root_action.value:+.4g}"
            )
            canvas.draw_text(RIGHT_EDGE, y, value_text, font_suffix=font_suffix, align=1)


def render_tree(
    tree: TreeTrace, notation: Notation, snapshot: EnvSnapshot, dynamics_name: str
) -> Image.Image:
    """Returns the panel for `tree`. `dynamics_name` names the dynamics, in the title."""
    action_count, (depths, x_fractions) = len(tree.root_actions), _compute_tree_layout(tree.parents)
    canvas = _make_panel_canvas(
        f"Search in {dynamics_name}: {len(depths) - 1:,} nodes, depth {depths.max()}"
    )
    _draw_root_actions(canvas, tree, notation, snapshot)
    top, bottom = 68 + ROW_HEIGHT * min(action_count, MAX_ROOT_ACTIONS), HEIGHT - 40
    xs = MARGIN + (RIGHT_EDGE - MARGIN) * x_fractions
    points = np.column_stack([xs, top + (bottom - top) * depths / max(depths.max(), 4)]).tolist()
    radius = 2.5 if len(points) < 80 else 1.5
    for point, parent in zip(points, tree.parents, strict=True):
        canvas.draw_line(points[parent] + point, LIGHT_GREY)
    for x, y in points:
        canvas.draw_circle(x, y, radius, GREY)
    principal_points = [points[node] for node in (0, *tree.principal_nodes)]
    canvas.draw_line(principal_points, ORANGE, 2)
    for x, y in principal_points:
        canvas.draw_circle(x, y, radius + 1, ORANGE)
    if tree.rewards and len({*tree.rewards[1:]}) > 1:
        # Mark only rewards that differ from the median, because many tasks reward every step.
        median_reward = np.median(tree.rewards[1:])
        for (x, y), reward in zip(points[1:], tree.rewards[1:], strict=True):
            if reward != median_reward:
                canvas.draw_circle(
                    x,
                    y,
                    radius + (2 if reward > median_reward else 0.5),
                    GREEN if reward > median_reward else RED,
                )
    canvas.draw_circle(points[0][0], points[0][1], 4, BLACK)
    names = ", ".join(
        notation.format_action_sequence(snapshot, tree.principal_actions[:MAX_VARIATION_LENGTH])
    )
    canvas.draw_text(MARGIN, HEIGHT - 18, f"expects {names}", ORANGE, max_width=RIGHT_EDGE - MARGIN)
    return canvas.to_image()


def _to_env_units(codec: ActionCodec, actions: NDArray) -> NDArray:
    """Returns `actions` in the environment's units, [steps, dimensions]."""
    return np.hstack([x.reshape(len(actions), -1) for x in codec.to_leaf_values(actions)])


def _get_action_bounds(codec: ActionCodec) -> list[NDArray]:
    """Returns the lower and upper bounds of each action dimension, in the environment's units."""
    ones = np.ones((1, codec.dimensions), np.float32)
    bounds = zip((0, 1), (-ones, ones), strict=True)
    max_indices = np.array([codec.sizes], int) - 1
    return [
        _to_env_units(codec, codec.join_components(max_indices * is_upper, continuous_actions))[0]
        for is_upper, continuous_actions in bounds
    ]


def render_plan(plan: PlanTrace, codec: ActionCodec) -> Image.Image:
    """Returns the panel for `plan`: one chart per action dimension, and the predicted returns."""
    horizon = len(plan.actions)
    canvas = _make_panel_canvas(f"Plan in the model: the next {horizon} actions")
    sequences = [
        _to_env_units(codec, np.asarray(x))
        for x in (*plan.candidates[:MAX_SEQUENCES], plan.actions)
    ]
    (lows, highs), dimension_count = _get_action_bounds(codec), sequences[0].shape[1]
    left, chart_count = MARGIN + 34, min(dimension_count, MAX_CHARTS)
    height, xs = 250 / chart_count, np.linspace(left + 6, RIGHT_EDGE - 6, horizon)
    for dimension, low, high in zip(range(chart_count), lows, highs, strict=False):
        top, bottom = 40 + height * dimension, 32 + height * (dimension + 1)
        canvas.draw_rectangle((left, top, RIGHT_EDGE, bottom), WHITE)
        for y, limit in ((top + 6, high), (bottom - 6, low)):
            canvas.draw_text(left - 4, y, f"{limit:.3g}", GREY, size=11, align=1)
        for sequence in sequences:
            ys = (
                bottom
                - 6
                - (bottom - top - 12) * normalise_range(sequence[:, dimension], low, high)
            )
            style: tuple[Colour, float] = (
                (ORANGE, 2.5) if sequence is sequences[-1] else (LIGHT_GREY, 1)
            )
            canvas.draw_line(np.column_stack([xs, ys]), *style)
        canvas.draw_circle(xs[0], ys[0], 4, ORANGE)
    note = f"grey: the best {len(sequences) - 1} sequences"
    note += f"; dimensions 1 to {chart_count} of {dimension_count}" * (
        chart_count < dimension_count
    )
    canvas.draw_text(left, 294, note, GREY, size=11)
    min_return, max_return = plan.returns[-1], plan.returns[0]
    canvas.draw_text(MARGIN, 322, f"Predicted returns of the last {len(plan.returns):,} candidates")
    canvas.draw_rectangle((MARGIN, 338, RIGHT_EDGE, 368), WHITE)
    for fraction in np.unique(normalise_range(plan.returns, min_return, max_return).round(3)):
        x = MARGIN + 4 + (RIGHT_EDGE - MARGIN - 8) * fraction
        canvas.draw_line([x, 342, x, 364], BLUE)
    canvas.draw_text(MARGIN, 380, f"{min_return:.4g}", GREY, size=11)
    canvas.draw_text(RIGHT_EDGE, 380, f"{max_return:.4g}", GREY, size=11, align=1)
    return canvas.to_image()
