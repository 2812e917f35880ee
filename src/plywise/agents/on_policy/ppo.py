"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.on_policy.agent import LossTerms, OnPolicyAgent
from plywise.agents.on_policy.options import OnPolicyOptions
from plywise.core.agent import Agent
from plywise.core.options import option, override_default
from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(OnPolicyOptions):
    """Several clipped policy-gradient steps per rollout, for any space."""

    fit_value_bias: bool = override_default(OnPolicyOptions, "fit_value_bias", True)
    entropy_weight: float | Literal["auto"] = override_default(
        OnPolicyOptions, "entropy_weight", "auto"
    )
    epochs: int = option(10, "number of epochs over each rollout", low=1, high=1000)
    batch_size: int = option(
        256, "minibatch size, in steps, rounded to divide a rollout evenly", low=1
    )
    clip_range: float = option(
        0.2, "PPO clipping range (epsilon) of the probability ratio", above=0
    )

    def build(self, spec: Spec) -> Agent:
        agent = OnPolicyAgent(
            self, spec, self.compute_policy_loss, epochs=self.epochs, batch_size=self.batch_size
        )
        return add_curiosity(agent, self, spec)

    def compute_policy_loss(
        self, log_probability: Array, old_log_probability: Array, advantage: Array
    ) -> LossTerms:
        """Returns the clipped surrogate loss and its diagnostics, each [batch]."""
        ratio = jnp.exp(log_probability - old_log_probability)
        clipped_ratio = ratio.clip(1 - self.clip_range, 1 + self.clip_range)
        return {
            "loss/policy": -jnp.minimum(ratio * advantage, clipped_ratio * advantage),
            # An unbiased, non-negative estimator of KL(old policy || new policy).
            "learner/divergence": jax.lax.stop_gradient(
                ratio - 1 - (log_probability - old_log_probability)
            ),
            "learner/clipped_ratios": (ratio != clipped_ratio).astype(jnp.float32),
        }
