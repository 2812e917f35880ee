"""Epsilon-greedy action selection with masks, temporally extended (Dabney et al., 2021)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from plywise.agents.value_based.options import EpsilonGreedyOptions
from plywise.core.devices import prevent_fusion
from plywise.maths.distributions import MASKED_LOGIT
from plywise.maths.schedules import MAX_STEPS, Counter, anneal_linearly, is_before

QValues = Float[Array, "actions batch"]
ActionMask = Bool[Array, "actions batch"]


def select_best_actions(scores: QValues, mask: ActionMask) -> Int[Array, " batch"]:
    """Returns the index of the highest of `scores` among the legal actions."""
    return jnp.where(mask, scores, MASKED_LOGIT).argmax(0)


class RepeatState(NamedTuple):
    """The random action that an environment instance is repeating."""

    scores: Float[Array, "envs actions"]
    """A random ranking. The best legal action is taken, so a changing mask is respected."""
    remaining_steps: Float[Array, " envs"]
    """The repetition continues while this is at least 1."""


class EpsilonGreedy:
    """Takes a random legal action in the fraction epsilon of the steps.

    A random action lasts floor((`max_random_repeat` + 1) ** u) steps, for u uniform in [0, 1), so
    every time scale is equally likely.
    """

    def __init__(self, options: EpsilonGreedyOptions, action_count: int, warmup_steps: int = 0):
        self._options, self._action_count = options, action_count
        self._warmup_steps = min(warmup_steps, MAX_STEPS)
        max_repeat = options.max_random_repeat
        self._log_duration_range = math.log(max_repeat + 1)
        # The sum over k of P(duration >= k) = 1 - log(k) / log(max_repeat + 1).
        self._mean_duration = max_repeat - math.lgamma(max_repeat + 1) / self._log_duration_range

    def init_state(self, num_envs: int) -> RepeatState | None:
        if self._options.max_random_repeat == 1:
            return None
        return RepeatState(jnp.zeros((num_envs, self._action_count)), jnp.zeros(num_envs))

    def compute_epsilon(self, steps: Counter) -> Float[Array, ""]:
        """Returns epsilon after `steps` environment steps. It is 1 during the warm-up."""
        options = self._options
        epsilon = anneal_linearly(
            steps - self._warmup_steps,
            options.initial_epsilon,
            options.final_epsilon,
            options.epsilon_steps,
        )
        return jnp.where(is_before(steps, self._warmup_steps), 1.0, epsilon)

    def sample_actions(
        self,
        q_values: QValues,
        mask: ActionMask,
        state: RepeatState | None,
        steps: Counter,
        key: PRNGKeyArray,
    ) -> tuple[Int[Array, " batch"], RepeatState | None]:
        """Returns the index of each exploratory action, and the next `state`."""
        uniforms = jax.random.uniform(key, ((self._action_count + 2) * q_values.shape[1],))
        uniforms = prevent_fusion(uniforms).reshape(-1, q_values.shape[1])
        scores, epsilon = uniforms[2:], self.compute_epsilon(steps)
        # Repetitions start with the probability at which they fill the fraction epsilon.
        is_random = uniforms[0] < epsilon / (epsilon + (1 - epsilon) * self._mean_duration)
        if state is not None:
            duration = jnp.exp(uniforms[1] * self._log_duration_range)
            is_repeating = state.remaining_steps >= 1
            scores = jnp.where(is_repeating[None], state.scores.T, scores)
            remaining_steps = jnp.where(
                is_repeating, state.remaining_steps, jnp.where(is_random, duration, 0.0)
            )
            is_random, state = is_random | is_repeating, RepeatState(scores.T, remaining_steps - 1)
        return select_best_actions(jnp.where(is_random[None], scores, q_values), mask), state
