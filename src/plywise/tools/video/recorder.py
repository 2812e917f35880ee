"""An evaluation observer that composes one frame per state and its action."""

import logging

import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray
from PIL import Image

from plywise.core.agent_protocols import PlanTrace
from plywise.core.timestep import TimeStep
from plywise.evaluation.evaluator import Evaluator
from plywise.search import WidthSearch
from plywise.tools.interactive.notation import (
    EnvSnapshot,
    GameNotation,
    GridNotation,
    make_notation,
)
from plywise.tools.video import observation_renderers, search_renderers
from plywise.tools.video.canvas import (
    BLACK,
    HEIGHT,
    LIGHT_GREY,
    MARGIN,
    WHITE,
    Canvas,
    letterbox_image,
)
from plywise.tools.video.env_renderers import PlaygroundRenderer, Renderer, to_image
from plywise.tools.video.options import WatchOptions
from plywise.tools.video.search_trace import TracingPolicy, make_width_trace
from plywise.tools.video.writer import VideoWriter

MAX_VIEW_WIDTH, CAPTION_HEIGHT = 640, 48
GAME_RESULT_LABELS = ("Drawn", "The policy won", "The policy lost")
OPENGL_HINT = " Without a display, MuJoCo needs EGL (on Debian, libegl1) or MUJOCO_GL=osmesa."

logger = logging.getLogger("plywise")


class VideoRecorder:
    """Implements `EvaluationObserver`, and passes each composed frame to `writer`."""

    def __init__(
        self,
        evaluator: Evaluator,
        options: WatchOptions,
        writer: VideoWriter,
        renderer: Renderer,
        tracing_policy: TracingPolicy | None,
        *,
        shows_search: bool,
    ):
        self._env_factory, self._max_steps = evaluator.env_factory, evaluator.max_steps
        self._options, self._writer, self._renderer = options, writer, renderer
        self._tracing_policy, self._shows_search = tracing_policy, shows_search
        self._notation, self._spec = make_notation(self._env_factory), self._env_factory.spec
        self._observation_renderer = observation_renderers.ObservationRenderer(self._spec)
        self._episode_count = self._view_width = 0
        self.view = "observation"
        """The source of the last frame: "environment" or "observation"."""

    def on_reset(self, seed: int, policy_player: int, time_step: TimeStep, states: PyTree) -> None:
        self._seed, self._policy_player, self._first_player = (
            seed,
            policy_player,
            int(time_step.player[0]),
        )
        self._episode_count, self._step_index, self._episode_return = (
            self._episode_count + 1,
            0,
            0.0,
        )
        self._record_state(None, time_step, states)

    def on_step(
        self,
        actions: NDArray,
        time_step: TimeStep,
        states: PyTree,
        search: WidthSearch | None = None,
    ) -> None:
        action, reward = actions[0], float(time_step.rewards[0, self._policy_player])
        if team := self._options.team:
            reward = float(
                time_step.shares[0, self._spec.multi_agent_codec.get_member_indices(team)].sum()
            )
        if self._writer.should_record(self._step_index):
            action_name = self._notation.format_action(self._snapshot, action)
            caption = f"action {action_name}"
            if self._spec.players > 1:
                caption = f"{self._describe_current_player()} plays {action_name}"
            panel = self._render_search_panel(action, search) if self._shows_search else None
            self._writer.add_frame(
                self._compose_frame(action, caption, reward, panel), self._step_index
            )
        self._step_index, self._episode_return = self._step_index + 1, self._episode_return + reward
        self._record_state(action, time_step, states)

    def _record_state(self, action: NDArray | None, time_step: TimeStep, states: PyTree) -> None:
        """Stores and renders the state after `action`, which is None after a reset."""
        self._snapshot = EnvSnapshot.from_batch(time_step, states, self._first_player)
        self._observation_renderer.add_observation(
            self._snapshot.time_step.observation, is_first=action is None
        )
        self._renderer.sync_state(self._seed, action)
        end_label = self._describe_episode_end()
        # Render now, because the environment has already stepped when the action is reported.
        if self._writer.should_record(self._step_index, is_final=bool(end_label)):
            self._env_image = self._render_env()
        if end_label:
            panel = search_renderers.render_message(end_label) if self._shows_search else None
            self._writer.add_frame(
                self._compose_frame(None, end_label, None, panel), self._step_index, is_final=True
            )

    def _describe_episode_end(self) -> str:
        """Returns the caption of a final state, or "" if the episode continues."""
        if self._snapshot.time_step.terminated:
            return (
                GAME_RESULT_LABELS[int(np.sign(self._episode_return))]
                if self._spec.players > 1
                else "Terminated"
            )
        if self._snapshot.time_step.truncated:
            return "Truncated"
        return "Truncated by max_steps" if self._step_index == self._max_steps else ""

    def _describe_current_player(self) -> str:
        if self._step_index < self._options.opening_moves:
            return "Chance"
        return (
            "The policy"
            if self._snapshot.time_step.player == self._policy_player
            else "The opponent"
        )

    def _render_env(self) -> Image.Image | None:
        """Returns the environment's image, or None. An error disables the renderer."""
        if isinstance(self._notation, GridNotation):
            return None
        try:
            return to_image(self._renderer.render_frame(self._snapshot))
        except Exception as error:
            hint = OPENGL_HINT * (
                isinstance(self._renderer, PlaygroundRenderer)
                or hasattr(self._env_factory.unwrapped_env, "mujoco_renderer")
            )
            logger.warning(
                "%s failed to render (%s: %s), so the video shows the observations.%s",
                *(self._env_factory.name, type(error).__name__, error, hint),
            )
            self._renderer = Renderer()
            return None

    def _render_main_view(self, action: NDArray | None) -> Image.Image:
        """Returns the environment's image, its board or the observation, and sets `view`."""
        notation, shows_environment = self._notation, self._options.view == "environment"
        self.view = "environment"
        if self._env_image:
            return self._env_image
        if shows_environment and isinstance(notation, GridNotation):
            return observation_renderers.render_board(
                notation, self._snapshot, None if action is None else int(action)
            )
        if shows_environment and isinstance(notation, GameNotation):
            return observation_renderers.render_text(notation.format_state(self._snapshot))
        self.view = "observation"
        if shows_environment and self._spec.players > 1:
            return observation_renderers.render_text(notation.format_state(self._snapshot))
        return self._observation_renderer.render()

    def _render_search_panel(self, action: NDArray, search: WidthSearch | None) -> Image.Image:
        if (
            self._spec.players > 1
            and (player_label := self._describe_current_player()) != "The policy"
        ):
            return search_renderers.render_message(f"{player_label} moves")
        if not self._tracing_policy:
            assert search is not None
            tree = make_width_trace(search, int(action))
            return search_renderers.render_tree(
                tree, self._notation, self._snapshot, "the simulator"
            )
        if isinstance(trace := self._tracing_policy.get_last_trace(), PlanTrace):
            return search_renderers.render_plan(trace, self._spec.actions)
        dynamics_name = (
            "the simulator"
            if self._tracing_policy.agent.options.requirements.simulator_access == "in_act"
            else "the model"
        )
        return search_renderers.render_tree(trace, self._notation, self._snapshot, dynamics_name)

    def _compose_frame(
        self, action: NDArray | None, caption: str, reward: float | None, panel: Image.Image | None
    ) -> Image.Image:
        main_view = self._render_main_view(action)
        # The width must be even, because H.264 chroma subsampling operates on pixel pairs.
        scaled_width = 2 * round(HEIGHT * main_view.width / main_view.height / 2)
        self._view_width = self._view_width or int(np.clip(scaled_width, HEIGHT, MAX_VIEW_WIDTH))
        width = self._view_width + (panel.width if panel else 0)
        frame = Image.new("RGB", (width, HEIGHT + CAPTION_HEIGHT))
        frame.paste(letterbox_image(main_view, self._view_width))
        if panel:
            frame.paste(panel, (self._view_width, 0))
        frame.paste(self._render_caption(width, caption, reward), (0, HEIGHT))
        return frame

    def _render_caption(self, width: int, caption: str, reward: float | None) -> Image.Image:
        canvas, right = Canvas(width, CAPTION_HEIGHT, BLACK), width - MARGIN
        episode_label = f"episode {self._episode_count}, " * (self._options.episodes > 1)
        if self._spec.players > 1:
            player_order = "first" if self._policy_player == self._first_player else "second"
            canvas.draw_text(right, 34, f"the policy moves {player_order}", LIGHT_GREY, align=1)
        else:
            canvas.draw_text(right, 34, f"return {self._episode_return:.5g}", LIGHT_GREY, align=1)
            if reward is not None:
                canvas.draw_text(right, 15, f"reward {reward:.3g}", WHITE, align=1)
        canvas.draw_text(MARGIN, 15, caption, WHITE, max_width=right - MARGIN - 120)
        canvas.draw_text(MARGIN, 34, f"{episode_label}step {self._step_index:,}", LIGHT_GREY)
        return canvas.to_image()
