"""The adapter for Atari games, with the standard preprocessing of ale-py's vector environment."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.optional_types import is_instance_of
from plywise.core.options import validate_option
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.batched_values import extract_info_batch
from plywise.envs.simulators.cloneable_atari import RestorableAtari

if TYPE_CHECKING:
    from ale_py import AtariVectorEnv

REGISTERED_KWARG_NAMES = (
    "game",
    "repeat_action_probability",
    "full_action_space",
    "max_num_frames_per_episode",
)
"""The arguments taken from an id. The preprocessing overrides the frame skip of older ids."""
NO_SEED = -1
"""ALE resets a game with this seed without reseeding it."""
RESTART_WARNING = (
    "this AtariVectorEnv ends an episode at a lost life, and its game then restarts, as with "
    "episodic_life; for life_loss_info, name the game by its id and pass that in env_kwargs"
)


def make_atari(
    env_spec: EnvSpec, restorable: bool, /, **kwargs: Any
) -> RestorableAtari | AtariVectorEnv:
    """Returns a `RestorableAtari` if `restorable`, else an `AtariVectorEnv` of `num_envs` or 1.

    The vector environment steps its games on its own threads, one per available CPU.
    """
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    game_kwargs = {name: env_spec.kwargs[name] for name in REGISTERED_KWARG_NAMES}
    if restorable:
        return RestorableAtari(**game_kwargs | kwargs)
    # The adapter reports lost lives, because ALE's flag does not distinguish them from game over.
    validate_option("life_loss_info", kwargs.pop("life_loss_info", False), bool)
    # ALE's default thread count ignores the CPU affinity of the process.
    thread_count = min(kwargs.setdefault("num_envs", 1), os.process_cpu_count() or 1)
    # Rewards stay equal to the game score, and the learners need no reward clipping.
    game_kwargs |= {"reward_clipping": False, "num_threads": thread_count}
    # The constructor writes its autoreset mode to `metadata`, which all vector environments share.
    vector_env = object.__new__(ale_py.AtariVectorEnv)
    vector_env.metadata = {}
    vector_env.__init__(**game_kwargs | kwargs)
    return vector_env


def is_native_atari(raw_env: Any) -> bool:
    """Returns whether `raw_env` is a vector environment that `AtariEnvironment` can step."""
    return (
        is_instance_of(raw_env, "ale_py", "AtariVectorEnv")
        and raw_env.autoreset_mode is AutoresetMode.NEXT_STEP
        and raw_env.batch_size == raw_env.num_envs
    )


class AtariEnvironment:
    """A `BatchedEnvironment` of complete games. Training also ends episodes at `is_life_lost`.

    Time steps hold the emulator's frames without a copy, as it allocates them for each call.
    """

    is_simulator, can_seed_instances, has_reset_steps = True, True, False

    def __init__(
        self, vector_env: AtariVectorEnv, kwargs: Mapping[str, Any], info_keys: Sequence[str]
    ):
        self._vector_envs, self._info_keys = [vector_env], info_keys
        self._games_per_vector = self.num_envs = int(vector_env.num_envs)
        self._reports_life_loss = bool(kwargs.get("life_loss_info"))
        self._is_episodic_life = bool(kwargs.get("episodic_life"))
        space = vector_env.single_observation_space
        # After a lost life the frame stack is not zeroed. Stored runs require 1 for
        # `episodic_life`.
        frame_count = 1 if self._is_episodic_life or self._reports_life_loss else space.shape[0]
        self.spec = Spec(
            observation_space=space, action_space=vector_env.single_action_space, frames=frame_count
        )
        self.time_limit: int | None = kwargs.get("max_num_frames_per_episode", 108_000)
        self._results: dict[int, tuple[Any, ...]] = {}
        """The latest output of `step` or its equivalent, by index into `_vector_envs`."""
        self.is_life_lost = np.zeros(0, bool)
        """With `life_loss_info`, whether the last step lost a life and the game continues."""

    def append_games(self, envs: Sequence[Self]) -> None:
        """Takes over the games of `envs`, which have this size. It must precede the first reset."""
        self._vector_envs += [vector_env for env in envs for vector_env in env._vector_envs]
        self.num_envs = len(self._vector_envs) * self._games_per_vector

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        """Resets the games `indices`, or else all.

        A seed reloads the ROM, which is slow; `NO_SEED` keeps the RNG state.
        """
        game_seeds, reset_mask = np.zeros(self.num_envs, np.int64), np.zeros(self.num_envs, bool)
        if indices is None:
            self.is_life_lost = self._no_life_lost = np.zeros(self.num_envs, bool)
            self._action_masks = np.ones((self.num_envs, sum(self.spec.actions.sizes)), bool)
            self._players = np.zeros(self.num_envs, np.int32)
        game_indices = slice(None) if indices is None else indices
        game_seeds[game_indices], reset_mask[game_indices] = seeds, True
        zero_values = np.zeros(self._games_per_vector, bool)
        for vector_index, vector_env, games in self._select_vectors(reset_mask):
            observations, info = vector_env.reset(
                seed=game_seeds[games][reset_mask[games]], options={"reset_mask": reset_mask[games]}
            )
            self._results[vector_index] = observations, zero_values, zero_values, zero_values, info
        self.is_life_lost = self.is_life_lost & ~reset_mask
        return self._make_time_step()

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep:
        codec = self.spec.actions
        values = actions.copy() if codec.is_index else codec.to_leaf_values(actions)[0]
        for index, raw_action in enumerate(raw_actions or ()):
            if raw_action is not None:
                values[index] = raw_action
        active_vectors = self._select_vectors(active_mask)
        for _, vector_env, games in active_vectors:
            vector_env.send(values[games])
        for vector_index, vector_env, _ in active_vectors:
            self._results[vector_index] = vector_env.recv()
        previous_life_counts, time_step = self._life_counts, self._make_time_step()
        self.is_life_lost = self._no_life_lost
        if self._life_counts.tobytes() != previous_life_counts.tobytes():
            self._handle_life_losses(previous_life_counts, time_step)
        return time_step

    def _handle_life_losses(self, previous_life_counts: NDArray, time_step: TimeStep) -> None:
        has_lost_life = (self._life_counts > 0) & (self._life_counts < previous_life_counts)
        if not self._is_episodic_life:
            for index in np.flatnonzero(has_lost_life & time_step.terminated).tolist():
                self._require_finished_game(index)
        is_done = time_step.terminated | time_step.truncated
        self.is_life_lost = has_lost_life & ~is_done & self._reports_life_loss

    def get_states(self) -> list[object]:
        return []

    def get_raw_observation(self, index: int = 0) -> NDArray:
        vector_index, game_index = divmod(index, self._games_per_vector)
        return self._results[vector_index][0][game_index]

    def _select_vectors(
        self, game_mask: NDArray[np.bool_] | None
    ) -> list[tuple[int, AtariVectorEnv, slice]]:
        """Returns the index, vector environment and games of each with a game in `game_mask`."""
        size = self._games_per_vector
        return [
            (index, vector_env, games)
            for index, vector_env in enumerate(self._vector_envs)
            for games in [slice(index * size, (index + 1) * size)]
            if game_mask is None or game_mask[games].any()
        ]

    def _require_finished_game(self, index: int) -> None:
        """Rejects an environment that a factory created with `life_loss_info=True`.

        The setting is detectable only by whether the game continues at the next step, which would
        also step the other games of a larger vector environment.
        """
        if self._games_per_vector > 1:
            warnings.warn(RESTART_WARNING, stacklevel=1)
            return
        vector_env, info = self._vector_envs[index], self._results[index][4]
        space = vector_env.single_action_space
        *_, next_info = vector_env.step(np.zeros((1, *space.shape), space.dtype))
        has_continued = next_info["episode_frame_number"][0] > info["episode_frame_number"][0]
        if has_continued and next_info["lives"][0] <= info["lives"][0]:
            raise UsageError(
                "this AtariVectorEnv was created with life_loss_info=True, and so reports a lost "
                "life as the end of the game; name the game by its id instead, as in "
                'ALE/Breakout-v5 with env_kwargs {"life_loss_info": true}'
            )

    def _make_time_step(self) -> TimeStep:
        """Returns the time step of the latest results, and updates `_life_counts`."""
        *fields, infos = zip(*self._results.values(), strict=True)
        observations, rewards, terminated, truncated = map(_join_batches, fields)
        info = {
            key: _join_batches([info[key] for info in infos])
            for key in ("lives", *self._info_keys)
            if key in infos[0]
        }
        self._life_counts = info["lives"]
        return TimeStep(
            observation=observations.reshape(self.num_envs, -1),
            action_mask=self._action_masks,
            player=self._players,
            rewards=rewards.astype(np.float32)[:, None],
            terminated=terminated,
            truncated=truncated & ~terminated,
            info=extract_info_batch(info, self._info_keys, self.num_envs),
        )


def _join_batches(batches: Sequence[NDArray]) -> NDArray:
    return batches[0] if len(batches) == 1 else np.concatenate(batches)
