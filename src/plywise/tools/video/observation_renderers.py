"""Renders observations: boards, images, text and feature vectors."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from PIL import Image
from rich.text import Text

from plywise.core.spec import Spec
from plywise.networks.image_encoder import ImageSpec
from plywise.tools.interactive.notation import (
    EMPTY_CELL,
    PLAYER_SYMBOLS,
    ChessNotation,
    EnvSnapshot,
    GridNotation,
)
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
    PALETTE,
    WHITE,
    Canvas,
    Colour,
    load_font,
    normalise_range,
)

WIDTH, HISTORY_LENGTH, MAX_CURVES, MAX_LINES = 480, 100, 12, 50
CHESS_GLYPHS = dict(zip("KQRBNPkqrbnp", "♔♕♖♗♘♙♚♛♜♝♞♟", strict=True))
STONE_COLOURS = dict(zip(PLAYER_SYMBOLS, (BLACK, WHITE), strict=True))
LIGHT_SQUARE, DARK_SQUARE = (240, 217, 181), (208, 172, 130)


def render_board(notation: GridNotation, snapshot: EnvSnapshot, action: int | None) -> Image.Image:
    """Renders the board of `snapshot`, with `action` highlighted in orange."""
    cells, canvas, is_chess = (
        notation.get_cells(snapshot),
        Canvas(HEIGHT),
        isinstance(notation, ChessNotation),
    )
    row_count, column_count = cells.shape
    width_in_cells = column_count + notation.row_offset * (row_count - 1) / 2
    cell_size = (HEIGHT - 4 * MARGIN) / max(row_count, width_in_cells)

    def get_cell_centre(row: float, column: float) -> tuple[float, float]:
        x = column + notation.row_offset * max(row, 0) / 2 + (1 - width_in_cells) / 2
        return HEIGHT / 2 + cell_size * x, HEIGHT / 2 + cell_size * (row + (1 - row_count) / 2)

    def draw_stone(x: float, y: float, symbol: str, colour: Colour) -> None:
        if row_count == 3:
            canvas.draw_text(
                x, y, symbol, colour, size=round(0.6 * cell_size), font_suffix="-Bold", align=0.5
            )
        else:
            canvas.draw_circle(
                x, y, 0.4 * cell_size, STONE_COLOURS[symbol] if colour == BLACK else None, colour
            )

    for index, label in enumerate(notation.column_labels):
        canvas.draw_text(
            *get_cell_centre(-0.5 - 12 / cell_size, index), label, GREY, size=11, align=0.5
        )
    for index, label in enumerate(notation.row_labels):
        canvas.draw_text(
            *get_cell_centre(index, -0.5 - 12 / cell_size), label, GREY, size=11, align=0.5
        )
    for (row, column), cell in np.ndenumerate(cells):
        (x, y), half_size = get_cell_centre(row, column), cell_size / 2 - (not is_chess)
        is_dark = is_chess and (row_count - row + column) % 2
        canvas.draw_rectangle(
            (x - half_size, y - half_size, x + half_size, y + half_size),
            DARK_SQUARE if is_dark else LIGHT_SQUARE,
        )
        if cell in CHESS_GLYPHS:
            canvas.draw_text(x, y, CHESS_GLYPHS[cell], size=round(0.85 * cell_size), align=0.5)
        elif cell != EMPTY_CELL:
            draw_stone(x, y, cell, BLACK)
    if action is not None and (square := notation.get_target_square(snapshot, action)):
        if is_chess:
            canvas.draw_circle(*get_cell_centre(*square), 0.45 * cell_size, None, ORANGE)
        else:
            draw_stone(*get_cell_centre(*square), PLAYER_SYMBOLS[snapshot.player_order], ORANGE)
    return canvas.to_image()


def render_text(text: str) -> Image.Image:
    """Renders `text` without ANSI codes, in the largest monospace font that fits."""
    lines = Text.from_ansi(text).plain.expandtabs().strip("\n").splitlines()[:MAX_LINES] or [""]
    character_aspect, max_width = load_font(100, "Mono").getlength("0") / 100, WIDTH - 2 * MARGIN
    max_line_length = max(1, *map(len, lines))
    size = int(
        np.clip(
            min(
                max_width / character_aspect / max_line_length,
                (HEIGHT - 2 * MARGIN) / 1.2 / len(lines),
            ),
            6,
            36,
        )
    )
    canvas, left = (
        Canvas(WIDTH),
        max(MARGIN, (WIDTH - character_aspect * size * max_line_length) / 2),
    )
    for index, line in enumerate(lines):
        y = HEIGHT / 2 + 1.2 * size * (index + (1 - len(lines)) / 2)
        canvas.draw_text(left, y, line, size=size, font_suffix="Mono", max_width=max_width + 2)
    return canvas.to_image()


def _render_image_observation(image_spec: ImageSpec, flat_pixels: NDArray) -> Image.Image:
    """Renders the latest frame of a frame stack, or one colour per channel of a grid."""
    pixels = np.asarray(image_spec.to_nhwc(flat_pixels[None]))[0]  # type: ignore[arg-type]
    channel_count, is_uint8 = (
        image_spec.space.shape[image_spec.axes[-1]],
        flat_pixels.dtype == np.uint8,
    )
    if not (is_uint8 and pixels.max() > 1):
        pixels = 255 * normalise_range(pixels, min(0, pixels.min()), max(pixels.max(), 1e-9))
    if len(image_spec.axes) > 2 and channel_count == 3:
        return Image.fromarray(pixels[..., -3:].astype(np.uint8))
    if pixels.shape[-1] == 1 or min(pixels.shape[:2]) >= 32:
        return Image.fromarray(pixels[..., -1].astype(np.uint8)).convert("RGB")
    colours = np.array(PALETTE)[pixels.argmax(-1) % len(PALETTE)]
    return Image.fromarray((colours * (pixels.max(-1, keepdims=True) / 255)).astype(np.uint8))


class ObservationRenderer:
    """Renders the observation's first image if it has one, otherwise its recent feature values."""

    def __init__(self, spec: Spec):
        self._spec, codec = spec, spec.observations
        self._image_specs = ImageSpec.find_all(codec, "auto") or ImageSpec.find_all(
            codec, "auto", is_board=True
        )
        self._history: deque[NDArray] = deque(maxlen=HISTORY_LENGTH)

    def _split_observation(self, observation: NDArray) -> dict[str, NDArray]:
        """Returns the features of `observation` by agent or field, with one-hots decoded."""
        if self._spec.agents:
            agent_columns = zip(
                self._spec.agents, self._spec.multi_agent_codec.observation_columns, strict=True
            )
            return {name: observation[columns] for name, columns in agent_columns}
        groups = {}
        for (leaf, *_), values in self._spec.observations.split_fields(observation):
            is_index = isinstance(leaf.space, spaces.Discrete)
            name = ".".join(map(str, leaf.path))
            groups[name] = values.argmax(keepdims=True) + leaf.space.start if is_index else values
        return groups

    def add_observation(self, observation: NDArray, *, is_first: bool) -> None:
        if is_first:
            self._history.clear()
        self._observation = observation
        if not self._image_specs:
            features = np.concatenate(list(self._split_observation(observation).values()))
            # Subsample to at most one feature per pixel row.
            self._history.append(np.nan_to_num(features[:: -(-len(features) // HEIGHT)]))

    def render(self) -> Image.Image:
        for field, values in self._spec.observations.split_fields(self._observation):
            if image_spec := self._image_specs.get(field.leaf.name):
                return _render_image_observation(image_spec, values)
        groups, history, canvas = (
            self._split_observation(self._observation),
            np.array(self._history),
            Canvas(WIDTH),
        )
        normalised_history, top = (
            normalise_range(history, history.min(0), history.max(0)),
            2.5 * MARGIN,
        )
        title = f"Observations over the last {HISTORY_LENGTH} steps"
        canvas.draw_text(MARGIN, MARGIN + 2, title, GREY)
        if history.shape[1] > MAX_CURVES:
            return _render_heatmap(canvas, groups, normalised_history, top)
        names = [
            f"{name}[{index}]" if len(values) > 1 else name or "observation"
            for name, values in groups.items()
            for index in range(len(values))
        ]
        height, right = min(90, (HEIGHT - top - MARGIN) / len(names)), WIDTH - 92
        left = MARGIN + min(130, max(map(load_font(13).getlength, names)) + 12)
        xs = right - (right - left) * np.arange(len(history))[::-1] / (HISTORY_LENGTH - 1)
        for index, name in enumerate(names):
            y = top + height * (index + 0.5)
            canvas.draw_rectangle((left, y - height / 2 + 2, right, y + height / 2 - 2), PALE_GREY)
            ys = y + (height - 12) * (0.5 - normalised_history[:, index])
            canvas.draw_line(np.column_stack([xs, ys]), BLUE, 1.5)
            canvas.draw_circle(right, ys[-1], 3, ORANGE)
            canvas.draw_text(MARGIN, y, name, GREY, max_width=left - MARGIN - 6)
            canvas.draw_text(WIDTH - MARGIN, y, f"{history[-1, index]:.3g}", align=1)
        return canvas.to_image()


def _render_heatmap(
    canvas: Canvas, groups: dict[str, NDArray], normalised_history: NDArray, top: float
) -> Image.Image:
    """Renders one row per feature of `normalised_history`, from white (0) to blue (1)."""
    left, height = MARGIN + 96 * any(groups), int(HEIGHT - top - MARGIN)
    edges = np.cumsum([0, *map(len, groups.values())])
    edges = top + height * edges / edges[-1]
    for name, group_top, group_bottom in zip(groups, edges, edges[1:], strict=False):
        if name and group_bottom - group_top > 12:
            canvas.draw_line([left - 5, group_top + 2, left - 5, group_bottom - 2], LIGHT_GREY, 2)
            canvas.draw_text(
                MARGIN, (group_top + group_bottom) / 2, name, GREY, size=12, max_width=88
            )
    colours = np.full((normalised_history.shape[1], HISTORY_LENGTH, 3), PALE_GREY, np.uint8)
    colours[:, -len(normalised_history) :] = WHITE + normalised_history.T[..., None] * np.subtract(
        BLUE, WHITE
    )
    heatmap = Image.fromarray(colours).resize((WIDTH - MARGIN - left, height), 0)
    image = canvas.to_image()
    image.paste(heatmap, (left, int(top)))
    return image


def render_particles(
    positions: NDArray, radii: NDArray, colours: Sequence[Sequence[int] | None]
) -> Image.Image:
    """Renders circles with `radii` and `colours` at `positions`, [particles, 2]."""
    canvas, extent = Canvas(HEIGHT), max(1.25, np.abs(positions).max() + radii.max())
    scale = HEIGHT / 2 / extent
    for (x, y), radius, colour in reversed([*zip(positions, radii, colours, strict=True)]):
        fill_colour = tuple(map(int, colour or GREEN))
        canvas.draw_circle(
            HEIGHT / 2 + scale * x, HEIGHT / 2 - scale * y, scale * radius, fill_colour
        )
    return canvas.to_image()
