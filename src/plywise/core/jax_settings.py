"""The JAX settings of plywise's entry points and processes. Importing this does not load JAX."""

import functools
import os
from collections.abc import Callable

PREALLOCATION_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
"""Unless this is false, JAX reserves 75% of the memory of each GPU."""


def apply_jax_settings[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorates an entry point, so that it computes in 32 bits, and by default on the CPU.

    The settings apply only to the calling thread, until `function` returns. A `jax.default_device`
    that the caller or an enclosing run has set stays in effect.
    """

    @functools.wraps(function)
    def call_function(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        # Imported lazily, so that `plywise --help` does not load JAX.
        import jax

        from plywise.core import devices

        # Applied even if the flag is off, because importing a custom environment may enable it.
        with jax.enable_x64(False), devices.use_cpu_by_default():
            return function(*arguments, **keywords)

    return call_function


def limit_gpu_memory(*, allow_gpu: bool) -> None:
    """Disables GPU preallocation in a process that plywise owns, before it imports JAX.

    Without `allow_gpu`, JAX creates no GPU client at all, unless the user's `JAX_PLATFORMS` or
    `JAX_DEFAULT_DEVICE` requests one.
    """
    os.environ.setdefault(PREALLOCATION_VARIABLE, "false")
    if not (allow_gpu or "JAX_DEFAULT_DEVICE" in os.environ):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
