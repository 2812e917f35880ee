"""Base agent of MuZero and AlphaZero, which differ only in the model used by the search."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from plywise.agents.components.reward_scaling import RewardScaler
from plywise.agents.components.value_heads import ScalarValueHead, ValueHead
from plywise.agents.tree_search.action_sampling import EnumeratedActions, SampledActions
from plywise.agents.tree_search.networks import (
    DynamicsConfig,
    Latent,
    MuZeroNetwork,
)
from plywise.agents.tree_search.options import SelfPlayOptions
from plywise.agents.tree_search.targets import SearchResult, UnrollTargets, make_targets
from plywise.agents.tree_search.value_scaling import (
    ScalingState,
    apply_normalised_step,
    update_largest_reward,
)
from plywise.core.agent import AgentState, Decision, Learned, Schedule, SimulatorContext
from plywise.core.agent_protocols import RawTreeTrace
from plywise.core.flat_parameters import FlatParameters
from plywise.core.prng import split_key
from plywise.core.pytree import select_tree
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.distributions import Gaussian, sample_random_actions
from plywise.maths.running_statistics import RewardTransform
from plywise.maths.schedules import add_steps_saturating, is_before, select_stage_value
from plywise.networks.observation_encoder import EncoderStatistics, ObservationEncoder
from plywise.networks.output_layers import OutputLayers
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows
from plywise.search import Found, Root, gumbel, puct
from plywise.search.tracing import trace_search
from plywise.search.types import StepFunction

Losses = Float[Array, "steps batch"]

FULL_HORIZON_ERROR, ONE_STEP_ERROR = 0.1, 0.3
"""Between these transition errors, the horizon shrinks linearly from its full length to 1 step."""
TRANSITION_ERROR_RATE = 0.01
NORMALISED_VALUE_WEIGHT = 5.0
"""Weight of the normalised squared value error. Action gaps are far below the value std."""
RANDOM_ACTION_RATE, STOCHASTIC_RANDOM_ACTION_RATE = 0.1, 0.25
MIN_REGULARISER_SCALE = 0.25
SEARCH_VALUE_WEIGHT = 0.75
"""At a horizon of 1 step, the weight of the search value in the first state's value target."""


class SelfPlayActorState(NamedTuple):
    parameters: FlatParameters[MuZeroNetwork]
    statistics: EncoderStatistics
    largest_reward: Float[Array, ""]
    steps: Int[Array, ""]
    """Number of environment steps observed, for the exploration schedule."""
    scaling: ScalingState | None = None
    """Statistics of the reward head and the value head, if `adaptive_scaling` is set."""
    transition_error: Float[Array, ""] | None = None
    """Moving average of `UnrollOutput.transition_error`, with `adaptive_horizon`."""


class UnrollOutput(NamedTuple):
    latents: Latent
    """The latents of all steps, [latent, steps * batch], in step-major order."""
    losses: dict[str, tuple[Losses, Bool[Array, "batch steps"]]]
    """The model's auxiliary losses and their masks, aligned with the end of the unroll."""
    rewards: Float[Array, "unroll batch outputs"] | None = None
    """The outputs of the reward head."""
    transition_error: Float[Array, ""] | None = None
    """The fraction of the observations' variance that one model step fails to predict."""


def _get_regulariser_scale(horizon_fraction: Float[Array, ""]) -> Float[Array, ""]:
    """Returns the multiplier of the L2 term and the observation loss.

    With stochastic transitions, action gaps are small, and those terms would dominate them.
    """
    return MIN_REGULARISER_SCALE + (1 - MIN_REGULARISER_SCALE) * horizon_fraction


class SelfPlayAgent(abc.ABC):
    unroll_steps = 0
    steps_per_action = 1
    adapts_horizon = False
    reward_support: ValueHead = ScalarValueHead()

    def __init__(
        self,
        options: SelfPlayOptions,
        spec: Spec,
        encoder: ObservationEncoder,
        action_sampler: EnumeratedActions | SampledActions,
        dynamics_config: DynamicsConfig | None,
    ):
        self.options: Any = options
        self.spec, self.encoder, self.input_descriptions = spec, encoder, encoder.input_descriptions
        self.action_sampler = action_sampler
        # Values are from the current player's perspective, so they change sign with every turn.
        self.discount = options.discount * (-1 if spec.players == 2 else 1)
        # With two players, an offset would change sign with every turn.
        self.has_offsets = options.scaling_options.clips_outliers and spec.players == 1
        self.value_support: ValueHead = ScalarValueHead()
        if options.is_categorical("value"):
            limit = options.value_limit
            if limit == "auto":
                limit = getattr(options, "reward_limit", 1) / (1 - options.discount)
            self.value_support = options.scaling_options.make_categorical_support(
                options.value_bins, limit
            )
        network_sizes = (
            options.hidden_sizes,
            options.latent_size,
            action_sampler.output_size,
            self.value_support.size,
        )
        self.layout = ParameterLayout(MuZeroNetwork(encoder, *network_sizes, dynamics_config))
        self._output_layers = OutputLayers(self.layout, lambda x: (x.reward, x.value))
        self.optimizer = options.make_optimizer(l2=options.l2)

    @abc.abstractmethod
    def plan_action(
        self,
        policy: SelfPlayActorState,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        temperature: Float[Array, " envs"] | None,
        simulator_context: SimulatorContext | None,
        record_trace: bool = False,
    ) -> tuple[Array, SearchResult, RawTreeTrace | None]:
        """Returns an action, its training targets and, with `record_trace`, the search tree.

        A `temperature` of None disables noise.
        """

    @abc.abstractmethod
    def unroll_model(
        self,
        network: MuZeroNetwork,
        statistics: EncoderStatistics,
        observations: Array,
        targets: UnrollTargets,
    ) -> UnrollOutput:
        """Unrolls the model along `targets.action`. `observations` is [batch, steps, features]."""

    def schedule(self, num_envs: int) -> Schedule:
        options = self.options
        window_length = self.unroll_steps + options.td_steps + 1
        return options.replay_options.make_replay_schedule(
            options.replay_options.make_replay_sampling(
                self.spec, options.batch_size, window_length
            )
        )

    def init_policy(self, key: PRNGKeyArray) -> SelfPlayActorState:
        parameters, statistics = self.layout.init(key), self.encoder.init_statistics()
        return SelfPlayActorState(
            parameters,
            statistics,
            largest_reward=jnp.float32(0),
            steps=jnp.int32(0),
            scaling=ScalingState.init(2) if self.options.adaptive_scaling else None,
            transition_error=jnp.float32(0) if self.adapts_horizon else None,
        )

    def init_learner(self, policy: SelfPlayActorState, key: PRNGKeyArray) -> optax.OptState:
        return self.optimizer.init(policy.parameters)

    def init_carry(self, num_envs: int) -> Int[Array, " envs"]:
        """Returns the step count of each environment instance's current episode."""
        return jnp.zeros(num_envs, jnp.int32)

    def get_reward_scale(self, policy: SelfPlayActorState) -> Float[Array, ""]:
        if self.options.reward_scale != "auto":
            return jnp.float32(self.options.reward_scale)
        return 1 / jnp.where(policy.largest_reward > 0, policy.largest_reward, 1.0)

    def get_offsets(self, policy: SelfPlayActorState) -> RewardTransform:
        """Returns the offsets that are subtracted from rewards and values before scaling."""
        if policy.scaling is None or not self.has_offsets:
            return RewardTransform.from_multiplier(1)
        return policy.scaling.get_transform(self.options.discount)

    def unscale_value(self, policy: SelfPlayActorState, value: Array) -> Array:
        """Converts `value` from the value head's units to environment reward units."""
        return value / self.get_reward_scale(policy) + self.get_offsets(policy).value_offset

    def get_horizon_fraction(self, policy: SelfPlayActorState) -> Float[Array, ""]:
        """Returns 1 if transitions are predictable, falling to 0 if they are mostly random.

        After a random transition, the recorded action reveals which outcome occurred. The model's
        second step is thus conditioned on an outcome that the search cannot choose, and it
        overestimates risky actions (Rezende et al., 2020). The first step has no such bias.
        """
        if policy.transition_error is None:
            return jnp.float32(1)
        margin = ONE_STEP_ERROR - policy.transition_error
        return (margin / (ONE_STEP_ERROR - FULL_HORIZON_ERROR)).clip(0, 1)

    def get_random_action_rate(self, policy: SelfPlayActorState) -> float | Float[Array, ""]:
        """Resolves `random_actions`. Random outcomes need more samples of every action."""
        if self.options.random_actions != "auto":
            return self.options.random_actions
        extra_rate = STOCHASTIC_RANDOM_ACTION_RATE - RANDOM_ACTION_RATE
        return RANDOM_ACTION_RATE + extra_rate * (1 - self.get_horizon_fraction(policy))

    def get_td_steps(self, policy: SelfPlayActorState) -> int | Int[Array, "1 unroll+1"]:
        """Returns the number of rewards in the value target of each unrolled state."""
        if not self.adapts_horizon:
            return self.options.td_steps
        td_steps = jnp.round(self.options.td_steps * self.get_horizon_fraction(policy))
        # An unrolled state may bootstrap from its real observation immediately, but the first may
        # not.
        return jnp.maximum(td_steps, jnp.arange(self.unroll_steps + 1)[None] == 0).astype(jnp.int32)

    def get_temperature(
        self, steps: Array, episode_steps: Int[Array, " envs"]
    ) -> Float[Array, " envs"]:
        """Returns the temperature after `steps` training steps, or 0 after `greedy_after`."""
        options = self.options
        temperature = select_stage_value(steps, options.temperatures, options.temperature_steps)
        return jnp.where(is_before(episode_steps, options.greedy_after), temperature, 0.0)

    def predict_policy_value(
        self, network: MuZeroNetwork, latent: Latent
    ) -> tuple[Array, Float[Array, " batch"]]:
        """Returns the policy head's outputs and the scaled value for `latent`."""
        outputs, value = network.apply_prediction(latent)
        return outputs, self.value_support.decode_value(value)

    def compute_latent(self, policy: SelfPlayActorState, observation: Array) -> Latent:
        """Returns the latent of one `observation`, [latent, 1]."""
        network = self.layout.unflatten_parameters(policy.parameters)
        return network.apply_representation(policy.statistics, observation[None])

    def predict_export_outputs(
        self, policy: SelfPlayActorState, latent: Latent
    ) -> dict[str, Array]:
        """Returns the policy's parameters and the unscaled value for `latent`, [latent, 1]."""
        network = self.layout.unflatten_parameters(policy.parameters)
        outputs, value = self.predict_policy_value(network, latent)
        logits, gaussian_outputs = jnp.split(outputs, [sum(self.spec.actions.sizes)], axis=1)
        predictions = {"logits": logits, "value": self.unscale_value(policy, value)}
        predictions |= Gaussian.from_outputs(gaussian_outputs)._asdict()
        return {name: x[0] for name, x in predictions.items() if x.size}

    def run_search(
        self,
        root: Root,
        step: StepFunction,
        key: PRNGKeyArray,
        temperature: Array | None,
        record_trace: bool,
    ) -> tuple[Found, RawTreeTrace | None]:
        """Runs Gumbel or pUCT search from `root`. A `temperature` of None disables noise."""
        options, search_temperature = self.options, 0.0 if temperature is None else temperature
        if options.search == "gumbel":
            search_function = functools.partial(
                gumbel,
                candidates=options.candidates,
                noise_scale=search_temperature,
                value_gap=options.value_gap,
            )
        else:
            search_function = functools.partial(
                puct,
                noise_fraction=0.0 if temperature is None else options.noise_fraction,
                noise_concentration=options.noise_concentration,
                temperature=search_temperature,
            )
        search = functools.partial(search_function, key=key, simulations=options.simulations)
        if not record_trace:
            return search(root, step), None

        def get_action(state: PyTree, branch: Array) -> Array:
            return self.action_sampler.get_action(state[1], branch)

        return trace_search(search, root, step, get_action, options.simulations)

    def make_search_result(
        self,
        policy: SelfPlayActorState,
        search_output: Found,
        action_mask: Array | None,
        candidates: Array | None = None,
    ) -> SearchResult:
        """Returns the policy target and the unscaled root value for `search_output`."""
        # A mean over simulations would include low-value actions visited only for exploration.
        weights = jnp.where(search_output.visits > 0, search_output.policy + 1e-20, 0)
        value = (weights * search_output.action_values).sum(-1) / weights.sum(-1)
        # `policy_smoothing` prevents a prior collapsed on a suboptimal action from biasing search.
        action_mask = jnp.ones_like(search_output.policy) if action_mask is None else action_mask
        uniform_policy = action_mask / action_mask.sum(-1, keepdims=True)
        target = search_output.policy + self.options.policy_smoothing * (
            uniform_policy - search_output.policy
        )
        is_random_action = jnp.zeros(len(value), bool)
        return SearchResult(target, self.unscale_value(policy, value), is_random_action, candidates)

    def act(
        self,
        policy: SelfPlayActorState,
        carry: Int[Array, " envs"],
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
        simulator_context: SimulatorContext | None = None,
    ) -> Decision:
        search_key, random_key, epsilon_key = split_key(key, 3)
        temperature = self.get_temperature(policy.steps, carry) if explore else None
        action, result, _ = self.plan_action(
            policy, observation, action_mask, search_key, temperature, simulator_context
        )
        if explore:
            random_action_rate = self.get_random_action_rate(policy)
            is_epsilon_step = jax.random.uniform(epsilon_key, carry.shape) < random_action_rate
            use_random_action = is_epsilon_step | is_before(policy.steps, self.options.warmup_steps)
            random_action = sample_random_actions(self.spec.actions, action_mask, random_key)
            # A random action that equals the search's action does not make the return off-policy.
            is_different = (random_action != action).reshape(len(action), -1).any(1)
            result = result._replace(is_random_action=is_epsilon_step & is_different)
            action = select_tree(use_random_action, random_action, action)
        return Decision(action, carry + 1, result)

    def act_with_trace(
        self,
        policy: SelfPlayActorState,
        carry: Int[Array, " envs"],
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        simulator_context: SimulatorContext | None = None,
    ) -> tuple[Decision, RawTreeTrace | None]:
        search_key = split_key(key, 3)[0]  # The same key as in `act`.
        action, result, trace = self.plan_action(
            policy, observation, action_mask, search_key, None, simulator_context, record_trace=True
        )
        trace = trace and trace._replace(values=self.unscale_value(policy, trace.values))
        return Decision(action, carry + 1, result), trace

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy: SelfPlayActorState = state.policy
        parameters, scaling, previous_max_reward = (
            policy.parameters,
            policy.scaling,
            policy.largest_reward,
        )
        is_automatic = self.options.reward_scale == "auto"
        if scaling is None:
            max_reward, factor = update_largest_reward(previous_max_reward, trajectory.reward)
            if is_automatic:
                # Rescale the heads by `factor`, or every bootstrap value would be overestimated.
                parameters = self._output_layers.scale_heads(parameters, factor)
        elif is_automatic:
            scaling, (max_reward, factor, shifts) = scaling.observe_rewards(
                trajectory,
                previous_max_reward,
                self.options.discount,
                has_bins=max(self.reward_support.size, self.value_support.size) > 1,
                has_offsets=self.has_offsets,
            )
            parameters = self._output_layers.scale_heads(parameters, factor)
            parameters = self._output_layers.shift_heads(parameters, shifts)
        else:
            scaling = scaling._replace(
                rewards=scaling.rewards.update_statistics(
                    trajectory.reward, trajectory.terminated, self.options.discount
                )
            )
            max_reward = scaling.rewards.largest_magnitude
        policy = policy._replace(
            parameters=parameters,
            statistics=self.encoder.update_statistics(policy.statistics, trajectory.observation),
            largest_reward=max_reward,
            steps=add_steps_saturating(
                policy.steps, trajectory.reward.size * self.steps_per_action
            ),
            scaling=scaling,
        )
        return state._replace(policy=policy)

    def compute_targets(
        self, policy: SelfPlayActorState, windows: Windows, key: PRNGKeyArray
    ) -> UnrollTargets:
        """Returns the targets for `windows`, with rewards and values in scaled units."""
        options, scale, codec = self.options, self.get_reward_scale(policy), self.spec.actions
        network = self.layout.unflatten_parameters(policy.parameters)

        def compute_network_value(observation: Array) -> Array:
            latent = network.apply_representation(policy.statistics, observation)
            return self.predict_policy_value(network, latent)[1] / scale

        scaler = RewardScaler(options.reward_scale, options.discount)
        scaling = policy.scaling if options.scaling_options.clips_outliers else None
        if scaling is not None:
            records, offsets = windows.rows, self.get_offsets(policy)
            reward, _ = scaler.clip_and_shift_rewards(
                scaling.rewards, offsets, records.reward, records.terminated
            )
            extras = records.extras._replace(value=records.extras.value - offsets.value_offset)
            windows = windows._replace(rows=records._replace(reward=reward, extras=extras))
        stored_actions = windows.rows.action[:, : self.unroll_steps]
        all_legal_mask = jnp.ones((len(stored_actions) * self.unroll_steps, sum(codec.sizes)), bool)
        targets = make_targets(
            windows,
            compute_network_value,
            sample_random_actions(codec, all_legal_mask, key).reshape(stored_actions.shape),
            td_steps=self.get_td_steps(policy),
            discount=self.discount,
            use_search_values=options.bootstrap == "search",
            truncate_at_random_actions=options.cut_at_random_moves,
        )
        value = targets.value
        if self.adapts_horizon and options.reanalyse:
            # Without the search value, this would evaluate the exploring policies in replay.
            weight = SEARCH_VALUE_WEIGHT * (1 - self.get_horizon_fraction(policy))
            value = value.at[:, 0].add(weight * (windows.rows.extras.value[:, 0] - value[:, 0]))
        if scaling is not None:
            value = scaler.clip_values(scaling.rewards, value)
        return targets._replace(reward=targets.reward * scale, value=value * scale)

    def compute_loss(
        self,
        parameters: FlatParameters[MuZeroNetwork],
        statistics: EncoderStatistics,
        windows: Windows,
        targets: UnrollTargets,
        key: PRNGKeyArray,
        target_stds: Float[Array, " 2"] | None = None,
        horizon_fraction: Float[Array, ""] | None = None,
    ) -> tuple[Array, tuple[dict[str, Array], Float[Array, " batch"], Array | None]]:
        """Returns the loss without L2, its terms, the step-0 value errors and `transition_error`.

        `target_stds` normalise the squared errors of the reward head and the value head.
        """
        reward_std = 1.0 if target_stds is None else target_stds[0]
        value_std = 1.0 if target_stds is None else target_stds[1] / NORMALISED_VALUE_WEIGHT**0.5
        network, shape = self.layout.unflatten_parameters(parameters), targets.value.T.shape
        observations = windows.rows.observation[:, : self.unroll_steps + 1]
        latents, losses, rewards, transition_error = self.unroll_model(
            network, statistics, observations, targets
        )
        if rewards is not None:
            reward_losses = self.reward_support.compute_loss(rewards, targets.reward.T, reward_std)
            losses["reward"] = self.options.reward_weight * reward_losses, targets.reward_mask
        outputs, values = network.apply_prediction(latents)
        policy_target, candidates, value_target = jax.tree.map(
            lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]),
            (targets.policy, targets.candidates, targets.value),
        )
        policy_losses = self.action_sampler.compute_loss(outputs, policy_target, candidates, key)
        value_losses = self.options.value_weight * self.value_support.compute_loss(
            values, value_target, value_std
        )
        losses["policy"] = policy_losses.reshape(shape), targets.policy_mask
        losses["value"] = value_losses.reshape(shape), targets.value_mask

        # The recurrent steps have a total weight equal to that of the initial step.
        step_weights = jnp.array(
            [1.0] + [1 / max(1, self.unroll_steps)] * self.unroll_steps, jnp.float32
        )
        if horizon_fraction is not None:
            # Shift the weight to the first recurrent step, the only one used at a 1-step horizon.
            step_weights = (
                jnp.where(jnp.arange(len(step_weights)) < 2, 1 - horizon_fraction, 0)
                + horizon_fraction * step_weights
            )
        sample_weights = step_weights[:, None] * windows.weight[None] / shape[1]
        terms = {
            f"loss/{name}": (
                sample_weights[-len(step_losses) :] * jnp.where(mask.T, step_losses, 0.0)
            ).sum()
            for name, (step_losses, mask) in losses.items()
        }
        if horizon_fraction is not None:
            terms["loss/observation"] *= _get_regulariser_scale(horizon_fraction)
            if "loss/consistency" in terms:
                # This loss would bias the expected next state towards one sampled outcome.
                terms["loss/consistency"] *= horizon_fraction
        errors = self.value_support.compute_error(values[: shape[1]], targets.value[:, 0])
        return jnp.asarray(sum(terms.values())), (terms, errors, transition_error)

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        policy: SelfPlayActorState = state.policy
        padding_key, loss_key = split_key(key)
        targets = self.compute_targets(policy, batch, padding_key)
        target_stds, l2_scale = None, jnp.float32(1)
        if policy.scaling is not None:
            scaling = policy.scaling.observe_targets(
                [
                    (self.reward_support.get_scalar_target(targets.reward), targets.reward_mask),
                    (self.value_support.get_scalar_target(targets.value), targets.value_mask),
                ]
            )
            policy, target_stds = policy._replace(scaling=scaling), scaling.target_stds
            # Before any reward the heads pass no gradient, so L2 would decay their inputs to 0.
            l2_scale = jnp.float32(policy.largest_reward > 0)
        horizon_fraction = self.get_horizon_fraction(policy) if self.adapts_horizon else None
        if horizon_fraction is not None:
            l2_scale *= _get_regulariser_scale(horizon_fraction)
        compute_gradient = jax.value_and_grad(self.compute_loss, has_aux=True)
        (loss, (metrics, errors, transition_error)), gradient = compute_gradient(
            policy.parameters,
            policy.statistics,
            batch,
            targets,
            loss_key,
            target_stds,
            horizon_fraction,
        )
        parameters, learner, l2_loss, gradient_norm = apply_normalised_step(
            self.optimizer,
            policy.parameters,
            gradient,
            state.learner,
            self._output_layers,
            target_stds,
            l2_scale,
        )
        if policy.transition_error is not None:
            average_error = optax.incremental_update(
                transition_error, policy.transition_error, TRANSITION_ERROR_RATE
            )
            policy = policy._replace(transition_error=average_error)
            metrics["learner/transition_error"] = transition_error
            metrics["learner/horizon_fraction"] = horizon_fraction
            # Errors caused by stochasticity are irreducible, so priorities become uniform.
            errors **= horizon_fraction
        metrics |= {"loss/regularisation": l2_loss, "loss/total": loss + l2_loss}
        is_clipped = (targets.value_mask & self.value_support.is_clipped(targets.value)).any(1)
        is_clipped |= (targets.reward_mask & self.reward_support.is_clipped(targets.reward)).any(1)
        metrics |= {
            "learner/gradient_norm": gradient_norm,
            "learner/clipped_targets": is_clipped.mean(),
        }
        metrics |= self.optimizer.get_metrics(state.learner)
        return Learned(AgentState(policy._replace(parameters=parameters), learner), metrics, errors)
