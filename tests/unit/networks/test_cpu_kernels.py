"""The CPU kernels, checked against the plain operations that other backends use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from random_arrays import sample_normal

from plywise.networks import cpu_kernels

LARGE_BATCH_SIZE = cpu_kernels.LARGE_BATCH_SIZE
CASES = {
    "contracting": (cpu_kernels.apply_linear, [(2, 8), (8, 3)]),
    "expanding": (cpu_kernels.apply_linear, [(8, 2), (2, 3)]),
    "large-ensemble": (cpu_kernels.apply_linear, [(2, 1, 3), (2, 3, LARGE_BATCH_SIZE)]),
    "wide": (cpu_kernels.apply_wide_linear, [(3, 5), (2, 5)]),
    "patches": (cpu_kernels.convolve_unpadded, [(2, 4, 5, 2), (2, 2, 2, 3)]),
    "chunked-contracting": (cpu_kernels.convolve_unpadded, [(32, 4, 5, 16), (2, 2, 16, 3)]),
    "kernel-larger-than-output": (cpu_kernels.convolve_unpadded, [(3, 3, 4, 16), (3, 3, 16, 17)]),
    "padded": (cpu_kernels.convolve_padded, [(2, 4, 5, 3), (3, 18), (3, 1)]),
}


@pytest.mark.parametrize(("kernel", "shapes"), CASES.values(), ids=CASES)
def test_outputs_and_gradients_agree_between_backends(kernel, shapes, monkeypatch):
    arguments = [sample_normal(*shape) for shape in shapes]

    def trace_for_backend(backend):
        def compute_output_and_gradients(*arguments):
            output, apply_vjp = jax.vjp(kernel, *arguments)
            return ravel_pytree((output, apply_vjp(jnp.cos(output))))[0]

        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        return jax.jit(compute_output_and_gradients).lower(*arguments)

    cpu_program, plain_program = trace_for_backend("cpu"), trace_for_backend("gpu")
    assert cpu_program.as_text() != plain_program.as_text()
    assert "optimization_barrier" not in plain_program.as_text()
    np.testing.assert_allclose(
        cpu_program.compile()(*arguments), plain_program.compile()(*arguments), atol=1e-3
    )
