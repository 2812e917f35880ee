"""Simulators: environments that a planner can step from any visited state."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from plywise.core.environment import CompiledEnvironment, SimulatorOutput
from plywise.core.errors import PlywiseError, UsageError
from plywise.core.prng import DUMMY_KEY, offset_key, wrap_key
from plywise.core.timestep import TimeStep, compute_checksum
from plywise.envs.adapters.gymnasium_env import GymnasiumEnvironment, list_wrapper_layers
from plywise.envs.adapters.pettingzoo_aec import AecEnvironment
from plywise.envs.random_actions import sample_legal_indices
from plywise.envs.simulators.cloning import ObjectSnapshot

DETERMINISM_CHECK_STEPS = 24
SIMULATOR_HINT = (
    "A planner needs a deterministic simulator that copy.deepcopy copies completely, or one with "
    "clone_state() and restore_state(state). For one player, ppo and muzero need neither"
)


def make_nondeterminism_error(name: str = "the simulator") -> UsageError:
    return UsageError(
        f"{name} is stochastic, or is not restored completely: it returned different results for "
        f"the same action from the same restored state. {SIMULATOR_HINT}"
    )


class GymnasiumSimulator:
    """Saves states with the environment's `clone_state` and `restore_state`, or by deep copy."""

    def __init__(self, adapter: GymnasiumEnvironment):
        self._adapter, self.spec, self._original_env = adapter, adapter.spec, adapter.env
        *self._wrappers, self._unwrapped_env = list_wrapper_layers(adapter.env)
        self._has_clone_methods = all(
            hasattr(self._unwrapped_env, name) for name in ("clone_state", "restore_state")
        )
        self._first_action = int(self.spec.action_space.start)  # type: ignore[attr-defined]

    def _save_state(self) -> object:
        """Returns the state of the original environment, which later steps do not affect."""
        if not self._has_clone_methods:
            return ObjectSnapshot.from_object(
                self._original_env, list_wrapper_layers(self._original_env)
            )
        return (
            self._unwrapped_env.clone_state(),  # type: ignore[attr-defined]
            ObjectSnapshot.from_object(self._get_wrapper_attributes(), self._wrappers),
        )

    def _get_wrapper_attributes(self) -> list[dict[str, object]]:
        """Returns the state of each wrapper, such as the step count of a `TimeLimit`."""
        return [
            {name: value for name, value in vars(wrapper).items() if name != "env"}
            for wrapper in self._wrappers
        ]

    def _step(self, env: gymnasium.Env, action: int) -> TimeStep:
        # The adapter's previous step may belong to any other state.
        self._adapter.env, self._adapter.previous_observation = env, None
        return self._adapter.step(self._first_action + action)

    def _step_from_state(self, state: Any, action: int) -> SimulatorOutput:
        if not self._has_clone_methods:
            next_state = state.clone_value()
            return next_state, self._step(next_state.value, action)
        env_state, wrapper_state = state
        self._unwrapped_env.restore_state(env_state)  # type: ignore[attr-defined]
        if self._wrappers:
            for wrapper, attributes in zip(
                self._wrappers, wrapper_state.clone_value().value, strict=True
            ):
                vars(wrapper).update(attributes)
        time_step = self._step(self._original_env, action)
        if self._wrappers:
            wrapper_state = ObjectSnapshot(
                self._get_wrapper_attributes(), wrapper_state.shared_objects
            ).clone_value()
        return (self._unwrapped_env.clone_state(), wrapper_state), time_step  # type: ignore[attr-defined]

    def _reset(self, seed: int) -> TimeStep:
        self._adapter.env = self._original_env
        return self._adapter.reset(seed)

    def start_episode(self, seed: int) -> SimulatorOutput:
        time_step = self._reset(seed)
        return self._save_state(), time_step

    def simulate_steps(
        self, states: Sequence[object], actions: Sequence[int]
    ) -> list[SimulatorOutput]:
        return list(map(self._step_from_state, states, actions, strict=True))

    def check_determinism(self, name: str) -> None:
        """Raises `UsageError` unless random steps repeat exactly from their restored states."""
        generator, transitions = np.random.default_rng(0), []
        time_step = self._reset(0)
        for seed in range(1, DETERMINISM_CHECK_STEPS + 1):
            action = int(sample_legal_indices(time_step.action_mask, generator))
            state = self._call_with_error_context(self._save_state)
            time_step = self._step(self._original_env, action)
            transitions.append((state, action, compute_checksum(time_step)))
            time_step = (
                self._reset(seed) if time_step.terminated or time_step.truncated else time_step
            )
        for state, action, expected_checksum in transitions[::-1] + transitions:
            if (
                compute_checksum(
                    self._call_with_error_context(self._step_from_state, state, action)[1]
                )
                != expected_checksum
            ):
                raise make_nondeterminism_error(name)

    def _call_with_error_context[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        try:
            return function(*arguments)
        except PlywiseError:
            raise
        except Exception as error:
            operation = (
                "cloning and restoring its state"
                if self._has_clone_methods
                else "stepping a copy of it"
            )
            raise UsageError(
                f"the environment cannot be restored: {operation} raised {type(error).__name__}: "
                f"{error}. {SIMULATOR_HINT}"
            ) from error


class AecSimulator(GymnasiumSimulator):
    """Copies each layer's attributes, because a deep copy resets many PettingZoo games."""

    def __init__(self, adapter: AecEnvironment):
        self._adapter, self.spec, self._original_env = adapter, adapter.spec, adapter.env  # type: ignore[assignment]
        self._first_action, self._has_clone_methods = int(self.spec.action_space.start), False  # type: ignore[attr-defined]
        self._layers = [adapter.env]
        while self._layers[-1] is not adapter.env.unwrapped:
            self._layers.append(self._layers[-1].env)
        # Any object may refer to a layer, so the layers keep their identity.
        self._layers_by_id = {id(layer): layer for layer in self._layers}

    def _save_state(self) -> ObjectSnapshot[list[dict[str, object]]]:
        snapshot = ObjectSnapshot.from_object(
            [layer.__dict__ for layer in self._layers], self._layers, self._layers_by_id
        )
        for attributes in snapshot.value:
            # A game that renders each move would also render every simulated one.
            if "render_mode" in attributes:
                attributes["render_mode"] = None
        return snapshot

    def _step_from_state(
        self, state: ObjectSnapshot[list[dict[str, object]]], action: int
    ) -> SimulatorOutput:
        original_attributes, next_state = (
            [layer.__dict__ for layer in self._layers],
            state.clone_value(),
        )
        try:
            for layer, attributes in zip(self._layers, next_state.value, strict=True):
                layer.__dict__ = attributes
            return next_state, self._step(self._original_env, action)
        finally:
            for layer, attributes in zip(self._layers, original_attributes, strict=True):
                layer.__dict__ = attributes

    def get_current_output(self) -> SimulatorOutput:
        if not getattr(self._original_env, "agents", None):
            raise UsageError("there is no move to plan: the game is over, or has not been reset")
        return self._call_with_error_context(self._save_state), self._adapter.make_time_step()  # type: ignore[attr-defined]


class JaxSimulator:
    """Stores each state as a flat byte array. New keys per call make stochasticity detectable."""

    def __init__(self, env: CompiledEnvironment, batch_size: int):
        self.spec, self._parameters, self._batch_size, self._call_count = (
            env.spec,
            env.parameters,
            batch_size,
            0,
        )
        template = jax.eval_shape(lambda: env.reset(env.parameters, wrap_key(DUMMY_KEY))[0])

        def reset(parameters: PyTree, seed: Array) -> tuple[Array, TimeStep]:
            # A seed yields the same episode as in an evaluation without planning.
            key = jax.random.split(wrap_key(jnp.stack([seed, seed])))[1]
            state, time_step = env.reset(parameters, key)
            return _to_bytes(state), time_step

        def step(
            parameters: PyTree, state_bytes: Array, action: Array, key: Array
        ) -> tuple[Array, TimeStep]:
            state, time_step = env.step(
                parameters, _from_bytes(state_bytes, template), action, wrap_key(key)
            )
            codec = env.spec.observations
            observation = codec.replace_unusable_terminals(
                time_step.observation, codec.placeholder_row, time_step.terminated
            )
            return _to_bytes(state), time_step._replace(observation=observation)

        self._reset = jax.jit(jax.vmap(reset, (None, 0)))
        self._step = jax.jit(jax.vmap(step, (None, 0, 0, 0)))

    def _split_outputs(
        self, results: tuple[Array, TimeStep], output_count: int
    ) -> list[SimulatorOutput]:
        """Splits the first `output_count` rows of `results` into host simulator outputs."""
        state_bytes, (observation, mask, *scalar_fields, info, _) = jax.tree.map(
            np.asarray, results
        )
        player, rewards, terminated, truncated = (x.tolist() for x in scalar_fields)
        return [
            (
                state_bytes[index].copy(),
                TimeStep(
                    *(observation[index], mask[index], player[index], tuple(rewards[index])),
                    *(terminated[index], truncated[index], None if info is None else info[index]),
                ),
            )
            for index in range(output_count)
        ]

    def start_episode(self, seed: int) -> SimulatorOutput:
        return self._split_outputs(self._reset(self._parameters, np.array([seed], np.uint32)), 1)[0]

    def simulate_steps(
        self, states: Sequence[object], actions: Sequence[int]
    ) -> list[SimulatorOutput]:
        padded_indices = np.arange(self._batch_size) % len(states)
        keys = offset_key(DUMMY_KEY, self._call_count + np.arange(self._batch_size))
        self._call_count += self._batch_size
        inputs = np.array(states)[padded_indices], np.array(actions, np.int32)[padded_indices], keys
        return self._split_outputs(self._step(self._parameters, *inputs), len(states))

    def check_determinism(self, name: str) -> None:
        """Raises `UsageError` if a random step gives different results with two different keys."""
        generator = np.random.default_rng(0)
        outputs = initial_outputs = [self.start_episode(seed) for seed in range(self._batch_size)]
        for _ in range(DETERMINISM_CHECK_STEPS):
            states, time_steps = zip(*outputs, strict=True)
            actions = sample_legal_indices(
                np.array([time_step.action_mask for time_step in time_steps]), generator
            ).tolist()
            next_outputs, repeated_outputs = (
                self.simulate_steps(states, actions) for _ in range(2)
            )
            if [compute_checksum(output) for _, output in next_outputs] != [
                compute_checksum(output) for _, output in repeated_outputs
            ]:
                raise make_nondeterminism_error(name)
            pairs = zip(initial_outputs, next_outputs, strict=True)
            outputs = [
                initial_output if output[1].terminated or output[1].truncated else output
                for initial_output, output in pairs
            ]


def _to_bytes(state: PyTree) -> Array:
    return jnp.concatenate([leaf.ravel().view(jnp.uint8) for leaf in jax.tree.leaves(state)])


def _from_bytes(state_bytes: Array, template: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(template)
    parts = jnp.split(
        state_bytes, np.cumsum([leaf.size * leaf.dtype.itemsize for leaf in leaves])[:-1]
    )
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [part.view(leaf.dtype).reshape(leaf.shape) for part, leaf in pairs]
    )
