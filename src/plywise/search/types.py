"""The inputs and outputs of tree search. Every field has a leading batch axis."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree


class Root(NamedTuple):
    """The root states of a batch of searches."""

    logits: Float[Array, "batch actions"]
    value: Float[Array, " batch"]
    """The value estimate for the player to move."""
    state: PyTree
    """The search only stores this pytree and passes it to the step function."""
    action_mask: Bool[Array, "batch actions"] | None = None
    """True means legal."""


class Step(NamedTuple):
    """The result of one action."""

    logits: Float[Array, "batch actions"]
    value: Float[Array, " batch"]
    """The value estimate for the player to move next."""
    reward: Float[Array, " batch"]
    """The reward of the player who moved."""
    discount: Float[Array, " batch"]
    """Zero when the episode ends, and negative when the turn passes to an opponent."""
    state: PyTree
    action_mask: Bool[Array, "batch actions"] | None = None


class Found(NamedTuple):
    """The search output for each root."""

    action: Int[Array, " batch"]
    visits: Int[Array, "batch actions"]
    policy: Float[Array, "batch actions"]
    """The improved policy, which is the target for a policy network."""
    value: Float[Array, " batch"]
    """The mean of the root's value estimate and the returns of all simulations."""
    action_values: Float[Array, "batch actions"]
    """Reward plus discounted value of each visited action; zero for the others."""


StepFunction = Callable[[PyTree, Int[Array, " batch"], PRNGKeyArray], Step]
