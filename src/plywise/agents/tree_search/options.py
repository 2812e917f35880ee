"""Options of MuZero and AlphaZero."""

import dataclasses
import itertools
import math
from typing import ClassVar, Literal

from plywise.agents.options import EncoderOptions, LearningOptions, ReplayOptions
from plywise.agents.tree_search.value_scaling import ValueScalingOptions
from plywise.core.agent import AlgorithmFamily
from plywise.core.errors import OptionError, UnsupportedGameError, UsageError
from plywise.core.option_conditions import Condition, differs_from, has_value, is_set
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.spec import Spec
from plywise.maths.schedules import MAX_STEPS
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.resnet import ResNetConfig

HeadType = Literal["auto", "categorical", "squared"]


_USES_RESNET = Condition(
    lambda x, spec: x.network is None and x.encoder_options.has_images(spec),
    "unless the built-in encoder receives an image",
    needs_spec=True,
)
_SAMPLES_ACTIONS = Condition(
    lambda _, spec: not spec.actions.is_index, "with a Discrete action space", needs_spec=True
)
_MAY_BIN_VALUES = differs_from("value_loss", "squared", "with a squared value_loss")
_MAY_BIN_REWARDS = differs_from("reward_loss", "squared", "with a squared reward_loss")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfPlayOptions(LearningOptions):
    family: ClassVar[AlgorithmFamily | None] = "self_play"

    encoder_options = OptionGroup(EncoderOptions)
    replay_options = OptionGroup(ReplayOptions)
    scaling_options = OptionGroup(ValueScalingOptions)
    search: Literal["gumbel", "puct"] = option("gumbel", "tree search algorithm")
    simulations: int = option(
        16, "number of simulations (node expansions) per search", low=1, high=10_000
    )
    candidates: int = option(
        16,
        "number of root actions that Gumbel search compares",
        low=1,
        active_when=has_value("search", "gumbel"),
    )
    value_gap: float | None = option(
        None,
        "difference in scaled value that adds about 5 to a logit in Gumbel search; if unset, each "
        "node's value range",
        above=0,
        active_when=has_value("search", "gumbel"),
    )
    noise_fraction: float = option(
        0.25,
        "fraction (epsilon) of Dirichlet noise in the root prior of pUCT search",
        low=0,
        high=1,
        active_when=has_value("search", "puct"),
    )
    noise_concentration: float = option(
        0.3,
        "concentration (alpha) of the Dirichlet root noise of pUCT search",
        above=0,
        active_when=has_value("search", "puct"),
    )
    temperatures: tuple[float, ...] = option(
        (1.0,), "action selection temperature in each stage of training; 0 is greedy", low=0
    )
    temperature_steps: tuple[int, ...] = option(
        (),
        "environment steps at which the second and subsequent temperatures start",
        low=1,
        high=2**31 - 1,
    )
    greedy_after: int | None = option(
        None,
        "number of steps in an episode after which the temperature is 0",
        low=0,
        high=2**31 - 1,
    )
    random_actions: float | Literal["auto"] = option(
        "auto",
        "probability (epsilon) of a random action; auto is 0.1, and up to 0.25 if transitions are "
        "stochastic",
        low=0,
        high=1,
    )

    discount: float = override_default(LearningOptions, "discount", 0.997)
    td_steps: int = option(10, "number of rewards (n) in the n-step value target", low=1, high=1000)
    bootstrap: Literal["network", "search"] = option(
        "network",
        "bootstrap value: from the current network, or the search value stored during collection",
    )
    cut_at_random_moves: bool = option(
        False,
        "truncates a value target at a random action, and bootstraps from that state's search "
        "value",
        active_when=is_set("random_actions", "without random_actions"),
    )
    value_loss: HeadType = option(
        "auto", "value head; auto is squared, or categorical if value_bins or value_limit is set"
    )
    value_bins: int = option(
        31,
        "number of bins in the categorical value support",
        low=2,
        high=10_001,
        active_when=_MAY_BIN_VALUES,
    )
    value_limit: float | Literal["auto"] = option(
        "auto",
        "largest scaled value on the categorical support; auto covers every discounted return",
        above=0,
        active_when=_MAY_BIN_VALUES,
    )
    policy_smoothing: float = option(
        0.05,
        "weight of the uniform distribution over legal actions in each policy target",
        low=0,
        high=1,
    )
    value_weight: float = option(1.0, "coefficient of the value loss", low=0)
    l2: float = option(
        1e-4, "L2 regularisation coefficient, applied to half the sum of squared parameters", low=0
    )

    hidden_sizes: tuple[int, ...] = option(
        (64,), "hidden layer sizes of each network", low=1, high=MAX_STEPS
    )
    latent_size: int = option(32, "size of the latent state", low=2, high=MAX_STEPS)
    channels: int = option(
        16,
        "number of channels in the residual network for images",
        low=1,
        high=MAX_STEPS,
        active_when=_USES_RESNET,
    )
    blocks: int = option(
        1,
        "number of blocks in the residual network for images",
        low=0,
        high=100,
        active_when=_USES_RESNET,
    )
    patterns: int = option(
        0,
        "number of 4 x 4 pattern filters at the input of the residual network",
        low=0,
        high=MAX_STEPS,
        active_when=_USES_RESNET,
    )
    learning_rate: float = override_default(LearningOptions, "learning_rate", 3e-3)
    max_gradient_norm: float | None = override_default(LearningOptions, "max_gradient_norm", 5.0)
    batch_size: int = override_default(ReplayOptions, "batch_size", 128)
    replay_size: int | Literal["auto"] = override_default(ReplayOptions, "replay_size", 100_000)
    warmup_steps: int = override_default(ReplayOptions, "warmup_steps", 500)
    updates_per_step: float = override_default(ReplayOptions, "updates_per_step", 0.5)

    def validate_combination(self) -> None:
        if len(self.temperatures) != len(self.temperature_steps) + 1:
            raise OptionError(
                "temperature_steps",
                "temperature_steps must contain one step for each temperature after the first, "
                f"got {list(self.temperature_steps)} for temperatures {list(self.temperatures)}",
            )
        if any(step >= next_step for step, next_step in itertools.pairwise(self.temperature_steps)):
            raise OptionError(
                "temperature_steps",
                f"temperature_steps must increase, got {list(self.temperature_steps)}",
            )

    def is_categorical(self, head: Literal["value", "reward"]) -> bool:
        """Resolves `value_loss` or `reward_loss`."""
        if (loss := getattr(self, f"{head}_loss")) != "auto":
            return loss == "categorical"
        option_names = f"{head}_bins", f"{head}_limit"
        return any(getattr(self, name) != getattr(type(self), name) for name in option_names)

    def make_encoder(self, spec: Spec) -> ObservationEncoder:
        """Returns the observation encoder, after validating `spec` for tree search.

        Raises `UnsupportedGameError` if the game violates the search's assumptions, such as
        alternating turns and perfect information, because results would be silently wrong.
        """
        # Checked here and not on construction, because a category preset may set these options.
        if self.discount == 1 and self.is_categorical("value") and self.value_limit == "auto":
            raise UsageError(
                "returns have no known bound when discount is 1; set value_limit to the largest "
                "scaled return, or value_loss to squared"
            )
        violations = {
            f"has {spec.players} players": spec.players > 2,
            "has turns that do not alternate": not spec.alternating,
            "has hidden information or stochastic transitions": not spec.perfect_information,
            "is not zero-sum": not spec.zero_sum,
        }
        if reasons := [reason for reason, is_violated in violations.items() if is_violated]:
            raise UnsupportedGameError(type(self).__name__, " and ".join(reasons))
        resnet = ResNetConfig(self.channels, self.blocks, self.patterns)
        return self.encoder_options.build_encoder(
            spec, normalise=True, memory_size=0, scale_flags=True, resnet=resnet
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MuZeroOptions(SelfPlayOptions):
    unroll_steps: int = option(
        5, "number of model steps (K) unrolled from each sampled state", low=1, high=100
    )
    reward_loss: HeadType = option(
        "auto", "reward head; auto is squared, or categorical if reward_bins or reward_limit is set"
    )
    reward_bins: int = option(
        5,
        "number of bins in the categorical reward support",
        low=2,
        high=10_001,
        active_when=_MAY_BIN_REWARDS,
    )
    reward_limit: float = option(
        1.0,
        "largest scaled reward on the categorical support",
        above=0,
        active_when=_MAY_BIN_REWARDS,
    )
    reward_weight: float = option(1.0, "coefficient of the reward loss", above=0)
    observation_weight: float = option(
        2.0,
        "coefficient of the observation reconstruction loss; 0 matches the MuZero paper",
        low=0,
        active_when=Condition(
            lambda x, spec: x.can_reconstruct_observations(spec),
            "on an observation that contains only large images",
            needs_spec=True,
        ),
    )
    consistency_weight: float = option(
        2.0, "coefficient of the consistency loss between unrolled and encoded latent states", low=0
    )
    adaptive_horizon: bool = option(
        True,
        "shortens the search depth and td_steps where the next observation is unpredictable",
        previous_default=False,
    )
    reanalyse: float = option(
        0.25,
        "fraction of each minibatch that is searched again to refresh its stored targets",
        low=0,
        high=1,
    )
    prioritised: bool = override_default(ReplayOptions, "prioritised", True)
    # A lower value would bias the mean of stochastic rewards towards their rare values.
    priority_correction: float = override_default(ReplayOptions, "priority_correction", 1.0)
    learning_rate_half_life: int = override_default(
        LearningOptions, "learning_rate_half_life", 4000
    )
    samples: int = option(
        8,
        "number of actions sampled at each node, unless the action space is Discrete",
        low=2,
        high=1000,
        active_when=_SAMPLES_ACTIONS,
    )
    entropy_weight: float = option(
        0.02,
        "entropy bonus coefficient of the policy, unless the action space is Discrete",
        low=0,
        active_when=_SAMPLES_ACTIONS,
    )

    def can_reconstruct_observations(self, spec: Spec) -> bool:
        if self.encoder_options.network is None:
            return self.make_encoder(spec).raw_size > 0
        return not all(field.in_bytes for field in spec.observations.fields)

    @property
    def reanalyse_count(self) -> int:
        """Number of states reanalysed per minibatch."""
        return math.ceil(self.reanalyse * self.batch_size)
