"""The base of model-based agents: stores real transitions and fits each component on schedule."""

import abc
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from plywise.agents.model_based.action_masks import find_masked_values, mark_absent_masks
from plywise.agents.model_based.data_filter import Dataset
from plywise.agents.model_based.diagnostics import compute_model_diagnostics
from plywise.agents.model_based.dynamics_model import ModelState, WorldModel
from plywise.agents.model_based.options import ModelBasedOptions
from plywise.core.agent import AgentState, Decision, Learned, Schedule, WeightedMean
from plywise.core.hash_prng import convert_to_hash_key
from plywise.core.prng import split_key
from plywise.core.pytree import PackedLayout
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.distributions import sample_random_actions
from plywise.maths.schedules import MAX_STEPS, add_steps_saturating
from plywise.replay.transition_buffer import StepBatch, TransitionBuffer, TransitionStorage

WeightedMetrics = dict[str, WeightedMean]


class ModelBasedPolicyState(NamedTuple):
    model: ModelState
    inner: PyTree
    steps: Int[Array, ""]
    """The number of real environment steps so far, including those of an offline dataset."""


class ModelBasedLearnerState(NamedTuple):
    real_storage: TransitionStorage
    """The replay buffer of real transitions."""
    inner: PyTree
    """The wrapped learner's state, if any."""
    model_storage: TransitionStorage | None
    """The replay buffer of model-generated transitions, if any."""
    transition_layout: PackedLayout
    """The columns of both buffers. It is in the state so that checkpoints record them."""
    has_learned: Bool[Array, ""]
    """Whether a training iteration has completed since the warm-up ended."""
    origin_step: Int[Array, ""]
    """The step that intervals count from: the end of the warm-up, or of the offline dataset."""


class ModelBasedCarry(NamedTuple):
    is_first: Bool[Array, " envs"]
    """Whether the next step is the first of its episode."""
    actor: PyTree


def loop_with_metrics[Carry](
    count: Array | int,
    body: Callable[[Array, Carry], tuple[Carry, Mapping[str, Array | WeightedMean]]],
    carry: Carry,
    *,
    is_rare: bool = False,
) -> tuple[Carry, WeightedMetrics]:
    """Calls `body(index, carry) -> (carry, metrics)` `count` times, and accumulates the metrics.

    With a `count` of 0 or 1 this is a conditional that, unlike `jax.lax.cond`, does not become a
    select under `vmap` over seeds. Set `is_rare` if `count` is usually 0.
    """

    @jax.jit
    def run_body(index: Array, carry: Carry) -> tuple[Carry, WeightedMetrics]:
        carry, metrics = body(index, carry)
        unit_weight = jnp.float32(1)
        return carry, {
            name: x if isinstance(x, WeightedMean) else WeightedMean(x, unit_weight)
            for name, x in metrics.items()
        }

    def accumulate_metrics(
        index: Array, loop_state: tuple[Carry, WeightedMetrics]
    ) -> tuple[Carry, WeightedMetrics]:
        carry, step_metrics = run_body(index, loop_state[0])
        return carry, jax.tree.map(jnp.add, loop_state[1], step_metrics)

    zero_metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_body, np.int32(0), carry)[1])
    run_loop = partial(jax.lax.fori_loop, np.int32(0), jnp.int32(count), accumulate_metrics)
    if not is_rare:
        return run_loop((carry, zero_metrics))
    # XLA hoists loop-invariant code, which would then run even if `count` is 0.
    return jax.lax.cond(count > 0, run_loop, lambda loop_state: loop_state, (carry, zero_metrics))


class ModelBasedAgent(abc.ABC):
    updates_per_step: float
    update_phase_steps: int

    def __init__(self, options: ModelBasedOptions, spec: Spec):
        self.options = options
        self.spec, self.model = spec, WorldModel(options.model_options, spec)
        self.real_buffer = TransitionBuffer(spec, options.replay_size)
        self.warmup_steps = min(options.warmup_steps, MAX_STEPS)
        self.input_descriptions: dict[str, str] = {}

    @abc.abstractmethod
    def select_action(
        self,
        policy: ModelBasedPolicyState,
        carry: PyTree,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        explore: bool,
    ) -> tuple[Array, PyTree]:
        """Returns the actions for a batch of observations, and the next carry."""

    @abc.abstractmethod
    def init_actor_carry(self, num_envs: int) -> PyTree: ...

    def update_policy(
        self, state: AgentState, previous_steps: Array, key: PRNGKeyArray
    ) -> tuple[AgentState, WeightedMetrics]:
        """Runs the policy updates that have become due since `previous_steps`."""
        return state, {}

    def schedule(self, num_envs: int) -> Schedule:
        return Schedule(
            1, self.updates_per_step, self.options.warmup_steps, bout_steps=self.update_phase_steps
        )

    def init_policy(self, key: PRNGKeyArray) -> ModelBasedPolicyState:
        return ModelBasedPolicyState(self.model.init(key), None, jnp.int32(0))

    def init_learner(
        self, policy: ModelBasedPolicyState, key: PRNGKeyArray
    ) -> ModelBasedLearnerState:
        return ModelBasedLearnerState(
            real_storage=self.real_buffer.init(),
            inner=None,
            model_storage=None,
            transition_layout=self.real_buffer.layout,
            has_learned=jnp.bool_(False),
            origin_step=jnp.int32(self.warmup_steps),
        )

    def get_transferable_state(self, state: AgentState) -> AgentState:
        """Omits the real and the model-generated transitions, and the step counts."""
        return AgentState(state.policy._replace(steps=None), {"inner": state.learner.inner})

    def init_carry(self, num_envs: int) -> ModelBasedCarry:
        return ModelBasedCarry(jnp.ones(num_envs, bool), self.init_actor_carry(num_envs))

    def is_ready(self, policy: ModelBasedPolicyState) -> Bool[Array, ""]:
        return policy.steps >= self.warmup_steps

    def count_due_events(
        self, interval: int, previous_steps: Array, state: AgentState
    ) -> Int[Array, ""]:
        """Returns how many periodic events have become due since `previous_steps`.

        One is due when the warm-up ends, and then one every `interval` steps. Counting from
        `state.learner.origin_step` means that no remainder is lost.
        """

        def count_events(steps: Array) -> Array:
            return jnp.maximum(
                (steps - state.learner.origin_step) // min(interval, MAX_STEPS) + 1, 0
            )

        return (
            count_events(state.policy.steps)
            - count_events(previous_steps) * state.learner.has_learned
        )

    def act(
        self,
        policy: ModelBasedPolicyState,
        carry: ModelBasedCarry,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        policy_key, random_key = split_key(key)
        is_first, actor_carry = carry

        def act_with_policy() -> tuple[Array, PyTree]:
            return self.select_action(
                policy, actor_carry, observation, action_mask, policy_key, explore
            )

        def act_randomly() -> tuple[Array, PyTree]:
            return sample_random_actions(self.spec.actions, action_mask, random_key), actor_carry

        action, actor_carry = (
            jax.lax.cond(self.is_ready(policy), act_with_policy, act_randomly)
            if explore
            else act_with_policy()
        )
        return Decision(action, ModelBasedCarry(jnp.zeros_like(is_first), actor_carry), is_first)

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        """Returns `state` unchanged, because `learn` stores `trajectory` before it fits."""
        return state

    def add_transitions(self, state: AgentState, transitions: Transition) -> AgentState:
        """Stores real `transitions`, [time, num_envs], and updates the data statistics."""
        policy, learner = state
        steps = StepBatch.from_trajectory(transitions, transitions.extras)
        policy = policy._replace(
            model=self.model.update_data_statistics(policy.model, steps),
            steps=add_steps_saturating(policy.steps, transitions.reward.size),
        )
        return AgentState(
            policy,
            learner._replace(real_storage=self.real_buffer.add_steps(learner.real_storage, steps)),
        )

    def _fit_component(
        self,
        component: str,
        real_storage: TransitionStorage,
        dataset: Dataset,
        key: PRNGKeyArray,
        _: Array,
        model: ModelState,
    ) -> tuple[ModelState, dict[str, Array | WeightedMean]]:
        model, history, loss = self.model.fit(model, component, dataset, key)
        metrics: dict[str, Array | WeightedMean] = {f"model/{component}_loss": loss}
        if component == "transition":
            metrics["model/epochs"] = (
                (~jnp.isnan(history.training)).sum(1, dtype=jnp.float32).mean()
            )
            metrics |= compute_model_diagnostics(
                self.model, model, self.real_buffer, real_storage, dataset.dynamics_mask
            )
        return model, metrics

    def fit_due_components(
        self, state: AgentState, previous_steps: Array, key: PRNGKeyArray
    ) -> tuple[AgentState, WeightedMetrics]:
        """Fits each model component whose interval has elapsed since `previous_steps`."""
        policy, learner = state
        intervals = {
            name: self.options.get_fit_interval(name)
            for name in self.options.model_options.learned_components
        }
        # Masks and value ranges use the transition fit interval, even with `transition_function`.
        dynamics_interval = self.options.get_fit_interval("transition")
        if self.spec.actions.sizes:
            intervals["action_mask"] = dynamics_interval
        is_due = {
            interval: self.count_due_events(interval, previous_steps, state) > 0
            for interval in {dynamics_interval, *intervals.values()}
        }

        def fit_components(_: Array, model: ModelState) -> tuple[ModelState, WeightedMetrics]:
            real_storage = learner.real_storage
            metrics: WeightedMetrics = {}
            model, dataset = self.model.filter_data(
                model, self.real_buffer.get_steps(real_storage), real_storage.size
            )
            for index, (component, interval) in enumerate(intervals.items()):
                should_fit = is_due[interval]
                if component == "action_mask":
                    should_fit &= find_masked_values(dataset).any()
                fit_component = partial(
                    self._fit_component,
                    component,
                    real_storage,
                    dataset,
                    jax.random.fold_in(key, index),
                )
                model, component_metrics = loop_with_metrics(
                    should_fit, fit_component, model, is_rare=True
                )
                metrics |= component_metrics
            return model, metrics

        is_any_due = jnp.stack(list(is_due.values())).any()
        model, metrics = loop_with_metrics(is_any_due, fit_components, policy.model, is_rare=True)
        return AgentState(policy._replace(model=model), learner), metrics

    def prefill_buffer(
        self, state: AgentState, offline_transitions: Transition, key: PRNGKeyArray
    ) -> AgentState:
        """Stores the transitions of an offline dataset, and fits the components that are due."""
        policy, learner = self.add_transitions(state, mark_absent_masks(offline_transitions))
        learner = learner._replace(origin_step=jnp.maximum(learner.origin_step, policy.steps))
        fit_key = convert_to_hash_key(split_key(key)[0])
        return self.fit_due_components(AgentState(policy, learner), policy.steps, fit_key)[0]

    def learn(self, state: AgentState, batch: Transition, key: PRNGKeyArray) -> Learned:
        # This program samples at about 50 sites, where Philox takes a quarter of its compile time.
        model_key, policy_key, check_key = convert_to_hash_key(split_key(key, 3))
        previous_steps = state.policy.steps
        state, model_metrics = self.fit_due_components(
            self.add_transitions(state, batch), previous_steps, model_key
        )
        (policy, learner), policy_metrics = self.update_policy(state, previous_steps, policy_key)
        # A NaN from a custom function stops the run here. Model rollouts would treat it as
        # divergence.
        errors = self.model.compute_function_errors(
            StepBatch.from_trajectory(batch, batch.extras), check_key
        )
        error_metrics = {
            name: WeightedMean(error, jnp.float32(1)) for name, error in errors.items()
        }
        state = AgentState(policy, learner._replace(has_learned=self.is_ready(policy)))
        return Learned(state, model_metrics | policy_metrics | error_metrics)
