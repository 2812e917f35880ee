"""The adapter for Gymnasium vector environments, in each of their three autoreset modes."""

import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.spaces import assemble_value, get_leaf_spaces
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters import gymnasium_vector_inspection as inspection
from plywise.envs.adapters.batched_values import (
    BatchedInfo,
    convert_to_vector,
    encode_mask_batch,
    extract_info_batch,
    get_presence_mask,
    replace_inactive_actions,
    select_rows,
)
from plywise.envs.adapters.gymnasium_env import (
    INTERMITTENT_MASK_WARNING,
    MASK_KEY,
    MASK_METHOD_NAME,
    get_observation_mask,
)

PARTIAL_RESET_WARNING = (
    "a reset with options['reset_mask'] changed the observations of other instances; with the "
    "autoreset mode DISABLED it must reset only the masked ones"
)


class GymnasiumVectorEnvironment:
    """A `BatchedEnvironment` whose `step` returns true final observations in every mode."""

    def __init__(self, env: VectorEnv, *, simulator: bool, info_keys: Sequence[str]):
        inspection.validate_vector_env(env)
        self.raw_env, self.is_simulator, self._info_keys = env, simulator, info_keys
        self.num_envs = int(env.num_envs)
        self.autoreset_mode = inspection.find_autoreset_mode(env)
        self.time_limit = inspection.find_vector_time_limit(env)
        self.spec = Spec(
            observation_space=env.single_observation_space, action_space=env.single_action_space
        )
        self._vectoriser = inspection.find_vectoriser(env)
        # A native environment may ignore `reset_mask`, and a wrapper may reset all of its state.
        self.can_seed_instances = (
            self._vectoriser is env and self.autoreset_mode is not AutoresetMode.SAME_STEP
        )
        self.has_reset_steps = (
            self.autoreset_mode is AutoresetMode.NEXT_STEP and not self.can_seed_instances
        )
        self._mask_owner = inspection.find_mask_owner(env)
        self._had_mask: bool | None = None
        self._all_legal_masks = np.ones((self.num_envs, sum(self.spec.actions.sizes)), bool)
        self._all_rows, self._no_rows = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        self._done_mask = self._no_rows
        """The instances whose episode has ended, and that have not been reset since."""
        self._action_masks: NDArray[np.bool_] = np.empty(0, bool)
        self._observations: NDArray = np.empty(0)
        """The inputs for the next actions. With SAME_STEP, they already follow the resets."""

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        if indices is None:
            # The interface guarantees only one integer seed for the whole batch.
            result = self.raw_env.reset(seed=list(seeds) if self._vectoriser else seeds[0])  # type: ignore[arg-type]
            self._read_reset_result(result, self._all_rows)
        else:
            assert self.can_seed_instances
            reset_mask, instance_seeds = self._no_rows.copy(), np.full(self.num_envs, None)
            reset_mask[indices], instance_seeds[indices] = True, seeds
            self._reset_instances(reset_mask, instance_seeds.tolist())
        return self._make_first_time_step()

    def begin_next_episodes(self) -> TimeStep:
        """Returns the inputs for the next actions, after any unseeded reset that is due.

        With NEXT_STEP, a finished instance keeps its final observation until its reset step.
        """
        self._reset_finished_instances()
        return self._make_first_time_step()

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep:
        self._reset_finished_instances()
        result: Any = self.raw_env.step(self._decode_actions(actions, active_mask, raw_actions))
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            raise UsageError(
                "the vector environment's step must return (observations, rewards, terminations, "
                f"truncations, info), where info is a dict; got {reprlib.repr(result)}"
            )
        self._raw_observations, rewards, terminated, truncated, info = result
        rewards = convert_to_vector(rewards, np.float32, self.num_envs, "rewards")
        terminated = convert_to_vector(terminated, bool, self.num_envs, "terminations")
        truncated = convert_to_vector(truncated, bool, self.num_envs, "truncations") & ~terminated
        done_mask = terminated | truncated
        self._check_step_result(info, rewards, done_mask)
        info_values = extract_info_batch(info, self._info_keys, self.num_envs)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            previous_observations = self._observations
            observations = self._observations = self._encode_observations(self._no_rows)
            masks = self._action_masks = self._encode_masks(info, self._all_rows, self._no_rows)
            if done_mask.any():
                observations, masks = self._read_final_rows(
                    info, terminated, truncated, previous_observations
                )
                if info_values is not None and isinstance(info.get("final_info"), Mapping):
                    values = extract_info_batch(info["final_info"], self._info_keys, self.num_envs)
                    info_values = np.where(done_mask[:, None], values, info_values)  # type: ignore[arg-type]
        else:
            observations = self._observations = self._encode_observations(terminated)
            masks = self._action_masks = self._encode_masks(info, ~terminated, truncated)
            self._done_mask = done_mask
        player = np.zeros(self.num_envs, np.int32)
        return TimeStep(
            observations, masks, player, rewards[:, None], terminated, truncated, info_values
        )

    def get_states(self) -> list[object]:
        return []

    def get_raw_observation(self, index: int = 0) -> object:
        return select_rows(self._raw_observations, index)

    def _decode_actions(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None,
        raw_actions: Sequence[object] | None,
    ) -> Any:
        """Returns `actions` as an element of the batched action space."""
        codec = self.spec.actions
        if active_mask is not None:
            actions = replace_inactive_actions(codec, actions, self._action_masks, active_mask)
        if isinstance(space := codec.space, spaces.Discrete) and not raw_actions:
            return actions.astype(space.dtype) + space.start
        leaf_values = codec.to_leaf_values(actions)
        for index, raw_action in enumerate(raw_actions or ()):
            if raw_action is not None:
                leaves = get_leaf_spaces(codec.space, "action")
                for leaf, values in zip(leaves, leaf_values, strict=True):
                    values[index] = leaf.extract_value(raw_action)
        return assemble_value(codec.space, iter(leaf_values))

    def _reset_finished_instances(self) -> None:
        if self.autoreset_mode is AutoresetMode.DISABLED and self._done_mask.any():
            self._reset_instances(self._done_mask, None)

    def _reset_instances(self, reset_mask: NDArray[np.bool_], seeds: Any) -> None:
        result = self.raw_env.reset(seed=seeds, options={"reset_mask": reset_mask.copy()})
        self._read_reset_result(result, reset_mask)

    def _read_reset_result(self, result: object, reset_mask: NDArray[np.bool_]) -> None:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise UsageError("the vector environment's reset must return (observations, info dict)")
        self._raw_observations, info = result
        self._done_mask = self._done_mask & ~reset_mask
        observations = self._encode_observations(self._done_mask)
        masks = self._encode_masks(info, reset_mask, self._no_rows)
        if (kept_mask := ~reset_mask).any():
            kept_observations = self._observations[kept_mask]
            if not self._vectoriser and (observations[kept_mask] != kept_observations).any():
                warnings.warn(PARTIAL_RESET_WARNING, stacklevel=1)
            observations[kept_mask] = kept_observations
            masks = np.where(kept_mask[:, None], self._action_masks, masks)
        self._observations, self._action_masks = observations, masks

    def _make_first_time_step(self) -> TimeStep:
        return TimeStep(
            self._observations,
            self._action_masks,
            np.zeros(self.num_envs, np.int32),
            np.zeros((self.num_envs, 1), np.float32),
            self._no_rows,
            self._no_rows,
            extract_info_batch({}, self._info_keys, self.num_envs),
        )

    def _check_step_result(
        self, info: BatchedInfo, rewards: NDArray, done_mask: NDArray[np.bool_]
    ) -> None:
        """Raises `UsageError` if the step contradicts the autoreset mode, or reorders instances."""
        if self._vectoriser is self.raw_env:
            return
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            invalid_mask = done_mask & ~get_presence_mask(info, "final_obs", self.num_envs)
            evidence = "ended an episode without info['final_obs']"
        elif "final_obs" in info:
            invalid_mask, evidence = done_mask, "returned info['final_obs'], as with SAME_STEP"
        else:
            # A wrapper may add a reward to every step.
            has_reward = (rewards != 0) & (not isinstance(self.raw_env, VectorWrapper))
            invalid_mask = (done_mask | has_reward) & self._done_mask
            evidence = "got a reward or ended an episode in the step that should have reset it"
        if invalid_mask.any():
            raise UsageError(
                f"the vector environment declares the autoreset mode {self.autoreset_mode.name}, "
                f"but instance {invalid_mask.argmax()} of {self.num_envs} {evidence}"
            )
        if "env_id" in info and not self._vectoriser:
            env_ids, expected_ids = np.ravel(info["env_id"]), np.arange(self.num_envs)
            is_permutation = np.array_equal(np.sort(env_ids), expected_ids)
            if is_permutation and (env_ids != expected_ids).any():
                raise UsageError(
                    f"the vector environment must return its {self.num_envs} instances in order, "
                    f"but info['env_id'] is {reprlib.repr(env_ids.tolist())}"
                )

    def _encode_observations(self, terminated: NDArray[np.bool_]) -> NDArray:
        """Encodes the latest observations, which may be any value where `terminated`."""
        codec, batch = self.spec.observations, self._raw_observations
        if not terminated.any():
            return codec.encode_batch(batch, self.num_envs)
        indices = np.flatnonzero(terminated)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                rows = codec.encode_batch(batch, self.num_envs)
        except UsageError:
            rows, running_indices = self._observations.copy(), np.flatnonzero(~terminated)
            if count := len(running_indices):
                rows[running_indices] = codec.encode_batch(
                    select_rows(batch, running_indices), count
                )
            for index in indices.tolist():
                rows[index] = codec.encode_terminal(select_rows(batch, index), rows[index])
            return rows
        rows[indices] = codec.replace_unusable_terminals(
            rows[indices], self._observations[indices], terminated[indices]
        )
        return rows

    def _encode_masks(
        self, info: BatchedInfo, row_mask: NDArray[np.bool_], is_final: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Returns the masks from the observations, else from `info`, else from `action_masks`.

        Every action is legal outside `row_mask`.
        """
        has_mask = self._all_rows
        if (raw_masks := get_observation_mask(self._raw_observations)) is None:
            if (raw_masks := info.get(MASK_KEY)) is not None:
                has_mask = get_presence_mask(info, MASK_KEY, self.num_envs)
            elif self._mask_owner is not None:
                raw_masks = self._call_mask_method()
            else:
                has_mask = self._no_rows
        if raw_masks is not None or self._had_mask is not False:
            self._warn_of_intermittent_masks(has_mask[row_mask & ~is_final])
        if raw_masks is None:
            return self._all_legal_masks
        return encode_mask_batch(self.spec.actions, raw_masks, row_mask & has_mask, is_final)

    def _warn_of_intermittent_masks(self, has_mask: NDArray[np.bool_]) -> None:
        if len(has_mask):
            if self._had_mask is None:
                self._had_mask = bool(has_mask[0])
            if (has_mask != self._had_mask).any():
                warnings.warn(INTERMITTENT_MASK_WARNING, stacklevel=1)

    def _call_mask_method(self) -> object:
        owner: Any = self._mask_owner
        if (attribute := getattr(owner, MASK_METHOD_NAME, None)) is None:
            return list(owner.call(MASK_METHOD_NAME))
        return attribute() if callable(attribute) else attribute

    def _read_final_rows(
        self,
        info: BatchedInfo,
        terminated: NDArray[np.bool_],
        truncated: NDArray[np.bool_],
        previous_observations: NDArray,
    ) -> tuple[NDArray, NDArray[np.bool_]]:
        """Returns the observations and masks from before the resets of a SAME_STEP step."""
        codec, final_batch = self.spec.observations, info["final_obs"]
        observations, done_mask = self._observations.copy(), terminated | truncated
        masks = self._action_masks | done_mask[:, None]
        final_info = info.get("final_info")
        final_info = final_info if isinstance(final_info, Mapping) else {}
        has_final_mask = get_presence_mask(final_info, MASK_KEY, self.num_envs)
        # `final_obs` is usually an object array, so only the finished instances are read.
        for index in np.flatnonzero(done_mask).tolist():
            observation = select_rows(final_batch, index)
            if terminated[index]:
                previous_row = previous_observations[index]
                observations[index] = codec.encode_terminal(observation, previous_row)
                continue
            observations[index] = codec.encode_observation(observation)
            if (raw_mask := get_observation_mask(observation)) is None and has_final_mask[index]:
                raw_mask = select_rows(final_info[MASK_KEY], index)
            masks[index] = self.spec.actions.encode_mask(raw_mask, is_final=True)
        return observations, masks
