"""Fitted Q evaluation (Le et al., 2019) of an offline agent's greedy policy, with a time limit.

A logged return ends at the time limit, whereas a critic that bootstraps through truncations has an
infinite horizon. To estimate the same quantity as the logs, the Q-function also takes the number
of remaining steps, h:

    Q(s, a, h) = r + gamma * Q(s', pi(s'), h - 1), with Q(s, a, 0) = 0.

The dynamics are independent of h, so each transition is trained on with a random h.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.agents.off_policy.transitions import TransitionReader
from plywise.agents.offline.agent import OfflineActorState, OfflineAgent
from plywise.agents.offline.critics import CriticParameters, ScalarEnsemble
from plywise.core.agent import AgentState, Learned
from plywise.core.devices import prevent_fusion
from plywise.core.spec import Spec
from plywise.maths.losses import compute_error_loss
from plywise.networks.observation_encoder import encode_action_features
from plywise.replay.windows import Windows

HIDDEN_SIZES, BATCH_SIZE, LEARNING_RATE, TARGET_RATE = (64, 64), 256, 2e-3, 0.2
"""Independent of the agent's options, so that the estimates of different runs are comparable."""
UNLIMITED_HORIZON = 1e6
"""The remaining steps of every state, if the data has no time limit."""

type Horizons = Float[Array, " transitions"]


class RewardSummary(NamedTuple):
    """Statistics over all transitions of a dataset."""

    mean: float
    variance: float
    minimum: float
    maximum: float
    termination_rate: float


class FQEState(NamedTuple):
    parameters: CriticParameters
    target_parameters: CriticParameters
    optimizer: optax.OptState


def sum_discounts(discount: float, horizons: Array) -> Array:
    """Returns the sum of `discount` ** t over the steps t < `horizons`."""
    if discount in (0, 1):
        return horizons if discount else jnp.minimum(horizons, 1)
    return -jnp.expm1(horizons * math.log(discount)) / (1 - discount)


class FittedQEvaluation:
    """Learns Q in reward units. The `policy` of its `AgentState` is the evaluated, fixed policy."""

    def __init__(
        self,
        agent: OfflineAgent,
        spec: Spec,
        rewards: RewardSummary,
        time_limit: int | None,
        update_count: int,
    ):
        """The learning rate decays to 0 over `update_count` updates."""
        options = dataclasses.replace(agent.options, batch_size=BATCH_SIZE)
        options = dataclasses.replace(options, n_step=1) if options.n_step > 1 else options
        self._agent, self._action_codec, self._rewards = agent, spec.actions, rewards
        self._discount, self._time_limit = options.discount, time_limit
        self.max_horizon = float(time_limit or UNLIMITED_HORIZON)
        self._reader = TransitionReader(options, spec)
        self.sampling = self._reader.sampling
        self._network = ScalarEnsemble(
            self._reader,
            options.make_encoder(spec),
            spec.actions.feature_size + 1,
            HIDDEN_SIZES,
            "relu",
            member_count=1,
            layer_norm=True,
        )
        self._transformation = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, update_count))
        self._continuation_rate = self._discount * (1 - rewards.termination_rate)

    def init(self, key: PRNGKeyArray) -> FQEState:
        parameters = self._network.layout.init(key)
        return FQEState(parameters, parameters, self._transformation.init(parameters))

    def _get_error_scale(self) -> Array:
        """Returns the standard deviation of the TD error of the baseline in `_predict_values`."""
        mean, variance, _, _, termination_rate = self._rewards
        mean_value = mean * sum_discounts(self._continuation_rate, jnp.float32(self.max_horizon))
        termination_variance = (
            (self._discount * mean_value) ** 2 * termination_rate * (1 - termination_rate)
        )
        return jnp.maximum(jnp.sqrt(variance + termination_variance), 1e-6 * abs(mean) + 1e-12)

    def _predict_values(
        self,
        parameters: CriticParameters,
        policy: OfflineActorState,
        batch: Windows,
        action: Array,
        horizons: Horizons,
        *,
        is_next: bool,
    ) -> Float[Array, " transitions"]:
        """Returns a baseline from the mean reward and termination rate, plus a residual."""
        time_feature = sum_discounts(self._discount, horizons) / sum_discounts(
            self._discount, jnp.float32(self.max_horizon)
        )
        inputs = jnp.column_stack(
            [encode_action_features(self._action_codec, action), 2 * time_feature - 1]
        )
        residual = self._network(parameters, policy.statistics, batch, inputs, is_next=is_next)[0]
        step_count = sum_discounts(self._continuation_rate, horizons)
        return (
            self._rewards.mean * step_count
            + self._get_error_scale() * jnp.sqrt(step_count) * residual
        )

    def _predict_policy_values(
        self,
        parameters: CriticParameters,
        policy: OfflineActorState,
        batch: Windows,
        horizons: Horizons,
        *,
        is_next: bool,
    ) -> Float[Array, " transitions"]:
        """Returns Q(s, pi(s), h), clipped to the returns that the logged rewards can add up to."""
        agent, rewards = self._agent, self._rewards
        action = agent.select_greedy_action(
            agent.predict_distribution(policy, self._reader, batch, is_next=is_next)
        )
        values = self._predict_values(parameters, policy, batch, action, horizons, is_next=is_next)
        step_count = sum_discounts(self._discount, horizons)
        return values.clip(
            min(0, rewards.minimum) * step_count, max(0, rewards.maximum) * step_count
        )

    def estimate_returns(
        self, state: AgentState, batch: Windows, horizons: Float[Array, " windows"]
    ) -> Float[Array, " windows"]:
        """Returns the policy's discounted return over `horizons` from the start of each window."""
        horizons = jnp.tile(horizons, self.sampling.window - 1)
        values = self._predict_policy_values(
            state.learner.parameters, state.policy, batch, horizons, is_next=False
        )
        return values[: len(batch.steps)]

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        (policy, learner), transitions = state, self._reader.read_transitions(batch)
        horizons = next_horizons = jnp.full(len(transitions.action), self.max_horizon)
        if self._time_limit:
            uniforms = prevent_fusion(jax.random.uniform(key, horizons.shape))
            next_horizons = jnp.floor(uniforms * self._time_limit)
            horizons = next_horizons + 1
        next_value = self._predict_policy_values(
            learner.target_parameters, policy, batch, next_horizons, is_next=True
        )
        target = transitions.sum_rewards(transitions.rewards)
        target += transitions.discount_value(next_value)

        def compute_loss(parameters: CriticParameters) -> Array:
            value = self._predict_values(
                parameters, policy, batch, transitions.action, horizons, is_next=False
            )
            error = (value - target) / self._get_error_scale()
            return transitions.compute_mean(compute_error_loss("squared", error))

        loss, gradient = jax.value_and_grad(compute_loss)(learner.parameters)
        updates, optimizer_state = self._transformation.update(gradient, learner.optimizer)
        parameters = optax.apply_updates(learner.parameters, updates)
        target_parameters = optax.incremental_update(
            parameters, learner.target_parameters, TARGET_RATE
        )
        learner = FQEState(parameters, target_parameters, optimizer_state)
        return Learned(AgentState(policy, learner), {"fqe/loss": loss})
