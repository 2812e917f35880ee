"""Records the episodes of an evaluation as a video."""

import contextlib
import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.status import Status

from plywise.config.run_options import pop_user_code_options
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.types import OptionValues
from plywise.envs.registry import EnvSource
from plywise.evaluation.api import open_evaluator, resolve_evaluation_env
from plywise.evaluation.opponents import OpponentSource
from plywise.inference.policy import load
from plywise.storage.run_directory import RunPath
from plywise.tools.video.env_renderers import Renderer, make_renderer, use_headless_drivers
from plywise.tools.video.options import WatchOptions
from plywise.tools.video.recorder import VideoRecorder
from plywise.tools.video.search_trace import TracingPolicy
from plywise.tools.video.writer import VideoWriter

BOARD_FPS, MAX_FPS = 1.0, 50.0


@dataclasses.dataclass(frozen=True)
class VideoResult:
    out: Path
    returns: list[float]
    lengths: list[int]
    cut: int
    """The number of episodes truncated by `max_steps`."""
    policy_steps: int
    frames: int
    stride: int
    """The number of steps per frame. Each episode's final state is always included."""
    view: str
    """"environment", or "observation" if requested or if the environment cannot render."""
    search: bool
    """Whether the video includes the search panel."""


@apply_jax_settings
def watch(
    run: RunPath,
    out: str | os.PathLike[str],
    *,
    latest: bool = False,
    env: EnvSource | None = None,
    env_kwargs: OptionValues | str | None = None,
    opponent: OpponentSource | None = None,
    progress: bool = False,
    **options: Any,
) -> VideoResult:
    """Records the policy of `run` to the GIF or MP4 file `out`. No display is required.

    `options` are the fields of `WatchOptions`, and any custom code that the run was trained with.
    """
    user_code = pop_user_code_options(options)
    watch_options = WatchOptions(**options)
    env, resolved_kwargs = resolve_evaluation_env(run, env, env_kwargs)
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(VideoWriter(out, watch_options.max_frames))
        policy = load(run, "latest" if latest else "best", **user_code)
        simulator_access = policy.agent.options.requirements.simulator_access
        evaluation_options = watch_options.to_evaluation_options(
            is_planner=simulator_access != "none"
        )
        uses_width_search = evaluation_options.plan and simulator_access == "on_host"
        if (
            not (
                is_traceable := TracingPolicy.supports_policy(policy, plan=evaluation_options.plan)
            )
            and not uses_width_search
        ):
            watch_options.reject_inactive_options(["search"], "on a policy that does not search")
        evaluator, player = stack.enter_context(
            open_evaluator(
                policy,
                env,
                resolved_kwargs,
                opponent,
                evaluation_options,
                allow_cloning=watch_options.simulator,
            )
        )
        # Set after creating the environment: with MUJOCO_GL=egl, importing MuJoCo fails if EGL is
        # missing, although only rendering needs it.
        stack.enter_context(use_headless_drivers())
        tracing_policy = TracingPolicy(player) if is_traceable and watch_options.search else None
        shows_search = watch_options.search and (is_traceable or uses_width_search)
        renderer = Renderer()
        if watch_options.view == "environment":
            renderer = make_renderer(
                evaluator, resolved_kwargs, uses_width_search=uses_width_search
            )
        evaluator.observer = recorder = VideoRecorder(
            evaluator, watch_options, writer, renderer, tracing_policy, shows_search=shows_search
        )
        status = Status("recording", console=Console(stderr=True))
        if progress:
            stack.enter_context(status)
        step_counter = itertools.count()
        result = evaluator(
            tracing_policy or player,
            watch_options.seed,
            "during video recording",
            lambda: status.update(f"recording step {next(step_counter):,}"),
        )
        status.update(f"writing {len(writer.frames):,} frames")
        default_fps = (
            BOARD_FPS if policy.spec.players > 1 else float(np.clip(renderer.fps, 1, MAX_FPS))
        )
        writer.write_file(watch_options.fps or default_fps)
    return VideoResult(
        *(writer.output_path, result.returns, result.lengths, result.cut, result.policy_steps),
        *(len(writer.frames), writer.stride, recorder.view, shows_search),
    )
