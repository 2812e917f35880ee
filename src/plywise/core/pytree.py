"""Pytree utilities: named arrays for files, selection by instance, and packing into one array."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Bool, PyTree
from numpy.typing import ArrayLike, NDArray

from plywise.core.devices import prevent_fusion
from plywise.core.errors import UsageError
from plywise.core.flat_parameters import FlatParameters

Arrays = dict[str, NDArray]


def _format_path(prefix: str, path: KeyPath) -> str:
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}".rstrip("/")


def _is_stored_node(node: object) -> bool:
    return isinstance(node, FlatParameters | PackedLayout)


def get_named_leaves(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of `tree`, in order, keyed by their slash-separated paths."""
    return {name[1:]: leaf for name, leaf in flatten_with_paths("", tree).items()}


def flatten_with_paths(prefix: str, tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of `tree`, keyed by their slash-separated paths under `prefix`.

    A `FlatParameters` or a `PackedLayout` counts as one leaf.
    """
    leaves = jax.tree.leaves_with_path(tree, _is_stored_node)
    return {_format_path(prefix, path): leaf for path, leaf in leaves}


def flatten_to_arrays(prefix: str, tree: PyTree) -> Arrays:
    """Returns `tree` as C-contiguous NumPy arrays, named as `storage.schema` specifies."""
    arrays: dict[str, ArrayLike] = {}
    for path, node in flatten_with_paths(prefix, tree).items():
        if isinstance(node, FlatParameters):
            parts = jax.tree.map(np.asarray, node).split_arrays()
            arrays |= {f"{path}/{name}": part for name, part in parts.items()}
        else:
            is_layout = isinstance(node, PackedLayout)
            arrays |= (
                flatten_with_paths(path, node.get_column_ranges()) if is_layout else {path: node}
            )
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Mapping[str, NDArray]) -> Arrays:
    """Returns the `arrays` whose names start with `prefix`, with the prefix removed."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def unflatten_from_arrays(prefix: str, arrays: Mapping[str, NDArray], template: PyTree) -> PyTree:
    """Returns the `arrays` under `prefix` as a pytree like `template`, whose values are ignored.

    Leaves are cast to the dtypes of `template`. Raises `UsageError` if an array is missing or has a
    different shape, if a network has additional arrays, or if packed columns are in another order.
    """

    def require_match(is_match: bool, name: str, mismatch: str) -> None:
        if not is_match:
            raise UsageError(
                f"the stored array {name} {mismatch}; use the options and environment that the run "
                "started with"
            )

    def get_array(name: str, shape: tuple[int, ...]) -> NDArray:
        actual = f"has shape {arrays[name].shape}" if name in arrays else "is missing"
        is_match = name in arrays and arrays[name].shape == shape
        require_match(is_match, name, f"{actual}, but these options require shape {shape}")
        return arrays[name]

    def load_node(key_path: KeyPath, node: PyTree) -> PyTree:
        path = _format_path(prefix, key_path)
        if isinstance(node, PackedLayout):
            for name, expected in flatten_to_arrays(path, node).items():
                actual = get_array(name, expected.shape)
                mismatch = f"has the columns {actual}, but these options require {expected}"
                require_match(np.array_equal(actual, expected), name, mismatch)
            return node
        if not isinstance(node, FlatParameters):
            array = get_array(path, node.shape)
            # A custom agent may initialise a value with the integer 0, and then store fractions.
            is_promoted = array.dtype.kind == "f" and node.dtype.kind == "i"
            return array if is_promoted else array.astype(node.dtype, copy=False)
        batch_shape, shapes = node.vector.shape[:-1], dict(node.shapes)
        parts = [
            get_array(f"{path}/{name}", batch_shape + shape).reshape(*batch_shape, math.prod(shape))
            for name, shape in shapes.items()
        ]
        for name in select_by_prefix(f"{path}/", arrays):
            require_match(name in shapes, f"{path}/{name}", "is not in these options' network")
        return node.replace_vector(np.concatenate(parts, -1, dtype=node.vector.dtype))  # type: ignore[arg-type]

    return jax.tree.map_with_path(load_node, template, is_leaf=_is_stored_node)


def select_tree(condition: Bool[Array, " envs"], if_true: PyTree, if_false: PyTree) -> PyTree:
    """Selects, per instance, the leaves of `if_true` where `condition`, else of `if_false`."""

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        return jnp.where(condition.reshape(-1, *[1] * (true_leaf.ndim - 1)), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, if_true, if_false)


def fuse_into_one_kernel[Tree](tree: Tree) -> Tree:
    """Returns `tree`, a few small float32 or boolean arrays, computed together as one array.

    XLA otherwise compiles a kernel for each leaf, and for each division or root that they share.
    """
    layout = PackedLayout(tree, batch_ndim=0)
    return layout.unpack_tree(prevent_fusion(layout.pack_tree(tree)))


@jax.tree_util.register_static
class PackedLayout:
    """Packs a pytree into the columns of one float32 array. Integers are exact up to 2 ** 24.

    One array needs one transfer, gather or scatter, whereas a pytree needs one per leaf. A layout
    is a static pytree node, so a traced function can return it with the array that it describes.
    """

    def __init__(self, template: PyTree, batch_ndim: int):
        """The first `batch_ndim` axes of `template` are batch axes, which may differ per call."""
        leaves, self._structure = jax.tree.flatten(template)
        self._columns, self.width = [], 0
        for leaf in leaves:
            start, shape = self.width, leaf.shape[batch_ndim:]
            self.width += math.prod(shape)
            self._columns.append((slice(start, self.width), shape, leaf.dtype))

    def __eq__(self, other: object) -> bool:
        """Compares by value, because an eager `lax.scan` compares the layouts of its steps."""
        return isinstance(other, PackedLayout) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._structure)

    def pack_tree(self, tree: PyTree) -> Array:
        """Returns the leaves of `tree` as one array of shape [..., width]."""
        parts = [
            leaf.reshape(*leaf.shape[: leaf.ndim - len(shape)], math.prod(shape))
            for leaf, (_, shape, _) in zip(jax.tree.leaves(tree), self._columns, strict=True)
        ]
        return jnp.concatenate([part.astype(jnp.float32) for part in parts], axis=-1)

    def get_column_ranges(self) -> PyTree:
        """Returns a pytree like the template, with each leaf's first and past-the-end column."""
        ranges = [np.array([columns.start, columns.stop]) for columns, _, _ in self._columns]
        return jax.tree.unflatten(self._structure, ranges)

    def unpack_first_leaf[Values: (NDArray, Array)](self, packed: Values) -> Values:
        """Returns the first leaf of `packed`, without unpacking the others."""
        return _unpack_leaf(packed, *self._columns[0])

    def unpack_tree(self, packed: Any) -> PyTree:
        """Inverts `pack_tree` for a NumPy or JAX array, restoring shapes and dtypes."""
        return jax.tree.unflatten(
            self._structure, [_unpack_leaf(packed, *column) for column in self._columns]
        )


def _unpack_leaf[Values: (NDArray, Array)](
    packed: Values, column_slice: slice, shape: tuple[int, ...], dtype: np.dtype
) -> Values:
    return packed[..., column_slice].reshape(packed.shape[:-1] + shape).astype(dtype)
