"""A bootstrapped ensemble for regression or binary classification, with early stopping."""

import math
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpy.typing import NDArray

from plywise.agents.model_based.class_balance import ClassBalance, fit_bias_correction
from plywise.agents.model_based.data_split import DataSplit, sample_batch, split_classes, split_rows
from plywise.agents.model_based.options import ModelOptions
from plywise.core.flat_parameters import FlatParameters, Vector
from plywise.core.prng import split_key
from plywise.maths.gradients import scale_gradient
from plywise.maths.running_statistics import Normaliser, merge_moments
from plywise.networks.cpu_kernels import LARGE_BATCH_SIZE, MAX_BATCHED_WIDTH
from plywise.networks.mlp import MLP
from plywise.networks.parameter_layout import ParameterLayout

RegressorType = Literal["probabilistic", "deterministic", "linear", "binary"]
LOG_VARIANCE_BOUNDS = -10.0, 0.5
"""Bounds on the predicted log variance, in units of the target's variance."""
MIN_BATCHES_PER_EPOCH, MIN_IMPROVEMENT, WEIGHT_DECAY = 25, 0.01, 1e-4
LEARNING_RATE_DECAY = 0.6
INPUT_PENALTY = 0.1


class RegressorState(NamedTuple):
    members: FlatParameters[MLP]
    """One vector per member, sorted by held-out loss, lowest first."""
    inputs: Normaliser
    outputs: Normaliser


class LossHistory[Leaf: (Array, NDArray) = Array](NamedTuple):
    """Losses as [members, epochs]. Entries are NaN after a member has stopped early."""

    training: Leaf
    held_out: Leaf


class _FitState(NamedTuple):
    epoch: Int[Array, ""]
    epochs_without_improvement: Int[Array, ""]
    learning_rate_scale: Float[Array, ""]
    """The learning rate multiplier, which decays after every epoch without improvement."""
    parameters: Vector
    optimizer_state: optax.OptState
    best_parameters: Vector
    best_loss: Float[Array, ""]
    history: LossHistory


def _fit_normalisers(is_valid: Array, *blocks: Float[Array, "rows _"]) -> list[Normaliser]:
    """Returns one normaliser per block, from exact moments: the valid rows have no outliers."""
    # `blocks` are reduced in one pass, because each row reduction compiles to several kernels.
    rows, column_offset, normalisers = jnp.column_stack(blocks), 0, []
    zeros, row_count = jnp.zeros(rows.shape[1]), jnp.float32(is_valid.sum())
    moments = merge_moments(zeros, zeros, rows, jnp.float32(1), is_valid[:, None])
    for block in blocks:
        mean, variance = (x[column_offset : column_offset + block.shape[1]] for x in moments)
        normaliser = Normaliser.init(block.shape[1])
        normalisers.append(
            normaliser._replace(sample_count=row_count, mean=mean, variance=variance)
        )
        column_offset += block.shape[1]
    return normalisers


class EnsembleRegressor:
    def __init__(
        self,
        input_size: int,
        output_size: int,
        hidden_sizes: tuple[int, ...],
        regressor_type: RegressorType,
        options: ModelOptions,
    ):
        self._sizes, self._regressor_type, self._options = (
            (input_size, output_size),
            regressor_type,
            options,
        )
        self.active_member_count = options.active_member_count
        head_size = output_size * (2 if regressor_type == "probabilistic" else 1)
        layer_sizes = [input_size, *(() if regressor_type == "linear" else hidden_sizes), head_size]
        self._is_narrow = max(layer_sizes) <= MAX_BATCHED_WIDTH
        self._layout = ParameterLayout(MLP(layer_sizes, "hard_swish", output_scale=0.1))
        self._optimizer = optax.adamw(options.model_learning_rate, weight_decay=WEIGHT_DECAY)

    def init(self, key: PRNGKeyArray) -> RegressorState:
        members = jax.vmap(self._layout.init)(split_key(key, self._options.members))
        return RegressorState(members, *map(Normaliser.init, self._sizes))

    def _apply_member(
        self, parameters: Vector, x: Float[Array, "inputs rows"]
    ) -> tuple[Array, Array]:
        """Returns one member's normalised mean and variance, both [outputs, rows]."""
        output = self._layout.unflatten_parameters(parameters)(x)
        if self._regressor_type != "probabilistic":
            return output, jnp.zeros_like(output)
        (mean, raw_log_variance), (low, high) = jnp.split(output, 2), LOG_VARIANCE_BOUNDS
        # Equivalent to the usual two softplus bounds on the log variance, at a third of the cost.
        return mean, math.exp(low) + math.exp(high) * jax.nn.sigmoid(raw_log_variance - high)

    def predict_outputs(
        self, state: RegressorState, x: Float[Array, "#members rows inputs"]
    ) -> tuple[Float[Array, "members rows outputs"], Float[Array, "members rows outputs"]]:
        """Returns each active member's mean (or logit) and standard deviation.

        `x` holds separate rows for each member or, with a leading axis of 1, shared rows.
        """
        x = jnp.broadcast_to(state.inputs(x).mT, (self.active_member_count, x.shape[2], x.shape[1]))
        parameters = state.members.vector[: self.active_member_count]
        if x.shape[2] < LARGE_BATCH_SIZE and self._is_narrow:
            mean, variance = jax.vmap(self._apply_member)(parameters, x)
        else:
            # Running the members sequentially keeps one member's layers in the cache.
            mean, variance = jax.lax.map(lambda x: self._apply_member(*x), (parameters, x))
        output_mean, output_std = state.outputs.mean[None, None], state.outputs.std[None, None]
        return output_mean + output_std * mean.mT, output_std * jnp.sqrt(variance.mT)

    def _compute_losses(
        self, parameters: Vector, rows: Float[Array, "rows columns"]
    ) -> Float[Array, " rows"]:
        x, y = jnp.split(rows.T, self._sizes[:1])
        mean, variance = self._apply_member(parameters, x)
        if self._regressor_type == "binary":
            labels, weights = jnp.split(y, 2)
            return (weights * optax.sigmoid_binary_cross_entropy(mean, labels)).mean(0)
        if self._regressor_type == "probabilistic":
            losses = 0.5 * ((mean - y) ** 2 / variance + jnp.log(variance))
            # The plain NLL gradient underweights high-error rows, by fitting the error as noise.
            # Weighting it by the standard deviation avoids that, with the same optimum (Seitzer et
            # al., 2022).
            return scale_gradient(losses, jax.lax.stop_gradient(jnp.sqrt(variance))).mean(0)
        return ((mean - y) ** 2).mean(0)

    def fit_members(
        self,
        state: RegressorState,
        x: Float[Array, "capacity inputs"],
        y: Float[Array, "capacity outputs"],
        is_valid: Bool[Array, " capacity"],
        size: Int[Array, ""],
        key: PRNGKeyArray,
        is_ignored: Bool[Array, " inputs"] | None = None,
    ) -> tuple[RegressorState, LossHistory, Float[Array, ""]]:
        """Fits the ensemble to the valid rows, which are among the first `size`.

        The fitted ensemble does not depend on the inputs marked in `is_ignored`. The last return
        value is the active members' mean held-out loss.
        """
        holdout_every = self._options.holdout_every
        input_normaliser, output_normaliser = _fit_normalisers(is_valid, x, y)
        if is_ignored is not None:
            # With the largest variance, an input is normalised to 0.
            variance = jnp.where(is_ignored, jnp.finfo(jnp.float32).max, input_normaliser.variance)
            input_normaliser = input_normaliser._replace(variance=variance)
        if self._regressor_type == "binary":
            balance, output_normaliser = ClassBalance.from_labels(y, is_valid), state.outputs
            split = split_classes(
                jnp.column_stack([input_normaliser(x), y]), is_valid, size, holdout_every, balance
            )
        else:
            scaled_targets = (y - output_normaliser.mean[None]) / output_normaliser.std[None]
            split = split_rows(
                jnp.column_stack([input_normaliser(x), scaled_targets]),
                is_valid,
                size,
                holdout_every,
            )

        def fit_member(member: tuple[Vector, PRNGKeyArray]) -> tuple[Vector, Array, LossHistory]:
            parameters, (sample_key, key) = member[0], split_key(member[1])
            bootstrap_indices = split.training_indices
            if self._options.members > 1:
                ranks = jax.random.randint(
                    sample_key, bootstrap_indices.shape, 0, split.training_count
                )
                bootstrap_indices = bootstrap_indices[ranks]
            if self._regressor_type == "linear":
                return self._fit_least_squares(split, bootstrap_indices)
            if self._regressor_type == "binary":
                return self._fit_classifier(
                    parameters, split, bootstrap_indices, key, balance.logit_shift
                )
            return self._fit_by_gradient_descent(parameters, split, bootstrap_indices, key)

        keys = split_key(key, len(state.members.vector))
        members, losses, history = jax.lax.map(fit_member, (state.members.vector, keys))
        order = jnp.argsort(losses)
        history = jax.tree.map(lambda member_losses: member_losses[order], history)
        return (
            RegressorState(
                state.members.replace_vector(members[order]), input_normaliser, output_normaliser
            ),
            history,
            losses[order[: self.active_member_count]].mean(),
        )

    def _compute_held_out_loss(self, parameters: Vector, split: DataSplit) -> Float[Array, ""]:
        weights = split.held_out_weights
        return (weights * self._compute_losses(parameters, split.held_out)).sum(where=weights > 0)

    def _fit_classifier(
        self,
        parameters: Vector,
        split: DataSplit,
        bootstrap_indices: Array,
        key: PRNGKeyArray,
        logit_shift: Array,
    ) -> tuple[Vector, Array, LossHistory]:
        def add_bias(parameters: Vector, bias: Array) -> Vector:
            return parameters.at[self._layout.get_slice(lambda x: x.layers[-1].bias)].add(bias)

        assert split.calibration is not None
        (init_key, key), (rows, row_counts) = split_key(key), split.calibration
        # A held-out loss above log(2) means the classifier is untrained or overfits random labels.
        parameters = add_bias(parameters, logit_shift)
        is_better_than_chance = self._compute_held_out_loss(parameters, split) < math.log(2)
        parameters = jnp.where(
            is_better_than_chance, parameters, self._layout.init(init_key).vector
        )
        parameters, loss, history = self._fit_by_gradient_descent(
            parameters, split, bootstrap_indices, key
        )
        parameters, (x, labels) = (
            add_bias(parameters, -logit_shift),
            jnp.split(rows.T, self._sizes[:1]),
        )
        # Early stopping on a few held-out rows leaves a bias in the mean probability.
        correction = fit_bias_correction(self._apply_member(parameters, x)[0], labels, row_counts)
        return add_bias(parameters, correction), loss, history

    def _fit_least_squares(
        self, split: DataSplit, bootstrap_indices: Array
    ) -> tuple[Vector, Array, LossHistory]:
        is_training = jnp.arange(len(bootstrap_indices)) < split.training_count
        rows = jnp.where(is_training[:, None], split.rows[bootstrap_indices], 0)
        x, y = jnp.split(rows, self._sizes[:1], axis=1)
        solution = jnp.linalg.lstsq(jnp.column_stack([x, is_training]), y, rcond=1e-5)[0].T
        # The weight, followed by the bias.
        parameters = jnp.concatenate([solution[:, :-1].ravel(), solution[:, -1]])
        training_loss = self._compute_losses(parameters, rows).mean(where=is_training)
        loss = self._compute_held_out_loss(parameters, split)
        return parameters, loss, LossHistory(training_loss[None], loss[None])

    def _compute_objective(
        self, parameters: Vector, batch: Array, split: DataSplit
    ) -> tuple[Array, Array]:
        """Returns the objective to minimise, and the mean loss of `batch` without any penalty."""
        loss = self._compute_losses(parameters, batch).mean()
        if split.rare_count is None:
            return loss, loss
        # A few rare rows differ from the rest in many inputs by chance. A group lasso on the first
        # layer selects the fewest inputs that separate them, and decays as their count grows.
        input_norms = jnp.sqrt(
            (self._layout.unflatten_parameters(parameters).layers[0].weight ** 2).sum(0) + 1e-8
        )
        coefficient = (split.rare_count > 0) * INPUT_PENALTY / (split.rare_count + 2)
        return loss + coefficient * input_norms.sum(), loss

    def _fit_by_gradient_descent(
        self, parameters: Vector, split: DataSplit, bootstrap_indices: Array, key: PRNGKeyArray
    ) -> tuple[Vector, Array, LossHistory]:
        """Trains one member with early stopping. Returns its best parameters, loss and history."""
        options, row_count = self._options, split.training_count
        # On a small dataset, one epoch has too few updates to measure an improvement.
        batches_per_epoch = jnp.maximum(
            row_count // options.model_batch_size, MIN_BATCHES_PER_EPOCH
        )

        def apply_update(learning_rate_scale: Array, update_index: Array, carry: tuple) -> tuple:
            parameters, optimizer_state, loss_sum = carry
            batch = sample_batch(
                split,
                bootstrap_indices,
                options.model_batch_size,
                jax.random.fold_in(key, update_index),
            )
            gradient, loss = jax.grad(self._compute_objective, has_aux=True)(
                parameters, batch, split
            )
            updates, optimizer_state = self._optimizer.update(gradient, optimizer_state, parameters)
            return parameters + learning_rate_scale * updates, optimizer_state, loss_sum + loss

        def run_epoch(state: _FitState) -> _FitState:
            first_update_index = state.epoch * batches_per_epoch
            carry = state.parameters, state.optimizer_state, jnp.float32(0)
            parameters, optimizer_state, loss_sum = jax.lax.fori_loop(
                first_update_index,
                first_update_index + batches_per_epoch,
                partial(apply_update, state.learning_rate_scale),
                carry,
            )
            loss = self._compute_held_out_loss(parameters, split)
            # The threshold is relative, except for a log-likelihood, which is already logarithmic.
            improvement = state.best_loss - loss
            has_improved = improvement > MIN_IMPROVEMENT * (
                1 if self._regressor_type == "probabilistic" else loss + 1e-3
            )
            history_loss_pairs = zip(
                state.history, (loss_sum / batches_per_epoch, loss), strict=True
            )
            return _FitState(
                state.epoch + 1,
                jnp.where(has_improved, 0, state.epochs_without_improvement + 1),
                jnp.where(has_improved, 1, LEARNING_RATE_DECAY) * state.learning_rate_scale,
                parameters,
                optimizer_state,
                jnp.where(improvement > 0, parameters, state.best_parameters),
                jnp.where(improvement > 0, loss, state.best_loss),
                LossHistory(*(losses.at[state.epoch].set(x) for losses, x in history_loss_pairs)),
            )

        def should_continue(state: _FitState) -> Array:
            return (state.epoch < options.model_epochs) & (
                state.epochs_without_improvement < options.model_patience
            )

        # The initial parameters are not a candidate, as they may fit the few held-out rows by
        # chance.
        empty_losses, zero = jnp.full(options.model_epochs, jnp.nan), jnp.int32(0)
        optimizer_state, initial_loss = self._optimizer.init(parameters), jnp.float32(jnp.inf)
        initial_state = _FitState(
            zero,
            zero,
            jnp.float32(1),
            parameters,
            optimizer_state,
            parameters,
            initial_loss,
            LossHistory(empty_losses, empty_losses),
        )
        final_state = jax.lax.while_loop(should_continue, run_epoch, initial_state)
        return final_state.best_parameters, final_state.best_loss, final_state.history
