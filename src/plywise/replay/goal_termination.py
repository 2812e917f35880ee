"""Infers from real rewards whether goals terminate, for an environment that does not declare it.

Otherwise a relabelled success would be worth up to 1 / (1 - discount) times a real one, and a
policy could learn to stay just outside its goal.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from plywise.core.timestep import Transition

MIN_RELATIVE_GAP = 0.01
"""A terminal reward that exceeds the others by less may be the last of a dense, rising sequence."""
LOWEST_REWARD = float(jnp.finfo(jnp.float32).min)


class RewardMaxima(NamedTuple):
    """The highest rewards so far, including those of overwritten rows."""

    terminal: Float[Array, ""]
    non_terminal: Float[Array, ""]

    @classmethod
    def init(cls) -> Self:
        return cls(jnp.float32(LOWEST_REWARD), jnp.float32(LOWEST_REWARD))

    def add_steps(self, trajectory: Transition, valid_mask: Bool[Array, "time envs"]) -> Self:
        def update_maximum(maximum: Array, mask: Array) -> Array:
            return jnp.where(mask & valid_mask, trajectory.reward, maximum).max().clip(maximum)

        return type(self)(
            update_maximum(self.terminal, trajectory.terminated),
            update_maximum(self.non_terminal, ~trajectory.terminated),
        )

    def compute_threshold(self) -> Float[Array, ""]:
        """Returns the reward above which real steps have always terminated, or else infinity."""
        is_separated = self.non_terminal < self.terminal - MIN_RELATIVE_GAP * abs(self.terminal)
        is_separated &= self.non_terminal > LOWEST_REWARD
        # The midpoint is robust to rounding in recomputed rewards.
        return jnp.where(is_separated, self.terminal / 2 + self.non_terminal / 2, jnp.inf)
