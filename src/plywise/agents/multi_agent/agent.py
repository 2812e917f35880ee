"""Presents all agents of an environment as one `Agent`, and dispatches to homogeneous groups."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plywise.agents.multi_agent.group_learner import (
    AgentGroup,
    CriticInput,
    GroupActorState,
    GroupBatch,
    GroupLearnerState,
    GroupObservation,
)
from plywise.agents.multi_agent.networks import GroupParameters
from plywise.agents.multi_agent.options import MultiAgentOptions
from plywise.core.agent import AgentState, Decision, Learned, Schedule
from plywise.core.multi_agent_codec import ABSENT, ACTING, TRUNCATED
from plywise.core.prng import split_key
from plywise.core.spaces import serialise_space
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.running_statistics import Normaliser
from plywise.maths.schedules import add_steps_saturating, anneal_linearly, is_before
from plywise.replay.windows import Windows


class MultiAgentActorState(NamedTuple):
    actors: tuple[GroupActorState, ...]
    normaliser: Normaliser
    steps: Int[Array, ""]
    """Number of environment steps observed, which determines the end of the warm-up."""


class MultiAgentLearnerState(NamedTuple):
    groups: tuple[GroupLearnerState, ...]
    updates: Int[Array, ""]


class MultiAgent:
    def __init__(self, options: MultiAgentOptions, spec: Spec):
        self.options, self._spec, self._codec = options, spec, spec.multi_agent_codec
        self.input_descriptions: dict[str, str] = {}
        codec = self._codec
        agent_options: list[Any] = options.resolve_agent_options(codec)[0]
        indices_by_signature: dict[tuple[str, str], list[int]] = {}
        for team, team_indices in codec.teams.items():
            for index in team_indices:
                observation_space = serialise_space(
                    codec.observations[index].space, include_bounds=False
                )
                action_space = serialise_space(codec.actions[index].space, include_bounds=True)
                indices_by_signature.setdefault(
                    (team, str((agent_options[index], observation_space, action_space))), []
                ).append(index)
        self.groups = [
            AgentGroup(
                agent_options[agent_indices[0]],
                agent_options[agent_indices[0]].make_update_config(codec.actions[agent_indices[0]]),
                codec,
                agent_indices,
            )
            for agent_indices in indices_by_signature.values()
        ]
        for group in self.groups:
            group.build_critics(self.groups)
        self._feature_agent_indices = np.repeat(
            np.arange(len(agent_options)), [x.size for x in codec.observations]
        )
        """The agent index of each feature of the joint observation."""

    def schedule(self, num_envs: int) -> Schedule:
        sampling = self.options.replay_options.make_replay_sampling(
            self._spec, self.options.batch_size, window_length=self.options.n_step + 1
        )
        # The buffer returns fully corrected weights, because `learn` anneals the exponent.
        return self.options.replay_options.make_replay_schedule(
            sampling._replace(priority_correction=1.0)
        )

    def _split_key(self, key: PRNGKeyArray) -> Sequence[PRNGKeyArray]:
        return list(split_key(key, len(self.groups))) if len(self.groups) > 1 else [key]

    def init_policy(self, key: PRNGKeyArray) -> MultiAgentActorState:
        actors = tuple(map(AgentGroup.init_actors, self.groups, self._split_key(key), strict=True))
        normaliser = Normaliser.init(len(self._feature_agent_indices), masked=True)
        return MultiAgentActorState(actors, normaliser, jnp.int32(0))

    def init_learner(
        self, policy: MultiAgentActorState, key: PRNGKeyArray
    ) -> MultiAgentLearnerState:
        groups = map(
            AgentGroup.init_learner, self.groups, policy.actors, self._split_key(key), strict=True
        )
        return MultiAgentLearnerState(tuple(groups), jnp.int32(0))

    def init_carry(self, num_envs: int) -> None:
        return None

    def split_observations(
        self, policy: MultiAgentActorState, observation: Array, action_mask: Array
    ) -> list[GroupObservation]:
        """Normalises the joint `observation`, [batch, features], and splits it by group."""
        features = policy.normaliser(observation[:, : len(self._feature_agent_indices)]).T
        status = self._codec.get_status(observation).T
        return [
            GroupObservation(
                _take_rows(features, group.observation_columns),
                _gather_agent_columns(action_mask, group.mask_columns),
                _take_rows(status, group.agent_indices),
            )
            for group in self.groups
        ]

    def act(
        self,
        policy: MultiAgentActorState,
        carry: None,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        group_observations, group_actions, logit_sum = (
            self.split_observations(policy, observation, action_mask),
            [],
            0.0,
        )
        is_warming_up = is_before(policy.steps, self.options.warmup_steps)
        for group, actors, group_observation, group_key in zip(
            self.groups, policy.actors, group_observations, self._split_key(key), strict=True
        ):
            weights = (
                actors.behaviour_weights
                if explore and actors.behaviour_weights is not None
                else actors.weights
            )
            outputs = group.compute_actor_outputs(
                group.actors.layout.unflatten_parameters(weights), group_observation
            )
            if explore:
                action = group.action_head.sample_action(
                    outputs, group_observation.mask, is_warming_up, group_key
                )
            else:
                action = group.action_head.select_greedy_action(outputs, group_observation.mask)
            group_actions.append(action.reshape(*group_observation.status.shape, -1).swapaxes(0, 1))
            logit_sum += outputs[:, 0].reshape(group_observation.status.shape).sum(0)  # type: ignore[assignment]
        column_order = np.concatenate(
            [group.action_columns.ravel() for group in self.groups]
        ).argsort()
        joint_action = jnp.concatenate(
            [group_action.reshape(len(observation), -1) for group_action in group_actions], axis=-1
        )
        # Exposes a NaN to the finiteness check, which selecting a discrete action would hide.
        return Decision(
            _take_rows(joint_action.T, column_order).T,
            None,
            {"logit": logit_sum} if action_mask.size else None,
        )

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, learner = state
        observations = trajectory.observation.reshape(trajectory.reward.size, -1)
        is_acting = self._codec.get_status(observations) == ACTING
        agent_rewards = trajectory.shares.reshape(len(observations), -1)
        normaliser = policy.normaliser.update_statistics(
            observations[:, : len(self._feature_agent_indices)],
            is_acting[:, self._feature_agent_indices],
        )
        is_absent = (
            self._codec.get_status(trajectory.next_observation.reshape(observations.shape))
            == ABSENT
        )
        agent_arrays = agent_rewards, is_absent | trajectory.terminated.reshape(-1, 1), is_acting
        groups = (
            group.observe(
                group_learner,
                *(x[:, group.agent_indices] for x in agent_arrays),
                learner.updates > 0,
            )  # type: ignore[call-arg]
            for group, group_learner in zip(self.groups, learner.groups, strict=True)
        )
        policy = MultiAgentActorState(
            policy.actors, normaliser, add_steps_saturating(policy.steps, len(observations))
        )
        return AgentState(policy, learner._replace(groups=tuple(groups)))

    def _compute_importance_weights(
        self, batch: Windows, update_count: Array
    ) -> Float[Array, " batch"]:
        """Returns the importance weights of `batch`, annealing the exponent by `update_count`."""
        replay_options = self.options.replay_options
        if not replay_options.prioritised:
            return batch.weight
        weight = batch.weight ** anneal_linearly(
            update_count,
            replay_options.priority_correction,
            1.0,
            self.options.priority_correction_updates,
        )
        return weight / weight.mean()

    def _count_transition_steps(self, batch: Windows) -> Int[Array, " batch"]:
        """Returns the length of each transition, which ends early if an agent joins or leaves."""
        n_step, observations = self.options.n_step, batch.rows.observation
        status = self._codec.get_status(observations[:, :n_step].reshape(-1, observations.shape[2]))
        is_acting = (status == ACTING).reshape(len(observations), n_step, -1)
        has_same_agents = (is_acting == is_acting[:, :1]).all(2)
        unchanged_steps = jnp.where(has_same_agents, n_step, np.arange(n_step)[None]).min(1)
        return jnp.minimum(batch.steps, unchanged_steps).clip(1)

    def make_group_batches(
        self, state: AgentState, batch: Windows, key: PRNGKeyArray
    ) -> list[GroupBatch]:
        """Returns one `GroupBatch` per group, built from the joint transitions in `batch`."""
        policy, learner, groups, records = *state, self.groups, batch.rows
        step_counts = self._count_transition_steps(batch)
        next_observation, next_action_mask = (
            jnp.take_along_axis(x, step_counts[:, None, None], axis=1)[:, 0]
            for x in (records.observation, records.action_mask)
        )
        observations = self.split_observations(
            policy, records.observation[:, 0], records.action_mask[:, 0]
        )
        next_observations = self.split_observations(policy, next_observation, next_action_mask)
        is_terminal = (
            records.terminated & (np.arange(self.options.n_step + 1)[None] < step_counts[:, None])
        ).any(1)
        next_key, resample_key, smoothing_key = split_key(key, 3)
        is_acting = [group_observation.status == ACTING for group_observation in observations]
        # At a time limit, all truncated agents count as present in the next state. An agent that is
        # truncated while others still act counts as absent.
        is_time_limit = (self._codec.get_status(next_observation) != ACTING).all(1)[None]
        is_present_next = [
            (x.status == ACTING) | ((x.status == TRUNCATED) & is_time_limit)
            for x in next_observations
        ]
        online_actors = [actors.weights for actors in policy.actors]
        target_actors = [
            weights if group_learner.target_actors is None else group_learner.target_actors
            for weights, group_learner in zip(online_actors, learner.groups, strict=True)
        ]

        def sample_group_inputs(
            weights: list[GroupParameters],
            group_observations: list[GroupObservation],
            key: PRNGKeyArray,
        ) -> Iterable[tuple[Array, ...]]:
            group_samples = map(
                AgentGroup.sample_inputs,
                groups,
                weights,
                group_observations,
                self._split_key(key),
                strict=True,
            )
            return zip(*group_samples, strict=True)

        actions = [
            x.action_head.encode_action(
                _gather_agent_columns(records.action[:, 0], x.action_columns)
            )
            for x in groups
        ]
        critic_inputs = _make_critic_inputs(
            list(map(AgentGroup.make_inputs, groups, observations, actions, strict=True)), is_acting
        )
        next_inputs, next_entropy = sample_group_inputs(target_actors, next_observations, next_key)
        next_critic_inputs = self._make_target_inputs(next_inputs, is_present_next, smoothing_key)
        value_inputs: Sequence[tuple[CriticInput, CriticInput] | None] = [None] * len(groups)
        resampled_inputs: Sequence[tuple[CriticInput, Array] | None] = [None] * len(groups)
        if any(group.value_networks for group in groups):
            observation_inputs = (
                list(map(AgentGroup.make_inputs, groups, x, strict=True))
                for x in (observations, next_observations)
            )
            value_inputs = list(
                zip(
                    *map(
                        _make_critic_inputs,
                        observation_inputs,
                        (is_acting, is_present_next),
                        strict=True,
                    ),
                    strict=True,
                )
            )
            inputs, entropy = sample_group_inputs(online_actors, observations, resample_key)
            resampled_inputs = list(
                zip(_make_critic_inputs(inputs, is_acting), entropy, strict=True)
            )
        weight, group_batches = self._compute_importance_weights(batch, learner.updates)[None], []
        for index, group in enumerate(groups):
            is_valid = is_acting[index] & (batch.steps > 0)[None]
            group_batches.append(
                GroupBatch(
                    group_observation=observations[index],
                    critic_input=critic_inputs[index],
                    rewards=_take_rows(records.shares[:, :-1].T, group.agent_indices),
                    step_counts=step_counts,
                    continuation_mask=(next_observations[index].status != ABSENT)
                    & ~is_terminal[None],
                    sample_weight=is_valid / jnp.maximum(is_valid.sum(1, keepdims=True), 1),
                    importance_weight=weight,
                    next_critic_input=next_critic_inputs[index],
                    next_entropy=next_entropy[index],
                    value_inputs=value_inputs[index],
                    resampled=resampled_inputs[index],
                )
            )
        return group_batches

    def _make_target_inputs(
        self, inputs: Sequence[Array], is_present_next: list[Array], key: PRNGKeyArray
    ) -> list[CriticInput]:
        """Returns each group's target critic input, with that group's target policy smoothing."""
        critic_inputs = _make_critic_inputs(inputs, is_present_next)
        for index, (group, group_key) in enumerate(
            zip(self.groups, self._split_key(key), strict=True)
        ):
            if (smoothing := group.update_config.smoothing) and smoothing.target_noise:
                group_arguments = zip(self.groups, inputs, self._split_key(group_key), strict=True)
                smoothed_inputs = [
                    other_group.smooth_actions(group_input, smoothing, key)
                    for other_group, group_input, key in group_arguments
                ]
                critic_inputs[index] = (
                    _make_critic_inputs(smoothed_inputs, is_present_next)[index]
                    if group.update_config.smooths_all_agents
                    else critic_inputs[index]._replace(own_input=smoothed_inputs[index])
                )
        return critic_inputs

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        (policy, learner), (batch_key, actor_key) = state, split_key(key)
        group_batches, keys = (
            self.make_group_batches(state, batch, batch_key),
            self._split_key(actor_key),
        )
        group_results = [
            group.learn(
                policy.actors[index],
                learner.groups[index],
                group_batches[index],
                learner.updates,
                keys[index],
            )
            for index, group in enumerate(self.groups)
        ]
        actors, groups, group_metrics, errors = zip(*group_results, strict=True)
        is_valid = jnp.concatenate([group_batch.sample_weight > 0 for group_batch in group_batches])
        error_sum = jnp.where(is_valid, jnp.concatenate(errors), 0).sum(0)
        error = error_sum / jnp.maximum(is_valid.sum(0), 1)
        next_state = AgentState(
            policy._replace(actors=actors), MultiAgentLearnerState(groups, learner.updates + 1)
        )
        return Learned(next_state, self._average_team_metrics(group_metrics), error)

    def _average_team_metrics(self, group_metrics: Sequence[dict[str, Array]]) -> dict[str, Array]:
        """Returns each metric averaged over the agents of each team, and the total loss."""
        team_by_agent = {
            index: team
            for team, agent_indices in self._codec.teams.items()
            for index in agent_indices
        }
        values_by_name: dict[str, list[Array]] = {}
        for group, agent_metrics in zip(self.groups, group_metrics, strict=True):
            for name, values in agent_metrics.items():
                values_by_name.setdefault(
                    f"{name}/{team_by_agent[int(group.agent_indices[0])]}", []
                ).append(values)
        metrics = {name: jnp.concatenate(values).mean() for name, values in values_by_name.items()}
        losses = [x for name, x in metrics.items() if name.startswith("loss/")]
        return metrics | {"loss/total": jnp.stack(losses).sum()}


def _take_rows(array: Array, indices: np.ndarray) -> Array:
    """Returns `array[indices]`, using a slice instead of a gather for consecutive indices."""
    flat_indices = indices.ravel()
    if len(flat_indices) and (np.diff(flat_indices) == 1).all():
        return array[flat_indices[0] : flat_indices[-1] + 1].reshape(
            *indices.shape, *array.shape[1:]
        )
    return array[indices]


def _gather_agent_columns(joint_array: Array, columns: np.ndarray) -> Array:
    """Gathers `joint_array`, [batch, joint columns], into [agents * batch, agent columns]."""
    agent_count, column_count = columns.shape
    return (
        _take_rows(joint_array.T, columns)
        .swapaxes(1, 2)
        .reshape(agent_count * len(joint_array), column_count)
    )


def _make_critic_inputs(
    inputs: Sequence[Array], presence_masks: Sequence[Array]
) -> list[CriticInput]:
    """Returns each group's critic input, with absent agents zeroed in `all_agents`."""
    masked_inputs = (
        jnp.where(is_present[:, None], x, 0)
        for x, is_present in zip(inputs, presence_masks, strict=True)
    )
    joint_input = jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in masked_inputs])
    return [CriticInput(own_input, joint_input) for own_input in inputs]
