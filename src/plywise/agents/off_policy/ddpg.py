"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

import dataclasses
from typing import Literal

from plywise.agents.components.action_heads import (
    DeterministicActionHead,
    require_continuous_actions,
)
from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.components.options import TargetNoiseOptions
from plywise.agents.off_policy.agent import OffPolicyAgent
from plywise.agents.off_policy.options import OffPolicyOptions
from plywise.core.agent import Agent
from plywise.core.option_conditions import has_value
from plywise.core.options import option, override_default
from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeterministicOptions(OffPolicyOptions):
    noise: Literal["gaussian", "ou"] = option(
        "gaussian", "exploration noise: independent Gaussian, or Ornstein-Uhlenbeck"
    )
    noise_scale: float = option(
        0.2,
        "standard deviation (sigma) of the exploration noise, with actions scaled to [-1, 1]",
        low=0,
    )
    noise_damping: float = option(
        0.15,
        "mean reversion rate (theta) of the Ornstein-Uhlenbeck noise, per step",
        above=0,
        high=1,
        active_when=has_value("noise", "ou"),
    )

    def make_agent(self, spec: Spec, smoothing: TargetNoiseOptions | None = None) -> Agent:
        require_continuous_actions(spec, type(self).__name__)
        action_head = DeterministicActionHead(
            spec.actions.dimensions,
            self.action_gradient_limit,
            noise_scale=self.noise_scale,
            noise_damping=self.noise_damping if self.noise == "ou" else 1.0,
            smoothing=smoothing,
        )
        return add_curiosity(OffPolicyAgent(self, spec, action_head, temperature=None), self, spec)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDPG(DeterministicOptions):
    """Deterministic policy gradient with one critic, for bounded continuous actions."""

    critics: int = override_default(OffPolicyOptions, "critics", 1)

    def build(self, spec: Spec) -> Agent:
        return self.make_agent(spec)
