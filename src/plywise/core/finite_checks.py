"""Checks that stop a run before a NaN or an infinity propagates."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plywise.core.errors import RunError


def is_all_finite(array: NDArray) -> bool:
    # On the small arrays of one step, `count_nonzero` takes a third of the time of `all`.
    return np.count_nonzero(np.isfinite(array)) == array.size


def make_non_finite_error(quantity: str, array: NDArray, error_context: str) -> RunError:
    return RunError(f"non-finite {quantity} ({array[~np.isfinite(array)].flat[0]}) {error_context}")


def require_finite(quantity: str, values: ArrayLike, error_context: str) -> None:
    """Raises `RunError` naming `quantity` and `error_context` unless all `values` are finite."""
    if not is_all_finite(array := np.asarray(values)):
        raise make_non_finite_error(quantity, array, error_context)
