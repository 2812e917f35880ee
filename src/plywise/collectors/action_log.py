"""Tracks the episodes of a vector environment in training, so that resuming can replay them."""

import array
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plywise.collectors.base import TruncatedEpisodes
from plywise.core.environment import BatchedEnvironment, HostEnvironment, VectorEnv
from plywise.core.prng import Stream, derive_seed
from plywise.core.pytree import Arrays
from plywise.core.timestep import UNKNOWN_CHECKSUM, TimeStep

MAX_RECORDED_VALUES = 2**20
"""The maximum number of action values logged in an episode without a time limit.

A longer episode is not replayed on resuming.
"""


class EpisodeSnapshot(NamedTuple):
    """The state of an `ActionLog` at one step. Each list has one entry per instance."""

    time_step: TimeStep
    episodes: list[int]
    checksums: list[int]
    lengths: list[int] | NDArray[np.int64]
    action_logs: list[array.array | None]
    """Shared with the `ActionLog`, which only appends, so the first `step_counts` stay valid."""
    step_counts: list[int]


class ActionLog:
    """Seeds the episodes of `vector_env` and, for a simulator, logs their actions and checksums."""

    time_step: TimeStep
    """The time step from which the next actions are selected."""

    def __init__(
        self,
        vector_env: VectorEnv,
        template: HostEnvironment | BatchedEnvironment,
        seed: int,
        num_envs: int,
    ):
        """`template` is any one instance of the environment."""
        self.vector_env, self._template, self._seed = vector_env, template, seed
        self._records_actions = template.is_simulator
        self._steps_together = isinstance(template, BatchedEnvironment)
        """Whether the instances outside an `active_mask` may change too."""
        self._codec, self._indices = template.spec.actions, range(num_envs)
        self._episodes = [0] * num_envs
        """The index of each instance's last seeded reset."""
        self._lengths: list[int] | NDArray[np.int64] = [0] * num_envs
        """The number of steps in each current episode."""
        self._step_counts = [0] * num_envs
        """The number of steps since each last seeded reset."""
        self._checksums = [0] * num_envs
        """The CRC-32 of the observations and rewards since each last seeded reset."""
        self._action_logs: list[array.array | None] = [None] * num_envs
        """The flattened actions since each last seeded reset, or None if they are not logged."""
        self._pending_steps: list[tuple[NDArray, NDArray[np.bool_] | None, TimeStep]] = []

    def begin_episodes(self, indices: Sequence[int] | None = None) -> None:
        """Resets the instances `indices`, or else all, with the seeds of their episode indices."""
        seeds = []
        for index in indices or self._indices:
            self._lengths[index] = self._step_counts[index] = self._checksums[index] = 0
            seeds.append(derive_seed(self._seed, Stream.RESETS, index, self._episodes[index]))
            # A non-simulator may be a physical system, which must never repeat old actions.
            if self._records_actions:
                self._action_logs[index] = array.array("i" if self._codec.is_index else "f")
        self.time_step = self.vector_env.reset(seeds, indices)
        self._update_checksums(self.time_step, indices or self._indices)

    def begin_next_episodes(self, indices: Sequence[int]) -> None:
        """Starts the next episode in the instances `indices`, whose episodes have ended."""
        self.flush_steps()
        if indices := self._begin_unseeded_episodes(indices):
            for index in indices:
                self._episodes[index] += 1
            self.begin_episodes(indices)

    def _begin_unseeded_episodes(self, indices: Sequence[int]) -> Sequence[int]:
        """Starts the next episodes that need no seed, and returns the other `indices`."""
        return indices

    def step(self, actions: NDArray, active_mask: NDArray[np.bool_] | None = None) -> TimeStep:
        """Steps the instances in `active_mask`, or else all, with the encoded `actions`."""
        self.time_step = self.vector_env.step(actions, active_mask)
        self._pending_steps.append((actions, active_mask, self.time_step))
        return self.time_step

    def flush_steps(self) -> None:
        """Logs the steps since the last call. It is separate, so that it can overlap `act`."""
        append = array.array.append if self._codec.is_index else array.array.fromlist
        for actions, active_mask, time_step in self._pending_steps:
            action_values = actions.tolist()
            indices = self._indices if active_mask is None else active_mask.nonzero()[0].tolist()
            for index in indices:
                self._lengths[index] += 1
                self._step_counts[index] += 1
                if (action_log := self._action_logs[index]) is not None:
                    append(action_log, action_values[index])
            self._update_checksums(time_step, indices)
        self._pending_steps.clear()

    def get_first_step_mask(self) -> NDArray[np.bool_]:
        """Returns for each instance whether `time_step` is the first of its episode."""
        self.flush_steps()
        return np.equal(self._lengths, 0)

    def _update_checksums(self, time_step: TimeStep, indices: Iterable[int]) -> None:
        if self._records_actions:
            observations, rewards = time_step.observation, time_step.rewards.tolist()
            for index in indices:
                # `hash` of a tuple of floats is the same in every process.
                initial_checksum = self._checksums[index] ^ hash(tuple(rewards[index]))
                self._checksums[index] = zlib.crc32(observations[index], initial_checksum)

    def get_snapshot(self) -> EpisodeSnapshot:
        """Returns the current state, after dropping any log that exceeds `MAX_RECORDED_VALUES`."""
        self.flush_steps()
        if not self._template.time_limit:
            self._action_logs = [
                None if log and len(log) > MAX_RECORDED_VALUES else log for log in self._action_logs
            ]
        return EpisodeSnapshot(
            self.time_step,
            self._episodes.copy(),
            self._checksums.copy(),
            self._lengths.copy(),
            self._action_logs.copy(),
            self._step_counts.copy(),
        )

    def to_arrays(self, snapshot: EpisodeSnapshot) -> Arrays:
        """Returns `snapshot` as the arrays that `restore_episodes` accepts."""
        action_size = len(self._codec.sizes) + self._codec.dimensions
        logs = [
            log[: step_count * action_size] if log else []
            for log, step_count in zip(snapshot.action_logs, snapshot.step_counts, strict=True)
        ]
        actions = np.concatenate(logs).astype(np.int32 if self._codec.is_index else np.float32)
        return {
            "episode": np.array(snapshot.episodes),
            "checksum": np.array(snapshot.checksums),
            "length": np.array(snapshot.lengths),
            "action_count": np.array([len(log) // action_size for log in logs]),
            "observation": snapshot.time_step.observation,
            "action_mask": snapshot.time_step.action_mask,
            "actions": actions if self._codec.is_index else actions.reshape(-1, action_size),
        }

    def restore_episodes(self, arrays: Arrays) -> TruncatedEpisodes | None:
        """Replays the stored episodes, and replaces those that cannot be replayed by new ones."""
        lengths, action_counts = arrays["length"], arrays["action_count"]
        has_started, is_recorded = (lengths > 0) | (action_counts > 0), action_counts >= lengths
        is_replayable = has_started & is_recorded & self._records_actions
        self._episodes = (arrays["episode"] + (has_started & ~is_replayable)).tolist()
        self.begin_episodes()
        is_replayed = self._replay_actions(arrays, is_replayable.copy())
        if diverged_indices := np.flatnonzero(is_replayable & ~is_replayed).tolist():
            for index in diverged_indices:
                self._episodes[index] += 1
            self.begin_episodes(diverged_indices)
        if not (truncated_mask := (lengths > 0) & ~is_replayed).any():
            return None
        if not self._records_actions:
            reason = "actions are replayed only on an environment declared with --simulator"
        elif is_recorded.all():
            reason = (
                "replaying their actions gave different results; draw randomness from "
                "self.np_random"
            )
        else:
            reason = (
                "their actions were not recorded, because the run had no --simulator, or they "
                f"have no time limit and exceeded {MAX_RECORDED_VALUES:,} action values"
            )
        return TruncatedEpisodes(
            truncated_mask, arrays["observation"], arrays["action_mask"], reason
        )

    def _replay_actions(self, arrays: Arrays, is_valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Replays the instances in `is_valid`, and returns which reach their stored state."""
        action_counts = arrays["action_count"]
        starts = np.cumsum(action_counts) - action_counts
        step_count = action_counts.max(initial=0, where=is_valid)
        # Instances that cannot pause start late, so that all reach their stored states together.
        first_steps = (step_count - action_counts * is_valid) * self._steps_together
        for step_index in range(step_count):
            action_indices = step_index - first_steps
            actions = arrays["actions"].take(starts + action_indices, axis=0, mode="clip")
            has_action = (action_indices >= 0) & (action_indices < action_counts)
            # If an episode has diverged, the logged action may be illegal.
            for index in np.flatnonzero(is_valid & has_action):
                action_mask = self.time_step.action_mask[index]
                is_valid[index] = self._codec.is_legal(action_mask, actions[index])
            time_step = self.step(actions, active_mask := is_valid & has_action)
            self.flush_steps()
            is_done = active_mask & (time_step.terminated | time_step.truncated)
            is_valid[list(self._begin_unseeded_episodes(np.flatnonzero(is_done).tolist()))] = False
            if starting_indices := np.flatnonzero(first_steps == step_index + 1).tolist():
                self.begin_episodes(starting_indices)
        has_same_observation = (self.time_step.observation == arrays["observation"]).all(1)
        has_same_checksum = np.equal(self._checksums, arrays["checksum"])
        is_unknown = arrays["checksum"] == UNKNOWN_CHECKSUM
        return is_valid & has_same_observation & (has_same_checksum | is_unknown)
