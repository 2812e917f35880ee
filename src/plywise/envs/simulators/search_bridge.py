"""Lets a compiled search step the real simulator, whether it is a JAX or a host environment."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.core.environment import CompiledEnvironment, Simulator
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.pytree import PackedLayout
from plywise.core.timestep import TimeStep

type SearchInputs = tuple[PyTree, Array | NDArray, Array | NDArray]
"""The (state, player, active_mask) of a `SimulatorContext`, which a jitted function can take."""


def step_jax_simulator(
    env: CompiledEnvironment,
    parameters: PyTree,
    state: PyTree,
    action: Array,
    active_mask: Array,
    *,
    retain_state: bool,
) -> tuple[PyTree, TimeStep]:
    """Steps a batch of states. `env` must be deterministic, because every step has the same key."""
    return jax.vmap(env.step, (None, 0, 0, None))(parameters, state, action, wrap_key(DUMMY_KEY))


class JaxSearchBridge:
    def __init__(self, env: CompiledEnvironment):
        self._env = env

    def step(
        self, state: PyTree, action: Array, active_mask: Array, *, retain_state: bool
    ) -> tuple[PyTree, TimeStep]:
        return step_jax_simulator(
            self._env, self._env.parameters, state, action, active_mask, retain_state=retain_state
        )

    def run_search[Result](
        self,
        search_function: Callable[[SearchInputs], Result],
        states: PyTree,
        player: Array | NDArray,
        active_mask: Array | NDArray,
    ) -> Result:
        return search_function((states, player, active_mask))


class HostSearchBridge:
    """The compiled search holds integer state handles, and calls back once per batch of steps."""

    def __init__(self, simulator: Simulator):
        self.simulator, spec = simulator, simulator.spec
        self._states: list[object] = []
        self._error: BaseException | None = None
        self._zero_observation = np.zeros(spec.observations.width, spec.observations.dtype)
        rewards = np.zeros(spec.players, np.float32)
        template = np.int32(0), spec.actions.all_legal_mask, np.int32(0), rewards, *[np.False_] * 2
        self._layout = PackedLayout(template, batch_ndim=0)

    def step(
        self, state: Array, action: Array, active_mask: Array, *, retain_state: bool
    ) -> tuple[Array, TimeStep]:
        shapes = (
            jax.ShapeDtypeStruct(
                (len(action), *self._zero_observation.shape), self._zero_observation.dtype
            ),
            jax.ShapeDtypeStruct((len(action), self._layout.width), np.float32),
        )
        # Each transferred array costs about as much as a move of a small game, so they are packed.
        request = jax.numpy.stack([state, action, active_mask]).astype(np.int32)
        observation, packed_fields = io_callback(
            lambda x: self._step_on_host(x, retain_state), shapes, request
        )
        state, *other_fields = self._layout.unpack_tree(packed_fields)
        return state, TimeStep(observation, *other_fields)

    def _step_on_host(self, request: Array, retain_state: bool) -> tuple[NDArray, NDArray]:
        """Simulates the (handles, actions, active mask) in `request`, an array [3, batch].

        Returns the observations, and the packed handles and other time step fields. With
        `retain_state`, the next states get new handles; otherwise they overwrite the scratch slots.
        """
        handles, actions, active_mask = np.asarray(request)
        active_indices, state_table = np.flatnonzero(active_mask), self._states
        observation = np.zeros(
            (len(active_mask), *self._zero_observation.shape), self._zero_observation.dtype
        )
        packed_fields = np.zeros((len(active_mask), self._layout.width), np.float32)
        packed_fields[:, -2] = 1
        if self._error or not len(active_indices):
            return observation, packed_fields
        try:
            start_states = [state_table[handle] for handle in handles[active_indices].tolist()]
            states, time_steps = zip(
                *self.simulator.simulate_steps(start_states, actions[active_indices].tolist()),
                strict=True,
            )
            observation[active_indices] = [time_step.observation for time_step in time_steps]
            self.simulator.spec.observations.require_finite(observation, "in a search")
            mask_end = 1 + len(time_steps[0].action_mask)
            packed_fields[active_indices, 1:mask_end] = [
                time_step.action_mask for time_step in time_steps
            ]
            packed_fields[active_indices, mask_end:] = [
                (x.player, *x.rewards, *x[4:6]) for x in time_steps
            ]
            if retain_state:
                packed_fields[active_indices, 0] = len(state_table) + np.arange(len(active_indices))
                state_table += states
            else:
                packed_fields[active_indices, 0] = active_indices
                for index, state in zip(active_indices.tolist(), states, strict=True):
                    state_table[index] = state
        except BaseException as error:
            # `error` would lose its type if raised through XLA, so `run_search` raises it later.
            self._error = error
        return observation, packed_fields

    def run_search[Result](
        self,
        search_function: Callable[[SearchInputs], Result],
        states: Sequence[object],
        player: Array | NDArray,
        active_mask: Array | NDArray,
    ) -> Result:
        # The first `len(states)` slots are scratch space for steps with `retain_state=False`.
        self._states, self._error = [*states, *states], None
        handles = len(states) + np.arange(len(states), dtype=np.int32)
        result = jax.block_until_ready(search_function((handles, player, active_mask)))
        self._states = []
        if self._error:
            raise self._error
        return result


SearchBridge = JaxSearchBridge | HostSearchBridge
