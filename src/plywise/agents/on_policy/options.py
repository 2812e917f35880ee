"""Options that the agents without a replay buffer share."""

import dataclasses
from typing import ClassVar, Literal

from plywise.agents.components.options import EntropyTargetOptions, ModelFreeOptions
from plywise.core.agent import AgentRequirements, AlgorithmFamily
from plywise.core.errors import OptionError, UsageError
from plywise.core.option_conditions import (
    HAS_CONTINUOUS_ACTIONS,
    Condition,
    differs_from,
    has_value,
)
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.spec import Spec
from plywise.maths.losses import ErrorLoss

AUTO_ENTROPY_WEIGHT = 0.03
"""Applies to discrete actions, whose entropy is bounded. A Gaussian's would grow without limit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutOptions(ModelFreeOptions):
    """Options of an agent that learns from each rollout once, with no replay buffer."""

    family: ClassVar[AlgorithmFamily | None] = "on_policy"

    rollout_steps: int = option(128, "steps per environment instance between update phases", low=1)

    def validate_combination(self) -> None:
        if self.rollout_steps % self.sequence_steps:
            raise OptionError(
                "rollout_steps",
                f"rollout_steps must be a multiple of sequence_length, {self.sequence_length}; "
                f"got {self.rollout_steps}",
            )

    @property
    def sequence_steps(self) -> int:
        """Number of consecutive steps per sequence in a minibatch."""
        return self.sequence_length if self.recurrent else 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyOptions(RolloutOptions):
    requirements: ClassVar[AgentRequirements] = AgentRequirements(supports_privileged_keys=True)
    run_defaults: ClassVar[dict[str, object]] = {
        "steps": 1_000_000,
        "eval_every": 50_000,
        "log_every": 10_000,
    }

    entropy_options = OptionGroup(EntropyTargetOptions, active_when=has_value("entropy", "target"))
    max_gradient_norm: float | None = override_default(ModelFreeOptions, "max_gradient_norm", 0.5)
    gae_lambda: float = option(
        0.95,
        "lambda of generalised advantage estimation (GAE); 1 gives n-step returns",
        low=0,
        high=1,
    )
    value_targets: Literal["gae", "n-step"] = option(
        "gae",
        "value target of the critic: the GAE advantage plus the value, or the n-step return",
        active_when=differs_from("gae_lambda", 1),
    )
    normalise_advantages: bool = option(
        True, "normalises each rollout's advantages by their mean and standard deviation"
    )
    advantage_limit: float | None = option(
        None, "clipping limit of the advantages, applied after normalisation", above=0
    )
    value_loss: ErrorLoss = option("squared", "loss function of the critic")
    value_weight: float = option(1.0, "coefficient of the value loss", above=0)
    fit_value_bias: bool = option(
        False,
        "adds each rollout's mean value error to the critic's output bias, before the updates",
        previous_default=False,
    )
    entropy: Literal["bonus", "target"] = option(
        "bonus",
        "entropy regularisation: a fixed bonus, or a temperature tuned towards a target entropy",
    )
    entropy_weight: float | Literal["auto"] = option(
        0.0,
        "entropy bonus coefficient, used when entropy is bonus; auto is "
        f"{AUTO_ENTROPY_WEIGHT} for discrete actions and 0 for continuous actions",
        low=0,
        active_when=Condition(
            # If an algorithm overrides this default, its stored runs may hold 0.
            lambda x: x.entropy == "bonus" or x.entropy_weight == 0,
            "unless entropy is bonus",
        ),
    )
    distribution: Literal["gaussian", "squashed"] = option(
        "gaussian",
        "distribution of continuous actions: a Gaussian clipped to the bounds, or squashed by tanh",
        active_when=HAS_CONTINUOUS_ACTIONS,
    )
    initial_deviation: float = option(
        0.5,
        "initial standard deviation of continuous actions, with actions scaled to [-1, 1]",
        above=0,
        active_when=HAS_CONTINUOUS_ACTIONS,
    )

    def validate_spec(self, spec: Spec) -> None:
        """Raises `UsageError` if an option is invalid for the actions of `spec`."""
        if self.distribution == "squashed" and not spec.actions.is_bounded.all():
            raise UsageError(
                f"a squashed distribution requires finite action bounds, got {spec.action_space}; "
                "declare the bounds, or set distribution to gaussian"
            )
