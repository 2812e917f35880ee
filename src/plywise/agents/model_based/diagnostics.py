"""Accuracy and uncertainty metrics of a learned transition model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.agents.model_based.data_split import get_held_out_indices
from plywise.agents.model_based.dynamics_model import FeatureBatch, ModelState, WorldModel
from plywise.core.agent import WeightedMean
from plywise.replay.transition_buffer import TransitionBuffer, TransitionStorage

ROLLOUT_LENGTHS, MAX_ROLLOUTS = (1, 2, 5, 10, 20), 256


def compute_disagreement(
    model: WorldModel, state: ModelState, inputs: FeatureBatch
) -> Float[Array, " rows"]:
    """Returns the standard deviation of the members' means, relative to that of the real deltas."""
    means, _ = model.predict_all_members(state, "transition", inputs)
    delta_std = state.components["transition"].outputs.std[None]
    return jnp.sqrt((means.var(0) / delta_std**2).mean(-1))


def compute_model_diagnostics(
    model: WorldModel,
    state: ModelState,
    buffer: TransitionBuffer,
    real_storage: TransitionStorage,
    is_valid: Array,
) -> dict[str, WeightedMean]:
    """Returns the multi-step prediction errors and the disagreement on held-out transitions.

    Each open-loop rollout follows the ensemble mean through the stored actions. Only the rows of
    `real_storage` that are marked in `is_valid` are included.
    """
    holdout_every, regressor_state = model.options.holdout_every, state.components["transition"]
    indices, is_present = get_held_out_indices(real_storage.size, holdout_every, MAX_ROLLOUTS)
    start_steps, is_present = (
        buffer.get_steps(real_storage, indices),
        is_present & is_valid[indices],
    )

    def predict_step(carry: tuple, _: None) -> tuple[tuple, tuple]:
        indices, predicted_observation, is_active = carry
        steps = buffer.get_steps(real_storage, indices)
        predicted_observation += model.predict_all_members(
            state, "transition", model.make_inputs(predicted_observation, steps.action)
        )[0].mean(0)
        squared_errors = jnp.where(
            is_active[:, None], (predicted_observation - steps.next_observation) ** 2, 0
        )
        next_indices = (indices + steps.stride) % real_storage.slot_count
        next_steps = buffer.get_steps(real_storage, next_indices)
        is_same_episode = (next_steps.observation == steps.next_observation).all(
            1
        ) & ~next_steps.is_first
        carry = (
            next_indices,
            predicted_observation,
            is_active & is_same_episode & is_valid[next_indices],
        )
        return carry, (squared_errors.sum(0) / jnp.maximum(is_active.sum(), 1), is_active.any())

    initial_carry = indices, start_steps.observation, is_present
    _, (squared_errors, has_samples) = jax.lax.scan(
        predict_step, initial_carry, length=ROLLOUT_LENGTHS[-1]
    )

    def compute_rmse(length: int, scale: Array) -> WeightedMean:
        rmse = jnp.sqrt((squared_errors[length - 1] / scale**2).mean())
        return WeightedMean(rmse, has_samples[length - 1].astype(jnp.float32))

    observation_std = regressor_state.inputs.std[: start_steps.observation.shape[1]]
    disagreement = compute_disagreement(
        model, state, model.make_inputs(start_steps.observation, start_steps.action)
    )
    mean_disagreement = disagreement.sum(where=is_present) / jnp.maximum(is_present.sum(), 1)
    return {
        f"model/error_after_{length}": compute_rmse(length, observation_std)
        for length in ROLLOUT_LENGTHS
    } | {
        "model/held_out_error": compute_rmse(1, regressor_state.outputs.std),
        "model/disagreement": WeightedMean(mean_disagreement, is_present.any().astype(jnp.float32)),
    }
