"""Collects the time steps of an evaluator's episodes."""

import contextlib
import itertools
from collections.abc import Callable

import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.observation_codec import ObservationCodec
from plywise.core.timestep import TimeStep
from plywise.datasets.recorded_episode import RecordedEpisode
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.function_policy import FunctionPolicy
from plywise.inference.policy import Policy

ERROR_CONTEXT = "during recording"


class _StepLimitReached(Exception):
    """Ends a batch whose episodes already contain all remaining steps."""


class _BatchRecorder:
    """An `EvaluationObserver` that keeps the first `step_limit` steps of one batch of episodes.

    Steps are counted in episode order, so that only the last episode is incomplete, and the choice
    does not favour short episodes.
    """

    def __init__(self, codec: ObservationCodec, episode_limit: int, step_limit: int):
        self._codec = codec
        self._episode_limit, self._step_limit = episode_limit, step_limit
        self._time_steps: list[TimeStep] = []
        self._actions: list[NDArray] = []

    def on_reset(self, seed: int, policy_player: int, time_step: TimeStep, states: PyTree) -> None:
        batch_size = len(time_step.observation)
        self._active_mask = np.arange(batch_size) < self._episode_limit
        self._lengths = np.zeros(batch_size, int)
        self._append_time_step(time_step)

    def on_step(
        self, actions: NDArray, time_step: TimeStep, states: PyTree, search: object = None
    ) -> None:
        self._actions.append(np.array(actions))
        self._append_time_step(time_step)
        self._lengths += self._active_mask
        self._active_mask &= ~(time_step.terminated | time_step.truncated)
        if self._lengths[: self._active_mask.argmax() + 1].sum() >= self._step_limit:
            raise _StepLimitReached

    def _append_time_step(self, time_step: TimeStep) -> None:
        self._codec.require_finite(time_step.observation, ERROR_CONTEXT)
        # A vector environment may reuse its buffers.
        self._time_steps.append(TimeStep(*(x if x is None else np.array(x) for x in time_step)))

    def get_episodes(self) -> list[RecordedEpisode]:
        observations, masks, rewards, terminated = (
            np.stack([getattr(time_step, name) for time_step in self._time_steps], axis=1)
            for name in ("observation", "action_mask", "rewards", "terminated")
        )
        actions = np.stack(self._actions, axis=1)
        lengths = np.diff(self._lengths.cumsum().clip(max=self._step_limit), prepend=0)
        # Copies free the batch's arrays, which are padded to its longest episode.
        return [
            RecordedEpisode(
                observations[index, : length + 1].copy(),
                masks[index, : length + 1].copy(),
                actions[index, :length].copy(),
                rewards[index, 1 : length + 1, 0].copy(),
                bool(terminated[index, length]),
            )
            for index, length in enumerate(lengths)
            if length
        ]


def record_episodes(
    evaluator: Evaluator,
    policy: Policy | FunctionPolicy,
    seed: int,
    *,
    episode_limit: int,
    step_limit: int,
    on_step: Callable[[int], None],
) -> list[RecordedEpisode]:
    """Runs the evaluator's episodes until either limit is reached.

    `on_step` receives the number of steps in the completed batches.
    """
    episodes: list[RecordedEpisode] = []
    step_count = 0

    def report_progress() -> None:
        on_step(step_count)

    for batch_index in itertools.count():
        if len(episodes) >= episode_limit or step_count >= step_limit:
            break
        recorder = _BatchRecorder(
            policy.spec.observations, episode_limit - len(episodes), step_limit - step_count
        )
        evaluator.observer, batch_slice = recorder, slice(batch_index, batch_index + 1)
        with contextlib.suppress(_StepLimitReached):
            evaluator.run_episode_batches(policy, seed, ERROR_CONTEXT, report_progress, batch_slice)
        episodes += (batch_episodes := recorder.get_episodes())
        step_count += sum(len(episode.rewards) for episode in batch_episodes)
    return episodes
