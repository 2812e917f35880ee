"""FlashSAC: SAC with batch normalisation, categorical critics and weights of fixed norm."""

import dataclasses
from typing import ClassVar

from plywise.agents.components.action_heads import (
    RepeatedNoiseActionHead,
    require_continuous_actions,
)
from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.components.options import EntropyTargetOptions
from plywise.agents.components.temperature import Temperature
from plywise.agents.off_policy.flash_sac_agent import FlashSACAgent
from plywise.agents.off_policy.options import OffPolicyOptions
from plywise.agents.options import ReplayOptions
from plywise.core.agent import Agent
from plywise.core.errors import OptionError
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlashSAC(OffPolicyOptions, fixed={"value_loss": "squared"}):
    """Fast, stable SAC with batch normalisation and categorical critics, for continuous actions."""

    gpu_defaults: ClassVar[dict[str, object]] = {
        "hidden_sizes": (256,),
        "actor_width_fraction": 0.5,
        "residual_blocks": 2,
        "atoms": 101,
        "batch_size": 512,
        "learning_rate": 3e-4,
        "temperature_learning_rate": 3e-4,
        "target_rate": 0.01,
    }
    """The published sizes, with the rates that suit them."""

    entropy_options = OptionGroup(EntropyTargetOptions, exclude=["entropy_share"])
    actor_width_fraction: float = option(
        1.0, "width of the actor's hidden layers, as a fraction of hidden_sizes", above=0, high=16
    )
    residual_blocks: int = option(
        0, "number of residual blocks after the last hidden layer of each network", low=0, high=100
    )
    atoms: int = option(
        51, "number of atoms of each critic's return distribution", low=2, high=1001
    )
    project_weights: bool = option(
        True, "projects each unit's weights to norm 1 after every optimiser step"
    )
    average_actor: bool = option(
        True, "selects greedy actions with a moving average of the actor's parameters"
    )
    max_noise_steps: int = option(
        16,
        "exploration repeats its noise for k steps, with probability proportional to 1 / k^2 up "
        "to this k; 1 gives independent noise",
        low=1,
        high=1000,
    )

    hidden_sizes: tuple[int, ...] = override_default(OffPolicyOptions, "hidden_sizes", (128, 128))
    policy_delay: int = override_default(OffPolicyOptions, "policy_delay", 2)
    n_step: int = override_default(OffPolicyOptions, "n_step", 2)
    learning_rate: float = override_default(OffPolicyOptions, "learning_rate", 2e-3)
    target_rate: float = override_default(OffPolicyOptions, "target_rate", 0.03)
    recency_steps: int = override_default(OffPolicyOptions, "recency_steps", 80_000)
    batch_size: int = override_default(ReplayOptions, "batch_size", 128)
    updates_per_step: float = override_default(ReplayOptions, "updates_per_step", 0.25)
    rollout_steps: int = override_default(ReplayOptions, "rollout_steps", 16)
    warmup_steps: int = override_default(ReplayOptions, "warmup_steps", 10_000)
    entropy_per_dimension: float = override_default(
        EntropyTargetOptions, "entropy_per_dimension", -0.478
    )
    initial_temperature: float = override_default(EntropyTargetOptions, "initial_temperature", 0.01)
    temperature_learning_rate: float = override_default(
        EntropyTargetOptions, "temperature_learning_rate", 2e-3
    )

    def validate_combination(self) -> None:
        if self.batch_size < 2:
            raise OptionError(
                "batch_size",
                f"batch normalisation requires batch_size >= 2, got {self.batch_size}",
            )
        if self.residual_blocks and not self.hidden_sizes:
            raise OptionError(
                "residual_blocks",
                f"residual_blocks={self.residual_blocks} requires hidden_sizes, whose last entry "
                "is the width of the blocks",
            )

    def build(self, spec: Spec) -> Agent:
        require_continuous_actions(spec, "FlashSAC")
        dimensions = spec.actions.dimensions
        action_head = RepeatedNoiseActionHead(
            dimensions, self.action_gradient_limit, max_steps=self.max_noise_steps
        )
        agent = FlashSACAgent(
            self, spec, action_head, Temperature(self.entropy_options, dimensions)
        )
        return add_curiosity(agent, self, spec)
