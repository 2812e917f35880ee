"""A policy step as a pure function of one example, with the recurrent state as one vector.

The step is traced for a batch of one, as in `Policy.act`, so no example can affect another.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Bool, Float, PyTree

from plywise.agents import registry
from plywise.core.agent import unwrap_agent
from plywise.core.agent_protocols import SupportsExportPrograms, SupportsMissingObservations
from plywise.core.prng import DUMMY_KEY, KeyData, wrap_key
from plywise.core.pytree import PackedLayout
from plywise.inference.policy import Policy


class PolicyStepOutput(NamedTuple):
    action: Array
    state: Float[Array, " size"]
    is_finite: Bool[Array, ""]
    """False if the networks output a NaN or an infinity, which a discrete action would hide."""


def get_shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


class StatelessPolicy:
    def __init__(self, policy: Policy, deterministic: bool = True):
        self.deterministic = deterministic
        self.agent, self.spec = unwrap_agent(policy.agent), policy.spec
        self.weight_shapes = get_shapes(policy.weights)
        self.algorithm = registry.get_algorithm_name(self.agent.options)
        self.uses_search = isinstance(self.agent, SupportsExportPrograms)
        """Whether the policy searches. In a search, a rounding error can change the action."""
        self.accepts_missing_observations = isinstance(self.agent, SupportsMissingObservations)
        """Whether the agent has its own handling of a missing observation."""
        carry, self._carry_treedef = jax.tree.flatten(
            jax.eval_shape(lambda: self.agent.init_carry(1))
        )
        self._is_carry_used = self._find_used_carry(carry)
        self._state_layout = PackedLayout(
            list(itertools.compress(carry, self._is_carry_used)), batch_ndim=1
        )
        self.state_size = self._state_layout.width
        """The length of the state vector, which is zeros at the start of an episode."""

    def _act(
        self,
        weights: PyTree,
        carry_leaves: list[Array],
        observation: Array,
        action_mask: Array,
        is_missing: Array,
        key: KeyData,
    ) -> tuple[Array, Array, list[Array]]:
        carry = jax.tree.unflatten(self._carry_treedef, carry_leaves)
        if isinstance(self.agent, SupportsMissingObservations):
            carry = self.agent.mark_missing_observations(carry, is_missing[None])
        action, carry, extras = self.agent.act(
            weights,
            carry,
            observation[None],
            action_mask[None],
            wrap_key(key),
            explore=not self.deterministic,
        )
        # Checking an on-policy agent's other extras would keep its critic in the program.
        checked_outputs = jax.tree.leaves((action, getattr(extras, "log_probability", extras)))
        return (
            action[0],
            is_all_true([jnp.isfinite(x) for x in checked_outputs]),
            jax.tree.leaves(carry),
        )

    def _find_used_carry(self, carry: list[jax.ShapeDtypeStruct]) -> list[bool]:
        """Returns which leaves of `carry` an action depends on, at this or any later step.

        Only a critic or disabled exploration reads the other leaves, so clients do not pass them.
        """
        if not carry:
            return []
        codec = self.spec.observations
        observation = jax.ShapeDtypeStruct((codec.width,), codec.dtype)
        make_jaxpr = jax.make_jaxpr(
            lambda carry, weights, *arguments: self._act(weights, carry, *arguments)
        )
        action_mask = self.spec.actions.all_legal_mask
        jaxpr = make_jaxpr(
            carry, self.weight_shapes, observation, action_mask, jnp.bool_(False), DUMMY_KEY
        ).jaxpr
        is_used = [False] * len(carry)
        while (
            next_is_used := dce_jaxpr(jaxpr, [True, True, *is_used])[1][: len(carry)]
        ) != is_used:
            is_used = next_is_used
        return [
            is_leaf_used and leaf.size > 0
            for is_leaf_used, leaf in zip(is_used, carry, strict=True)
        ]

    def step(
        self,
        weights: PyTree,
        observation: Array,
        action_mask: Array,
        state: Array,
        is_missing: Array,
        key: KeyData = DUMMY_KEY,
    ) -> PolicyStepOutput:
        """Acts on an encoded observation and mask. `key` is raw key data, used for sampling."""
        state_leaves = iter(self._state_layout.unpack_tree(state[None]))
        initial_leaves = zip(
            jax.tree.leaves(self.agent.init_carry(1)), self._is_carry_used, strict=True
        )
        carry = [next(state_leaves) if is_used else leaf for leaf, is_used in initial_leaves]
        action, is_finite, carry = self._act(
            weights, carry, observation, action_mask, is_missing, key
        )
        if self.state_size:
            state = self._state_layout.pack_tree(
                list(itertools.compress(carry, self._is_carry_used))
            )[0]
        return PolicyStepOutput(action, state, is_finite & jnp.isfinite(state).all())


def is_all_true(flags: list[Array]) -> Bool[Array, ""]:
    return jnp.concatenate([flag.ravel() for flag in flags]).all()
