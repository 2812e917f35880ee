"""Options that MADDPG, MATD3, MASAC and MAD3PG share."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from plywise.agents import registry
from plywise.agents.off_policy.options import TDOptions
from plywise.agents.options import LearningOptions, ReplayOptions
from plywise.core.action_codec import ActionCodec
from plywise.core.agent import AgentRequirements, AlgorithmFamily
from plywise.core.errors import OptionError, UnusedOptionError
from plywise.core.multi_agent_codec import MultiAgentCodec
from plywise.core.option_conditions import is_set
from plywise.core.options import OptionGroup, option, override_default, parse_mapping
from plywise.core.spec import Spec
from plywise.core.types import OptionValues
from plywise.maths.losses import ErrorLoss
from plywise.networks.mlp import Activation


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeamOptions(LearningOptions):
    """Options that can be overridden per team or per agent."""

    discount: float = override_default(LearningOptions, "discount", 0.95)
    learning_rate: float = override_default(LearningOptions, "learning_rate", 3e-3)
    max_gradient_norm: float | None = override_default(LearningOptions, "max_gradient_norm", 0.5)
    clipping: Literal["tensor", "global"] = option(
        "tensor",
        "applies max_gradient_norm to each tensor of an agent's network, or to their global norm",
        active_when=is_set("max_gradient_norm", "without a max_gradient_norm"),
    )
    hidden_sizes: tuple[int, ...] = option((64, 64), "hidden layer sizes of each network", low=1)
    activation: Activation = option("relu", "activation function of the hidden layers")
    share_parameters: bool = option(
        False, "shares one actor and one critic among the homogeneous agents of a team"
    )
    reward_scale: float | Literal["auto"] = option(
        "auto", "reward multiplier; auto divides rewards by their root mean square", above=0
    )
    critics: int = option(
        1, "number of critics per agent; TD targets use their minimum Q-value", low=1, high=100
    )
    value_loss: ErrorLoss = option("squared", "loss function of the critics")
    policy_delay: int = option(1, "number of critic updates per actor update", low=1)
    target_rate: float = option(
        0.05, "Polyak coefficient (tau) of the target networks", above=0, high=1
    )
    target_period: int = option(1, "number of updates between target network updates", low=1)
    logit_weight: float = option(
        1e-3, "coefficient of the penalty on the actors' mean squared output", low=0
    )
    gumbel: Literal["straight-through", "soft"] = option(
        "straight-through",
        "Gumbel-softmax input of the critics for discrete actions: one-hot (straight-through) or "
        "soft",
    )
    gumbel_temperature: float = option(1.0, "temperature of the Gumbel-softmax relaxation", above=0)

    def validate_combination(self) -> None:
        if not self.hidden_sizes:
            raise OptionError("hidden_sizes", "hidden_sizes must have at least one layer, got []")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiAgentOptions(TeamOptions):
    family: ClassVar[AlgorithmFamily | None] = "off_policy"
    requirements: ClassVar[AgentRequirements] = AgentRequirements(environment_kind="multi_agent")
    run_defaults: ClassVar[dict[str, object]] = {
        "steps": 500_000,
        "eval_every": 25_000,
        "log_every": 5000,
    }
    continuous_only_options: ClassVar[tuple[str, ...]] = ()
    """Names of the options that apply only to continuous actions."""
    discrete_only_options: ClassVar[tuple[str, ...]] = ("gumbel", "gumbel_temperature")
    """Names of the options that apply only to discrete actions."""

    replay_options = OptionGroup(ReplayOptions)
    teams: dict[str, Any] = option(
        {}, 'overrides of the algorithm or options per team, such as {"adversary": "matd3"}'
    )
    priority_correction_updates: int = option(
        20_000,
        "number of updates over which priority_correction is annealed to 1; 0 keeps it constant",
        low=0,
        active_when=is_set("prioritised"),
    )
    n_step: int = override_default(TDOptions, "n_step", 1)
    batch_size: int = override_default(ReplayOptions, "batch_size", 512)
    warmup_steps: int = override_default(ReplayOptions, "warmup_steps", 2000)
    updates_per_step: float = override_default(ReplayOptions, "updates_per_step", 0.05)
    rollout_steps: int = override_default(ReplayOptions, "rollout_steps", 5)

    def _convert_values(self) -> None:
        object.__setattr__(
            self, "teams", parse_mapping(self.teams, "teams", '{"adversary": "matd3"}')
        )
        super()._convert_values()

    def _get_team_entry(self, name: str) -> dict[str, object]:
        entry = self.teams.get(name, {})
        return entry if isinstance(entry, dict) else {"algorithm": entry}

    def _get_team_overrides(self) -> dict[str, object]:
        """Returns the non-default values of the options that a team can override."""
        items = self.to_dict().items()
        return {
            option_name: value
            for option_name, value in items
            if option_name not in GLOBAL_OPTION_NAMES and value != getattr(type(self), option_name)
        }

    def _resolve_entry(self, entry: OptionValues) -> tuple[MultiAgentOptions, set[str]]:
        """Returns the options for the `teams` entry `entry`, and the inherited option names."""
        overrides = dict(entry)
        options_class = registry.resolve_algorithm_class(
            str(overrides.pop("algorithm", registry.get_algorithm_name(self)))
        )
        if options_class.requirements.environment_kind != "multi_agent":
            raise OptionError(
                "teams",
                "teams: algorithm must be maddpg, matd3, masac or mad3pg, "
                f"got {registry.get_algorithm_name(options_class)}",
            )
        if global_names := GLOBAL_OPTION_NAMES & overrides.keys():
            raise OptionError(
                "teams", f"teams: {min(global_names)} applies to every team; set it outside teams"
            )
        inherited_values = {
            option_name: value
            for option_name, value in self._get_team_overrides().items()
            if option_name in options_class.get_names() and option_name not in overrides
        }
        options, inactive_names = options_class.resolve_values(overrides, inherited_values)
        return options, inherited_values.keys() - inactive_names

    def resolve_agent_options(
        self, codec: MultiAgentCodec
    ) -> tuple[list[MultiAgentOptions], set[tuple[str, str]]]:
        """Returns each agent's options. An agent's `teams` entry overrides that of its team.

        Also returns the (entry name, option name) pairs that affect an agent. The entry name is
        empty for an option outside `teams`.
        """
        agent_options, used_options = [self] * len(codec.names), set()
        for team, agent_indices in codec.teams.items():
            for index in agent_indices:
                entries = {name: self._get_team_entry(name) for name in (team, codec.names[index])}
                agent_options[index], inherited_names = self._resolve_entry(
                    entries[team] | entries[codec.names[index]]
                )
                inactive_names = agent_options[index]._get_inactive_options(codec.actions[index])
                explicit_options = {(name, key) for name, entry in entries.items() for key in entry}
                used_options |= {
                    pair
                    for pair in explicit_options
                    | {("", option_name) for option_name in inherited_names}
                    if pair[1] not in inactive_names
                }
        for name in self.teams:
            codec.get_member_indices(name)
        return agent_options, used_options

    def find_inactive_options(self, spec: Spec | None = None) -> Iterator[UnusedOptionError]:
        """Replaces the conditions on the joint `spec` by those on each agent's actions."""
        yield from super().find_inactive_options()
        if not (spec and spec.agents):
            return
        _, used_options = self.resolve_agent_options(spec.multi_agent_codec)
        explicit_options = [
            (name, key) for name in self.teams for key in self._get_team_entry(name)
        ]
        for name, key in [("", key) for key in self._get_team_overrides()] + explicit_options:
            if (name, key) not in used_options:
                reason = (
                    f"on {name}, which has no actions of the required type"
                    if name
                    else self._get_inactive_reason(key)
                )
                yield UnusedOptionError(key, reason)

    def _get_inactive_options(self, codec: ActionCodec) -> tuple[str, ...]:
        return self.continuous_only_options * (
            not codec.dimensions
        ) + self.discrete_only_options * (not codec.sizes)

    def _get_inactive_reason(self, option_name: str) -> str:
        if self.teams:
            return "on any agent, with these teams and action types"
        action_type = "continuous" if option_name in self.continuous_only_options else "discrete"
        return f"without {action_type} actions"


GLOBAL_OPTION_NAMES = set(MultiAgentOptions.get_names()) - set(TeamOptions.get_names())
"""Options that all teams share: those of the replay buffer and the update schedule."""
