"""Serialises a program with `jax.export`, with its weights embedded."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from functools import partial

import jax
from jaxtyping import Array, PyTree

from plywise.core.errors import UsageError
from plywise.core.pytree import Arrays
from plywise.core.types import JsonObject
from plywise.exporters.programs import Program
from plywise.exporters.signature import NamedArrays, NamedShapes
from plywise.networks.cpu_kernels import use_native_convolutions

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
TRACEBACK_LIMIT_OPTION = "jax_traceback_in_locations_limit"


@contextlib.contextmanager
def _omit_source_paths() -> Iterator[None]:
    """Stops JAX from recording tracebacks, which contain local file paths, in each operation."""
    previous_limit = jax.config.values[TRACEBACK_LIMIT_OPTION]
    jax.config.update(TRACEBACK_LIMIT_OPTION, 0)
    try:
        yield
    finally:
        jax.config.update(TRACEBACK_LIMIT_OPTION, previous_limit)


def _export_function(function: Callable[..., NamedArrays], *shapes: PyTree) -> jax.export.Exported:
    try:
        with _omit_source_paths():
            return jax.export.export(jax.jit(function), platforms=PLATFORMS)(*shapes)
    except (NotImplementedError, ValueError) as error:
        raise UsageError(
            f"JAX cannot export this policy: {str(error).partition(chr(10))[0]:.300}. A custom "
            "function must use only jax.numpy, with no callbacks into Python"
        ) from error


class StableHloWriter:
    def __init__(self, program: Program, weights: PyTree, is_sequential: bool):
        """Uses only the shapes of `weights`. `is_sequential` replaces `vmap` with a loop."""
        (batch_size,) = jax.export.symbolic_shape("batch")
        self._inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype), program.inputs
        )
        leaves, treedef = jax.tree.flatten(weights)

        def apply_to_batch(leaves: list[Array], inputs: NamedArrays) -> NamedArrays:
            apply_to_example = partial(program.function, jax.tree.unflatten(treedef, leaves))
            return (
                jax.lax.map(apply_to_example, inputs)
                if is_sequential
                else jax.vmap(apply_to_example)(inputs)
            )

        with contextlib.nullcontext() if is_sequential else use_native_convolutions():
            self._parameterised = _export_function(apply_to_batch, leaves, self._inputs)
        """The exported function that takes the weights as an argument, for reuse across versions.
        """
        shapes = (jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self._parameterised.out_avals)
        self.outputs: NamedShapes = jax.tree.unflatten(self._parameterised.out_tree, shapes)
        self._call_parameterised: Callable[[list[Array], Arrays], NamedArrays] | None = None

    @staticmethod
    def describe_compatibility() -> str:
        return (
            f"JAX {jax.__version__}, or a release at most 6 months newer or 3 weeks older; for "
            "any other release, export the run again"
        )

    def serialise_program(self, weights: PyTree, metadata: JsonObject) -> bytes:
        leaves = jax.device_get(jax.tree.leaves(weights))

        def apply_policy(inputs: NamedArrays) -> NamedArrays:
            # Without the barrier, constant folding would round differently from `Policy.act`.
            return self._parameterised.call(jax.lax.optimization_barrier(leaves), inputs)

        # The function name is the only free-text field of the format.
        exported_function = dataclasses.replace(
            _export_function(apply_policy, self._inputs), fun_name=json.dumps(metadata)
        )
        return bytes(exported_function.serialize())

    def make_runner(self, data: bytes, weights: PyTree) -> Callable[[Arrays], NamedArrays]:
        """Returns a function that runs the export in `data`.

        Only the first file is compiled. Later ones differ only in their weights, so they share one
        compiled function that takes `weights`.
        """
        exported_function = jax.export.deserialize(bytearray(data))
        if self._call_parameterised is None:
            self._call_parameterised = jax.jit(self._parameterised.call)
            return jax.jit(exported_function.call)
        return partial(self._call_parameterised, jax.tree.leaves(weights))
