"""Compiles a function for a CPU as one native function, instead of one kernel per operation.

XLA's CPU runtime dispatches each operation separately, which costs far more than the arithmetic
of one tree level. All code that depends on the undocumented attribute that avoids this is here.
"""

from collections.abc import Callable

import jax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import PyTree

MAX_NATIVE_SIZE = 2048
"""XLA delegates reductions of larger arrays to a library that a native function cannot call.

Arrays of this size amortise the dispatch overhead.
"""


def call_native_function(
    function: Callable[..., PyTree], *arguments: PyTree, reduction_size: int
) -> PyTree:
    """Returns `function(*arguments)`. `reduction_size` is the size of its largest reduced array.

    `function` must use every argument, close over no arrays, and contain no scatter, which is why
    `vmap` becomes a loop.
    """
    if reduction_size > MAX_NATIVE_SIZE or jax.config.jax_disable_jit:
        return function(*arguments)

    @sequential_vmap
    def call_with_attribute(*arguments: PyTree) -> PyTree:
        structure: jax.tree_util.PyTreeDef
        (first_output, *other_outputs), structure = jax.tree.flatten(jax.jit(function)(*arguments))
        first_output = set_xla_metadata(first_output, xla_cpu_small_call="true", inlineable="false")
        return structure.unflatten([first_output, *other_outputs])

    return call_with_attribute(*arguments)
