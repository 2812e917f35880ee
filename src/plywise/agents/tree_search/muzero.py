"""MuZero (Schrittwieser et al., 2020): planning in a learned model of reward, value and policy."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from plywise.agents.tree_search.action_sampling import EnumeratedActions, SampledActions
from plywise.agents.tree_search.agent import SelfPlayActorState, SelfPlayAgent, UnrollOutput
from plywise.agents.tree_search.networks import DynamicsConfig, Latent, MuZeroNetwork
from plywise.agents.tree_search.options import MuZeroOptions
from plywise.agents.tree_search.targets import SearchResult, UnrollTargets
from plywise.core.agent import AgentState, Learned, SimulatorContext
from plywise.core.agent_protocols import NetworkProgram, RawTreeTrace
from plywise.core.errors import UsageError
from plywise.core.prng import split_key
from plywise.core.sharding import map_shards
from plywise.core.spec import Spec
from plywise.maths.gradients import scale_gradient
from plywise.networks.observation_encoder import EncoderStatistics, encode_action_features
from plywise.replay.windows import Windows
from plywise.search import Root, Step

MIN_OBSERVATION_VARIANCE = 0.01
"""Variance floor of normalised observations. It applies if almost every feature is constant."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MuZero(MuZeroOptions):
    """Tree search in a learned model, for any bounded actions and one or two players."""

    def build(self, spec: Spec) -> MuZeroAgent:
        return MuZeroAgent(self, spec)


def _compute_transition_error(
    squared_errors: Float[Array, "steps batch"],
    observations: Float[Array, "steps*batch features"],
    mask: Bool[Array, "batch steps"],
) -> Float[Array, ""]:
    """Returns the fraction of the observations' variance that one model step fails to predict.

    The reconstruction error at the first step is subtracted, as the transition does not cause it.
    """
    weights = mask[:, 1] / jnp.maximum(mask[:, 1].sum(), 1)
    excess_error = jnp.where(mask[:, 1], squared_errors[1] - squared_errors[0], 0) @ weights
    variance = observations[: len(mask)].var(0).mean()
    return (excess_error / jnp.maximum(variance, MIN_OBSERVATION_VARIANCE)).clip(0, 1)


class MuZeroAgent(SelfPlayAgent):
    options: MuZero

    def __init__(self, options: MuZero, spec: Spec):
        encoder, codec = options.make_encoder(spec), spec.actions
        action_sampler: EnumeratedActions | SampledActions
        if codec.is_index:
            action_sampler = EnumeratedActions(codec)
        elif codec.is_bounded.all():
            action_sampler = SampledActions(codec, options.samples, options.entropy_weight)
        else:
            raise UsageError(f"MuZero requires finite action bounds, got {spec.action_space}")
        if options.is_categorical("reward"):
            self.reward_support = options.scaling_options.make_categorical_support(
                options.reward_bins, options.reward_limit
            )
        self.unroll_steps = options.unroll_steps
        dynamics_config = DynamicsConfig(
            action_size=codec.feature_size,
            reward_size=self.reward_support.size,
            has_decoder=bool(options.observation_weight and encoder.raw_size),
            has_projector=bool(options.consistency_weight),
            # Until the first reward, a normalised loss would amplify any initial prediction.
            reward_init_scale=0.0 if options.scaling_options.adaptive_scaling else 0.1,
        )
        self.adapts_horizon = options.adaptive_horizon and dynamics_config.has_decoder
        super().__init__(options, spec, encoder, action_sampler, dynamics_config)

    def plan_action(
        self,
        policy: SelfPlayActorState,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        temperature: Array | None,
        simulator_context: SimulatorContext | None = None,
        record_trace: bool = False,
    ) -> tuple[Array, SearchResult, RawTreeTrace | None]:
        network, action_sampler = (
            self.layout.unflatten_parameters(policy.parameters),
            self.action_sampler,
        )
        root_key, search_key = split_key(key)
        horizon_fraction = self.get_horizon_fraction(policy)

        def evaluate_node(latent: Latent, mask: Array | None, key: PRNGKeyArray) -> Root:
            outputs, value = self.predict_policy_value(network, latent)
            proposal = action_sampler.propose_candidates(
                outputs, mask, None if temperature is None else key
            )
            return Root(
                proposal.logits, value, (latent.T, proposal.candidates), proposal.action_mask
            )

        def step_model(state: tuple[Array, PyTree], branch: Array, key: PRNGKeyArray) -> Step:
            action = encode_action_features(
                self.spec.actions, action_sampler.get_action(state[1], branch)
            )
            latent, reward_output = network.apply_dynamics(state[0].T, action)
            logits, value, state, _ = evaluate_node(latent, None, key)
            reward = self.reward_support.decode_value(reward_output)
            discount = jnp.full_like(reward, self.discount)
            if self.adapts_horizon:
                # A lambda-return: the node's own value replaces a fraction of its subtree's.
                reward += discount * (1 - horizon_fraction) * value
                discount *= horizon_fraction
            return Step(logits, value, reward, discount, state)

        root = evaluate_node(
            network.apply_representation(policy.statistics, observation),
            action_mask,
            root_key,
        )
        search_output, trace = self.run_search(
            root, step_model, search_key, temperature, record_trace
        )
        candidates = root.state[1]
        search_result = self.make_search_result(policy, search_output, root.action_mask, candidates)
        return action_sampler.get_action(candidates, search_output.action), search_result, trace

    def get_export_programs(self) -> list[NetworkProgram]:
        def run_initial_inference(
            policy: SelfPlayActorState, observation: Array
        ) -> dict[str, Array]:
            latent = self.compute_latent(policy, observation)
            return {"latent": latent[:, 0]} | self.predict_export_outputs(policy, latent)

        def run_recurrent_inference(
            policy: SelfPlayActorState, latent: Array, action: Array
        ) -> dict[str, Array]:
            features = encode_action_features(self.spec.actions, action[None])
            network = self.layout.unflatten_parameters(policy.parameters)
            latent, output = network.apply_dynamics(latent[:, None], features)
            reward = self.reward_support.decode_value(output)[0] / self.get_reward_scale(policy)
            reward += self.get_offsets(policy).step_offset
            outputs = {"next_latent": latent[:, 0], "reward": reward}
            return outputs | self.predict_export_outputs(policy, latent)

        latent_size = self.options.latent_size
        return [
            NetworkProgram("initial", run_initial_inference, ("observation",)),
            NetworkProgram("recurrent", run_recurrent_inference, ("latent", "action"), latent_size),
        ]

    def unroll_model(
        self,
        network: MuZeroNetwork,
        statistics: EncoderStatistics,
        observations: Array,
        targets: UnrollTargets,
    ) -> UnrollOutput:
        options, (batch_size, step_count) = self.options, targets.value.shape

        def advance_latent(latent: Latent, action: Array) -> tuple[Latent, PyTree]:
            # Scaling by 0.5 keeps the dynamics gradient from growing with `unroll_steps`.
            latent, reward = network.apply_dynamics(scale_gradient(latent, 0.5), action)
            return latent, (latent, reward)

        initial_latent = network.apply_representation(statistics, observations[:, 0])
        actions = encode_action_features(self.spec.actions, targets.action.swapaxes(0, 1))
        _, (unrolled_latents, rewards) = jax.lax.scan(advance_latent, initial_latent, actions)
        unrolled_latents = unrolled_latents.swapaxes(0, 1).reshape(len(initial_latent), -1)
        latents = jnp.concatenate([initial_latent, unrolled_latents], axis=1)
        losses, transition_error = {}, None

        # With sparse or constant rewards, only the reconstruction and consistency losses train the
        # dynamics on the effects of actions.
        flat_observations, observation_mask = (
            observations.swapaxes(0, 1).reshape(step_count * batch_size, -1),
            targets.policy_mask,
        )
        if network.decoder:
            normalised_observations = self.encoder.normalise_raw_inputs(
                statistics, flat_observations
            )
            errors = network.decoder(latents).T - normalised_observations
            squared_errors = (errors**2).mean(-1).reshape(step_count, batch_size)
            losses["observation"] = options.observation_weight * squared_errors, observation_mask
            transition_error = _compute_transition_error(
                squared_errors, normalised_observations, observation_mask
            )
        if network.projector:
            target_latents = jax.lax.stop_gradient(network).apply_representation(
                statistics, flat_observations[batch_size:]
            )
            similarities = network.compute_cosine_similarity(
                unrolled_latents, target_latents
            ).reshape(-1, batch_size)
            losses["consistency"] = (
                -options.consistency_weight * similarities,
                observation_mask[:, 1:],
            )
        return UnrollOutput(latents, losses, rewards, transition_error)

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        """Reanalyses the first state of `reanalyse_count` windows, and then updates.

        The new search results are used in this update and written back to the replay buffer.
        """
        reanalyse_count = self.options.reanalyse_count
        if not reanalyse_count:
            return super().learn(state, batch, key)
        search_key, learn_key = split_key(key)
        stored_records = jax.tree.map(lambda x: x[:reanalyse_count, 0], batch.rows)
        new_results = map_shards(
            lambda roots, key: self.plan_action(state.policy, *roots, key, jnp.ones(1))[1],
            (stored_records.observation, stored_records.action_mask),
            search_key,
        )
        new_results = new_results._replace(is_random_action=stored_records.extras.is_random_action)
        extras = jax.tree.map(
            lambda x, y: x.at[:reanalyse_count, 0].set(y), batch.rows.extras, new_results
        )
        batch = batch._replace(rows=batch.rows._replace(extras=extras))
        return super().learn(state, batch, learn_key)._replace(extras=new_results)
