"""An environment model: transition, reward, termination and initial state, learned or custom."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from plywise.agents.model_based import action_masks
from plywise.agents.model_based.action_masks import ActionMasks
from plywise.agents.model_based.custom_functions import wrap_custom_function
from plywise.agents.model_based.data_filter import Dataset, ValueRange, filter_steps, is_substituted
from plywise.agents.model_based.data_split import find_indices
from plywise.agents.model_based.ensemble_regressor import (
    EnsembleRegressor,
    LossHistory,
    RegressorState,
    RegressorType,
)
from plywise.agents.model_based.options import COMPONENTS, ModelOptions
from plywise.core.errors import UsageError
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.networks.observation_encoder import encode_action_features
from plywise.replay.transition_buffer import StepBatch

FeatureBatch = Float[Array, "rows features"]
MAX_INITIAL_OBSERVATIONS = 256
DIVERGENCE_FACTOR, DEFAULT_DIVERGENCE_LIMIT = 1e4, 1e12
"""A rollout diverges at this multiple of the largest real magnitude or, without one, this limit."""


class InitialObservations(NamedTuple):
    observations: Float[Array, "capacity features"]
    size: Int[Array, ""]


class DataStatistics(NamedTuple):
    """Statistics of all real transitions so far."""

    max_magnitudes: Float[Array, " features+1"]
    """The maximum magnitude of each observation feature, followed by that of the reward."""
    min_reward: Float[Array, ""]
    """The minimum reward, or 0 if that is lower."""
    has_terminated: Bool[Array, ""]
    """Whether the data of any fit of the termination model held a terminated step."""


class ModelState(NamedTuple):
    components: dict[str, PyTree]
    """The state of each learned component, by name."""
    fitted: dict[str, Bool[Array, ""]]
    """Whether each learned component has been fitted."""
    data_statistics: DataStatistics
    observation_range: ValueRange
    reward_range: ValueRange
    """Both ranges are those of the real transitions at the latest fit."""
    is_maskable: Bool[Array, " values"] | None
    """Which discrete action values were masked in the data of any fit of the mask classifier."""

    @property
    def has_masks(self) -> Bool[Array, ""]:
        return jnp.bool_(False) if self.is_maskable is None else self.is_maskable.any()


class ModelPrediction(NamedTuple):
    next_observation: FeatureBatch
    reward: Float[Array, " rows"]
    diverged: Bool[Array, " rows"]
    """A diverged step keeps its observation, and gets the minimum real reward."""
    termination_probability: Float[Array, " rows"]
    terminated: Bool[Array, " rows"]
    """Sampled with `termination_probability`."""
    next_action_mask: ActionMasks


class WorldModel:
    def __init__(self, options: ModelOptions, spec: Spec):
        codec, actions = spec.observations, spec.actions
        if spec.players > 1 or any(field.one_hot or field.in_bytes for field in codec.fields):
            raise UsageError(
                "an environment model requires a single player and Box observations that are not "
                f"uint8 images, got {spec.observation_space}; muzero supports any observation "
                "space"
            )
        if not actions.is_bounded.all():
            raise UsageError(
                f"an environment model requires finite action bounds, got {spec.action_space}"
            )
        self.options, self.spec = options, spec
        self.functions = {
            name: wrap_custom_function(name, getattr(options, f"{name}_function"), spec)
            for name in COMPONENTS
            if name not in options.learned_components
        }
        input_size = codec.size + actions.feature_size
        outcome_architecture = input_size + codec.size, 1, options.reward_hidden_sizes
        architectures: dict[str, tuple[int, int, tuple[int, ...], RegressorType]] = {
            "transition": (
                input_size,
                codec.size,
                options.model_hidden_sizes,
                options.transition_model,
            ),
            "reward": (*outcome_architecture, "deterministic"),
            "termination": (*outcome_architecture, "binary"),
        }
        self.regressors = {
            name: EnsembleRegressor(*architecture, options=options)
            for name, architecture in architectures.items()
            if name in options.learned_components
        }
        has_member_groups = self.regressors and options.propagation != "mean"
        self.group_count = options.active_member_count if has_member_groups else 1
        """A batch is split into this many equal, contiguous groups, one per ensemble member."""
        if actions.sizes:
            self.regressors["action_mask"] = EnsembleRegressor(
                input_size + codec.size,
                sum(actions.sizes),
                options.reward_hidden_sizes,
                "binary",
                options,
            )

    def init(self, key: PRNGKeyArray) -> ModelState:
        observation_size, keys = self.spec.observations.size, split_key(key, len(COMPONENTS))
        regressors = zip(self.regressors.items(), keys, strict=False)
        component_states: dict[str, RegressorState | InitialObservations] = {
            name: regressor.init(key) for (name, regressor), key in regressors
        }
        if "initial" in self.options.learned_components:
            component_states["initial"] = InitialObservations(
                jnp.zeros((MAX_INITIAL_OBSERVATIONS, observation_size)), jnp.int32(0)
            )
        statistics = DataStatistics(
            jnp.zeros(observation_size + 1), jnp.float32(0), jnp.bool_(False)
        )
        value_count = sum(self.spec.actions.sizes)
        return ModelState(
            component_states,
            dict.fromkeys(self.options.learned_components, jnp.bool_(False)),
            statistics,
            ValueRange(jnp.zeros(observation_size), jnp.zeros(observation_size)),
            ValueRange(jnp.float32(0), jnp.float32(0)),
            jnp.zeros(value_count, bool) if value_count else None,
        )

    def make_inputs(
        self, observation: FeatureBatch, action: Array, *next_observation: FeatureBatch
    ) -> FeatureBatch:
        """Concatenates `observation`, the action features and any `next_observation` per row."""
        features = encode_action_features(self.spec.actions, action)
        return jnp.concatenate([observation, features, *next_observation], axis=-1)

    def update_data_statistics(self, state: ModelState, steps: StepBatch) -> ModelState:
        values = jnp.column_stack([steps.next_observation, steps.reward])
        statistics = state.data_statistics._replace(
            max_magnitudes=jnp.maximum(
                state.data_statistics.max_magnitudes, jnp.abs(values).max(0)
            ),
            min_reward=jnp.minimum(state.data_statistics.min_reward, steps.reward.min()),
        )
        return state._replace(data_statistics=statistics)

    def filter_data(
        self, state: ModelState, steps: StepBatch, size: Array
    ) -> tuple[ModelState, Dataset]:
        """Prepares the first `size` steps for `fit`, and records their ranges in `state`."""
        inputs = self.make_inputs(steps.observation, steps.action)
        dataset = filter_steps(steps, size, inputs, self.functions)
        state = state._replace(
            observation_range=dataset.observation_range, reward_range=dataset.reward_range
        )
        return state, dataset

    def fit(
        self, state: ModelState, component: str, dataset: Dataset, key: PRNGKeyArray
    ) -> tuple[ModelState, LossHistory, Float[Array, ""]]:
        """Fits one component, or the `action_mask` classifier. Also returns the held-out loss."""
        new_state: RegressorState | InitialObservations
        steps, old_state, is_fitted = dataset.steps, state.components[component], jnp.bool_(True)
        if component == "initial":
            new_state, history, loss = _fit_initial_observations(dataset)
            # The buffer may have overwritten every initial observation, or the data may not mark
            # them.
            is_fitted = new_state.size > 0
            new_state = jax.tree.map(
                lambda *pair: jnp.where(is_fitted, *pair), new_state, old_state
            )
        elif component == "action_mask":
            training_data = action_masks.make_training_rows(self.spec.actions, dataset)
            new_state, history, loss = self.regressors[component].fit_members(
                old_state, *training_data, 2 * dataset.size, key
            )
            assert state.is_maskable is not None
            is_maskable = action_masks.find_masked_values(dataset) | state.is_maskable
            state = state._replace(is_maskable=is_maskable)
        elif component == "transition":
            inputs = self.make_inputs(steps.observation, steps.action)
            training_data = (
                inputs,
                steps.next_observation - steps.observation,
                dataset.dynamics_mask,
            )
            new_state, history, loss = self.regressors[component].fit_members(
                old_state, *training_data, dataset.size, key
            )
        else:
            inputs = self.make_inputs(steps.observation, steps.action, steps.next_observation)
            target = steps.reward if component == "reward" else steps.terminated
            training_data = inputs, target[:, None].astype(jnp.float32), dataset.is_valid
            # A placeholder leaks the target, and no rollout produces one. The outcome is then
            # predicted from the observation and the action alone.
            is_next_observation = (
                jnp.arange(inputs.shape[1]) >= inputs.shape[1] - self.spec.observations.size
            )
            new_state, history, loss = self.regressors[component].fit_members(
                old_state,
                *training_data,
                dataset.size,
                key,
                is_ignored=is_next_observation & dataset.is_placeholder.any(),
            )
        if component == "termination":
            has_terminated = state.data_statistics.has_terminated | steps.terminated.any()
            state = state._replace(
                data_statistics=state.data_statistics._replace(has_terminated=has_terminated)
            )
        if component in state.fitted:
            fitted_flags = state.fitted | {component: state.fitted[component] | is_fitted}
            state = state._replace(fitted=fitted_flags)
        return state._replace(components=state.components | {component: new_state}), history, loss

    def predict_all_members(
        self, state: ModelState, component: str, inputs: FeatureBatch
    ) -> tuple[Array, Array]:
        """Returns each member's mean and standard deviation, both [members, rows, outputs]."""
        return self.regressors[component].predict_outputs(state.components[component], inputs[None])

    def _predict_by_group(
        self, state: ModelState, component: str, inputs: FeatureBatch, member_offset: Array | int
    ) -> tuple[FeatureBatch, FeatureBatch | None]:
        """Returns the mean and standard deviation of member `n + member_offset` on row group `n`.

        If `propagation` is "mean", returns the ensemble mean for all rows, and None.
        """
        if self.options.propagation == "mean":
            return self.predict_all_members(state, component, inputs)[0].mean(0), None
        regressor_state: RegressorState = state.components[component]
        grouped_inputs = jnp.roll(
            inputs.reshape(self.group_count, -1, inputs.shape[-1]), member_offset, axis=0
        )
        mean, std = (
            jnp.roll(x, -member_offset, axis=0).reshape(len(inputs), -1)
            for x in self.regressors[component].predict_outputs(regressor_state, grouped_inputs)
        )
        return mean, std

    def predict_legality(
        self, state: ModelState, inputs: FeatureBatch, member_offset: Array | int | None = None
    ) -> FeatureBatch:
        """Returns the probability that each discrete action value is legal.

        `member_offset` assigns rows to members as in `step`. If it is None, members are averaged.
        """
        if member_offset is None or self.group_count == 1:
            probabilities = jax.nn.sigmoid(
                self.predict_all_members(state, "action_mask", inputs)[0]
            ).mean(0)
        else:
            probabilities = jax.nn.sigmoid(
                self._predict_by_group(state, "action_mask", inputs, member_offset)[0]
            )
        assert state.is_maskable is not None
        return jnp.where(state.is_maskable[None], probabilities, 1)

    def sample_masks(
        self,
        state: ModelState,
        inputs: FeatureBatch,
        key: PRNGKeyArray,
        member_offset: Array | int | None = None,
    ) -> ActionMasks:
        """Samples action masks. The classifier runs only if the real data has masked an action."""
        codec = self.spec.actions
        all_legal_mask = jnp.ones((len(inputs), sum(codec.sizes)), bool)
        if not codec.sizes:
            return all_legal_mask

        def sample_from_classifier() -> ActionMasks:
            return action_masks.sample_masks(
                codec, self.predict_legality(state, inputs, member_offset), key
            )

        return jax.lax.cond(state.has_masks, sample_from_classifier, lambda: all_legal_mask)

    def step(
        self,
        state: ModelState,
        observation: FeatureBatch,
        action: Array,
        key: PRNGKeyArray,
        member_offset: Array | int = 0,
    ) -> ModelPrediction:
        """Samples one transition for each row of `observation` and `action`.

        `member_offset` rotates the assignment of row groups to members. TS-infinity propagation
        uses the given value, and TS1 resamples it at every step.
        """
        noise_key, offset_key, termination_key, mask_key = split_key(key, 4)
        if self.options.propagation == "ts1":
            member_offset = jax.random.randint(offset_key, (), 0, self.group_count)
        if function := self.functions.get("transition"):
            next_observation = function(observation, action, split_key(noise_key, len(action)))
        else:
            inputs = self.make_inputs(observation, action)
            delta, std = self._predict_by_group(state, "transition", inputs, member_offset)
            next_observation = observation + delta
            if std is not None and self.options.transition_model == "probabilistic":
                # Sample in a loop. Otherwise XLA fuses the sampling with the members' transposed
                # outputs, which takes four times as long.
                sample_noise = partial(
                    jax.random.normal, shape=(next_observation.size // self.group_count,)
                )
                noise = jax.lax.map(sample_noise, split_key(noise_key, self.group_count))
                next_observation += std * noise.reshape(next_observation.shape)

        def predict_outcome(component: str) -> Array:
            if function := self.functions.get(component):
                return function(observation, action, next_observation).astype(jnp.float32)
            inputs = self.make_inputs(observation, action, next_observation)
            output = self._predict_by_group(state, component, inputs, member_offset)[0][:, 0]
            return jax.nn.sigmoid(output) if component == "termination" else output

        # If no real episode has ever terminated, a predicted termination can only be an error.
        can_terminate = state.data_statistics.has_terminated | ("termination" in self.functions)
        termination_probability = jax.lax.cond(
            can_terminate,
            lambda: predict_outcome("termination"),
            lambda: jnp.zeros(len(next_observation)),
        )
        reward, max_magnitudes = predict_outcome("reward"), state.data_statistics.max_magnitudes
        limits = jnp.where(
            max_magnitudes.any(), DIVERGENCE_FACTOR * (max_magnitudes + 1), DEFAULT_DIVERGENCE_LIMIT
        )
        if "reward" in self.functions:
            # A custom reward may have a penalty far larger than any real reward so far.
            limits = limits.at[-1].max(DEFAULT_DIVERGENCE_LIMIT)
        is_valid = (jnp.abs(jnp.column_stack([next_observation, reward])) < limits[None]).all(1)
        next_observation, termination_probability = (
            jnp.where(is_valid[:, None], next_observation, observation),
            jnp.where(is_valid, termination_probability, 0),
        )
        min_reward = state.reward_range.clip_outliers(state.data_statistics.min_reward[None])
        return ModelPrediction(
            next_observation,
            jnp.where(is_valid, reward, min_reward),
            ~is_valid,
            termination_probability,
            jax.random.uniform(termination_key, termination_probability.shape, jnp.float32)
            < termination_probability,
            self.sample_masks(
                state,
                self.make_inputs(observation, action, next_observation),
                mask_key,
                member_offset,
            ),
        )

    def predict_expectation(
        self, state: ModelState, observation: Array, action: Array
    ) -> tuple[Array, ...]:
        """Returns the next observation, noise, disagreement, reward and termination, unsampled."""
        if function := self.functions.get("transition"):
            next_observation = function(
                observation, action, split_key(jax.random.key(0), len(observation))
            )
            noise_std = disagreement = 0 * next_observation
        else:
            means, stds = self.predict_all_members(
                state, "transition", self.make_inputs(observation, action)
            )
            next_observation, noise_std, disagreement = (
                observation + means.mean(0),
                (stds**2).mean(0) ** 0.5,
                means.std(0),
            )

        def predict_outcome(component: str) -> Array:
            if function := self.functions.get(component):
                return 1.0 * function(observation, action, next_observation)
            outputs = self.predict_all_members(
                state, component, self.make_inputs(observation, action, next_observation)
            )[0][..., 0]
            if component == "termination":
                outputs = jax.nn.sigmoid(outputs) * state.data_statistics.has_terminated
            return outputs.mean(0)

        return (
            next_observation,
            noise_std,
            disagreement,
            predict_outcome("reward"),
            predict_outcome("termination"),
        )

    def compute_function_errors(self, steps: StepBatch, key: PRNGKeyArray) -> dict[str, Array]:
        """Returns each custom function's mean absolute error. Placeholders count as 0."""
        observation, action, next_observation = (
            steps.observation,
            steps.action,
            steps.next_observation,
        )
        arguments_and_targets = {
            "transition": (split_key(key, len(observation)), next_observation),
            "reward": (next_observation, steps.reward),
            "termination": (next_observation, 1.0 * steps.terminated),
        }
        errors = {
            name: jnp.abs(
                self.functions[name](observation, action, last_argument) - expected
            ).reshape(len(observation), -1)
            for name, (last_argument, expected) in arguments_and_targets.items()
            if name in self.functions
        }
        is_skipped = is_substituted(steps)[:, None]
        return {
            f"model/{name}_function_error": jnp.where(is_skipped, 0, error).mean()
            for name, error in errors.items()
        }

    def sample_initial_observation(
        self, state: ModelState, key: PRNGKeyArray
    ) -> Float[Array, " features"]:
        if function := self.functions.get("initial"):
            return function(key[None])[0]
        initial_observations: InitialObservations = state.components["initial"]
        return initial_observations.observations[
            jax.random.randint(key, (), 0, initial_observations.size)
        ]


def _fit_initial_observations(dataset: Dataset) -> tuple[InitialObservations, LossHistory, Array]:
    """Stores the initial observations in `dataset`, as a density model would sample off-manifold.

    The loss is the mean squared distance to the nearest neighbour, in standard deviations.
    """
    steps, is_first = dataset.steps, dataset.steps.is_first & dataset.is_valid
    # The index is clamped if `dataset` has fewer rows.
    indices = find_indices(is_first)[0][jnp.arange(MAX_INITIAL_OBSERVATIONS)]
    initial_observations = InitialObservations(
        steps.observation[indices], jnp.minimum(is_first.sum(), MAX_INITIAL_OBSERVATIONS)
    )
    is_present = jnp.arange(MAX_INITIAL_OBSERVATIONS) < initial_observations.size
    std = steps.observation.std(0, where=dataset.is_valid[:, None], keepdims=True)
    scaled_observations = initial_observations.observations / jnp.where(std > 0, std, 1)
    distances = ((scaled_observations[:, None] - scaled_observations[None]) ** 2).mean(-1)
    is_neighbour = is_present[None] & ~jnp.eye(MAX_INITIAL_OBSERVATIONS, dtype=bool)
    nearest_distances = distances.min(1, where=is_neighbour, initial=jnp.inf)
    loss = jnp.where(initial_observations.size > 1, nearest_distances.mean(where=is_present), 0.0)
    return initial_observations, LossHistory(jnp.zeros((1, 1)), loss.reshape(1, 1)), loss
