"""One gradient step: L2 regularisation, clipping by the global norm, and an Optax update."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from plywise.core.flat_parameters import FlatParameters, Vector

OptimizerName = Literal["adam", "rmsprop", "sgd"]
MIN_LEARNING_RATE_FRACTION = 0.1


class OptimizerOutput(NamedTuple):
    parameters: PyTree
    state: optax.OptState
    l2_loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    """The global norm, including the L2 term, before clipping."""


class Optimizer:
    """Optimises the parameters as one flat vector, which compiles to far fewer kernels."""

    def __init__(
        self,
        optimizer: OptimizerName | optax.GradientTransformation,
        *,
        learning_rate: float,
        half_life: int,
        l2: float,
        max_norm: float | None,
        min_fraction: float = MIN_LEARNING_RATE_FRACTION,
        adam_epsilon: float = 1e-8,
    ):
        """The learning rate halves every `half_life` steps, or is constant if that is 0.

        It stops decaying at `min_fraction` times `learning_rate`.
        """
        self.l2, self.max_norm = l2, max_norm
        # A custom transformation may treat each layer differently.
        self.needs_structure = not isinstance(optimizer, str)
        self._learning_rate: optax.ScalarOrSchedule = learning_rate
        if half_life:
            # A float, because JAX rejects a Python integer beyond int32.
            self._learning_rate = optax.exponential_decay(
                learning_rate, float(half_life), 0.5, end_value=min_fraction * learning_rate
            )
        if isinstance(optimizer, str):
            arguments = {"eps": adam_epsilon} if optimizer == "adam" else {}
            optimizer = getattr(optax, optimizer)(self._learning_rate, **arguments)
        self.transformation: optax.GradientTransformation = optimizer

    def get_metrics(self, state: optax.OptState) -> dict[str, Float[Array, ""]]:
        """Returns `learner/learning_rate`, the rate of the next step from `state`.

        The result is empty for a custom transformation, whose learning rate is not known.
        """
        if self.needs_structure:
            return {}
        learning_rate = self._learning_rate
        if callable(learning_rate):
            learning_rate = learning_rate(optax.tree.get(state, "ScaleByScheduleState").count)
        return {"learner/learning_rate": jnp.asarray(learning_rate, jnp.float32)}

    def _make_optax_tree(self, vector: Vector, parameters: PyTree) -> PyTree:
        """Returns `vector`, laid out like `parameters`, in the form that the transformation takes.

        A custom transformation takes a dictionary of named arrays for `FlatParameters`, and
        otherwise the structure of `parameters`.
        """
        if isinstance(parameters, FlatParameters):
            flat_parameters = parameters.replace_vector(vector)
            return flat_parameters.split_arrays() if self.needs_structure else flat_parameters
        return ravel_pytree(parameters)[1](vector) if self.needs_structure else vector

    def init(self, parameters: PyTree) -> optax.OptState:
        vector = ravel_pytree(parameters)[0]
        return self.transformation.init(self._make_optax_tree(vector, parameters))

    def step(
        self,
        parameters: PyTree,
        gradient: PyTree,
        state: optax.OptState,
        l2_scale: float | Array = 1.0,
    ) -> OptimizerOutput:
        """Applies one update. `l2_scale` multiplies the L2 coefficient in this step."""
        l2 = self.l2 * l2_scale
        flat_parameters, unravel = ravel_pytree(parameters)
        gradient = ravel_pytree(gradient)[0]
        if self.l2:
            gradient += l2 * flat_parameters
        norm = jnp.sqrt(gradient @ gradient)
        if self.max_norm is not None:
            gradient *= jnp.minimum(1, self.max_norm / norm)
        updates, state = self.transformation.update(
            self._make_optax_tree(gradient, parameters),
            state,
            self._make_optax_tree(flat_parameters, parameters),
        )
        if self.needs_structure and isinstance(parameters, FlatParameters):
            # A dictionary flattens in the order of its keys, which is not that of the vector.
            updates = [updates[name] for name, _ in parameters.shapes]
        return OptimizerOutput(
            unravel(flat_parameters + ravel_pytree(updates)[0]),
            state,
            0.5 * l2 * (flat_parameters @ flat_parameters),
            norm,
        )
