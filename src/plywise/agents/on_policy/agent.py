"""On-policy agent for A2C, PPO and TRPO, which differ only in the actor's loss and update."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from plywise.agents.components.action_scale import ActionScale
from plywise.agents.components.temperature import Temperature
from plywise.agents.on_policy.advantages import estimate_advantages
from plywise.agents.on_policy.minibatches import (
    Minibatch,
    SequenceDataset,
    TrainingSamples,
    count_minibatches,
    sample_minibatch_indices,
)
from plywise.agents.on_policy.networks import (
    AbstractActorCritic,
    ActionDistribution,
    ActorCriticNetwork,
    ActorCriticParameters,
    ValueScale,
)
from plywise.agents.on_policy.options import AUTO_ENTROPY_WEIGHT, OnPolicyOptions
from plywise.agents.on_policy.state import OnPolicyActorState, OnPolicyLearnerState, PolicyExtras
from plywise.agents.on_policy.tasks import ActorCriticTasks
from plywise.core.agent import AgentState, Decision, Learned, Schedule
from plywise.core.devices import uses_cpu_kernels
from plywise.core.errors import UsageError
from plywise.core.flat_parameters import Vector
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths import losses
from plywise.maths.gradients import average_over_chunks, stop_gradient_where
from plywise.maths.running_statistics import RewardStatistics
from plywise.maths.trust_region import TrustRegionOutput
from plywise.networks.cpu_kernels import MAX_BATCHED_WIDTH
from plywise.networks.observation_encoder import EncoderStatistics, RecurrentCarry
from plywise.networks.parameter_layout import ParameterLayout

ENTROPY_DAMPING = 8.0
MAX_CHUNK_SIZE = 256
"""The activations of a narrow network for this many rows fit in a CPU core's cache."""
RESET_CONTRACTION = 0.3
"""If an action's `log_factor` decreases by more than this, the reward statistics are reset."""

LossTerms = dict[str, Array]
PolicyLoss = Callable[[Array, Array, Array], LossTerms]
"""Maps (log-probability, old log-probability, advantage) to `loss/policy` and any metrics."""
type ActorStep = Callable[
    [Callable[[Vector], Array], Callable[[Vector], Array], Vector, Array], TrustRegionOutput
]
"""Maps (loss function, KL function, parameters, step scale) to a trust-region step."""


class OnPolicyAgent:
    def __init__(
        self,
        options: OnPolicyOptions,
        spec: Spec,
        policy_loss: PolicyLoss,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        actor_step: ActorStep | None = None,
        network_class: type[AbstractActorCritic] = ActorCriticNetwork,
    ):
        """Builds the networks and the optimiser.

        With `actor_step`, the actor and the critic share no parameters, and the optimiser updates
        only the critic. They are also separate networks if `spec` has privileged keys.
        """
        options.validate_spec(spec)
        self.options, self._action_codec = options, spec.actions
        self._policy_loss, self._actor_step = policy_loss, actor_step
        self._epochs, self._batch_size = epochs, batch_size
        self._is_critic_privileged = bool(spec.privileged_keys)
        has_two_networks = bool(actor_step) or self._is_critic_privileged
        head_flags = [(True, False), (False, True)] if has_two_networks else [(True, True)]
        self._layouts = [
            ParameterLayout(
                network_class(options, spec, has_actor=has_actor, has_critic=has_critic)
            )
            for has_actor, has_critic in head_flags
        ]
        self._encoder, self._critic_encoder = (self._layouts[x].module.encoder for x in (0, -1))
        self.input_descriptions = self._critic_encoder.input_descriptions
        self._has_shared_parameters = bool(jax.tree.leaves(self._critic_encoder))
        self._optimizer = options.make_optimizer()
        self._tasks: ActorCriticTasks | None = None
        # A custom optimiser may relate the parameters of the actor to those of the critic.
        is_separable = not (self._has_shared_parameters or self._optimizer.needs_structure)
        if is_separable and batch_size and not has_two_networks:
            self._tasks = ActorCriticTasks(self._layouts[0], options, spec)
        self._is_narrow = max(options.hidden_sizes, default=0) <= MAX_BATCHED_WIDTH
        self.has_parallel_tasks = bool(self._tasks) and self._is_narrow
        self._action_scale = ActionScale(spec.actions, squashed=options.distribution == "squashed")
        component_count = len(spec.actions.sizes) + spec.actions.dimensions
        entropy_options = options.entropy_options
        damping = (
            ENTROPY_DAMPING / component_count if entropy_options.temperature_learning_rate else 0.0
        )
        self._temperature = Temperature(entropy_options, spec.actions.dimensions, damping=damping)

    def _count_minibatches(self, num_envs: int) -> int:
        step_count = num_envs * self.options.rollout_steps
        batch_size = self._batch_size or step_count
        return count_minibatches(step_count, batch_size, self.options.sequence_steps)

    def schedule(self, num_envs: int) -> Schedule:
        rollout_steps = self.options.rollout_steps
        if self.options.normalise_advantages and num_envs * rollout_steps < 2:
            raise UsageError(
                "normalise_advantages requires num_envs * rollout_steps >= 2, "
                f"got num_envs={num_envs} and rollout_steps={rollout_steps}"
            )
        return Schedule(
            rollout_steps,
            self._epochs * self._count_minibatches(num_envs) / (num_envs * rollout_steps),
        )

    def init_policy(self, key: PRNGKeyArray) -> OnPolicyActorState:
        keys = split_key(key, len(self._layouts))
        network_parameters = (
            layout.init(key) for layout, key in zip(self._layouts, keys, strict=True)
        )
        variance = 0 if self.options.reward_scale == "auto" else self.options.reward_scale**-2
        scale = ValueScale(*map(jnp.float32, (0, 0, variance)))
        statistics = self._encoder.init_statistics()
        return OnPolicyActorState(
            tuple(network_parameters),
            statistics,
            scale,
            self._action_scale.init(),
            self._critic_encoder.init_statistics() if self._is_critic_privileged else None,
        )

    def init_learner(self, policy: OnPolicyActorState, key: PRNGKeyArray) -> OnPolicyLearnerState:
        temperature = self._temperature.init() if self.options.entropy == "target" else None
        optimizer = self._optimizer.init(policy.networks[-1])
        has_actor_optimizer = self._is_critic_privileged and not self._actor_step
        actor_optimizer = self._optimizer.init(policy.networks[0]) if has_actor_optimizer else None
        return OnPolicyLearnerState(
            optimizer, temperature, RewardStatistics.init(), actor_optimizer
        )

    def init_carry(self, num_envs: int) -> tuple[RecurrentCarry | None, ...]:
        return (self._encoder.init_carry(num_envs),) * len(self._layouts)

    def _get_network(self, policy: OnPolicyActorState, index: int) -> AbstractActorCritic:
        return self._layouts[index].unflatten_parameters(policy.networks[index])

    def _apply_network(
        self,
        policy: OnPolicyActorState,
        network_index: int,
        network: AbstractActorCritic,
        carry: RecurrentCarry | None,
        observation: Array,
        mask: Array | None = None,
    ) -> tuple[Array, ActionDistribution, Array]:
        """Returns the features, action distribution and unnormalised value for one step."""
        features = network.encoder.step(policy.get_statistics(network_index), observation, carry)
        distribution, value = network.predict_policy_value(features, mask)
        return features, distribution, policy.scale.mean + policy.scale.std * value

    def act(
        self,
        policy: OnPolicyActorState,
        carry: tuple[RecurrentCarry | None, ...],
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        networks = [self._get_network(policy, index) for index in range(len(carry))]
        if not self._has_shared_parameters:
            networks[0] = networks[0].get_actor()
        network_outputs = [
            self._apply_network(policy, index, networks[index], carry[index], observation, mask)
            for index, mask in enumerate((action_mask, None)[: len(networks)])
        ]
        categorical, gaussian = network_outputs[0][1]
        value = network_outputs[-1][2] if self._has_shared_parameters else None
        discrete_actions, continuous_actions = categorical.compute_mode(), gaussian.mean
        if explore:
            is_mixed = self._action_codec.sizes and self._action_codec.dimensions
            keys = split_key(key) if is_mixed else (key, key)
            discrete_actions, continuous_actions = (
                categorical.sample(keys[0]),
                gaussian.sample(keys[1]),
            )
        is_squashed = self.options.distribution == "squashed"
        scaled_actions = self._action_scale.scale_actions(policy.action_scale, continuous_actions)
        action = self._action_codec.join_components(
            discrete_actions, jnp.tanh(scaled_actions) if is_squashed else scaled_actions
        )
        next_carry = tuple(
            self._encoder.make_next_carry(features, action) for features, _, _ in network_outputs
        )
        log_probability = network_outputs[0][1].compute_log_probability(
            discrete_actions, continuous_actions
        )
        return Decision(
            action,
            next_carry,
            PolicyExtras(continuous_actions, log_probability, value, carry, next_carry[-1]),
        )

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, rows = state.policy, trajectory.observation
        policy = policy._replace(
            statistics=self._encoder.update_statistics(policy.statistics, rows),
            critic_statistics=policy.critic_statistics
            and self._critic_encoder.update_statistics(policy.critic_statistics, rows),
        )
        return state._replace(policy=policy)

    def compute_values(
        self, policy: OnPolicyActorState, trajectory: Transition
    ) -> tuple[Float[Array, "time envs"], Float[Array, "time envs"]]:
        """Returns the values of each transition's observation and next observation.

        Most of the latter are the former, shifted by one step, so the critic is evaluated only at
        truncations and at the last step. On an accelerator, whose loops wait for the host unless
        their length is static, a small critic is evaluated on all of them instead.
        """
        critic, value = self._get_network(policy, -1).get_critic(), trajectory.extras.value

        def compute_value(observation: Array, carry: RecurrentCarry | None = None) -> Array:
            return self._apply_network(policy, -1, critic, carry, observation)[2]

        def compute_all_values(rows: Array) -> Array:
            if not uses_cpu_kernels():
                return jax.vmap(compute_value)(rows)
            chunks = rows.reshape(self._count_chunks(rows[..., 0].size), -1, rows.shape[-1])
            return jax.lax.map(compute_value, chunks).reshape(rows.shape[:-1])

        if value is None:
            value = compute_all_values(trajectory.observation)
            if not uses_cpu_kernels():
                return value, compute_all_values(trajectory.next_observation)
        time_indices = jnp.arange(len(trajectory.reward))
        needs_evaluation = trajectory.truncated.any(1) | (time_indices == len(time_indices) - 1)

        def evaluate_next_step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            step_index = (needs_evaluation & (time_indices > carry[0])).argmax()
            recurrent_carry = jax.tree.map(
                lambda x: x[step_index], trajectory.extras.next_critic_carry
            )
            next_value = compute_value(trajectory.next_observation[step_index], recurrent_carry)
            return step_index, carry[1].at[step_index].set(next_value)

        initial_carry = jnp.int32(-1), jnp.roll(value, -1, axis=0)
        return value, jax.lax.while_loop(
            lambda carry: carry[0] < len(time_indices) - 1, evaluate_next_step, initial_carry
        )[1]

    def _count_chunks(self, row_count: int) -> int:
        """Returns the number of equal chunks in which a network processes `row_count` rows."""
        if self._has_shared_parameters or not (self._is_narrow and uses_cpu_kernels()):
            return 1
        sizes = range(MAX_CHUNK_SIZE, MAX_CHUNK_SIZE // 4, -1)
        return next((row_count // size for size in sizes if row_count % size == 0), 1)

    def prepare_samples(
        self, state: AgentState, trajectory: Transition
    ) -> tuple[AgentState, TrainingSamples, LossTerms]:
        """Applies `estimate_advantages` to `trajectory`, with the values of `compute_values`."""
        values = self.compute_values(state.policy, trajectory)
        return estimate_advantages(
            self.options, self._action_codec, self._layouts[-1], state, trajectory, *values
        )

    def _evaluate_minibatch(
        self,
        network_index: int,
        flat_parameters: ActorCriticParameters | Vector,
        statistics: EncoderStatistics,
        batch: Minibatch[TrainingSamples],
        is_critic: Array | None = None,
    ) -> tuple[ActionDistribution, Array, LossTerms]:
        """With `is_critic`, `flat_parameters` are those of one of the `ActorCriticTasks`."""
        layout = self._layouts[network_index]
        if self._tasks and is_critic is not None:
            layout = self._tasks.layout
        network = layout.unflatten_parameters(flat_parameters)
        features = network.encoder(
            statistics, batch.observation, batch.recurrent_inputs[network_index]
        ).reshape(-1, network.encoder.size)
        mask = None if network_index else batch.samples.action_mask
        distribution, value = network.predict_policy_value(features, mask)
        if is_critic is not None:
            distribution = stop_gradient_where(is_critic, distribution)
            value = stop_gradient_where(~is_critic, value)
        return distribution, value, network.compute_auxiliary_losses(features)

    def compute_loss(
        self,
        flat_parameters: ActorCriticParameters | Vector,
        network_index: int,
        state: AgentState,
        batch: Minibatch[TrainingSamples],
        key: PRNGKeyArray,
        is_critic: Array | None = None,
    ) -> tuple[Array, LossTerms]:
        """Returns the total loss and mean terms of the actor and/or critic at `network_index`."""
        options, samples = self.options, batch.samples
        statistics = state.policy.get_statistics(network_index)
        distribution, value, terms = self._evaluate_minibatch(
            network_index, flat_parameters, statistics, batch, is_critic
        )
        if network_index == len(self._layouts) - 1:
            value_loss = losses.compute_error_loss(options.value_loss, value - samples.value_target)
            terms["loss/value"] = options.value_weight * value_loss
        if network_index == 0:
            log_probability = distribution.compute_log_probability(
                samples.discrete_actions, samples.continuous_actions
            )
            terms |= self._policy_loss(log_probability, samples.log_probability, samples.advantage)
            entropy = distribution.compute_entropy(options.distribution == "squashed", key)
            terms["learner/entropy"] = jax.lax.stop_gradient(entropy)
            if temperature := state.learner.temperature:
                target_entropy = self._temperature.compute_target_entropy(
                    distribution.categorical.compute_max_entropy()
                )
                terms["learner/entropy_target"] = target_entropy
                terms["loss/entropy"] = -temperature.value * entropy
            elif options.entropy_weight == "auto":
                if self._action_codec.sizes:
                    discrete_entropy = distribution.categorical.compute_entropy()
                    terms["loss/entropy"] = -AUTO_ENTROPY_WEIGHT * discrete_entropy
            elif options.entropy_weight:
                terms["loss/entropy"] = -options.entropy_weight * entropy
        total_loss = sum(x for name, x in terms.items() if name.startswith("loss/")).mean()  # type: ignore[union-attr]
        # Stacking the terms averages them all in one reduction.
        return total_loss, dict(zip(terms, jnp.stack(list(terms.values())).mean(1), strict=True))

    def _apply_update(
        self,
        state: AgentState,
        network_index: int,
        flat_parameters: ActorCriticParameters,
        terms: LossTerms,
    ) -> AgentState:
        """Stores `flat_parameters` and steps the temperature, whose value is added to `terms`."""
        network_parameters, learner = list(state.policy.networks), state.learner
        network_parameters[network_index] = flat_parameters
        if "learner/entropy_target" in terms:
            terms["learner/temperature"] = learner.temperature.value
            excess_entropy = terms["learner/entropy"] - terms["learner/entropy_target"]
            temperature = self._temperature.step(learner.temperature, excess_entropy)
            learner = learner._replace(temperature=temperature)
        return AgentState(state.policy._replace(networks=tuple(network_parameters)), learner)

    def _step_actor(
        self,
        state: AgentState,
        batch: Minibatch[TrainingSamples],
        step_scale: Array,
        key: PRNGKeyArray,
    ) -> tuple[AgentState, LossTerms]:
        assert self._actor_step
        actor_parameters, statistics = state.policy.networks[0], state.policy.statistics
        old_distribution, *_ = self._evaluate_minibatch(0, actor_parameters, statistics, batch)
        step_output = self._actor_step(
            lambda flat_parameters: self.compute_loss(flat_parameters, 0, state, batch, key)[0],
            lambda flat_parameters: old_distribution.compute_kl_divergence(
                self._evaluate_minibatch(0, flat_parameters, statistics, batch)[0]
            ).mean(),
            actor_parameters.vector,
            step_scale,
        )
        _, terms = self.compute_loss(step_output.parameters, 0, state, batch, key)
        terms |= {
            "learner/divergence": step_output.divergence,
            "learner/step_fraction": step_output.fraction,
        }
        actor_parameters = actor_parameters.replace_vector(step_output.parameters)
        return self._apply_update(state, 0, actor_parameters, terms), terms

    def _update_action_scale(
        self,
        state: AgentState,
        behaviour_policy: OnPolicyActorState,
        batch: Minibatch[TrainingSamples],
    ) -> AgentState:
        """Steps the action scale on `batch`, which `behaviour_policy` collected."""
        old_action_scale, (policy, learner) = behaviour_policy.action_scale, state
        assert old_action_scale
        gaussian = self._evaluate_minibatch(
            0, behaviour_policy.networks[0], behaviour_policy.statistics, batch
        )[0].gaussian
        new_action_scale = self._action_scale.update(
            old_action_scale, gaussian, batch.samples.continuous_actions, batch.samples.advantage
        )
        is_reset = (
            old_action_scale.log_factor - new_action_scale.log_factor
        ).max() > RESET_CONTRACTION
        statistics = jax.tree.map(
            partial(jnp.where, is_reset), RewardStatistics.init(), learner.reward_statistics
        )
        scale = policy.scale._replace(rollouts=jnp.where(is_reset, 0.0, policy.scale.rollouts))
        return AgentState(
            policy._replace(scale=scale, action_scale=new_action_scale),
            learner._replace(reward_statistics=statistics),
        )

    def _run_epochs(
        self,
        sequences: SequenceDataset[TrainingSamples],
        minibatch_indices: Int[Array, "updates sequences"] | None,
        keys: PRNGKeyArray,
        step_scale: Array,
        state: AgentState,
        is_critic: Array | None = None,
        *,
        is_actor: bool = False,
    ) -> tuple[AgentState, LossTerms]:
        """Applies one optimiser step per key, and returns each step's terms.

        It trains the last network, or with `is_actor` an actor that is a separate network.
        """
        network_index = 0 if is_actor else len(self._layouts) - 1
        loss_names: list[str] = []
        term_names: list[str] = []
        optimizer_field = "actor_optimizer" if is_actor else "optimizer"

        def update_on_minibatch(state: AgentState, inputs: tuple) -> tuple[AgentState, Array]:
            flat_parameters, (indices, key) = state.policy.networks[network_index], inputs

            def compute_gradient(indices: Array | None, key: PRNGKeyArray) -> PyTree:
                batch = sequences.get_minibatch(indices)
                gradient, terms = jax.grad(self.compute_loss, has_aux=True)(
                    flat_parameters, network_index, state, batch, key, is_critic
                )
                loss_names[:] = terms
                return gradient, jnp.stack(list(terms.values()))

            all_indices = jnp.arange(sequences.sequence_count) if indices is None else indices
            if (chunk_count := self._count_chunks(len(all_indices))) > 1:
                gradient, loss_values = average_over_chunks(
                    compute_gradient,
                    all_indices.reshape(chunk_count, -1),
                    split_key(key, chunk_count),
                )
            else:
                gradient, loss_values = compute_gradient(indices, key)
            terms = dict(zip(loss_names, loss_values, strict=True))
            optimizer_state = getattr(state.learner, optimizer_field)
            step_output = self._optimizer.step(flat_parameters, gradient, optimizer_state)
            learner = state.learner._replace(**{optimizer_field: step_output.state})
            state = state._replace(learner=learner)
            # Adam is invariant to the gradient scale, so `step_scale` multiplies the update.
            flat_parameters = optax.incremental_update(
                step_output.parameters, flat_parameters, step_scale
            )
            state = self._apply_update(state, network_index, flat_parameters, terms)
            terms["learner/gradient_norm"] = step_output.gradient_norm
            term_names[:] = terms
            return state, jnp.stack(list(terms.values()))

        state, term_values = jax.lax.scan(update_on_minibatch, state, (minibatch_indices, keys))
        return state, dict(zip(term_names, term_values.T, strict=True))

    def learn(self, state: AgentState, batch: Transition, key: PRNGKeyArray) -> Learned:
        behaviour_policy = state.policy
        state, samples, metrics = self.prepare_samples(state, batch)
        metrics |= self._optimizer.get_metrics(state.learner.optimizer)
        recurrent_states = tuple(carry and carry.state for carry in batch.extras.carries)
        sequences = SequenceDataset(
            batch.observation, samples, recurrent_states, self.options.sequence_steps
        )
        minibatch_count = self._count_minibatches(batch.reward.shape[1])
        keys = split_key(key, 2 + self._epochs * minibatch_count)
        step_scale = metrics["learner/step_scale"]
        if self._actor_step:
            state, terms = self._step_actor(state, sequences.get_minibatch(), step_scale, keys[0])
            metrics |= terms

        minibatch_indices = sample_minibatch_indices(
            keys[1], sequences.sequence_count, self._epochs, minibatch_count
        )
        run_epochs = partial(self._run_epochs, sequences, minibatch_indices, keys[2:], step_scale)
        state, terms = self._tasks.train(run_epochs, state) if self._tasks else run_epochs(state)
        if state.learner.actor_optimizer is not None:
            state, actor_terms = run_epochs(state, is_actor=True)
            norm_name = "learner/gradient_norm"
            terms |= actor_terms | {norm_name: jnp.hypot(terms[norm_name], actor_terms[norm_name])}
        metrics |= dict(zip(terms, jnp.stack(list(terms.values())).mean(1), strict=True))
        if behaviour_policy.action_scale:
            metrics["learner/action_scale"] = jnp.exp(
                behaviour_policy.action_scale.log_factor.min()
            )
            state = self._update_action_scale(state, behaviour_policy, sequences.get_minibatch())
        metrics["loss/total"] = sum(x for name, x in metrics.items() if name.startswith("loss/"))  # type: ignore[assignment]
        return Learned(state, metrics)
