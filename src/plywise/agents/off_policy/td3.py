"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

import dataclasses

from plywise.agents.components.options import TargetNoiseOptions
from plywise.agents.off_policy.ddpg import DeterministicOptions
from plywise.core.agent import Agent
from plywise.core.options import OptionGroup, override_default
from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3(DeterministicOptions):
    """DDPG with twin critics, target policy smoothing and delayed actor updates."""

    policy_delay: int = override_default(DeterministicOptions, "policy_delay", 2)
    target_period: int = override_default(DeterministicOptions, "target_period", 2)
    target_noise_options = OptionGroup(TargetNoiseOptions)

    def build(self, spec: Spec) -> Agent:
        return self.make_agent(spec, self.target_noise_options)
