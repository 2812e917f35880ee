"""Trust region policy optimisation (Schulman et al., 2015)."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.on_policy.agent import LossTerms, OnPolicyAgent
from plywise.agents.on_policy.options import OnPolicyOptions
from plywise.core.agent import Agent
from plywise.core.options import option
from plywise.core.spec import Spec
from plywise.maths.trust_region import TrustRegionOutput, take_trust_region_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRPO(OnPolicyOptions):
    """One KL-constrained natural-gradient step per rollout, for any space."""

    kl_limit: float = option(
        0.01, "maximum KL divergence (delta) of one policy update, in nats", above=0
    )
    conjugate_steps: int = option(
        10, "conjugate gradient iterations for the natural gradient", low=1
    )
    damping: float = option(0.1, "damping added to the diagonal of the Fisher matrix", low=0)
    backtracks: int = option(
        10, "maximum number of line search steps; if all fail, the policy is unchanged", low=1
    )
    backtrack_rate: float = option(
        0.8, "factor by which each line search step shrinks the step size", above=0, high=1
    )
    epochs: int = option(10, "number of critic epochs over each rollout", low=1, high=1000)
    batch_size: int = option(
        256, "minibatch size of the critic, in steps, rounded to divide a rollout evenly", low=1
    )

    def build(self, spec: Spec) -> Agent:
        def step_actor(
            compute_loss: Callable,
            compute_divergence: Callable,
            parameters: Array,
            step_scale: Array,
        ) -> TrustRegionOutput:
            """Applies `step_scale` to `kl_limit`, as the step ignores the advantage scale."""
            return take_trust_region_step(
                compute_loss,
                compute_divergence,
                parameters,
                kl_limit=self.kl_limit * step_scale,
                damping=self.damping,
                conjugate_steps=self.conjugate_steps,
                backtracks=self.backtracks,
                backtrack_rate=self.backtrack_rate,
            )

        agent = OnPolicyAgent(
            self,
            spec,
            compute_policy_loss,
            epochs=self.epochs,
            batch_size=self.batch_size,
            actor_step=step_actor,
        )
        return add_curiosity(agent, self, spec)


def compute_policy_loss(
    log_probability: Array, old_log_probability: Array, advantage: Array
) -> LossTerms:
    return {"loss/policy": -advantage * jnp.exp(log_probability - old_log_probability)}
