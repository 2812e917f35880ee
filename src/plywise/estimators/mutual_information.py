"""Estimates the mutual information of two arrays, with critics that score only held-out samples."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike, NDArray

from plywise.core.errors import UsageError
from plywise.core.flat_parameters import Vector
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.option_conditions import has_value
from plywise.core.options import Options, option
from plywise.core.prng import Stream, derive_key, wrap_key
from plywise.maths.information_bounds import Average, Bound, Estimator, Sampler, bound, false_pairs
from plywise.maths.ring_buffer import Buffer
from plywise.networks.cpu_kernels import apply_linear
from plywise.networks.mlp import MLP
from plywise.networks.parameter_layout import ParameterLayout, declare_parameter
from plywise.storage import system_info

MIN_SAMPLES, FOLD_COUNT = 100, 2
VALIDATION_INTERVAL, EARLY_STOPPING_CHECKS, MAX_VALIDATION_SAMPLES = 50, 8, 4096
"""Updates between validations, and validations without improvement that stop training."""
NEGATIVE_SAMPLE_COUNT, MAX_RANK, EMA_RATE = 16, 64, 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class InformationOptions(Options):
    estimator: Estimator = option("dv", "variational bound that estimates the mutual information")
    negatives: Sampler = option("buffer", "sampler of the negative pairs for training the critic")
    moving_average: bool = option(
        True,
        "correct the bias of the Donsker-Varadhan (DV) gradient with a moving average",
        active_when=has_value("estimator", "dv"),
    )
    hidden_sizes: tuple[int, ...] = option((64, 64), "hidden layer sizes of the critic", low=1)
    updates: int = option(
        4000,
        "maximum number of updates in each of the critic's two training stages",
        low=VALIDATION_INTERVAL,
    )
    batch_size: int = option(256, "minibatch size, in positive pairs", low=2)
    learning_rate: float = option(2e-3, "learning rate of the critic", above=0)
    seed: int = option(0, "random seed", low=0)


class InformationEstimate(NamedTuple):
    nats: float
    standard_error: float
    """Covers only sampling error. A suboptimal critic adds a bias."""
    pointwise: NDArray
    """The pointwise mutual information of each sample, in the shape of the leading axes."""


def _validate_samples(x: ArrayLike, y: ArrayLike) -> tuple[tuple[int, ...], list[NDArray]]:
    """Returns the shape of the leading axes, and `x` and `y` as [samples, features]."""
    arrays = {}
    for name, values in (("x", x), ("y", y)):
        if np.ma.is_masked(values):
            raise UsageError(f"{name} has masked entries; drop those samples")
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise UsageError(f"{name} must be a numeric array: {error}") from error
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise UsageError(f"{name} must be a numeric array, got {array.dtype}{array.shape}")
        if len(non_finite_indices := np.argwhere(~np.isfinite(array))):
            raise UsageError(
                f"{name} contains {array[*non_finite_indices[0]]} at index "
                f"{non_finite_indices[0].tolist()}; drop that sample"
            )
        arrays[name] = array
    shapes = [array.shape for array in arrays.values()]
    leading_shape = max(shapes, key=len)[:-1] or shapes[0]
    if any(leading_shape not in (shape, shape[:-1]) for shape in shapes):
        raise UsageError(
            "x and y must have equal lengths in all but their last axes, "
            f"got {shapes[0]} and {shapes[1]}; flatten any image into the last axis"
        )
    if math.prod(leading_shape) < MIN_SAMPLES:
        raise UsageError(
            f"mutual information requires at least {MIN_SAMPLES} samples, got "
            f"{math.prod(leading_shape)}"
        )
    return leading_shape, [array.reshape(math.prod(leading_shape), -1) for array in arrays.values()]


def _compute_normal_scores(samples: NDArray) -> Array:
    """Maps each column's ranks to normal quantiles, which removes units and outliers.

    The mapping is monotonic, so it preserves the mutual information.
    """
    quantiles = np.empty(samples.shape, np.float32)
    for index, column in enumerate(samples.T):
        _, inverse_indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        quantiles[:, index] = ((counts.cumsum() - counts / 2) / len(samples))[inverse_indices]
    return jax.jit(jax.scipy.special.ndtri)(quantiles.clip(1e-7, 1 - 1e-7))


def _get_validation_size(sample_count: int) -> int:
    return min(sample_count // 5, MAX_VALIDATION_SAMPLES)


class _CriticNetwork(eqx.Module):
    """An MLP plus a quadratic form, which an MLP alone learns slowly. Its initial output is 0."""

    mlp: MLP
    left_factor: Array
    right_factor: Array
    offset: Array

    def __init__(self, input_size: int, hidden_sizes: tuple[int, ...]):
        self.mlp = MLP([input_size, *hidden_sizes, 1], "relu", output_scale=0)
        factor_shape = min(input_size, MAX_RANK), input_size
        self.left_factor = declare_parameter(factor_shape, input_size**-0.5)
        self.right_factor, self.offset = declare_parameter(factor_shape), declare_parameter((1,))

    def __call__(self, pairs: Float[Array, "features batch"]) -> Float[Array, " batch"]:
        products = apply_linear(self.left_factor, pairs) * apply_linear(self.right_factor, pairs)
        return self.mlp(pairs)[0] + products.sum(0) * len(products) ** -0.5 + self.offset


class _Critic:
    """Trains and evaluates a `_CriticNetwork` on pairs of rows of `x` and `y`."""

    def __init__(self, options: InformationOptions, x: Array, y: Array):
        self._options, self._x, self._y = options, x, y
        network = _CriticNetwork(x.shape[1] + y.shape[1], options.hidden_sizes)
        self._layout = ParameterLayout(network)

    def score_pairs(self, parameters: Vector, x_indices: Array, y_indices: Array) -> Array:
        pairs = jnp.concatenate([self._x[x_indices], self._y[y_indices]], axis=1)
        return self._layout.unflatten_parameters(parameters)(pairs.T)

    def compute_bound(
        self, estimator: Estimator, parameters: Vector, indices: Array, negative_count: int
    ) -> Bound:
        """Evaluates the bound on shuffled `indices`, each shift of which gives negative pairs."""
        shifts = 1 + jnp.arange(min(negative_count, len(indices) - 1))
        negative_scores = jax.lax.map(
            lambda shift: self.score_pairs(parameters, indices, jnp.roll(indices, shift)), shifts
        )
        return bound(estimator, self.score_pairs(parameters, indices, indices), negative_scores)

    def fit_parameters(self, indices: Array, key: Array) -> Vector:
        """Trains on `indices`, and returns the EMA parameters with the best validation score."""
        options, validation_size = self._options, _get_validation_size(len(indices))
        validation_indices, indices = indices[:validation_size], indices[validation_size:]
        batch_size, optimizer = (
            min(options.batch_size, len(indices)),
            optax.adam(options.learning_rate),
        )
        init_key, key = jax.random.split(key)

        def apply_update(is_trainable: Array, update_index: Array, carry: tuple) -> tuple:
            parameters, ema_parameters, optimizer_state, average, buffer = carry
            batch_key, negative_key = jax.random.split(jax.random.fold_in(key, update_index))
            batch = indices[jax.random.randint(batch_key, (batch_size,), 0, len(indices))]
            negative_pairs = false_pairs(
                options.negatives, batch, batch, negative_key, (buffer, buffer)
            )
            pairs = [jnp.concatenate([batch, negatives]) for negatives in negative_pairs]

            def compute_loss(parameters: Vector) -> tuple[Array, Average | None]:
                positive_scores, negative_scores = self.score_pairs(parameters, *pairs).reshape(
                    2, -1
                )
                result = bound(options.estimator, positive_scores, negative_scores, average)
                losses = jnp.where(
                    is_trainable.all(),
                    result.loss,
                    bound("jsd", positive_scores, negative_scores).loss,
                )
                return losses.mean(), result.average

            gradient, average = jax.grad(compute_loss, has_aux=True)(parameters)
            # Clip the gradient, as one high-scoring negative pair could otherwise undo many
            # updates.
            gradient *= is_trainable
            gradient /= jnp.maximum(1, jnp.linalg.norm(gradient) / 10)
            updates, optimizer_state = optimizer.update(gradient, optimizer_state, parameters)
            ema_parameters += EMA_RATE * (parameters + updates - ema_parameters)
            return (
                parameters + updates,
                ema_parameters,
                optimizer_state,
                average,
                buffer.added(batch),
            )

        def run_validation_interval(is_trainable: Array, loop_state: tuple) -> tuple:
            update_count, stagnant_checks, best_parameters, best_score, carry = loop_state
            carry = jax.lax.fori_loop(
                update_count,
                update_count + VALIDATION_INTERVAL,
                functools.partial(apply_update, is_trainable),
                carry,
            )
            scores = -self.compute_bound("jsd", carry[1], validation_indices, 4).loss
            # Subtract two standard errors, so that noise is not taken as an improvement over the
            # initial critic.
            score = scores.mean() - 2 * scores.std() / validation_size**0.5
            has_improved = score > best_score
            best_parameters, best_score = (
                jnp.where(has_improved, carry[1], best_parameters),
                jnp.fmax(score, best_score),
            )
            # While `best_score` <= 0 the critic may be on a plateau, so early stopping is delayed.
            stagnant_checks = jnp.where(
                has_improved,
                0,
                stagnant_checks + jnp.where((best_score > 0) | ~is_trainable.all(), 1, 0.25),
            )
            return (
                update_count + VALIDATION_INTERVAL,
                stagnant_checks,
                best_parameters,
                best_score,
                carry,
            )

        def run_stage(stage_state: tuple, is_trainable: Array) -> tuple[tuple, None]:
            (best_parameters, score), zero = stage_state, jnp.float32(0)
            uses_average = options.estimator == "dv" and options.moving_average
            average, buffer = (
                Average(zero, zero) if uses_average else None,
                Buffer.holding(indices[:batch_size]),
            )
            final_state = jax.lax.while_loop(
                lambda loop_state: (
                    (loop_state[0] < options.updates) & (loop_state[1] < EARLY_STOPPING_CHECKS)
                ),
                functools.partial(run_validation_interval, is_trainable),
                (
                    jnp.int32(0),
                    zero,
                    best_parameters,
                    score,
                    (
                        best_parameters,
                        best_parameters,
                        optimizer.init(best_parameters),
                        average,
                        buffer,
                    ),
                ),
            )
            return final_state[2:4], None

        # The quadratic form trains first, or the MLP would overfit before the form converged. That
        # stage uses the JSD loss, which has the same optimum and, with no exponential, less noise.
        initial_parameters = self._layout.init(init_key).vector
        trainable_masks = np.ones((2, len(initial_parameters)), bool)
        trainable_masks[0, self._layout.get_slice(lambda network: network.mlp)] = False
        return jax.lax.scan(
            run_stage, (initial_parameters, jnp.float32(0)), jnp.asarray(trainable_masks)
        )[0][0]


@functools.partial(jax.jit, static_argnums=0)
def _estimate_fold(
    options: InformationOptions,
    x: Array,
    y: Array,
    training_indices: Array,
    test_indices: Array,
    key: Array,
) -> tuple[Array, Array]:
    critic = _Critic(options, x, y)
    result = critic.compute_bound(
        options.estimator,
        critic.fit_parameters(training_indices, wrap_key(key)),
        test_indices,
        NEGATIVE_SAMPLE_COUNT,
    )
    return result.estimate, result.pointwise


@apply_jax_settings
def mutual_information(x: ArrayLike, y: ArrayLike, **options: Any) -> InformationEstimate:
    """Estimates the mutual information of `x` and `y`, in nats.

    The last axis of each array holds a sample's features. An array with one axis, or with one fewer
    than the other, has scalar samples. `options` are the fields of `InformationOptions`.
    """
    estimator_options = InformationOptions(**options)
    leading_shape, arrays = _validate_samples(x, y)
    system_info.enable_compilation_cache()
    columns, sample_count = list(map(_compute_normal_scores, arrays)), math.prod(leading_shape)
    permutation = np.random.default_rng(
        derive_key(estimator_options.seed, Stream.RESETS)
    ).permutation(sample_count)
    # Folds of equal size share one compiled program, so a remainder sample is scored by both
    # critics and trains neither.
    fold_size = sample_count // FOLD_COUNT
    folds, remainder_indices = (
        permutation[: FOLD_COUNT * fold_size].reshape(FOLD_COUNT, fold_size),
        permutation[FOLD_COUNT * fold_size :],
    )
    estimates, pointwise = np.empty((2, sample_count), np.float32)
    for fold_index in range(FOLD_COUNT):
        test_indices, key = (
            np.append(folds[fold_index], remainder_indices),
            derive_key(estimator_options.seed, Stream.UPDATES, fold_index),
        )
        result = _estimate_fold(
            dataclasses.replace(estimator_options, seed=0),
            *columns,
            folds[1 - fold_index],
            test_indices,
            key,
        )
        estimates[test_indices], pointwise[test_indices] = result
    # If both critics output zero, `estimates` has no variance, so report the detection limit.
    standard_error = (
        estimates.std(dtype=np.float64) / math.sqrt(sample_count)
        if pointwise.any()
        else 4 / _get_validation_size(fold_size)
    )
    return InformationEstimate(
        float(estimates.mean(dtype=np.float64)),
        float(standard_error),
        pointwise.reshape(leading_shape),
    )
