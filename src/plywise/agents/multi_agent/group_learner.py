"""Learner for a group of homogeneous agents of one team, batched along the agent axis.

Arrays are [agents, features, batch] or [agents, batch]. An agent's critic input is the
concatenation of its observation, its action features and a presence flag of 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plywise.agents.components.action_heads import (
    ContinuousActionHead,
    MixedActionHead,
    add_smoothing_noise,
)
from plywise.agents.components.options import TargetNoiseOptions
from plywise.agents.components.return_support import CriticScaling, ReturnSupport
from plywise.agents.components.reward_scaling import RewardScaler
from plywise.agents.components.temperature import Temperature, TemperatureState
from plywise.agents.components.value_heads import (
    DistributionalValueHead,
    ScalarValueHead,
    ValueHead,
)
from plywise.agents.multi_agent.networks import GroupNetwork, GroupParameters, GroupTrainer
from plywise.agents.multi_agent.options import TeamOptions
from plywise.core.multi_agent_codec import MultiAgentCodec, add_error_context
from plywise.core.prng import split_key
from plywise.maths.losses import compute_min_q
from plywise.maths.returns import compute_n_step_weights
from plywise.maths.running_statistics import RewardStatistics
from plywise.maths.schedules import get_target_rate, update_periodically

OUTPUT_AXIS = -2
"""The axis that a value head decodes: critic outputs are [agents, critics, outputs, batch]."""


class UpdateConfig(NamedTuple):
    """The update settings that differ between the multi-agent algorithms."""

    continuous_head: ContinuousActionHead
    return_support: ReturnSupport | None = None
    """If set, the critics are distributional."""
    collects_with_targets: bool = False
    smoothing: TargetNoiseOptions | None = None
    smooths_all_agents: bool = False
    temperature: Temperature | None = None
    """If set, adds the entropy term, and TD targets use the online actors."""
    actor_uses_min_q: bool = False
    has_value_network: bool = False


class GroupActorState(NamedTuple):
    weights: GroupParameters
    behaviour_weights: GroupParameters | None
    """Target actor parameters if `collect_with_targets` is set, otherwise None."""


class NetworkState(NamedTuple):
    weights: GroupParameters
    target: GroupParameters | None
    optimizer: optax.OptState


class GroupLearnerState(NamedTuple):
    critics: NetworkState
    values: NetworkState | None
    """The state-value networks, if any."""
    target_actors: GroupParameters | None
    actor_optimizer: optax.OptState
    temperature: TemperatureState | None
    actor_metrics: dict[str, Array]
    """Metrics of the latest actor update, repeated for updates that `policy_delay` skips."""
    reward_statistics: RewardStatistics
    support: Array | None
    """See `CriticScaling.support`."""


class GroupObservation(NamedTuple):
    """One group's slice of a batch of joint observations."""

    observation: Array
    mask: Array
    """Action mask, [agents * batch, values]."""
    status: Array


class CriticInput(NamedTuple):
    """The input of a group's centralised critics."""

    own_input: Array
    all_agents: Array
    """Shape [features of all agents, batch], with zeros for absent agents."""


class GroupBatch(NamedTuple):
    """A minibatch prepared for one group."""

    group_observation: GroupObservation
    critic_input: CriticInput
    rewards: Float[Array, "agents n_step batch"]
    step_counts: Int[Array, " batch"]
    """The number of steps of each transition, at most `n_step`."""
    continuation_mask: Array
    """Whether each agent's return continues after the last step."""
    sample_weight: Array
    """Weight in each agent's mean over the steps in which it acted."""
    importance_weight: Array
    next_critic_input: CriticInput
    next_entropy: Array
    value_inputs: tuple[CriticInput, CriticInput] | None
    """The current and next inputs of the value networks, which contain no actions."""
    resampled: tuple[CriticInput, Array] | None
    """For the value networks: the critic input with all actions resampled, and the entropy."""


class AgentGroup:
    def __init__(
        self,
        options: TeamOptions,
        update_config: UpdateConfig,
        codec: MultiAgentCodec,
        agent_indices: list[int],
    ):
        self.options, self.update_config, self.agent_indices = (
            options,
            update_config,
            np.array(agent_indices),
        )
        self._reward_scaler = RewardScaler(options.reward_scale, options.discount)
        with add_error_context(codec.names[agent_indices[0]]):
            self.action_head = MixedActionHead(
                codec.actions[agent_indices[0]],
                update_config.continuous_head,
                options.gumbel_temperature,
                straight_through=options.gumbel != "soft",
            )
        self.observation_columns, self.mask_columns, self.action_columns = (
            np.array([columns[index] for index in agent_indices])
            for columns in (codec.observation_columns, codec.mask_columns, codec.action_columns)
        )
        self.value_input_size = self.observation_columns.shape[1] + 1
        self.critic_input_size = self.value_input_size + self.action_head.codec.feature_size
        layer_sizes = [
            self.value_input_size - 1,
            *options.hidden_sizes,
            self.action_head.output_size,
        ]
        network = GroupNetwork(options, len(agent_indices), layer_sizes)
        self.actors = GroupTrainer(options, network, options.policy_delay)

    def build_critics(self, groups: list[AgentGroup]) -> None:
        """Builds the critics, whose input concatenates the agents of all `groups` in order."""

        def make_networks(
            get_input_size: Callable[[AgentGroup], int], output_size: int, ensemble_size: int
        ) -> GroupTrainer:
            input_agent_indices = np.concatenate(
                [group.agent_indices.repeat(get_input_size(group)) for group in groups]
            )
            layer_sizes = [get_input_size(self), *self.options.hidden_sizes, output_size]
            own_input_mask = input_agent_indices[None] == self.agent_indices[:, None]
            network = GroupNetwork(
                self.options,
                len(self.agent_indices),
                layer_sizes,
                ensemble_size=ensemble_size,
                own_input_mask=own_input_mask,
            )
            return GroupTrainer(self.options, network)

        support = self.update_config.return_support
        output_size, critic_count = support.size if support else 1, self.options.critics
        self.critics = make_networks(
            lambda group: group.critic_input_size, output_size, critic_count
        )
        self.value_networks = (
            make_networks(lambda x: x.value_input_size, 1, 1)
            if self.update_config.has_value_network
            else None
        )

    def init_actors(self, key: PRNGKeyArray) -> GroupActorState:
        weights = self.actors.layout.init(key)
        return GroupActorState(
            weights, weights if self.update_config.collects_with_targets else None
        )

    def init_learner(self, actors: GroupActorState, key: PRNGKeyArray) -> GroupLearnerState:
        def init_network_state(
            networks: GroupTrainer, key: PRNGKeyArray, has_target: bool
        ) -> NetworkState:
            weights = networks.layout.init(key)
            return NetworkState(
                weights, weights if has_target else None, networks.optimizer.init(weights)
            )

        keys, temperature = split_key(key), self.update_config.temperature
        support = self.update_config.return_support
        metric_names = ["loss/actor", "loss/logits"] + ["learner/entropy"] * bool(temperature)
        return GroupLearnerState(
            critics=init_network_state(self.critics, keys[0], not self.value_networks),
            values=init_network_state(self.value_networks, keys[1], True)
            if self.value_networks
            else None,
            target_actors=None if temperature else actors.weights,
            actor_optimizer=self.actors.optimizer.init(actors.weights),
            temperature=temperature.init((len(self.agent_indices), 1)) if temperature else None,
            actor_metrics=dict.fromkeys(metric_names, jnp.zeros(len(self.agent_indices))),
            reward_statistics=RewardStatistics.init(),
            support=support.init_support() if support else None,
        )

    def compute_actor_outputs(
        self, network: GroupNetwork, group_observation: GroupObservation
    ) -> Array:
        """Returns the actors' outputs, [agents * batch, outputs]."""
        outputs = network(group_observation.observation)[:, 0]
        return outputs.swapaxes(1, 2).reshape(-1, self.action_head.output_size)

    def make_inputs(
        self, group_observation: GroupObservation, action_features: Array | None = None
    ) -> Array:
        """Returns the critic inputs for `action_features`, [agents * batch, features].

        Without `action_features`, returns the inputs of the value networks.
        """
        agent_count, _, batch_size = group_observation.observation.shape
        actions = (
            []
            if action_features is None
            else [action_features.reshape(agent_count, batch_size, -1).swapaxes(1, 2)]
        )
        return jnp.concatenate(
            [group_observation.observation, *actions, jnp.ones((agent_count, 1, batch_size))],
            axis=1,
        )

    def sample_inputs(
        self, weights: GroupParameters, group_observation: GroupObservation, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        """Returns the critic inputs for actions sampled with actor `weights`, and the entropy."""
        outputs = self.compute_actor_outputs(
            self.actors.layout.unflatten_parameters(weights), group_observation
        )
        action_features, entropy = self.action_head.sample_relaxed_action(
            outputs, group_observation.mask, key
        )
        return self.make_inputs(group_observation, action_features), entropy.reshape(
            group_observation.status.shape
        )

    def smooth_actions(
        self, inputs: Array, smoothing: TargetNoiseOptions, key: PRNGKeyArray
    ) -> Array:
        """Applies target policy smoothing to the continuous actions in the critic `inputs`."""
        flag_index = self.critic_input_size - 1
        leading_features, continuous_actions, presence_flag = jnp.split(
            inputs, [flag_index - self.action_head.codec.dimensions, flag_index], axis=1
        )
        continuous_actions = add_smoothing_noise(continuous_actions, smoothing, key)
        return jnp.concatenate([leading_features, continuous_actions, presence_flag], axis=1)

    def get_scaling(self, learner: GroupLearnerState) -> CriticScaling:
        transform = self._reward_scaler.get_transform(learner.reward_statistics)
        return CriticScaling(transform, learner.support)

    def make_value_head(self, scaling: CriticScaling) -> ValueHead:
        if support := self.update_config.return_support:
            return DistributionalValueHead(support.make_atoms(scaling), OUTPUT_AXIS)
        return ScalarValueHead(self.options.value_loss, OUTPUT_AXIS)

    def observe(
        self,
        learner: GroupLearnerState,
        rewards: Array,
        terminated: Array,
        is_acting: Array,
        is_trained: Array,
    ) -> GroupLearnerState:
        """Updates the reward statistics, and converts the critics to the new scaling."""
        old_scaling, support = self.get_scaling(learner), self.update_config.return_support
        statistics = learner.reward_statistics.update_statistics(
            rewards, terminated, self.options.discount, is_acting
        )
        learner = learner._replace(reward_statistics=statistics)
        transform = self.get_scaling(learner).transform
        new_scaling = CriticScaling(
            transform,
            support.update_support(old_scaling, statistics, transform, is_trained)
            if support
            else None,
        )

        # Convert the critics' outputs to the new scaling, or every TD target would be biased.
        def convert_layer(*layer: Array) -> tuple[Array, Array]:
            if support:
                converted_layer = support.convert_layer(
                    layer[0], layer[1], old_scaling, new_scaling
                )
            else:
                factor, shift = transform.get_correction(old_scaling.transform)
                converted_layer = factor * layer[0], factor * layer[1] + shift
            return jax.tree.map(partial(jnp.where, is_trained), converted_layer, layer)

        def convert_networks(network_state: Any, networks: Any) -> Any:
            if network_state is None:
                return None
            convert_parameters = partial(networks.map_output_layer, convert_layer)
            weights, target, optimizer = network_state
            return NetworkState(
                convert_parameters(weights), target and convert_parameters(target), optimizer
            )

        return learner._replace(
            critics=convert_networks(learner.critics, self.critics),
            values=convert_networks(learner.values, self.value_networks),
            support=new_scaling.support,
        )

    def compute_target(self, learner: GroupLearnerState, batch: GroupBatch) -> Array:
        """Returns the critics' TD target for `batch`, in scaled units."""
        scaling, mask = self.get_scaling(learner), batch.continuation_mask
        weights, is_last = compute_n_step_weights(
            batch.step_counts, batch.rewards.shape[1], self.options.discount
        )
        rewards, _ = self._reward_scaler.clip_and_shift_rewards(
            learner.reward_statistics,
            scaling.transform,
            batch.rewards,
            is_last[None] & ~mask[:, None],
        )
        reward = (weights[None] * rewards).sum(1) / scaling.transform.scale
        discount = self.options.discount * (weights * is_last).sum(0)[None] * mask
        if self.value_networks and learner.values and batch.value_inputs:
            next_outputs = _apply_critics(
                self.value_networks, learner.values.target, batch.value_inputs[1]
            )
        else:
            next_outputs = _apply_critics(
                self.critics, learner.critics.target, batch.next_critic_input
            )
            if learner.temperature:
                reward += discount * learner.temperature.value * batch.next_entropy
        return self.make_value_head(scaling).compute_target(
            reward, discount, next_outputs.swapaxes(0, 1)
        )

    def _step_critics(
        self,
        networks: GroupTrainer,
        network_state: NetworkState,
        critic_head: ValueHead,
        critic_input: CriticInput,
        target: Array,
        weight: Array,
    ) -> tuple[NetworkState, tuple[Array, ...]]:
        """Takes one gradient step of `networks` towards `target`.

        Also returns each agent's loss, errors, values and the other agents' first-layer term.
        """

        def compute_loss(network: GroupNetwork) -> tuple[Array, tuple[Array, ...]]:
            other_agent_term = network.project_other_agents(critic_input.all_agents)
            outputs = network(critic_input.own_input, other_agent_term)
            losses = critic_head.compute_loss(outputs, target[:, None])
            agent_losses = (weight * losses.sum(1)).sum(1)
            return agent_losses.sum(), (
                agent_losses,
                critic_head.compute_error(outputs, target[:, None]).max(1),
                critic_head.decode_value(outputs)[:, 0],
                other_agent_term,
            )

        gradient, auxiliary_outputs = jax.grad(compute_loss, has_aux=True)(
            networks.layout.unflatten_parameters(network_state.weights)
        )
        step_output = networks.step(network_state.weights, gradient, network_state.optimizer)
        return NetworkState(
            step_output.parameters, network_state.target, step_output.state
        ), auxiliary_outputs

    def learn(
        self,
        actors: GroupActorState,
        learner: GroupLearnerState,
        batch: GroupBatch,
        update_count: Array,
        key: PRNGKeyArray,
    ) -> tuple[GroupActorState, GroupLearnerState, dict[str, Array], Array]:
        """Returns the updated actors and learner state, and each agent's metrics and errors.

        All gradients are taken at the parameters before the update.
        """
        options, scaling = self.options, self.get_scaling(learner)
        critic_head = self.make_value_head(scaling)
        weight, target = (
            batch.sample_weight * batch.importance_weight,
            self.compute_target(learner, batch),
        )
        critics, (loss, errors, value, other_agent_term) = self._step_critics(
            self.critics, learner.critics, critic_head, batch.critic_input, target, weight
        )
        value = scaling.transform.value_offset + scaling.transform.scale * value
        metrics = {"loss/critics": loss, "learner/value": (batch.sample_weight * value).sum(1)}
        if options.reward_scale == "auto":
            reward = batch.rewards[:, 0]
            is_clipped = (
                self._reward_scaler.clip_rewards(learner.reward_statistics, reward) != reward
            )
            metrics["learner/clipped_rewards"] = (batch.sample_weight * is_clipped).sum(1)
        optimizer_metrics = self.critics.optimizer.get_metrics(learner.critics.optimizer)
        metrics |= {
            name: jnp.full(len(self.agent_indices), rate)
            for name, rate in optimizer_metrics.items()
        }
        value_network = None
        if (
            self.value_networks
            and learner.values
            and learner.temperature
            and batch.resampled
            and batch.value_inputs
        ):
            resampled_input, entropy = batch.resampled
            q_values = critic_head.decode_value(
                _apply_critics(self.critics, learner.critics.weights, resampled_input)
            )
            soft_value = (
                compute_min_q(q_values.swapaxes(0, 1)) + learner.temperature.value * entropy
            )
            value_network, (metrics["loss/value"], *_) = self._step_critics(
                self.value_networks,
                learner.values,
                critic_head,
                batch.value_inputs[0],
                soft_value,
                weight,
            )

        def step_actors(
            weights: GroupParameters, learner: GroupLearnerState
        ) -> tuple[GroupParameters, GroupLearnerState]:
            return self._step_actors(weights, learner, critic_head, batch, other_agent_term, key)

        weights, learner = update_periodically(
            update_count, options.policy_delay, step_actors, actors.weights, learner
        )

        rate = get_target_rate(update_count, options.target_rate, options.target_period)

        def update_target(
            online_weights: GroupParameters, target_weights: GroupParameters | None
        ) -> GroupParameters | None:
            return (
                None
                if target_weights is None
                else optax.incremental_update(online_weights, target_weights, rate)
            )

        critics, value_network = (  # type: ignore[assignment]
            x and x._replace(target=update_target(x.weights, x.target))
            for x in (critics, value_network)
        )
        target_actors = update_target(weights, learner.target_actors)
        learner = learner._replace(
            critics=critics, values=value_network, target_actors=target_actors
        )
        if learner.temperature:
            metrics["learner/temperature"] = learner.temperature.value[:, 0]
        actors = GroupActorState(
            weights, target_actors if self.update_config.collects_with_targets else None
        )
        return actors, learner, metrics | learner.actor_metrics, errors

    def _step_actors(
        self,
        weights: GroupParameters,
        learner: GroupLearnerState,
        critic_head: ValueHead,
        batch: GroupBatch,
        other_agent_term: Array,
        key: PRNGKeyArray,
    ) -> tuple[GroupParameters, GroupLearnerState]:
        """Updates each actor with its own action resampled and the others' as stored in `batch`."""
        group_observation, weight = (
            batch.group_observation,
            batch.sample_weight * batch.importance_weight,
        )
        critics = self.critics.layout.unflatten_parameters(learner.critics.weights)
        member_count = None if self.update_config.actor_uses_min_q else 1

        def compute_mean(per_step_values: Array, weight: Array = weight) -> Array:
            return (weight * per_step_values.reshape(weight.shape)).sum(1)

        def compute_loss(
            network: GroupNetwork,
        ) -> tuple[Array, tuple[dict[str, Array], Array]]:
            outputs = self.compute_actor_outputs(network, group_observation)
            action_features, entropy = self.action_head.sample_relaxed_action(
                outputs, group_observation.mask, key
            )
            critic_outputs = critics(
                self.make_inputs(group_observation, action_features),
                other_agent_term,
                member_count,
            )
            loss = -compute_mean(
                compute_min_q(critic_head.decode_value(critic_outputs).swapaxes(0, 1))
            )
            if learner.temperature:
                loss -= learner.temperature.value[:, 0] * compute_mean(entropy)
            mean_square = compute_mean(
                self.action_head.compute_mean_square(outputs, group_observation.mask)
            )
            terms = {"loss/actor": loss, "loss/logits": self.options.logit_weight * mean_square}
            return (loss + terms["loss/logits"]).sum(), (terms, entropy)

        gradient, (metrics, entropy) = jax.grad(compute_loss, has_aux=True)(
            self.actors.layout.unflatten_parameters(weights)
        )
        step_output = self.actors.step(weights, gradient, learner.actor_optimizer)
        temperature_state = learner.temperature
        if temperature_state and (temperature := self.update_config.temperature):
            max_entropy = self.action_head.compute_max_discrete_entropy(group_observation.mask)
            temperature_state = temperature.step(
                temperature_state,
                compute_mean(entropy - temperature.compute_target_entropy(max_entropy))[:, None],
            )
            metrics["learner/entropy"] = compute_mean(entropy, batch.sample_weight)
        return step_output.parameters, learner._replace(
            actor_optimizer=step_output.state, temperature=temperature_state, actor_metrics=metrics
        )


def _apply_critics(networks: GroupTrainer, weights: Any, critic_input: CriticInput) -> Array:
    network = networks.layout.unflatten_parameters(weights)
    return network(
        critic_input.own_input,
        network.project_other_agents(critic_input.all_agents),
    )
