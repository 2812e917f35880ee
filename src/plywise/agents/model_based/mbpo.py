"""MBPO (Janner et al., 2019): an off-policy learner on short rollouts from real observations."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from plywise.agents.model_based.action_masks import is_mask_known
from plywise.agents.model_based.agent import (
    ModelBasedPolicyState,
    WeightedMetrics,
    loop_with_metrics,
)
from plywise.agents.model_based.dynamics_model import ModelState
from plywise.agents.model_based.model_rollouts import InnerState, ModelRolloutAgent
from plywise.agents.model_based.options import EXCLUDED_LEARNER_OPTIONS, ModelRolloutOptions
from plywise.agents.off_policy.ddpg import DDPG
from plywise.agents.off_policy.options import OffPolicyOptions
from plywise.agents.off_policy.sac import SAC
from plywise.agents.off_policy.td3 import TD3
from plywise.core.agent import AgentState, WeightedMean
from plywise.core.errors import OptionError
from plywise.core.option_conditions import has_value, is_set
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.maths.schedules import anneal_linearly
from plywise.replay.transition_buffer import StepBatch, TransitionBuffer, TransitionStorage
from plywise.replay.windows import Windows


def _make_learner_group[Learner: OffPolicyOptions](
    name: str, options_class: type[Learner]
) -> OptionGroup[Learner]:
    replay_names = "replay_size", "warmup_steps", "burn_in", "n_step", "recency_steps"
    priority_names = "prioritised", "priority_exponent", "priority_correction"
    sampling_names = "her", "her_fraction", "demonstration_fraction"
    return OptionGroup(
        options_class,
        exclude=(*EXCLUDED_LEARNER_OPTIONS, *replay_names, *priority_names, *sampling_names),
        active_when=has_value("learner", name, "when learner is {0.learner}"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MBPO(ModelRolloutOptions):
    """Sample-efficient SAC, TD3 or DDPG on short rollouts in a learned ensemble."""

    sac_options = _make_learner_group("sac", SAC)
    td3_options = _make_learner_group("td3", TD3)
    ddpg_options = _make_learner_group("ddpg", DDPG)
    learner: Literal["sac", "td3", "ddpg"] = option(
        "sac", "off-policy algorithm that trains on the model rollouts"
    )
    real_share: float = option(
        0.05, "fraction of real transitions in each minibatch", low=0, high=0.99
    )
    imagined_size: int = option(
        100_000, "capacity of the buffer of model-generated transitions", low=1, high=10**8
    )
    final_horizon: int | None = option(
        None, "final rollout length, to which horizon grows linearly", low=1, high=10_000
    )
    horizon_steps: int = option(
        10_000,
        "environment steps after the warm-up over which horizon reaches final_horizon",
        low=1,
        active_when=is_set("final_horizon"),
    )

    rollouts: int = override_default(ModelRolloutOptions, "rollouts", 100)
    horizon: int = override_default(ModelRolloutOptions, "horizon", 3)
    policy_every: int = override_default(ModelRolloutOptions, "policy_every", 1)
    updates_per_step: float = override_default(SAC, "updates_per_step", 10.0)
    batch_size: int = override_default(SAC, "batch_size", 256)
    hidden_sizes: tuple[int, ...] = override_default(SAC, "hidden_sizes", (64, 64))
    # None selects the default of the algorithm in `learner`.
    critics: int | None = override_default(SAC, "critics", None)
    policy_delay: int | None = override_default(SAC, "policy_delay", None)
    target_period: int | None = override_default(SAC, "target_period", None)

    def validate_combination(self) -> None:
        update_count = self.updates_per_step * self.policy_every
        if update_count < 0.5 or abs(update_count - round(update_count)) > 1e-6:
            raise OptionError(
                "updates_per_step",
                f"updates_per_step * policy_every must be a positive integer, got {update_count:g}",
            )
        if self.imagined_size < self.batch_size:
            raise OptionError(
                "imagined_size",
                f"imagined_size must be at least batch_size={self.batch_size}, got "
                f"{self.imagined_size}",
            )

    def build(self, spec: Spec) -> MBPOAgent:
        return MBPOAgent(self, spec)


class MBPOAgent(ModelRolloutAgent):
    options: MBPO

    def __init__(self, options: MBPO, spec: Spec):
        learner_options = getattr(options, f"{options.learner}_options")
        inner_options = dataclasses.replace(learner_options, warmup_steps=0, n_step=1)
        super().__init__(options, spec, inner_options.build(spec))
        self.updates_per_step = options.updates_per_step
        self.model_buffer = TransitionBuffer(spec, options.imagined_size)
        self._real_row_count = min(
            round(options.real_share * options.batch_size), options.batch_size - 1
        )

    def init_model_storage(self) -> TransitionStorage:
        return self.model_buffer.init()

    def get_horizon(self, step_count: Array) -> Array:
        """Returns the rollout length after `step_count` environment steps."""
        options = self.options
        horizon = anneal_linearly(
            step_count - self.warmup_steps,
            options.horizon,
            options.final_horizon or options.horizon,
            options.horizon_steps,
        )
        return jnp.floor(horizon + 1e-4).astype(jnp.int32)

    def sample_batch(
        self,
        model: ModelState,
        real_storage: TransitionStorage,
        model_storage: TransitionStorage,
        key: PRNGKeyArray,
    ) -> Windows:
        """Samples a minibatch of one-step windows, with `real_share` of them real transitions."""
        batch_size, keys = self.options.batch_size, split_key(key)
        steps = self.real_buffer.sample(real_storage, keys[0], self._real_row_count)
        steps = steps._replace(
            observation=model.observation_range.clip_outliers(steps.observation),
            next_observation=model.observation_range.clip_outliers(steps.next_observation),
            reward=model.reward_range.clip_outliers(steps.reward),
        )
        steps = jax.tree.map(
            lambda *parts: jnp.concatenate(parts),
            steps,
            self.model_buffer.sample(model_storage, keys[1], batch_size - self._real_row_count),
        )
        # In a task with masks, a transition with unknown masks could bootstrap from an illegal
        # action.
        is_known = is_mask_known(steps.action_mask)
        steps = steps._replace(
            action_mask=steps.action_mask | ~is_known[:, None],
            next_action_mask=steps.next_action_mask | ~is_known[:, None],
        )
        return steps.to_windows(jnp.where(is_known | ~model.has_masks, 1.0, 0.0))

    def run_update_phase(
        self,
        policy: ModelBasedPolicyState,
        real_storage: TransitionStorage,
        inner_state: InnerState,
        key: PRNGKeyArray,
    ) -> tuple[InnerState, WeightedMetrics]:
        options, (inner_policy, (learner, model_storage)) = self.options, inner_state
        rollout_key, learn_key = split_key(key)
        max_horizon = max(options.horizon, options.final_horizon or 0)
        rollout_policy, horizon = (
            policy._replace(inner=inner_policy),
            self.get_horizon(policy.steps),
        )

        def add_model_rollouts(
            index: Array, storage: TransitionStorage
        ) -> tuple[TransitionStorage, dict[str, Array]]:
            key = jax.random.fold_in(rollout_key, index)
            transitions, metrics = self.generate_model_rollouts(
                rollout_policy, real_storage, key, max_horizon, horizon
            )
            steps = StepBatch.from_trajectory(transitions, jnp.zeros_like(transitions.terminated))
            storage = self.model_buffer.add_steps(storage, steps)
            return storage, metrics | {"model/horizon": 1.0 * horizon}

        # The first update phase generates enough rollouts to fill one minibatch.
        rollout_batch_count = -(
            (model_storage.size - options.batch_size) // (max_horizon * self.rollout_count)
        )
        model_storage, model_metrics = loop_with_metrics(
            jnp.maximum(rollout_batch_count, 1), add_model_rollouts, model_storage
        )

        def update_learner(
            index: Array, state: AgentState
        ) -> tuple[AgentState, Mapping[str, Array | WeightedMean]]:
            batch_key, key = split_key(jax.random.fold_in(learn_key, index))
            batch = self.sample_batch(policy.model, real_storage, model_storage, batch_key)
            return self.inner.learn(state, batch, key)[:2]

        update_count = round(options.updates_per_step * options.policy_every)
        state, learner_metrics = loop_with_metrics(
            update_count, update_learner, AgentState(inner_policy, learner)
        )
        return (state.policy, (state.learner, model_storage)), model_metrics | learner_metrics
