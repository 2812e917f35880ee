"""Opponents for evaluation in board games and multi-agent environments."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.core.agent import SimulatorContext
from plywise.core.environment import CompiledEnvironment
from plywise.core.errors import UsageError, make_unknown_name_error
from plywise.core.prng import KeyData, wrap_key
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.core.timestep import TimeStep
from plywise.core.types import NumpyOrJaxArray
from plywise.envs.factory import EnvFactory
from plywise.envs.games import minimax_solver
from plywise.envs.random_actions import RandomGenerator, sample_legal_indices, sample_random_actions
from plywise.envs.simulators.search_bridge import SearchBridge
from plywise.inference.policy import Policy, load
from plywise.storage.run_directory import RunPath

OpponentSource = RunPath | Policy
BUILTIN_OPPONENTS = ("random", "rollouts", "perfect")
MAX_HOST_SOLVER_MOVES = 100_000
"""The minimax solver's move limit for a host environment, where each move calls user code."""


class PlayerInput(NamedTuple):
    """A batch of game states in which one side selects actions."""

    time_step: TimeStep
    active_mask: NumpyOrJaxArray
    """True for the games in which this side's action is used."""
    simulator_states: PyTree
    """The simulator states, or None if the evaluation does not use a simulator."""
    error_context: str
    key: KeyData | None = None
    """The PRNG key for sampling actions. If None, a policy acts deterministically."""


Player = Callable[[PyTree, PlayerInput, RandomGenerator], tuple[NumpyOrJaxArray, PyTree]]
"""Maps (carry, input, generator) to (actions, next carry). Only a policy has a carry."""


def make_policy_player(policy: Policy, search_bridge: SearchBridge | None) -> Player:
    """Returns a `Player` for `policy`. A tree search policy uses `search_bridge`, if given."""

    def select_actions(
        carry: PyTree, player_input: PlayerInput, generator: RandomGenerator
    ) -> tuple[NDArray, PyTree]:
        time_step, uses_search = (
            player_input.time_step,
            search_bridge and policy.agent.options.requirements.simulator_access == "in_act",
        )
        search_inputs = (
            (
                search_bridge,
                player_input.simulator_states,
                time_step.player,
                player_input.active_mask,
            )
            if uses_search and search_bridge
            else None
        )
        inputs = time_step.observation, time_step.action_mask
        return policy.act_on_batch(
            carry, *inputs, player_input.error_context, search_inputs, player_input.key
        )

    return select_actions


def make_random_player(spec: Spec) -> Player:
    return lambda carry, player_input, generator: (
        sample_random_actions(spec.actions, player_input.time_step.action_mask, generator),
        None,
    )


def _make_uct_player(search_bridge: SearchBridge, rollout_count: int) -> Player:
    """Returns a `Player` that runs UCT with `rollout_count` random rollouts per move."""
    # Imported lazily, so that other runs do not load the search package.
    from plywise.search.uct_search import run_uct

    @jax.jit
    def run_search(
        search_inputs: tuple[PyTree, Array, Array], action_mask: Array, key: KeyData
    ) -> Array:
        return run_uct(
            SimulatorContext(*search_inputs, search_bridge.step),
            action_mask,
            wrap_key(key),
            rollout_count,
        )

    def select_actions(
        carry: None, player_input: PlayerInput, generator: RandomGenerator
    ) -> tuple[Array, None]:
        # A uniform float32 has only 23 random bits.
        time_step, key = player_input.time_step, (generator.random((2,)) * 2**23).astype(np.uint32)
        search_inputs = player_input.simulator_states, time_step.player, player_input.active_mask
        return search_bridge.run_search(
            lambda x: run_search(x, time_step.action_mask, key), *search_inputs
        ), None

    return select_actions


def make_opponent(
    source: OpponentSource,
    env_factory: EnvFactory,
    search_bridge: SearchBridge | None,
    rollout_count: int,
) -> Player:
    """Returns the `Player` for `source`, a name in `BUILTIN_OPPONENTS` or a `Policy`.

    The players for "random" and "rollouts" can also be traced, on a JAX environment.
    """
    spec = env_factory.spec
    if source == "random":
        return make_random_player(spec)
    if source in BUILTIN_OPPONENTS:
        if spec.agents or not (spec.alternating and spec.zero_sum and spec.perfect_information):
            raise UsageError(
                f"opponent {source} supports only alternating, zero-sum games of perfect "
                "information"
            )
        if source == "rollouts":
            assert search_bridge
            return _make_uct_player(search_bridge, rollout_count)
        max_moves = (
            minimax_solver.MAX_MOVES
            if isinstance(env_factory.first_env, CompiledEnvironment)
            else MAX_HOST_SOLVER_MOVES
        )
        solution = minimax_solver.MinimaxSolution(
            env_factory.make_simulator(minimax_solver.BATCH_SIZE), max_moves
        )
        return lambda carry, player_input, generator: (
            sample_legal_indices(
                solution.get_optimal_moves(
                    player_input.time_step, np.asarray(player_input.active_mask)
                ),
                generator,
            ),
            None,
        )
    if not isinstance(source, Policy):
        raise UsageError(f"opponent must be a name, a run directory or a policy, got {source!r}")
    check_spec_compatibility(source.spec, spec, "the opponent")
    return make_policy_player(source, search_bridge)


def load_opponent(run: RunPath) -> Policy:
    if not Path(run).expanduser().exists():
        raise make_unknown_name_error("opponent or run directory", str(run), BUILTIN_OPPONENTS)
    return load(run)
