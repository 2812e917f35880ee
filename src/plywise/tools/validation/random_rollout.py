"""Steps an environment with random actions, and records the data for the checks."""

import dataclasses
import itertools
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import PlywiseError, RunError
from plywise.core.multi_agent_codec import ABSENT
from plywise.core.observation_codec import ObservationCodec
from plywise.core.prng import Stream, derive_key, derive_seed
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep, compute_checksum
from plywise.envs.factory import EnvFactory
from plywise.envs.guards.global_rng import get_global_states
from plywise.envs.host_vector_env import HostVectorEnv
from plywise.envs.random_actions import sample_random_actions
from plywise.storage.source_index import is_library_path
from plywise.tools.interactive.notation import EnvSnapshot
from plywise.tools.validation.options import CheckOptions

MAX_STORED_OBSERVATION_SIZE, MAX_STORED_VALUES = 4096, 10**7
"""Limits per observation and in total. Larger observations are not scanned for a time feature."""


@dataclasses.dataclass
class EpisodeRecord:
    seed: int
    digests: list[int]
    """The checksum of the initial time step and of each later one."""
    actions: list[NDArray] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    observations: list[NDArray] = dataclasses.field(default_factory=list)
    end_reason: str = ""


def format_error(error: Exception) -> str:
    """Formats `error` with its innermost non-library frame, the most likely location of the bug."""
    if isinstance(error, PlywiseError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    file_frames = (x for x in reversed(frames) if not x.filename.startswith("<"))
    frame = next((x for x in file_frames if not is_library_path(Path(x.filename))), frames[-1])
    message = f": {error}" if str(error) else ""
    return f"{type(error).__name__}{message:.400} ({frame.filename}, line {frame.lineno})"


def hash_time_step(time_step: TimeStep) -> int:
    return compute_checksum(EnvSnapshot.from_batch(time_step, None, 0).time_step)


def _iterate_agent_observations(
    spec: Spec, observation: NDArray
) -> Iterator[tuple[str, ObservationCodec, NDArray]]:
    """Yields the name, codec and encoded observation of each agent present in `observation`."""
    if not spec.agents:
        yield "", spec.observations, observation
        return
    multi_agent_codec = spec.multi_agent_codec
    for agent_index in np.flatnonzero(multi_agent_codec.get_status(observation) != ABSENT):
        codec, features = (
            multi_agent_codec.observations[agent_index],
            observation[multi_agent_codec.observation_columns[agent_index]],
        )
        yield (
            multi_agent_codec.names[agent_index],
            codec,
            codec.encode_observation(codec.decode_vector(features)),
        )


class RandomRollout:
    """Collects episodes on construction.

    It stops at the first exception, after which a physical system may be unsafe to step.
    """

    def __init__(self, env_factory: EnvFactory, options: CheckOptions):
        self.env_factory, self.spec, self.options = env_factory, env_factory.spec, options
        self.vector_env = env_factory.make_vector_env(1)
        self.episodes: list[EpisodeRecord] = []
        self.errors: dict[str, str] = {}
        """The first error message of each category, prefixed with its episode and step."""
        self.step_times: list[tuple[float, float]] = []
        """The wall-clock and CPU seconds of each step."""
        self.legal_fractions: list[float] = []
        self.max_magnitude, self.has_varying_observations = 0.0, False
        self._previous_arrays: list[tuple[NDArray, NDArray]] = []
        self._first_observation: NDArray | None = None
        self._error_context = "in the first reset"
        global_states = get_global_states()
        try:
            self._collect_episodes()
        except Exception as error:
            self._record_error("failure", format_error(error))
        self.global_generators = [
            module
            for module, state in get_global_states().items()
            if state != global_states[module]
        ]
        """The process-wide random generators that the environment used."""

    def _record_error(self, category: str, text: str) -> None:
        self.errors.setdefault(category, f"{self._error_context}, {text}")

    def _collect_episodes(self) -> None:
        options, deadline = self.options, np.inf
        generator = np.random.default_rng(derive_key(options.seed, Stream.COLLECTION))
        for episode_number in itertools.count(1):
            self._error_context = f"in the reset of episode {episode_number}"
            seed = derive_seed(options.seed, Stream.RESETS, episode_number)
            time_step = self.vector_env.reset([seed])
            self.episodes.append(episode := EpisodeRecord(seed, [hash_time_step(time_step)]))
            self._inspect_time_step(time_step)
            while not episode.end_reason:
                self._error_context = (
                    f"at step {len(episode.actions) + 1:,} of episode {episode_number}"
                )
                time_step = self._step_env(
                    episode,
                    sample_random_actions(self.spec.actions, time_step.action_mask, generator),
                )
                # Start the timer after the first step, to exclude compilation and start-up.
                deadline = min(deadline, time.perf_counter() + options.seconds)
                if len(self.step_times) >= options.steps or time.perf_counter() > deadline:
                    return

    def _step_env(self, episode: EpisodeRecord, actions: NDArray) -> TimeStep:
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        time_step = self.vector_env.step(actions)
        self.step_times.append((time.perf_counter() - wall_start, time.thread_time() - cpu_start))
        episode.actions.append(actions)
        episode.digests.append(hash_time_step(time_step))
        episode.rewards.append(float(time_step.rewards[0, np.abs(time_step.rewards[0]).argmax()]))
        if not np.isfinite(episode.rewards[-1]):
            self._record_error("reward", f"the reward is {episode.rewards[-1]} as a float32")
        if time_step.terminated[0] or time_step.truncated[0]:
            episode.end_reason = "terminated" if time_step.terminated[0] else "truncated"
        self._inspect_time_step(time_step)
        return time_step

    def _inspect_time_step(self, time_step: TimeStep) -> None:
        """Records errors and statistics for the observation and action mask of `time_step`."""
        observation, codec = time_step.observation[0], self.spec.observations
        for agent, agent_codec, agent_observation in _iterate_agent_observations(
            self.spec, observation
        ):
            try:
                agent_codec.require_finite(agent_observation, f"for {agent}" * bool(agent))
            except RunError as error:
                self._record_error("finite", f"there is a {str(error).strip()}")
            if not time_step.terminated[0] and (
                violation := agent_codec.describe_bounds_violation(agent_observation)
            ):
                self._record_error("bounds", f"{agent}'s " * bool(agent) + violation)
        magnitudes = np.abs(codec.get_floats(observation))
        self.max_magnitude = max(
            self.max_magnitude, float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
        )
        self._first_observation = (
            observation if self._first_observation is None else self._first_observation
        )
        self.has_varying_observations = self.has_varying_observations or not np.array_equal(
            observation, self._first_observation
        )
        if time_step.action_mask.size and not time_step.terminated[0]:
            self.legal_fractions.append(float(time_step.action_mask.mean()))
        if isinstance(self.vector_env, HostVectorEnv):
            if any(
                array.tobytes() != saved_copy.tobytes()
                for array, saved_copy in self._previous_arrays
            ):
                self._record_error("reuse", "the array of the previous observation was overwritten")
            leaves = jax.tree.leaves(self.vector_env.get_raw_observation())
            self._previous_arrays = [(x, x.copy()) for x in leaves if isinstance(x, np.ndarray)]
        if (
            codec.size <= MAX_STORED_OBSERVATION_SIZE
            and len(self.step_times) * codec.size < MAX_STORED_VALUES
        ):
            self.episodes[-1].observations.append(codec.as_vector(observation))
