"""The floating-point precision of the matrix products and convolutions in networks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

Precision = Literal["float32", "bfloat16"]

_PRECISION = jax.make_user_context("float32")
"""Part of the key of JAX's trace cache, so that a function is traced once per precision."""


@contextlib.contextmanager
def use_precision(precision: Precision) -> Iterator[None]:
    """Selects the `precision` of the networks that this thread traces."""
    with _PRECISION(precision):
        yield


def is_full_precision() -> bool:
    return _PRECISION.value == "float32"


def apply_product(product: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
    """Returns the float32 `product(left, right)`, computed in the precision of `use_precision`.

    Only the operands and the result are rounded, so parameters and their gradients stay float32.
    """
    if is_full_precision():
        return product(left, right)
    return product(left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)).astype(jnp.float32)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Returns `left @ right` for a network layer, as in `apply_product`."""
    return apply_product(jnp.matmul, left, right)
