"""Agent for pi-IW and pi-HIW: a network that guides a width-based search and imitates it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpy.typing import NDArray

from plywise.agents.components.reward_scaling import RewardScaler
from plywise.agents.components.value_heads import OverflowValueHead, ScalarValueHead, ValueHead
from plywise.agents.tree_search.value_scaling import (
    ScalingState,
    apply_normalised_step,
    update_largest_reward,
)
from plywise.agents.width.features import (
    DEFAULT_CELL_COUNT,
    FeatureExtractor,
    ImageFields,
    make_cell_colour_extractor,
)
from plywise.agents.width.network import (
    NetworkStatistics,
    Normalisation,
    PolicyValueNetwork,
)
from plywise.agents.width.options import WidthOptions
from plywise.core.agent import AgentState, Decision, Learned, Sampling, Schedule
from plywise.core.errors import UsageError
from plywise.core.flat_parameters import FlatParameters
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.distributions import MultiCategorical
from plywise.maths.returns import compute_n_step_returns
from plywise.networks.output_layers import OutputLayers
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows
from plywise.search import WidthSearch


class WidthActorState(NamedTuple):
    weights: FlatParameters[PolicyValueNetwork]
    statistics: NetworkStatistics
    reward_scale: Float[Array, ""]
    """Reward scale: the unit of the value head and of `target_temperature`, or 0 if unknown."""
    scaling: ScalingState | None = None
    """None unless `adaptive_scaling` is set and `reward_scale` is auto."""


class UnpackedPolicy(NamedTuple):
    weights: dict[str, Array]
    """The parameters by name. A module would be slower to pass to each jitted call."""
    statistics: NetworkStatistics
    reward_scale: Float[Array, ""]
    value_offset: Float[Array, ""]


class NetworkOutput(NamedTuple):
    """The network outputs that the search uses, for a batch of states."""

    logits: Any
    value: Any
    features: Any
    abstract_features: Any


class SearchTargets(NamedTuple):
    """The training targets that the search stores with each transition."""

    policy: Array | NDArray[np.float32] | np.float32
    next_value: Array | NDArray[np.float32] | np.float32
    """The backed-up return of the next state, in unscaled reward units."""


def apply_temperature(values: NDArray, temperature: float) -> NDArray:
    """Returns the logits of softmax(values / temperature). At 0, they are uniform over maxima."""
    shifted_values = values - values.max()
    return (
        shifted_values / temperature if temperature else np.where(shifted_values == 0, 0.0, -np.inf)
    )


def _compute_softmax(logits: NDArray) -> NDArray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class WidthAgent:
    def __init__(
        self,
        options: WidthOptions,
        spec: Spec,
        make_abstract_extractor: Callable[[Spec, ImageFields], FeatureExtractor] | None = None,
    ):
        if not isinstance(spec.action_space, spaces.Discrete) or spec.players > 1:
            raise UsageError(
                "a width-based planner requires one player and Discrete actions, "
                f"got players={spec.players} and {spec.action_space}; "
                "use ppo for other action spaces, or muzero for two players"
            )
        self.options, self.action_count = options, int(spec.action_space.n)
        self._support: ValueHead | None = None
        if options.value_head != "none":
            categorical_head = options.scaling_options.make_categorical_support(
                options.value_bins, options.value_limit
            )
            self._support = (
                categorical_head if options.value_head == "categorical" else ScalarValueHead()
            )
        normalisation: Normalisation = "renormalised" if options.renormalise else "batch"
        self.network = PolicyValueNetwork(
            spec.observations,
            options.image_options.image_layout,
            options.hidden_sizes,
            action_count=self.action_count,
            value_size=self._support.size if self._support else 0,
            normalisation=normalisation if options.batch_norm else "none",
        )
        self.layout, images = ParameterLayout(self.network), self.network.images
        self._output_layers = OutputLayers(self.layout, lambda x: [x.value], output_axis=-1)
        self.input_descriptions = {name: image.description for name, image in images.items()}
        cell_count = (
            (spec.cells or DEFAULT_CELL_COUNT) if options.cells == "auto" else options.cells
        )
        self._extract_basic_features = (
            make_cell_colour_extractor(cell_count, spec, images)
            if options.features == "basic"
            else None
        )
        self._extract_abstract_features = (
            make_abstract_extractor(spec, images) if make_abstract_extractor else None
        )
        self._optimizer = options.make_optimizer(l2=options.l2, adam_epsilon=options.adam_epsilon)

    def schedule(self, num_envs: int) -> Schedule:
        options = self.options
        window_length = (
            min(options.td_steps + 1, -(-options.replay_size // num_envs)) if self._support else 1
        )
        if self._support and window_length <= options.td_steps:
            options.reject_inactive_options(
                ["td_steps"], f"beyond {window_length - 1}, with this replay_size and num_envs"
            )
        sampling = Sampling(options.replay_size, options.batch_size, window_length, observed=1)
        return Schedule(1, options.updates_per_step, options.warmup_steps, sampling)

    def init_policy(self, key: PRNGKeyArray) -> WidthActorState:
        scale = self.options.reward_scale
        reward_scale = jnp.float32(0 if scale == "auto" else 1 / scale)
        scaling = ScalingState.init(1) if self.options.scaling_options.clips_outliers else None
        return WidthActorState(
            self.layout.init(key),
            self.network.init_statistics(),
            reward_scale,
            scaling,
        )

    def init_learner(self, policy: WidthActorState, key: PRNGKeyArray) -> optax.OptState:
        return self._optimizer.init(policy.weights)

    def init_carry(self, num_envs: int) -> None:
        return None

    def unpack_policy(self, policy: WidthActorState) -> UnpackedPolicy:
        """Unflattens `policy` once, so that calls of `evaluate_states` do not copy the weights."""
        reward_scale = jnp.where(policy.reward_scale > 0, policy.reward_scale, 1.0)
        offset = jnp.float32(0)
        if policy.scaling is not None:
            offset = policy.scaling.get_transform(self.options.discount).value_offset
        return UnpackedPolicy(
            policy.weights.split_arrays(), policy.statistics, reward_scale, offset
        )

    def get_activations(self, policy: WidthActorState, observations: Array) -> dict[str, Array]:
        """Returns each layer's output by name, for `Policy.activations`."""
        return self._compute_activations(self.unpack_policy(policy), observations)

    def predict_search_prior(self, policy: WidthActorState, observation: Array) -> dict[str, Array]:
        activations = self.get_activations(policy, observation[None])
        return {name: activations[name][0] for name in ("logits", "value") if name in activations}

    def _compute_activations(
        self, unpacked_policy: UnpackedPolicy, observations: Array
    ) -> dict[str, Array]:
        outputs, _ = self.layout.assemble_module(unpacked_policy.weights)(
            unpacked_policy.statistics, observations
        )
        head_output = outputs.pop("value")
        if self._support:
            value = (
                unpacked_policy.reward_scale * self._support.decode_value(head_output)
                + unpacked_policy.value_offset
            )
            outputs |= {"value_head": head_output, "value": value}
        return outputs

    def evaluate_states(
        self, unpacked_policy: UnpackedPolicy, observations: Array
    ) -> NetworkOutput:
        """Returns the logits, value and novelty features of `observations`, [batch, features]."""
        outputs = self._compute_activations(unpacked_policy, observations)
        return NetworkOutput(
            outputs["logits"],
            outputs.get("value", jnp.zeros(len(observations))),
            self._extract_basic_features(observations)
            if self._extract_basic_features
            else outputs["features"] > 0,
            self._extract_abstract_features and self._extract_abstract_features(observations),
        )

    def act(
        self,
        policy: WidthActorState,
        carry: None,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        """Selects actions from the policy network, without search."""
        logits = self.get_activations(policy, observation)["logits"]
        categorical = MultiCategorical.from_logits(logits, action_mask, [self.action_count])
        action = (categorical.sample(key) if explore else categorical.compute_mode())[:, 0]
        # Exposes a NaN to the finiteness check, which selecting a discrete action would hide.
        return Decision(action.astype(jnp.int32), None, {"logit": logits[:, 0]})

    def select_action(self, search: WidthSearch, reward_scale: float) -> tuple[int, SearchTargets]:
        """Returns the action to take after `search`, and its training targets."""
        options, root, action_values = self.options, search.root, search.action_values()
        temperature = options.target_temperature * reward_scale
        action_logits = target_logits = apply_temperature(action_values, temperature)
        if self._support:
            action_logits = action_logits + options.size_weight * search.subtree_sizes()
            if options.value_untried:
                action_values[
                    [
                        legal_action
                        for legal_action in root.legal_actions
                        if legal_action not in root.children
                    ]
                ] = root.successor.value
                target_logits = apply_temperature(action_values, temperature)
        (action,) = search.random.choices(
            range(self.action_count), _compute_softmax(action_logits).tolist()
        )
        return action, SearchTargets(
            np.float32(_compute_softmax(target_logits)),
            np.float32(root.children[action].best_return),
        )

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        weights, statistics, reward_scale, scaling = state.policy
        observations = trajectory.observation.reshape(trajectory.reward.size, -1)
        if self.options.reward_scale == "auto":
            if scaling is None:
                reward_scale, factor = update_largest_reward(reward_scale, trajectory.reward)
            else:
                scaling, (reward_scale, factor, shifts) = scaling.observe_rewards(
                    trajectory,
                    reward_scale,
                    self.options.discount,
                    has_bins=self.options.value_head == "categorical",
                )
            # Rescale the value head with the rewards, or leaf values would be overestimated.
            weights = self._output_layers.scale_heads(weights, factor)
            if scaling is not None and self._support:
                weights = self._output_layers.shift_heads(weights, shifts[1:])
        policy = WidthActorState(
            weights, self.network.update_statistics(statistics, observations), reward_scale, scaling
        )
        return state._replace(policy=policy)

    def compute_returns(
        self, batch: Windows, scaling: ScalingState | None = None
    ) -> Float[Array, " batch"]:
        """Returns the n-step return of each window, in unscaled reward units.

        Unless the episode terminates within the window, it bootstraps from the stored search value.
        """
        records, step_counts = batch.rows, jnp.maximum(batch.steps, 1)[:, None]
        bootstrap_value = jnp.take_along_axis(records.extras.next_value, step_counts - 1, axis=1)
        bootstrap_value = jnp.where(batch.terminal[:, None], 0.0, bootstrap_value)
        rewards, discount = records.reward, self.options.discount
        if scaling is not None:
            # The search backs up raw rewards, so its value may contain an outlier too.
            scaler = RewardScaler(self.options.reward_scale, discount)
            rewards = scaler.clip_rewards(scaling.rewards, rewards)
            bootstrap_value = scaler.clip_values(scaling.rewards, bootstrap_value)
        return compute_n_step_returns(rewards, step_counts, bootstrap_value, discount)[:, 0]

    def compute_loss(
        self,
        weights: FlatParameters[PolicyValueNetwork],
        policy: WidthActorState,
        batch: Windows,
        target: Array | None,
        target_std: ArrayLike,
    ) -> tuple[Array, tuple[dict[str, Array], NetworkStatistics]]:
        """Returns the loss without L2. `target` is in multiples of `policy.reward_scale`."""
        first_records = jax.tree.map(lambda x: x[:, 0], batch.rows)
        arrays, statistics, reward_scale, _ = self.unpack_policy(policy._replace(weights=weights))
        outputs, statistics = self.layout.assemble_module(arrays)(
            statistics, first_records.observation, training=True
        )

        def compute_masked_mean(values: Array) -> Array:
            """Averages `values`, excluding final observations, which have no action."""
            return jnp.where(first_records.final, 0, values).sum() / jnp.maximum(
                (~first_records.final).sum(), 1
            )

        categorical = MultiCategorical.from_logits(
            outputs["logits"], first_records.action_mask, [self.action_count]
        )
        loss = compute_masked_mean(
            -(first_records.extras.policy * categorical.log_probabilities[:, 0]).sum(-1)
        )
        metrics = {
            "loss/policy": loss,
            "learner/entropy": compute_masked_mean(categorical.compute_entropy()),
        }
        is_active = outputs["features"] > 0
        metrics["learner/varying_features"] = (is_active.any(0) & ~is_active.all(0)).sum()
        if (support := self._support) and target is not None:
            value_loss = self.options.value_weight * compute_masked_mean(
                support.compute_loss(outputs["value"], target, target_std)
            )
            loss += value_loss
            metrics |= {
                "loss/value": value_loss,
                "learner/value_error": reward_scale
                * compute_masked_mean(support.compute_error(outputs["value"], target)),
            }
            if self.options.value_head == "categorical":
                metrics["learner/clipped_targets"] = compute_masked_mean(support.is_clipped(target))
        return loss, (metrics, statistics)

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        policy: WidthActorState = state.policy
        scaling, target, target_stds = policy.scaling, None, None
        if self._support:
            unpacked_policy = self.unpack_policy(policy)
            target = (
                self.compute_returns(batch, scaling) - unpacked_policy.value_offset
            ) / unpacked_policy.reward_scale
            if scaling is not None:
                scalar_target = self._support.get_scalar_target(target)
                scaling = scaling.observe_targets([(scalar_target, ~batch.rows.final[:, 0])])
                # Only an overflow output's magnitude can differ greatly from `reward_scale`.
                if isinstance(self._support, OverflowValueHead):
                    target_stds = scaling.target_stds
        compute_gradient = jax.value_and_grad(self.compute_loss, has_aux=True)
        (loss, (metrics, statistics)), gradient = compute_gradient(
            policy.weights, policy, batch, target, 1.0 if target_stds is None else target_stds[0]
        )
        weights, learner, l2_loss, gradient_norm = apply_normalised_step(
            self._optimizer,
            policy.weights,
            gradient,
            state.learner,
            self._output_layers,
            target_stds,
        )
        metrics |= {"loss/regularisation": l2_loss, "loss/total": loss + l2_loss}
        metrics["learner/gradient_norm"] = gradient_norm
        metrics |= self._optimizer.get_metrics(state.learner)
        return Learned(
            AgentState(WidthActorState(weights, statistics, policy.reward_scale, scaling), learner),
            metrics,
        )
