"""The options of an environment model, and of the schedule of model and policy training."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Literal

from plywise.agents.components.options import CuriosityOptions
from plywise.agents.options import AlgorithmOptions
from plywise.core.agent import AgentRequirements
from plywise.core.errors import OptionError
from plywise.core.option_conditions import Condition, differs_from
from plywise.core.options import OptionGroup, Options, option

COMPONENTS = ("transition", "reward", "termination", "initial")
MIN_TRANSITIONS = 20
"""The minimum number of transitions for fitting a model."""


_LEARNS_TRANSITIONS = Condition(
    lambda x: not x.transition_function, "when transition_function is set"
)
_HAS_NETWORK = Condition(
    lambda x: any(map(x.is_gradient_trained, COMPONENTS)), "when the model has no learned network"
)
_HAS_ENSEMBLE = Condition(
    lambda x: set(x.learned_components) - {"initial"}, "when the model has no learned ensemble"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    transition_function: Callable | None = option(
        None, "custom transition model: (observation, action, key) -> next observation"
    )
    reward_function: Callable | None = option(
        None, "custom reward model: (observation, action, next_observation) -> reward"
    )
    termination_function: Callable | None = option(
        None, "custom termination model: (observation, action, next_observation) -> terminated"
    )
    initial_function: Callable | None = option(
        None, "custom initial state distribution: (key) -> initial observation"
    )
    transition_model: Literal["probabilistic", "deterministic", "linear"] = option(
        "probabilistic",
        "transition model type: a Gaussian network, a deterministic network or linear regression",
        active_when=_LEARNS_TRANSITIONS,
    )
    model_hidden_sizes: tuple[int, ...] = option(
        (64, 64, 64),
        "hidden layer sizes of each transition network",
        low=1,
        active_when=[_LEARNS_TRANSITIONS, differs_from("transition_model", "linear")],
    )
    reward_hidden_sizes: tuple[int, ...] = option(
        (48, 48),
        "hidden layer sizes of each reward, termination and action mask network",
        low=1,
        active_when=Condition(
            lambda x: not (x.reward_function and x.termination_function),
            "when reward_function and termination_function are both set",
        ),
    )
    members: int = option(
        5,
        "ensemble size of each learned model component",
        low=1,
        high=100,
        active_when=_HAS_ENSEMBLE,
    )
    kept_members: int | None = option(
        None,
        "number of members with the lowest held-out loss that are used; unset, all",
        low=1,
        active_when=_HAS_ENSEMBLE,
    )
    propagation: Literal["ts1", "ts-infinity", "mean"] = option(
        "ts1",
        "trajectory sampling: a random ensemble member per step (ts1), one member per rollout "
        "(ts-infinity), or the ensemble mean",
        active_when=[
            _HAS_ENSEMBLE,
            Condition(
                lambda x: x.active_member_count > 1 or x.propagation != "ts-infinity",
                "with a single ensemble member",
            ),
        ],
    )
    model_epochs: int = option(
        50,
        "maximum number of epochs in one model fit",
        low=1,
        high=10_000,
        active_when=_HAS_NETWORK,
    )
    model_patience: int = option(
        4,
        "early stopping: epochs without a lower held-out loss that end a model fit",
        low=1,
        active_when=_HAS_NETWORK,
    )
    model_batch_size: int = option(
        128, "minibatch size of model training", low=1, active_when=_HAS_NETWORK
    )
    model_learning_rate: float = option(
        5e-3, "initial learning rate of model training", above=0, active_when=_HAS_NETWORK
    )
    holdout_every: int = option(
        10,
        "one transition in this many is held out to validate the model",
        low=2,
        high=MIN_TRANSITIONS,
        active_when=_HAS_ENSEMBLE,
    )

    def validate_combination(self) -> None:
        if (self.kept_members or 0) > self.members:
            raise OptionError(
                "kept_members",
                f"kept_members must be at most members={self.members}, got {self.kept_members}",
            )

    def is_gradient_trained(self, component: str) -> bool:
        """Returns whether `component` is a network that is trained by gradient descent."""
        if component == "action_mask":
            return True
        is_linear = component == "transition" and self.transition_model == "linear"
        return component in self.learned_components and component != "initial" and not is_linear

    @property
    def active_member_count(self) -> int:
        return self.kept_members or self.members

    @property
    def learned_components(self) -> list[str]:
        return [name for name in COMPONENTS if getattr(self, f"{name}_function") is None]


def _make_interval_option(component: str, description: str) -> int | None:
    is_learned = Condition(
        lambda x: component in x.model_options.learned_components,
        "when that component is a custom function",
    )
    help_text = f"environment steps between fits of the {description}; unset, model_every"
    return option(None, help_text, low=1, active_when=is_learned)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelBasedOptions(AlgorithmOptions):
    run_defaults: ClassVar[dict[str, object]] = {
        "num_envs": 1,
        "steps": 10_000,
        "eval_every": 1000,
        "log_every": 200,
    }
    requirements: ClassVar[AgentRequirements] = AgentRequirements(
        data_source="online_or_dataset", has_nested_loops=True
    )

    model_options = OptionGroup(ModelOptions)
    warmup_steps: int = option(
        400, "environment steps with random actions before the first model fit", low=MIN_TRANSITIONS
    )
    replay_size: int = option(
        100_000,
        "capacity of the replay buffer of real transitions",
        low=MIN_TRANSITIONS,
        high=10**7,
    )
    model_every: int = option(
        200,
        "environment steps between fits of each model component",
        low=1,
        active_when=Condition(
            lambda x: (
                not all(getattr(x, f"{name}_every") for name in x.model_options.learned_components)
            ),
            "when no learned component uses that interval",
        ),
    )
    transition_every: int | None = _make_interval_option("transition", "transition model")
    reward_every: int | None = _make_interval_option("reward", "reward model")
    termination_every: int | None = _make_interval_option("termination", "termination model")
    initial_every: int | None = _make_interval_option("initial", "initial state distribution")

    def get_fit_interval(self, component: str) -> int:
        return getattr(self, f"{component}_every") or self.model_every


EXCLUDED_LEARNER_OPTIONS = (
    *CuriosityOptions.get_names(),
    *("recurrent", "memory_size", "sequence_length", "image_layout", "rollout_steps"),
)
"""The options of a model-free learner that do not apply to model rollouts."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelRolloutOptions(ModelBasedOptions):
    """The options of agents that train a model-free learner on model rollouts."""

    rollouts: int = option(
        200,
        "parallel model rollouts, rounded up to a multiple of the ensemble members in use",
        low=1,
    )
    horizon: int = option(25, "steps after which a model rollout is truncated", low=1, high=10_000)
    policy_every: int = option(
        200, "environment steps between policy update phases on model rollouts", low=1
    )
