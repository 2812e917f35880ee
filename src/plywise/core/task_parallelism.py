"""Task parallelism on a CPU: runs two independent loops of one compiled program on a core each.

XLA runs the loops of a program one after another, and the operations of a small network are too
short to divide among threads. A program for two virtual CPU devices has a thread for each. Both
execute everything outside `map_tasks` redundantly, so they communicate only at its end.
"""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.core.devices import compile_in_background, list_devices, uses_cpu_kernels

TASK_AXIS, TASK_COUNT = "task", 2

_TASK_MESH = contextvars.ContextVar[Mesh | None]("task_mesh", default=None)


def make_task_mesh() -> Mesh | None:
    """Returns a mesh with one CPU device per task, or None if there are fewer cores or devices."""
    if not uses_cpu_kernels() or jax.config.jax_disable_jit:
        return None
    devices = list_devices("cpu")
    if min(len(devices), os.process_cpu_count() or 1) < TASK_COUNT:
        return None
    return Mesh(np.array(devices[:TASK_COUNT]), (TASK_AXIS,))


def calls_external_code(jaxpr: Jaxpr) -> bool:
    """Returns whether `jaxpr` has an effect, a callback or an FFI call, and so needs one device.

    On a task mesh an effect would occur twice. A `pure_callback` runs on the first device while the
    second waits for its result, so an exception in it would make XLA abort the process.
    """
    return bool(jaxpr.effects) or any(
        equation.primitive.name in ("pure_callback", "ffi_call")
        or any(map(calls_external_code, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


@contextlib.contextmanager
def use_task_mesh(mesh: Mesh | None) -> Iterator[None]:
    """Makes each `map_tasks` that is traced in this context use `mesh`."""
    with _TASK_MESH.set(mesh):
        yield


def map_tasks(function: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """Maps `function` over the leading axis of `inputs`, of size `TASK_COUNT`.

    The outputs must have 32-bit dtypes. Without a task mesh, a CPU runs the tasks in sequence, and
    an accelerator as one batch.
    """
    if not uses_cpu_kernels():
        return jax.vmap(function)(inputs)
    if (mesh := _TASK_MESH.get()) is None:
        return jax.lax.map(function, inputs)

    def run_own_task(inputs: PyTree) -> PyTree:
        outputs = function(jax.tree.map(itemgetter(jax.lax.axis_index(TASK_AXIS)), inputs))
        # Each collective operation waits for the other thread, so the outputs travel as one array.
        bits, unravel = ravel_pytree(jax.tree.map(lambda x: x.view(jnp.uint32), outputs))
        stacked_bits = jax.vmap(unravel)(jax.lax.all_gather(bits, TASK_AXIS))
        return jax.tree.map(lambda x, output: x.view(output.dtype), stacked_bits, outputs)

    replicated_spec = PartitionSpec()
    return jax.shard_map(
        run_own_task,
        mesh=mesh,
        in_specs=replicated_spec,
        out_specs=replicated_spec,
        check_vma=False,
    )(inputs)


def compile_on_task_mesh(
    mesh: Mesh | None, function: jax.stages.Wrapped, *arguments: PyTree
) -> Callable[..., PyTree]:
    """Like `compile_in_background`, for a jitted `function` whose tasks were traced with `mesh`.

    The inputs and outputs of the result are on the first device alone, as without a mesh.
    """
    if mesh is None:
        return compile_in_background(function, *arguments)
    replicated_sharding = NamedSharding(mesh, PartitionSpec())

    def replicate_shape(leaf: PyTree) -> jax.ShapeDtypeStruct:
        leaf_type = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(
            leaf_type.shape,
            leaf_type.dtype,
            sharding=replicated_sharding,
            weak_type=leaf_type.weak_type,
        )

    program = compile_in_background(function, *jax.tree.map(replicate_shape, arguments))

    previous_outputs: dict[int, tuple[Array, Array]] = {}
    """The first copy of each last output and its replicated array, which saves copying it again."""

    def replicate_input(leaf: Array | NDArray) -> Array | NDArray:
        if id(leaf) in previous_outputs:
            return previous_outputs[id(leaf)][1]
        return jax.device_put(leaf, replicated_sharding) if isinstance(leaf, jax.Array) else leaf

    def get_first_copy(array: Array) -> Array:
        first_copy = array.addressable_data(0)
        previous_outputs[id(first_copy)] = first_copy, array
        return first_copy

    def call_program(*values: PyTree) -> PyTree:
        inputs = jax.tree.map(replicate_input, values)
        previous_outputs.clear()
        return jax.tree.map(get_first_copy, program(*inputs))

    return call_program
