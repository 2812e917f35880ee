"""Data parallelism: sharding constraints that divide a batch among the devices of a run.

XLA partitions a program by these constraints, and inserts the all-reduce of each gradient. They
change no result beyond rounding, and with one device they are the identity.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray, Shaped

from plywise.core.errors import OptionError

BATCH_AXIS = "batch"

_MESH = jax.make_user_context(None)
"""Unlike `jax.set_mesh`, this leaves a program without constraints on a single device."""


@contextlib.contextmanager
def use_mesh(devices: Sequence[jax.Device]) -> Iterator[None]:
    """Makes the constraints that this thread traces divide their batches among `devices`."""
    with _MESH(Mesh(np.array(devices), (BATCH_AXIS,)) if len(devices) > 1 else None):
        yield


def count_shards() -> int:
    return 1 if _MESH.value is None else _MESH.value.size


def require_divisible(size: int, description: str) -> None:
    """Raises `OptionError` unless the devices divide `size`, which `description` names."""
    if size % (shard_count := count_shards()):
        lower_size = size - size % shard_count
        valid_sizes = filter(None, (lower_size, lower_size + shard_count))
        raise OptionError(
            "num_devices",
            f"{description} must be a multiple of num_devices={shard_count}, such as "
            f"{' or '.join(map(str, valid_sizes))}; got {size}",
        )


def _constrain_leaves[Tree](tree: Tree, *axis_names: str | None) -> Tree:
    if _MESH.value is None:
        return tree
    sharding = NamedSharding(_MESH.value, PartitionSpec(*axis_names))

    def constrain_leaf(leaf: Array) -> Array:
        if isinstance(leaf, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(leaf, sharding)
        return jax.device_put(leaf, sharding)

    return jax.tree.map(constrain_leaf, tree)


def shard_batch[Tree](tree: Tree, axis: int = 0) -> Tree:
    """Returns `tree` with `axis` of each leaf divided among the devices, inside `jit` or not."""
    return _constrain_leaves(tree, *[None] * axis, BATCH_AXIS)


def replicate_tree[Tree](tree: Tree) -> Tree:
    """Returns `tree` with a complete copy of each leaf on every device, inside `jit` or not."""
    return _constrain_leaves(tree)


def _is_table_sharded(table: Array) -> bool:
    return count_shards() > 1 and len(table) % count_shards() == 0


def shard_table(table: Array) -> Array:
    """Gives each device an equal block of the rows of `table`, or a copy if that is impossible.

    XLA may all-gather such a table to index it, so use `gather_rows` and `scatter_rows`.
    """
    return shard_batch(table) if _is_table_sharded(table) else replicate_tree(table)


def _to_block_indices(block: Array, indices: Array) -> tuple[Array, Array]:
    """Returns `indices` relative to this device's `block`, and whether each lies within it."""
    indices = indices - jax.lax.axis_index(BATCH_AXIS) * len(block)
    return indices, (indices >= 0) & (indices < len(block))


def _map_blocks(
    function: Callable[..., Array], output_spec: PartitionSpec, table: Array, *arguments: Array
) -> Array:
    input_specs = PartitionSpec(BATCH_AXIS), *[PartitionSpec()] * len(arguments)
    return jax.shard_map(
        function, mesh=_MESH.value, in_specs=input_specs, out_specs=output_spec, check_vma=False
    )(table, *arguments)


def gather_rows(table: Shaped[Array, "rows columns"], indices: Array) -> Array:
    """Returns `table[indices]` for valid `indices`. Each device contributes the rows it holds."""

    def gather_block(block: Array, indices: Array) -> Array:
        indices, is_local = _to_block_indices(block, indices)
        rows = block.at[indices].get(mode="clip", wrap_negative_indices=False)
        return jax.lax.psum(jnp.where(is_local[..., None], rows, 0), BATCH_AXIS)

    if _is_table_sharded(table):
        return _map_blocks(gather_block, PartitionSpec(), table, indices)
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_rows(table: Array, indices: Array, rows: Array) -> Array:
    """Returns `table` with `rows` at `indices`, which are unique or else beyond the last row."""

    def scatter_block(block: Array, indices: Array, rows: Array) -> Array:
        # Only dropped indices repeat. A deterministic GPU program would otherwise write serially.
        return block.at[indices].set(rows, mode="drop", unique_indices=True)

    def scatter_local_rows(block: Array, indices: Array, rows: Array) -> Array:
        indices, is_local = _to_block_indices(block, indices)
        return scatter_block(block, jnp.where(is_local, indices, len(block)), rows)

    if _is_table_sharded(table):
        return _map_blocks(scatter_local_rows, PartitionSpec(BATCH_AXIS), table, indices, rows)
    return scatter_block(table, *replicate_tree((indices, rows)))


def map_shards[Batch, Output](
    function: Callable[[Batch, PRNGKeyArray], Output], batch: Batch, key: PRNGKeyArray
) -> Output:
    """Applies `function` to each device's rows of `batch`, with no communication inside it.

    This is for a function whose rows are independent but which XLA cannot partition, such as a tree
    search. Each device derives its own key, so samples depend on the number of devices. If the
    devices do not divide the rows, each of them computes all rows.
    """
    if _MESH.value is None:
        return function(batch, key)
    is_divisible = len(jax.tree.leaves(batch)[0]) % count_shards() == 0
    spec = PartitionSpec(BATCH_AXIS) if is_divisible else PartitionSpec()

    def apply_to_shard(shard: Batch, key: PRNGKeyArray) -> Output:
        if is_divisible:
            key = jax.random.fold_in(key, jax.lax.axis_index(BATCH_AXIS))
        with _MESH(None):
            return function(shard, key)

    return jax.shard_map(
        apply_to_shard,
        mesh=_MESH.value,
        in_specs=(spec, PartitionSpec()),
        out_specs=spec,
        check_vma=False,
    )(batch, key)


def get_first_replica[Tree](tree: Tree) -> Tree:
    """Returns `tree` on the first device only. A replicated leaf is not copied."""
    if _MESH.value is None:
        return tree
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), replicate_tree(tree))
