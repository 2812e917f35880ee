"""Options that the off-policy agents share."""

import dataclasses
from typing import ClassVar

from plywise.agents.components.options import ModelFreeOptions
from plywise.agents.options import ReplayOptions
from plywise.core.agent import AgentRequirements, AlgorithmFamily, Sampling
from plywise.core.option_conditions import HAS_CONTINUOUS_ACTIONS, Condition, is_set
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.spec import Spec
from plywise.maths.losses import ErrorLoss
from plywise.maths.schedules import MAX_STEPS
from plywise.networks.mlp import Activation

MAX_N_STEP = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class TDOptions(ModelFreeOptions):
    """Options of an agent that learns Q-values from replay, with target networks."""

    family: ClassVar[AlgorithmFamily | None] = "off_policy"
    run_defaults: ClassVar[dict[str, object]] = {"num_envs": 1}
    requirements: ClassVar[AgentRequirements] = AgentRequirements(data_source="online_or_dataset")

    replay_options = OptionGroup(ReplayOptions)
    hidden_sizes: tuple[int, ...] = override_default(ModelFreeOptions, "hidden_sizes", (256, 256))
    activation: Activation = override_default(ModelFreeOptions, "activation", "relu")
    sequence_length: int = override_default(ModelFreeOptions, "sequence_length", 8)
    burn_in: int = option(
        8,
        "burn-in steps that initialise the recurrent state before each training sequence",
        low=0,
        high=10_000,
        active_when=is_set("recurrent"),
    )
    n_step: int = option(
        1,
        "number of rewards in a TD target (n-step return); fewer at an episode's end",
        low=1,
        high=MAX_N_STEP,
        previous_default=1,
    )
    recency_steps: int = option(
        0,
        "age-weighted replay: the sampling weight falls linearly from 1 to 0 over this many "
        "environment steps, with a floor of 0.1; 0 samples uniformly",
        low=0,
        high=MAX_STEPS,
        active_when=Condition(lambda x: not x.prioritised, "when prioritised is set"),
    )
    her: bool | None = option(
        None,
        "hindsight experience replay; if unset, on if the observation has achieved_goal and "
        "desired_goal and the environment has compute_reward",
        previous_default=False,
    )
    her_fraction: float = option(
        0.8,
        "fraction of sampled transitions whose goal HER replaces by a later achieved goal",
        above=0,
        high=1,
        active_when=Condition(lambda x: x.her is not False, "unless her is on"),
    )
    demonstration_fraction: float = option(
        0.5,
        "fraction of each minibatch that is sampled from data, which is never overwritten; with "
        "0, data only prefills the replay buffer",
        low=0,
        high=0.99,
        previous_default=0.0,
    )
    target_rate: float = option(
        0.01, "Polyak coefficient (tau) of the target networks", above=0, high=1
    )
    target_period: int = option(1, "number of updates between target network updates", low=1)

    def make_sampling(self, spec: Spec) -> Sampling:
        sequence_steps = self.sequence_length if self.recurrent else 1
        window_count = max(1, round(self.replay_options.batch_size / sequence_steps))
        sampling = self.replay_options.make_replay_sampling(
            spec, window_count, sequence_steps + self.n_step, self.burn_in * self.recurrent
        )
        return sampling._replace(
            recency_rows=self.recency_steps,
            hindsight_fraction=self.her_fraction if self.her else 0.0,
            demonstration_fraction=self.demonstration_fraction,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyOptions(TDOptions):
    """Options of an off-policy actor-critic."""

    requirements: ClassVar[AgentRequirements] = TDOptions.requirements._replace(
        supports_privileged_keys=True
    )

    critics: int = option(
        2,
        "number of critics; their Q-values are reduced by the minimum or, for discrete actions, "
        "the mean",
        low=1,
        high=100,
    )
    value_loss: ErrorLoss = option("squared", "loss function of the critics")
    value_weight: float = option(1.0, "coefficient of the critic loss", above=0)
    actor_weight: float = option(1.0, "coefficient of the actor loss", above=0)
    action_gradient_limit: float | None = option(
        None,
        "elementwise clipping limit of the action gradient dQ/da in the actor update",
        above=0,
        active_when=HAS_CONTINUOUS_ACTIONS,
    )
    policy_delay: int = option(1, "number of critic updates per actor update", low=1)
