"""Typed access to the abstract values of a jaxpr."""

from typing import cast

from jax.core import ShapedArray
from jax.extend.core import Literal, Var


def get_array_type(atom: Var | Literal) -> ShapedArray:
    """Returns the shape and dtype of `atom`, which must be an array and not a token."""
    return cast(ShapedArray, atom.aval)
