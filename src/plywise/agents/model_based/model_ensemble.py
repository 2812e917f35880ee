"""Model-ensemble TRPO (Kurutach et al., 2018) and PPO: on-policy learning on model rollouts."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax
from jaxtyping import Array, PRNGKeyArray

from plywise.agents.model_based.agent import (
    ModelBasedPolicyState,
    WeightedMetrics,
    loop_with_metrics,
)
from plywise.agents.model_based.model_rollouts import InnerState, ModelRolloutAgent
from plywise.agents.model_based.options import EXCLUDED_LEARNER_OPTIONS, ModelRolloutOptions
from plywise.agents.on_policy.ppo import PPO
from plywise.agents.on_policy.trpo import TRPO
from plywise.core.agent import AgentState, WeightedMean
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.replay.transition_buffer import TransitionStorage


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsemblePolicyOptions(ModelRolloutOptions):
    iterations: int = option(
        10, "iterations of model rollouts and policy updates in each update phase", low=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MEPPO(EnsemblePolicyOptions):
    """Model-ensemble PPO: sample-efficient PPO on rollouts in a learned ensemble."""

    learner_options = OptionGroup(PPO, exclude=EXCLUDED_LEARNER_OPTIONS)
    epochs: int = override_default(PPO, "epochs", 4)
    learning_rate: float = override_default(PPO, "learning_rate", 2e-3)
    fit_value_bias: bool = override_default(PPO, "fit_value_bias", False)
    entropy_weight: float | Literal["auto"] = override_default(PPO, "entropy_weight", 0.0)

    def build(self, spec: Spec) -> EnsemblePolicyAgent:
        return EnsemblePolicyAgent(self, spec, self.learner_options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class METRPO(EnsemblePolicyOptions):
    """Model-ensemble TRPO: sample-efficient TRPO on rollouts in a learned ensemble."""

    learner_options = OptionGroup(TRPO, exclude=EXCLUDED_LEARNER_OPTIONS)
    epochs: int = override_default(TRPO, "epochs", 4)
    learning_rate: float = override_default(TRPO, "learning_rate", 2e-3)

    def build(self, spec: Spec) -> EnsemblePolicyAgent:
        return EnsemblePolicyAgent(self, spec, self.learner_options)


class EnsemblePolicyAgent(ModelRolloutAgent):
    options: EnsemblePolicyOptions

    def __init__(self, options: EnsemblePolicyOptions, spec: Spec, learner_options: PPO | TRPO):
        inner_options = dataclasses.replace(learner_options, rollout_steps=options.horizon)
        super().__init__(options, spec, inner_options.build(spec))
        updates_per_iteration = (
            self.inner.schedule(self.rollout_count).updates_per_step
            * self.rollout_count
            * options.horizon
        )
        self.updates_per_step = options.iterations * updates_per_iteration / options.policy_every

    def run_update_phase(
        self,
        policy: ModelBasedPolicyState,
        real_storage: TransitionStorage,
        inner_state: InnerState,
        key: PRNGKeyArray,
    ) -> tuple[InnerState, WeightedMetrics]:
        def run_iteration(
            iteration: Array, state: AgentState
        ) -> tuple[AgentState, Mapping[str, Array | WeightedMean]]:
            rollout_key, learn_key = split_key(jax.random.fold_in(key, iteration))
            rollout_policy, horizon = policy._replace(inner=state.policy), self.options.horizon
            trajectory, metrics = self.generate_model_rollouts(
                rollout_policy, real_storage, rollout_key, horizon, horizon
            )
            update_output = self.inner.learn(state, trajectory, learn_key)
            return update_output.state, metrics | update_output.metrics

        inner_policy, (learner, model_storage) = inner_state
        state, metrics = loop_with_metrics(
            self.options.iterations, run_iteration, AgentState(inner_policy, learner)
        )
        return (state.policy, (state.learner, model_storage)), metrics
