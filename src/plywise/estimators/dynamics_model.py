"""A standalone environment model, to fit to an offline dataset, to query and to train in."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.agents.model_based import action_masks
from plywise.agents.model_based.custom_functions import unflatten_observations
from plywise.agents.model_based.dynamics_model import ModelState, WorldModel
from plywise.agents.model_based.ensemble_regressor import LossHistory
from plywise.agents.model_based.model_env import ModelEnvironment
from plywise.agents.model_based.options import COMPONENTS, MIN_TRANSITIONS, ModelOptions
from plywise.config.run_config import make_options_metadata, restore_options
from plywise.core import pytree
from plywise.core.errors import UnusedOptionError, UsageError, make_unknown_name_error
from plywise.core.finite_checks import require_finite
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.options import validate_option
from plywise.core.prng import Stream, derive_key, wrap_key
from plywise.core.spec import Spec
from plywise.datasets.dataset import load_dataset
from plywise.datasets.encoding import DatasetEncoder
from plywise.datasets.options import DatasetOptions
from plywise.datasets.source_arrays import SourceArrays
from plywise.replay.transition_buffer import StepBatch
from plywise.storage import atomic_files, schema, system_info
from plywise.storage.migrations import migrate_arrays

FIT_COMPONENTS = (*COMPONENTS, "action_mask")


class Prediction(NamedTuple):
    """One row per queried transition. The first three fields are shaped like observations."""

    next_observation: PyTree
    """The ensemble mean."""
    noise: PyTree
    """Aleatoric uncertainty: the standard deviation that the members predict."""
    disagreement: PyTree
    """Epistemic uncertainty: the std of the members' means, which is larger out of distribution."""
    reward: NDArray | None
    termination: NDArray | None
    """The termination probability. It and `reward` are None until their models are fitted."""


class Model:
    """A model of `env`, which can be any object with an `observation_space` and an `action_space`.

    `options` are the fields of `ModelOptions`.
    """

    @apply_jax_settings
    def __init__(self, env: object, *, seed: int = 0, **options: Any):
        spaces = {name: getattr(env, name, None) for name in ("observation_space", "action_space")}
        if None in spaces.values():
            raise UsageError(
                "env must have observation_space and action_space, as in "
                f"Model(gymnasium.make(id)); got {env!r}"
            )
        system_info.enable_compilation_cache()
        self._model = WorldModel(ModelOptions(**options), Spec(**spaces))  # type: ignore[arg-type]
        self._seed, self._fit_count = validate_option("seed", seed, int, low=0), 0
        self.state: ModelState = jax.jit(self._model.init)(
            wrap_key(derive_key(seed, Stream.WEIGHTS))
        )

    @apply_jax_settings
    def fit(
        self,
        data: object,
        component: str | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        **dataset_options: Any,
    ) -> dict[str, LossHistory[NDArray]]:
        """Trains `component`, or all learned components, from their current parameters.

        `data` and `dataset_options`, the fields of `DatasetOptions`, are as for `train`. Returns
        each component's losses as [members, epochs], with the best member first.
        """
        options = self._model.options
        if component not in (None, *FIT_COMPONENTS):
            raise make_unknown_name_error("component", str(component), FIT_COMPONENTS)
        if component in self._model.functions:
            warnings.warn(f"{component} is a custom function, and is not trained", stacklevel=2)
            return {}
        transitions = load_dataset(data, self._model.spec, DatasetOptions(**dataset_options))
        if (transition_count := len(transitions.reward)) < MIN_TRANSITIONS:
            raise UsageError(
                f"fitting a model requires at least {MIN_TRANSITIONS} transitions, got "
                f"{transition_count}"
            )
        transitions = jax.tree.map(
            lambda x: x[:, None], action_masks.mark_absent_masks(transitions)
        )
        steps, histories = StepBatch.from_trajectory(transitions, transitions.extras), {}
        state, dataset = _filter_data(
            self._model,
            self._model.update_data_statistics(self.state, steps),
            steps,
            transition_count,
        )
        has_masks = transitions.action_mask.size and action_masks.find_masked_values(dataset).any()
        if component == "action_mask" and not has_masks:
            raise UsageError(
                "fitting action_mask requires action_masks with at least one illegal action"
            )
        components = (
            [component]
            if component
            else options.learned_components + ["action_mask"] * bool(has_masks)
        )
        requested_options = {"model_epochs": epochs, "model_batch_size": batch_size}
        overrides: Any = {
            name: value for name, value in requested_options.items() if value is not None
        }
        if overrides and not any(map(options.is_gradient_trained, components)):
            raise UnusedOptionError(
                next(iter(overrides)).removeprefix("model_"), "without a network"
            )
        model = (
            WorldModel(dataclasses.replace(options, **overrides), self._model.spec)
            if overrides
            else self._model
        )
        for name in components:
            key = derive_key(
                self._seed, Stream.UPDATES, self._fit_count, FIT_COMPONENTS.index(name)
            )
            state, history, loss = _fit_component(model, state, name, dataset, wrap_key(key))
            require_finite(f"{name} loss", loss, "in the fit")
            epoch_count = int(np.isfinite(history.training).any(0).sum())
            histories[name] = LossHistory(*(np.asarray(x)[:, :epoch_count] for x in history))
        self.state, self._fit_count = state, self._fit_count + 1
        return histories

    def _require_fitted(self, *components: str) -> None:
        if unfitted_components := [
            name for name in components if not self.state.fitted.get(name, True)
        ]:
            names = ", ".join(unfitted_components)
            hint = ", on data in time order or with a starts array" * (
                unfitted_components == ["initial"]
            )
            raise UsageError(f"the model has not yet fitted {names}; call fit{hint}")

    @apply_jax_settings
    def predict(self, observations: object, actions: object) -> Prediction:
        """Returns the predictions for a batch. A Dict or Tuple space takes a dict or tuple of them.

        A single transition also needs a batch axis.
        """
        self._require_fitted("transition")
        spec = self._model.spec
        query = {"observations": observations, "actions": actions}
        columns = DatasetEncoder(SourceArrays("the query", query), spec)
        inputs = columns.read_observations(), columns.read_actions()
        *observation_outputs, reward, termination = jax.device_get(
            _predict_expectation(self._model, self.state, *inputs)
        )
        outcomes = {"reward": reward, "termination": termination}
        fitted_outcomes = (
            x if self.state.fitted.get(name, True) else None for name, x in outcomes.items()
        )
        return Prediction(
            *(unflatten_observations(spec.observations, x) for x in observation_outputs),
            *fitted_outcomes,
        )

    @apply_jax_settings
    def predict_action_masks(self, observations: object) -> NDArray:
        """Returns the probability that each entry of the flat action mask is true, per observation.

        It is 1 for a value that no fitted mask marks as illegal.
        """
        spec = self._model.spec
        if not spec.actions.sizes:
            raise UsageError(f"the action space {spec.action_space} has no discrete action")
        columns = DatasetEncoder(SourceArrays("the query", {"observations": observations}), spec)
        inputs = action_masks.make_observation_inputs(spec.actions, columns.read_observations())
        return np.asarray(_predict_legality(self._model, self.state, inputs))

    @apply_jax_settings
    def environment(self, horizon: int = 200) -> ModelEnvironment:
        """Returns the current model as an environment whose episodes are truncated at `horizon`.

        Pass this method itself as the `env` of `train`.
        """
        self._require_fitted(*COMPONENTS)
        return ModelEnvironment(
            self._model, self.state, validate_option("horizon", horizon, int, low=1)
        )

    @apply_jax_settings
    def save(self, path: str | os.PathLike[str]) -> None:
        metadata = make_options_metadata(self._model.options.to_dict()) | {
            "spec": self._model.spec.to_json()
        }
        metadata |= {"seed": self._seed, "fits": self._fit_count}
        with atomic_files.replace_atomically(Path(path).expanduser()) as temporary_path:
            atomic_files.write_arrays(
                temporary_path, pytree.flatten_to_arrays(schema.MODEL, self.state), metadata
            )

    @classmethod
    @apply_jax_settings
    def load(cls, path: str | os.PathLike[str], **functions: Callable[..., object]) -> Self:
        """Loads a saved model. The file stores no code, so pass custom functions in `functions`."""
        if not Path(path).expanduser().is_file():
            raise UsageError(f"the model file {path} does not exist")
        arrays, metadata = atomic_files.read_arrays(Path(path).expanduser())
        if "fits" not in metadata:
            raise UsageError(
                f"{path} is not a saved Model; for the model of a run, use plywise.load(run).model"
            )
        options = ModelOptions.get_previous_defaults() | restore_options(metadata, functions)
        spec = Spec.from_json(metadata["spec"])
        model = cls(spec, seed=metadata["seed"], **options)
        arrays = migrate_arrays(arrays, metadata, options, spec, {schema.MODEL: model.state})
        model.state = pytree.unflatten_from_arrays(schema.MODEL, arrays, model.state)
        model._fit_count = metadata["fits"]
        return model


_fit_component = jax.jit(WorldModel.fit, static_argnums=(0, 2))
_filter_data = jax.jit(WorldModel.filter_data, static_argnums=0)
_predict_legality = jax.jit(WorldModel.predict_legality, static_argnums=0)
_predict_expectation = jax.jit(WorldModel.predict_expectation, static_argnums=0)
