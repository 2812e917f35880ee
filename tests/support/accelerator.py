"""Selects plywise's accelerator code on a CPU, and lowers programs for CUDA without a GPU."""

import contextlib
import re
import sys
from unittest import mock

import jax
from jax.extend.core import jaxprs_in_params

from plywise.core import devices

_IS_SIMULATED = jax.make_user_context(False)
"""Part of the key of JAX's trace cache, so that other tests reuse none of these traces."""


@contextlib.contextmanager
def simulate_accelerator():
    """Makes `get_platform` return "gpu" in every plywise module that is already imported."""
    get_platform = devices.get_platform
    with contextlib.ExitStack() as stack, _IS_SIMULATED(True):
        for name, module in list(sys.modules.items()):
            if name.startswith("plywise.") and vars(module).get("get_platform") is get_platform:
                stack.enter_context(mock.patch.object(module, "get_platform", lambda: "gpu"))
        yield


def assert_no_host_calls(traced_program):
    """Lowers the program for CUDA, and asserts that it never calls or copies to the host."""
    text = traced_program.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(
        r"callback|stablehlo\.(send|recv|infeed|outfeed)|pinned_host|xla_cpu", text
    )


def count_dynamic_loops(jaxpr):
    """Counts the loops whose trip count is not static, except those that only a CPU runs."""
    loop_count = 0
    for equation in jaxpr.eqns:
        inner_jaxprs = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            branches = zip(inner_jaxprs, platforms, strict=True)
            inner_jaxprs = [branch for branch, names in branches if names != ("cpu",)]
        loop_count += equation.primitive.name == "while"
        loop_count += sum(map(count_dynamic_loops, inner_jaxprs))
    return loop_count
