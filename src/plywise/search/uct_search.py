"""Tree search over the true simulator: a step function adapter, and UCT with random rollouts."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from plywise.core.agent import SimulatorContext
from plywise.core.timestep import TimeStep
from plywise.search import reductions, simulation, tree
from plywise.search.types import Root, Step, StepFunction

MAX_ROLLOUT_STEPS = 500
"""A rollout that reaches this length is scored as a draw."""


class SimulatorNodeState(NamedTuple):
    """The state that a search tree stores for each node."""

    state: PyTree
    player: Int[Array, " batch"]
    active_mask: Bool[Array, " batch"]
    absorbing_value: Float[Array, " batch"]
    """The value where `active_mask` is false: 0 after termination, an estimate after truncation."""

    @classmethod
    def from_context(cls, context: SimulatorContext) -> Self:
        return cls(
            context.state,
            context.player,
            context.active_mask,
            jnp.zeros(len(context.active_mask)),
        )


EvaluateFunction = Callable[[SimulatorNodeState, TimeStep, PRNGKeyArray], tuple[Array, Array]]
"""Returns the prior logits and the value estimates of new nodes."""


def _get_player_reward(player: Int[Array, " batch"], time_step: TimeStep) -> Float[Array, " batch"]:
    return jnp.take_along_axis(time_step.rewards, player[:, None], axis=1, mode="clip")[:, 0]


def make_simulator_step(
    context: SimulatorContext,
    evaluate_nodes: EvaluateFunction,
    discount: float,
    scale: Array | float = 1.0,
    shift_rewards: Callable[[Array, Array], Array] | None = None,
) -> StepFunction:
    """Returns a search step function that calls the simulator and then `evaluate_nodes`.

    `shift_rewards(rewards, terminated)` is applied before the multiplier `scale`.
    """

    def step(node_state: SimulatorNodeState, action: Array, key: PRNGKeyArray) -> Step:
        state, next_time_step = context.step(
            node_state.state, action, node_state.active_mask, retain_state=True
        )
        active_mask = node_state.active_mask & ~(
            next_time_step.terminated | next_time_step.truncated
        )
        child_state = SimulatorNodeState(
            state, next_time_step.player, active_mask, node_state.absorbing_value
        )
        logits, value = evaluate_nodes(child_state, next_time_step, key)
        value = jnp.where(node_state.active_mask & ~next_time_step.terminated, value, 0.0)
        reward = _get_player_reward(node_state.player, next_time_step)
        if shift_rewards:
            reward = shift_rewards(reward, next_time_step.terminated)
        # After an episode ends, every action has `absorbing_value` as its reward, so further visits
        # do not change the node's value.
        return Step(
            logits=jnp.where(active_mask[:, None], logits, 0.0),
            value=value,
            reward=jnp.where(node_state.active_mask, scale * reward, node_state.absorbing_value),
            discount=jnp.where(node_state.active_mask, discount, 0.0),
            state=child_state._replace(absorbing_value=value),
            action_mask=next_time_step.action_mask | ~active_mask[:, None],
        )

    return step


def _run_random_rollout(
    context: SimulatorContext,
    start_state: SimulatorNodeState,
    action_mask: Array,
    key: PRNGKeyArray,
) -> Array:
    """Returns the undiscounted return of uniformly random play, for the player to move."""

    def take_random_step(carry: tuple) -> tuple:
        step_count, state, action_mask, active_mask, total_reward = carry
        uniform_samples = jax.random.uniform(jax.random.fold_in(key, step_count), action_mask.shape)
        action = jnp.where(action_mask, uniform_samples, -1).argmax(-1)
        state, next_time_step = context.step(state, action, active_mask, retain_state=False)
        total_reward += jnp.where(
            active_mask, _get_player_reward(start_state.player, next_time_step), 0
        )
        active_mask &= ~(next_time_step.terminated | next_time_step.truncated)
        return step_count + 1, state, next_time_step.action_mask, active_mask, total_reward

    initial_carry = (
        0,
        start_state.state,
        action_mask,
        start_state.active_mask,
        jnp.zeros(len(action_mask)),
    )
    return jax.lax.while_loop(
        lambda carry: carry[3].any() & (carry[0] < MAX_ROLLOUT_STEPS),
        take_random_step,
        initial_carry,
    )[4]


def _compute_ucb1_scores(node: tree.NodeStatistics) -> tree.Scores:
    """Returns UCB1 scores. Unvisited actions rank first, ordered by their random priors."""
    bonus = jnp.sqrt(2 * jnp.log(node.total_visits) / jnp.maximum(node.visits, 1))
    return jnp.where(node.visits > 0, node.q + bonus, 1e30 * (1 + node.prior))


def run_uct(
    context: SimulatorContext,
    action_mask: Bool[Array, "batch actions"],
    key: PRNGKeyArray,
    rollout_count: int,
) -> Int[Array, " batch"]:
    """Returns the most visited action of UCT (Kocsis and Szepesvari, 2006).

    It runs `rollout_count` simulations, and assumes two players who alternate.
    """

    def evaluate_nodes(
        node_state: SimulatorNodeState, time_step: TimeStep, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        logits_key, rollout_key = jax.random.split(key)
        random_logits = jax.random.uniform(logits_key, action_mask.shape)
        return random_logits, _run_random_rollout(
            context, node_state, time_step.action_mask, rollout_key
        )

    root_key, search_key = jax.random.split(key)
    random_logits = jax.random.uniform(root_key, action_mask.shape)
    root = Root(
        random_logits,
        jnp.zeros(len(action_mask)),
        SimulatorNodeState.from_context(context),
        action_mask,
    )
    simulation.check_search_inputs(root, rollout_count)
    step, prior = make_simulator_step(context, evaluate_nodes, -1.0), tree.compute_prior(root)
    node = simulation.run_simulations(
        root, prior, step, search_key, rollout_count, _compute_ucb1_scores
    )
    is_most_visited = node.visits == reductions.compute_max(node.visits, 1)
    return tree.select_best_action(jnp.where(is_most_visited, node.q, -jnp.inf), node)
