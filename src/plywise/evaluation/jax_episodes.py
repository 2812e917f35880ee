"""Runs a batch of evaluation episodes on a JAX environment in one compiled loop."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree
from numpy.typing import NDArray

from plywise.collectors.compiled_actor import flatten_actor_output
from plywise.core.agent import Agent, SimulatorContext
from plywise.core.devices import get_compiler_options, get_platform, prevent_fusion
from plywise.core.finite_checks import require_finite
from plywise.core.prng import DUMMY_KEY, KeyData, offset_key, wrap_key
from plywise.core.pytree import PackedLayout
from plywise.envs.jax_vector_env import JaxVectorEnv, RolloutState
from plywise.envs.random_actions import RandomGenerator
from plywise.envs.simulators.search_bridge import SearchBridge
from plywise.evaluation.action_selection import ActionSelector, SelectorCarry
from plywise.evaluation.opponents import Player, PlayerInput
from plywise.evaluation.step_records import StepRecord
from plywise.inference.policy import Policy

SECONDS_PER_CALL = 0.25
"""The loop returns about this often, so that a long evaluation can be interrupted."""
MAX_BLOCKS_PER_CALL, MAX_RECORDS_PER_CALL = 1024, 2**17
ACCELERATOR_BLOCK_STEPS = 32
"""An accelerator waits for the host at each test of the loop's condition, so it runs this many
steps between tests. A board game, whose moves are few and costly, is tested at every step."""

type NamedValues = OrderedDict[str, Array]


class EpisodeInputs(NamedTuple):
    """The values that stay fixed during a batch of episodes."""

    policy_players: NDArray[np.int32]
    sampling_key: KeyData
    """Step `i` samples the policy's actions with `offset_key(sampling_key, i)`."""
    generator_key: KeyData
    """The key for random opponents, opening moves and dropped observations."""


class _LoopConstants(NamedTuple):
    inputs: EpisodeInputs
    env_parameters: PyTree
    policy_weights: PyTree
    opponent_weights: PyTree


class _LoopCarry(NamedTuple):
    step_index: Int[Array, ""]
    active_mask: Bool[Array, " batch"]
    env_state: RolloutState
    selector_carry: SelectorCarry


class _TracedGenerator:
    """Implements `RandomGenerator` with JAX. Each call uses the next of a sequence of keys."""

    def __init__(self, key: Array):
        self._key = key

    def _advance_key(self) -> Array:
        # `offset_key` increments the other word, once per step.
        self._key += np.array([1, 0], np.uint32)
        return wrap_key(self._key)

    def random(self, size: tuple[int, ...]) -> Array:
        return self.uniform(0, 1, size)

    def uniform(self, low: float, high: float, size: tuple[int, ...]) -> Array:
        return prevent_fusion(
            jax.random.uniform(self._advance_key(), size, minval=low, maxval=high)
        )


def _make_traced_player(
    agent: Agent, weights: PyTree, search_bridge: SearchBridge | None, outputs: list[NamedValues]
) -> Player:
    """Returns a `Player` that traces `agent.act`, and appends its outputs to `outputs`."""

    def select_actions(
        carry: PyTree, player_input: PlayerInput, generator: RandomGenerator
    ) -> tuple[Array, PyTree]:
        time_step, active_mask, states, _, key = player_input
        search_kwargs = {}
        if search_bridge and agent.options.requirements.simulator_access == "in_act":
            context = SimulatorContext(
                states, time_step.player, cast(Array, active_mask), search_bridge.step
            )
            search_kwargs["simulator_context"] = context
        action, carry, extras = agent.act(
            weights,
            carry,
            time_step.observation,
            time_step.action_mask,
            wrap_key(DUMMY_KEY if key is None else key),
            explore=key is not None,
            **search_kwargs,
        )
        outputs.append(OrderedDict(flatten_actor_output(action, extras)))
        return action, carry

    return select_actions


def _sum_non_finite(values: Array, active_mask: Array) -> Float[Array, " batch"]:
    """Returns 0 for each row that is finite or inactive, and otherwise an infinity or NaN."""
    rows = values.reshape(len(active_mask), -1)
    return jnp.where(jnp.isfinite(rows) | ~active_mask[:, None], 0, rows).sum(1)


class JaxEpisodeLoop:
    """The compiled loop of one agent. Weights are arguments, so they may differ in each batch."""

    def __init__(
        self,
        vector_env: JaxVectorEnv,
        selector: ActionSelector,
        agent: Agent,
        opponent_policy: Policy | None,
        search_bridge: SearchBridge | None,
        *,
        explore: bool,
    ):
        """`agent` replaces the policy of `selector`, and any `opponent_policy` its opponent."""
        self._vector_env, self._spec, self._selector = vector_env, vector_env.spec, selector
        self.agent, self._opponent_policy = agent, opponent_policy
        self._search_bridge, self._explore = search_bridge, explore
        uses_blocks = get_platform() != "cpu" and self._spec.players == 1
        self._block_steps = ACCELERATOR_BLOCK_STEPS if uses_blocks else 1
        self.run_steps = jax.jit(self._run_steps, compiler_options=get_compiler_options(self._spec))
        self._step_budget = 1.0

    def _step_episodes(
        self, constants: _LoopConstants, carry: _LoopCarry, stop_index: Array
    ) -> tuple[_LoopCarry, tuple[Float[Array, "batch width"], PackedLayout]]:
        """Returns the next carry, and the packed (non-finite sums, `StepRecord`) of one step."""
        inputs, step_index, (states, time_step, _) = (
            constants.inputs,
            carry.step_index,
            carry.env_state,
        )
        active_mask = carry.active_mask & (step_index < stop_index)
        observation_fields = self._spec.observations.split_fields(time_step.observation)
        checked_values = [
            OrderedDict(
                (field.leaf.name, x) for field, x in observation_fields if not field.in_bytes
            )
        ]
        selector = self._selector._replace(
            policy=_make_traced_player(
                self.agent, constants.policy_weights, self._search_bridge, checked_values
            )
        )
        if self._opponent_policy:
            selector = selector._replace(
                opponent=_make_traced_player(
                    self._opponent_policy.agent,
                    constants.opponent_weights,
                    self._search_bridge,
                    checked_values,
                )
            )
        key = offset_key(inputs.sampling_key, step_index) if self._explore else None
        actions, selector_carry = selector.select_actions(
            carry.selector_carry,
            PlayerInput(time_step, active_mask, states, "", key),
            inputs.policy_players,
            step_index,
            _TracedGenerator(offset_key(inputs.generator_key, step_index)),
        )
        env_state = self._vector_env.step_active_instances(
            constants.env_parameters, carry.env_state, cast(Array, actions), active_mask
        )
        next_time_step = env_state.time_step
        record = StepRecord.from_step(
            self._spec, active_mask, inputs.policy_players, actions, next_time_step
        )
        non_finite_sums = jax.tree.map(
            lambda x: (
                _sum_non_finite(x, active_mask) if jnp.issubdtype(x.dtype, jnp.floating) else None
            ),
            checked_values,
        )
        layout = PackedLayout((non_finite_sums, record), batch_ndim=1)
        next_active_mask = carry.active_mask & ~(
            next_time_step.terminated | next_time_step.truncated
        )
        next_carry = _LoopCarry(step_index + 1, next_active_mask, env_state, selector_carry)
        return next_carry, (layout.pack_tree((non_finite_sums, record)), layout)

    def _count_log_steps(self, batch_size: int) -> int:
        """Returns the maximum number of steps per call, which is a multiple of the block size."""
        block_count = MAX_RECORDS_PER_CALL // (batch_size * self._block_steps)
        return self._block_steps * max(1, min(block_count, MAX_BLOCKS_PER_CALL))

    def _run_steps(
        self, constants: _LoopConstants, carry: _LoopCarry, stop_index: Array
    ) -> tuple[_LoopCarry, Float[Array, "steps batch width"], PackedLayout]:
        """Steps until every episode has ended or `stop_index` is reached, and logs each step."""
        # Under `jit`, the shape evaluation and the loop share one trace.
        step_episodes, first_index = jax.jit(self._step_episodes, inline=True), carry.step_index
        _, (row, layout) = jax.eval_shape(step_episodes, constants, carry, stop_index)

        def run_step(_: Array, state: tuple[_LoopCarry, Array]) -> tuple[_LoopCarry, Array]:
            carry, log = state
            next_carry, (row, _) = step_episodes(constants, carry, stop_index)
            return next_carry, jax.lax.dynamic_update_index_in_dim(
                log, row, carry.step_index - first_index, axis=0
            )

        carry, log = jax.lax.while_loop(
            lambda state: state[0].active_mask.any() & (state[0].step_index < stop_index),
            lambda state: jax.lax.fori_loop(0, self._block_steps, run_step, state),
            (carry, jnp.zeros((self._count_log_steps(len(carry.active_mask)), *row.shape))),
        )
        return carry, log, layout

    def make_arguments(
        self,
        weights: PyTree,
        inputs: EpisodeInputs,
        active_mask: NDArray[np.bool_],
        selector_carry: SelectorCarry,
    ) -> tuple[_LoopConstants, _LoopCarry]:
        """Returns the first two arguments of `run_steps`, for the episodes that were just reset."""
        opponent_weights = self._opponent_policy and self._opponent_policy.weights
        constants = _LoopConstants(inputs, self._vector_env.parameters, weights, opponent_weights)
        carry = _LoopCarry(np.int32(0), active_mask, self._vector_env.state, selector_carry)  # type: ignore[arg-type]
        return jax.device_put((constants, carry))

    def run_episodes(
        self,
        constants: _LoopConstants,
        carry: _LoopCarry,
        max_steps: int,
        error_context: str,
        on_call: Callable[[], None],
    ) -> tuple[StepRecord[NDArray], NDArray[np.bool_]]:
        """Returns the records, [time, batch], and which episodes were active at `max_steps`."""
        step_index, active_mask, records = 0, np.ones(len(carry.active_mask), bool), []
        while step_index < max_steps and active_mask.any():
            on_call()
            # Only the last call may end within a block, whose remaining steps advance the carry.
            block_count = max(1, int(self._step_budget) // self._block_steps)
            step_count = min(
                block_count * self._block_steps, self._count_log_steps(len(active_mask))
            )
            stop_index, start_time = min(step_index + step_count, max_steps), time.monotonic()
            carry, log, layout = self.run_steps(
                constants, carry, jax.device_put(np.int32(stop_index))
            )
            next_index, active_mask, log = jax.device_get(
                (carry.step_index, carry.active_mask, log)
            )
            step_count, step_index = int(next_index) - step_index, int(next_index)
            self._step_budget = SECONDS_PER_CALL * step_count / (time.monotonic() - start_time)
            _require_finite_steps(log[:step_count], layout, error_context)
            records.append(layout.unpack_tree(log[:step_count])[1])
        return jax.tree.map(lambda *parts: np.concatenate(parts), *records), active_mask


def _require_finite_steps(log: NDArray, layout: PackedLayout, error_context: str) -> None:
    """Raises `RunError` for the first non-finite quantity of the first step that has one."""
    for row in log[~np.isfinite(log).all((1, 2))][:1]:
        non_finite_sums, record = layout.unpack_tree(row)
        for named_values in (*non_finite_sums, {"reward": record.reward}):
            for name, values in named_values.items():
                if values is not None:
                    require_finite(name, values, error_context)
