"""Soft actor-critic (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

import dataclasses

from plywise.agents.components.action_heads import (
    ActionHead,
    CategoricalActionHead,
    SquashedGaussianActionHead,
    require_continuous_actions,
)
from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.components.options import EntropyTargetOptions
from plywise.agents.components.temperature import Temperature
from plywise.agents.off_policy.agent import OffPolicyAgent
from plywise.agents.off_policy.options import OffPolicyOptions
from plywise.agents.options import ReplayOptions
from plywise.core.agent import Agent
from plywise.core.options import OptionGroup, override_default
from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(OffPolicyOptions):
    """Off-policy maximum-entropy actor-critic, for bounded continuous or discrete actions."""

    entropy_options = OptionGroup(EntropyTargetOptions)
    initial_temperature: float = override_default(EntropyTargetOptions, "initial_temperature", 0.1)
    hidden_sizes: tuple[int, ...] = override_default(OffPolicyOptions, "hidden_sizes", (128, 128))
    batch_size: int = override_default(ReplayOptions, "batch_size", 128)
    n_step: int = override_default(OffPolicyOptions, "n_step", 3)

    def build(self, spec: Spec) -> Agent:
        agent = OffPolicyAgent(self, spec, *self.make_head_and_temperature(spec))
        return add_curiosity(agent, self, spec)

    def make_head_and_temperature(self, spec: Spec) -> tuple[ActionHead, Temperature]:
        action_head: ActionHead
        if spec.actions.dimensions:
            require_continuous_actions(spec, "SAC")
            action_head = SquashedGaussianActionHead(
                spec.actions.dimensions, self.action_gradient_limit
            )
        else:
            action_head = CategoricalActionHead(spec)
        return action_head, Temperature(self.entropy_options, spec.actions.dimensions)
