"""Robust predictable control (Eysenbach et al., 2021): SAC with an information constraint."""

import dataclasses
import math
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.off_policy.agent import OffPolicyActorState, OffPolicyAgent
from plywise.agents.off_policy.sac import SAC
from plywise.core.agent import Agent, AgentState, Decision, Learned
from plywise.core.flat_parameters import Vector
from plywise.core.option_conditions import differs_from
from plywise.core.options import option, override_default
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.distributions import Gaussian
from plywise.networks.mlp import MLP
from plywise.networks.observation_encoder import ObservationEncoder, encode_action_features
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows

MAX_LATENT_MEAN, LATENT_STD_LIMITS, MULTIPLIER_LIMITS = 30.0, (0.1, 10.0), (1e-6, 1e6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RPC(SAC, fixed={"recurrent": False, "memory_size": 0, "sequence_length": 1, "burn_in": 0}):
    """SAC with an information bottleneck, which can act when observations are missing."""

    information_budget: float = option(
        1.0,
        "target information rate of the policy's encoder, in nats per step",
        above=0,
        active_when=differs_from("price_learning_rate", 0),
    )
    latent_size: int = option(
        10, "size of the latent representation that the policy receives", low=1
    )
    prior: Literal["learned", "standard"] = option(
        "learned", "latent prior: learned from the previous latent and action, or standard normal"
    )
    penalise_reward: bool = option(
        True, "subtracts the information cost from the reward, which favours predictable states"
    )
    prior_gradients: bool = option(
        False,
        "backpropagates the information cost through the prior into the previous latent",
        active_when=differs_from("prior", "standard", "with a standard prior"),
    )
    initial_price: float = option(
        1e-3,
        "initial Lagrange multiplier (lambda) of the information cost, in scaled reward per nat",
        low=MULTIPLIER_LIMITS[0],
        high=MULTIPLIER_LIMITS[1],
    )
    price_learning_rate: float = option(
        3e-3, "learning rate of the logarithm of the information cost's Lagrange multiplier", low=0
    )
    hidden_sizes: tuple[int, ...] = override_default(SAC, "hidden_sizes", (256, 256))
    batch_size: int = override_default(SAC, "batch_size", 256)
    n_step: int = override_default(SAC, "n_step", 1)

    def build(self, spec: Spec) -> Agent:
        agent = RPCAgent(self, spec, *self.make_head_and_temperature(spec))
        return add_curiosity(agent, self, spec)


class LagrangeMultiplier(NamedTuple):
    log_value: Float[Array, ""]
    optimizer: optax.OptState


class RPCLearnerState(NamedTuple):
    inner: PyTree
    multiplier: LagrangeMultiplier


class LatentPrior(NamedTuple):
    mean: Float[Array, "envs latent"]
    """Prior mean of the next latent."""
    is_missing: Bool[Array, " envs"]
    """Whether the next observation is missing."""


def make_bounded_gaussian(mean: Array, raw_log_std: Array) -> Gaussian:
    """Returns a Gaussian with softly bounded mean and std. A `raw_log_std` of 0 gives std 1."""
    low, high = map(math.log, LATENT_STD_LIMITS)
    mean = MAX_LATENT_MEAN * jnp.tanh(mean / MAX_LATENT_MEAN)
    return Gaussian(mean, low + (high - low) * jax.nn.sigmoid(raw_log_std))


class RPCActorNetwork(eqx.Module):
    """An actor whose only input is a stochastic latent of the encoder's features."""

    encoder: ObservationEncoder
    posterior: MLP
    prior: MLP | None
    """None for a standard normal prior."""
    actor: MLP

    def encode_latent(self, features: Array) -> Gaussian:
        return make_bounded_gaussian(*jnp.split(self.posterior.apply_to_rows(features), 2, axis=1))

    def predict_prior(self, latent: Array, action_features: Array) -> Gaussian:
        """Returns the prior over the next latent, given `latent` and `action_features`."""
        if self.prior is None:
            return Gaussian(jnp.zeros_like(latent), jnp.zeros_like(latent))
        outputs = self.prior.apply_to_rows(jnp.concatenate([latent, action_features], axis=1))
        latent_delta, raw_log_std = jnp.split(outputs, 2, axis=1)
        return make_bounded_gaussian(latent + latent_delta, raw_log_std)

    def __call__(self, features: Array, key: PRNGKeyArray) -> Array:
        latent = self.encode_latent(features).sample(jax.random.fold_in(key, 1))
        return self.actor.apply_to_rows(latent)


class RPCAgent(OffPolicyAgent):
    options: RPC
    actor_layout: ParameterLayout[RPCActorNetwork]  # type: ignore[assignment]

    def make_actor_network(self) -> RPCActorNetwork:  # type: ignore[override]
        options, latent_size = self.options, self.options.latent_size

        def make_mlp(input_size: int, output_size: int, output_scale: float) -> MLP:
            sizes = [input_size, *options.hidden_sizes, output_size]
            return MLP(sizes, options.activation, output_scale=output_scale)

        prior = make_mlp(latent_size + self._action_codec.feature_size, 2 * latent_size, 0)
        return RPCActorNetwork(
            self._encoder,
            posterior=make_mlp(self._encoder.size, 2 * latent_size, 1),
            prior=prior if options.prior == "learned" else None,
            actor=make_mlp(latent_size, self._action_head.output_size, 0.1),
        )

    def init_learner(self, policy: OffPolicyActorState, key: PRNGKeyArray) -> PyTree:
        log_multiplier = jnp.float32(math.log(self.options.initial_price))
        multiplier_state = LagrangeMultiplier(
            log_multiplier, optax.adam(self.options.price_learning_rate).init(log_multiplier)
        )
        return RPCLearnerState(super().init_learner(policy, key), multiplier_state)

    def init_carry(self, num_envs: int) -> LatentPrior:
        return LatentPrior(
            jnp.zeros((num_envs, self.options.latent_size)), jnp.zeros(num_envs, bool)
        )

    def mark_missing_observations(self, carry: LatentPrior, is_missing: Array) -> LatentPrior:
        """Returns a carry with which `act` uses the prior where `is_missing`, [envs], is true."""
        return carry._replace(is_missing=is_missing)

    def act(
        self,
        policy: OffPolicyActorState,
        carry: LatentPrior,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        network = self.actor_layout.unflatten_parameters(policy.actor.vector)
        posterior = network.encode_latent(
            network.encoder.step(policy.statistics, observation, None)
        )
        latent = posterior.sample(jax.random.fold_in(key, 1)) if explore else posterior.mean
        latent = jnp.where(carry.is_missing[:, None], carry.mean, latent)
        outputs = network.actor.apply_to_rows(latent)
        action, _, extras = self.select_action(policy, outputs, action_mask, None, key, explore)
        latent_prior = LatentPrior(
            network.predict_prior(latent, encode_action_features(self._action_codec, action)).mean,
            jnp.zeros_like(carry.is_missing),
        )
        return Decision(action, latent_prior, extras)

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, learner = super().observe(state._replace(learner=state.learner.inner), trajectory)
        return AgentState(policy, state.learner._replace(inner=learner))

    def compute_information_cost(
        self, actor: Vector, policy: OffPolicyActorState, batch: Windows, key: PRNGKeyArray
    ) -> Array:
        """Returns KL(posterior || prior) of each step's next latent in nats, [n_step * batch]."""
        network, records = self.actor_layout.unflatten_parameters(actor), batch.rows

        def flatten_steps(x: Array) -> Array:
            return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])

        posterior, next_posterior = (
            network.encode_latent(network.encoder.step(policy.statistics, flatten_steps(x), None))
            for x in (records.observation[:, :-1], records.observation[:, 1:])
        )
        latent = posterior.sample(key)
        latent = latent if self.options.prior_gradients else jax.lax.stop_gradient(latent)
        actions = flatten_steps(records.action[:, :-1])
        action_features = encode_action_features(self._action_codec, actions)
        return next_posterior.compute_kl_divergence(network.predict_prior(latent, action_features))

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        options, (policy, (learner, multiplier_state)) = self.options, state
        # A terminal transition has no next observation.
        step_indices = jnp.arange(options.n_step)[:, None]
        is_valid = (step_indices < batch.steps[None]) & ~batch.rows.terminated[:, :-1].T
        sample_weight = is_valid[0] * batch.weight / jnp.maximum(is_valid[0].sum(), 1)
        latent_key, key = split_key(key)

        def compute_mean_information(actor: Vector) -> tuple[Array, Array]:
            information = self.compute_information_cost(actor, policy, batch, latent_key)
            information = jnp.where(is_valid, information.reshape(is_valid.shape), 0)
            return sample_weight @ information[0], information

        (mean_information, information), gradient = jax.value_and_grad(
            compute_mean_information, has_aux=True
        )(policy.actor.vector)
        # The slack is relative to the budget and clipped, because large initial values would
        # dominate Adam's second moment for many updates.
        slack = (1 - mean_information / options.information_budget).clip(-1) * is_valid[0].any()
        update, optimizer_state = optax.adam(options.price_learning_rate).update(
            slack, multiplier_state.optimizer
        )
        multiplier_state = LagrangeMultiplier(
            (multiplier_state.log_value + update).clip(*map(math.log, MULTIPLIER_LIMITS)),
            optimizer_state,
        )
        multiplier = jnp.exp(multiplier_state.log_value)
        penalty = multiplier * information if options.penalise_reward else 0.0
        auxiliary_gradient = options.actor_weight * multiplier * gradient
        update_output = self.learn_with_regulariser(
            AgentState(policy, learner), batch, key, auxiliary_gradient, penalty
        )
        metrics = {
            "learner/information": mean_information,
            "learner/price": multiplier,
            "loss/information": multiplier * mean_information,
        }
        metrics["loss/total"] = update_output.metrics["loss/total"] + multiplier * mean_information
        state = AgentState(
            update_output.state.policy,
            RPCLearnerState(update_output.state.learner, multiplier_state),
        )
        return update_output._replace(state=state, metrics=update_output.metrics | metrics)
