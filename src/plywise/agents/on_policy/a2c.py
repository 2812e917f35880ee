"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

import dataclasses

from jaxtyping import Array

from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.on_policy.agent import LossTerms, OnPolicyAgent
from plywise.agents.on_policy.options import OnPolicyOptions
from plywise.core.agent import Agent
from plywise.core.options import override_default
from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class A2C(OnPolicyOptions):
    """One policy-gradient step per short rollout, for any observation and action space."""

    rollout_steps: int = override_default(OnPolicyOptions, "rollout_steps", 8)
    sequence_length: int = override_default(OnPolicyOptions, "sequence_length", 8)

    def build(self, spec: Spec) -> Agent:
        agent = OnPolicyAgent(self, spec, compute_policy_loss)
        return add_curiosity(agent, self, spec)


def compute_policy_loss(
    log_probability: Array, old_log_probability: Array, advantage: Array
) -> LossTerms:
    return {"loss/policy": -advantage * log_probability}
