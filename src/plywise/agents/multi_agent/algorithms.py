"""MADDPG, MATD3, MAD3PG and MASAC, each defined by an `UpdateConfig` for `AgentGroup`."""

import dataclasses
from typing import ClassVar, Literal

from plywise.agents.components.action_heads import (
    DeterministicActionHead,
    SquashedGaussianActionHead,
)
from plywise.agents.components.options import EntropyTargetOptions, TargetNoiseOptions
from plywise.agents.components.return_support import ReturnSupport
from plywise.agents.components.temperature import Temperature
from plywise.agents.multi_agent.agent import MultiAgent
from plywise.agents.multi_agent.group_learner import UpdateConfig
from plywise.agents.multi_agent.options import MultiAgentOptions
from plywise.core.action_codec import ActionCodec
from plywise.core.errors import OptionError
from plywise.core.option_conditions import Condition, differs_from
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.spec import Spec
from plywise.maths.losses import ErrorLoss


@dataclasses.dataclass(frozen=True, kw_only=True)
class MADDPG(MultiAgentOptions):
    """Multi-agent DDPG: a deterministic actor and a centralised critic per agent."""

    continuous_only_options: ClassVar[tuple[str, ...]] = ("noise_scale",)

    noise_scale: float = option(
        0.8,
        "standard deviation (sigma) of the exploration noise, with actions scaled to [-1, 1]",
        low=0,
    )
    collect_with_targets: bool = option(False, "collects training data with the target actors")

    def build(self, spec: Spec) -> MultiAgent:
        return MultiAgent(self, spec)

    def make_update_config(self, action_codec: ActionCodec) -> UpdateConfig:
        return UpdateConfig(
            DeterministicActionHead(action_codec.dimensions, noise_scale=self.noise_scale),
            collects_with_targets=self.collect_with_targets,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MATD3(MADDPG):
    """MADDPG with twin critics, target policy smoothing and delayed actor updates."""

    continuous_only_options: ClassVar[tuple[str, ...]] = (
        "noise_scale",
        "target_noise",
        "target_noise_limit",
        "smoothing",
    )

    critics: int = override_default(MADDPG, "critics", 2)
    policy_delay: int = override_default(MADDPG, "policy_delay", 2)
    target_period: int = override_default(MADDPG, "target_period", 2)
    target_rate: float = override_default(MADDPG, "target_rate", 0.1)
    target_noise_options = OptionGroup(TargetNoiseOptions)
    smoothing: Literal["everyone", "own"] = option(
        "everyone",
        "applies target policy smoothing to all agents' actions, or only to the agent's own",
        active_when=differs_from("target_noise", 0),
    )

    def make_update_config(self, action_codec: ActionCodec) -> UpdateConfig:
        update_config = super().make_update_config(action_codec)
        return update_config._replace(
            smoothing=self.target_noise_options, smooths_all_agents=self.smoothing == "everyone"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MAD3PG(MADDPG):
    """MADDPG with distributional (C51) critics."""

    value_loss: ErrorLoss = override_default(
        MADDPG,
        "value_loss",
        "squared",
        Condition(lambda _: False, "on a distributional critic, which uses cross-entropy"),
    )
    value_bins: int = option(
        51, "number of atoms in the critics' return distribution", low=2, high=1001
    )
    value_range: tuple[float, ...] = option(
        (),
        "minimum and maximum of the return distribution's support; if unset, it covers every "
        "discounted sum of the observed rewards",
    )

    def validate_combination(self) -> None:
        super().validate_combination()
        value_range = self.value_range
        if value_range and not (len(value_range) == 2 and value_range[0] < value_range[1]):
            raise OptionError(
                "value_range",
                f"value_range must be [low, high] with low < high, got {list(value_range)}",
            )
        if not value_range and self.discount == 1:
            raise OptionError(
                "discount", "returns have no known bound when discount is 1; set value_range"
            )

    def make_update_config(self, action_codec: ActionCodec) -> UpdateConfig:
        support = ReturnSupport(self.value_bins, self.value_range, self.discount)
        return super().make_update_config(action_codec)._replace(return_support=support)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MASAC(MultiAgentOptions):
    """Multi-agent SAC: stochastic actors, each with its own entropy bonus."""

    continuous_only_options: ClassVar[tuple[str, ...]] = ("entropy_per_dimension",)
    discrete_only_options: ClassVar[tuple[str, ...]] = (
        *MultiAgentOptions.discrete_only_options,
        "entropy_share",
    )

    entropy_options = OptionGroup(EntropyTargetOptions)
    critics: int = override_default(MultiAgentOptions, "critics", 2)
    logit_weight: float = override_default(MultiAgentOptions, "logit_weight", 0.0)
    entropy_share: float = override_default(EntropyTargetOptions, "entropy_share", 0.4)
    actor_follows: Literal["least", "first"] = option(
        "least",
        "Q-value that the actors maximise: the minimum over critics, or the first critic's",
        active_when=differs_from("critics", 1),
    )
    value_network: bool = option(False, "bootstraps TD targets from a separate state-value network")

    def build(self, spec: Spec) -> MultiAgent:
        return MultiAgent(self, spec)

    def make_update_config(self, action_codec: ActionCodec) -> UpdateConfig:
        return UpdateConfig(
            SquashedGaussianActionHead(action_codec.dimensions),
            temperature=Temperature(self.entropy_options, action_codec.dimensions),
            actor_uses_min_q=self.actor_follows == "least",
            has_value_network=self.value_network,
        )
