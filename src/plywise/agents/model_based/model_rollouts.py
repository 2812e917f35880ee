"""Trains a model-free learner on model rollouts that start from real observations."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.agents.model_based.action_masks import fill_unknown_masks
from plywise.agents.model_based.agent import (
    ModelBasedAgent,
    ModelBasedLearnerState,
    ModelBasedPolicyState,
    WeightedMetrics,
    loop_with_metrics,
)
from plywise.agents.model_based.diagnostics import compute_disagreement
from plywise.agents.model_based.options import ModelRolloutOptions
from plywise.core.agent import Agent, AgentState
from plywise.core.hash_prng import convert_to_hash_key
from plywise.core.prng import split_key
from plywise.core.pytree import select_tree
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.replay.transition_buffer import TransitionStorage

DISAGREEMENT_SAMPLE_SIZE = 32

type InnerState = tuple[PyTree, tuple[PyTree, PyTree]]
"""`(inner_policy, (inner_learner, model_storage))`."""


class ModelRolloutAgent(ModelBasedAgent):
    options: ModelRolloutOptions

    def __init__(self, options: ModelRolloutOptions, spec: Spec, inner: Agent):
        super().__init__(options, spec)
        self.inner, self.input_descriptions = inner, inner.input_descriptions
        self.update_phase_steps = options.policy_every
        self.rollout_count = options.rollouts + -options.rollouts % self.model.group_count

    @abc.abstractmethod
    def run_update_phase(
        self,
        policy: ModelBasedPolicyState,
        real_storage: TransitionStorage,
        inner_state: InnerState,
        key: PRNGKeyArray,
    ) -> tuple[InnerState, WeightedMetrics]:
        """Trains the wrapped learner on model rollouts. Returns the new state and metrics."""

    def init_policy(self, key: PRNGKeyArray) -> ModelBasedPolicyState:
        model_key, inner_key = split_key(key)
        policy = super().init_policy(convert_to_hash_key(model_key))
        return policy._replace(inner=self.inner.init_policy(inner_key))

    def init_learner(
        self, policy: ModelBasedPolicyState, key: PRNGKeyArray
    ) -> ModelBasedLearnerState:
        inner_learner, model_storage = (
            self.inner.init_learner(policy.inner, key),
            self.init_model_storage(),
        )
        return (
            super()
            .init_learner(policy, key)
            ._replace(inner=inner_learner, model_storage=model_storage)
        )

    def init_model_storage(self) -> TransitionStorage | None:
        """Returns the storage of model-generated transitions, or None if none are stored."""
        return None

    def init_actor_carry(self, num_envs: int) -> PyTree:
        return self.inner.init_carry(num_envs)

    def select_action(
        self,
        policy: ModelBasedPolicyState,
        carry: PyTree,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        explore: bool,
    ) -> tuple[Array, PyTree]:
        return self.inner.act(policy.inner, carry, observation, action_mask, key, explore=explore)[
            :2
        ]

    def add_transitions(self, state: AgentState, transitions: Transition) -> AgentState:
        """Also updates the learner's normalisers and reward scale, from real data only."""
        policy, learner = super().add_transitions(state, transitions)
        inner_state = self.inner.observe(AgentState(policy.inner, learner.inner), transitions)
        learner = learner._replace(inner=inner_state.learner)
        return AgentState(policy._replace(inner=inner_state.policy), learner)

    def generate_model_rollouts(
        self,
        policy: ModelBasedPolicyState,
        real_storage: TransitionStorage,
        key: PRNGKeyArray,
        step_count: int,
        horizon: Array | int,
    ) -> tuple[Transition, dict[str, Array]]:
        """Returns model-generated transitions, [step_count, rollout_count], and their metrics.

        A rollout that terminates, diverges or reaches `horizon` restarts from another real
        observation. An action was taken on that observation, so it is not terminal.
        """
        rollout_count, model = self.rollout_count, self.model
        start_key, key = split_key(key)
        start_steps = self.real_buffer.sample(
            real_storage, start_key, (step_count + 1) * rollout_count
        )
        start_observations, start_masks = (
            x.reshape(step_count + 1, rollout_count, x.shape[1])
            for x in (
                policy.model.observation_range.clip_outliers(start_steps.observation),
                fill_unknown_masks(self.spec.actions, start_steps, policy.model.has_masks),
            )
        )
        initial_actor_carry, zeros = (
            self.inner.init_carry(rollout_count),
            jnp.zeros(rollout_count, jnp.int32),
        )

        def step_model(rollout_state: tuple, inputs: tuple) -> tuple[tuple, tuple]:
            (
                (observation, action_mask, rollout_length, carry),
                (restart_state, is_last, (act_key, model_key)),
            ) = rollout_state, inputs
            action, carry, extras = self.inner.act(
                policy.inner, carry, observation, action_mask, act_key, explore=True
            )
            next_observation, reward, diverged, _, terminated, next_mask = model.step(
                policy.model, observation, action, model_key
            )
            truncated = (diverged | is_last | (rollout_length + 1 >= horizon)) & ~terminated
            transition = Transition(
                observation,
                action_mask,
                action,
                extras,
                zeros,
                reward,
                terminated,
                truncated,
                next_observation,
                zeros,
                next_mask,
            )
            next_state = next_observation, next_mask, rollout_length + 1, carry
            return select_tree(
                terminated | truncated, (*restart_state, zeros, initial_actor_carry), next_state
            ), (transition, diverged)

        restart_states = start_observations[1:], start_masks[1:]
        inputs = (
            restart_states,
            jnp.arange(step_count) == step_count - 1,
            split_key(key, (step_count, 2)),
        )
        initial_state = start_observations[0], start_masks[0], zeros, initial_actor_carry
        _, (transitions, diverged) = jax.lax.scan(step_model, initial_state, inputs)
        metrics = {
            "model/diverged": diverged.mean(),
            "model/imagined_reward": transitions.reward.mean(),
            "model/imagined_termination": transitions.terminated.mean(),
        }
        if "transition" in model.regressors:
            last_inputs = (
                x[-1, :DISAGREEMENT_SAMPLE_SIZE]
                for x in (transitions.observation, transitions.action)
            )
            disagreement = compute_disagreement(
                model, policy.model, model.make_inputs(*last_inputs)
            )
            metrics["model/imagined_disagreement"] = disagreement.mean()
        return transitions, metrics

    def update_policy(
        self, state: AgentState, previous_steps: Array, key: PRNGKeyArray
    ) -> tuple[AgentState, WeightedMetrics]:
        policy, learner = state

        def run_phase(
            phase_index: Array, inner_state: InnerState
        ) -> tuple[InnerState, WeightedMetrics]:
            return self.run_update_phase(
                policy, learner.real_storage, inner_state, jax.random.fold_in(key, phase_index)
            )

        phase_count = self.count_due_events(self.options.policy_every, previous_steps, state)
        (inner_policy, (inner_learner, model_storage)), metrics = loop_with_metrics(
            phase_count, run_phase, (policy.inner, (learner.inner, learner.model_storage))
        )
        return AgentState(
            policy._replace(inner=inner_policy),
            learner._replace(inner=inner_learner, model_storage=model_storage),
        ), metrics
