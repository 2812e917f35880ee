"""A lowering of `jax.lax.mulhi` that JAX before 0.12.2 can compile for several devices.

The Philox generator uses that operation. JAX 0.11 lowers it to one that its partitioner rejects,
with "Unable to convert MHLO to StableHLO". The results of both lowerings are identical.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import chlo
from jax.interpreters import mlir
from jaxtyping import Array, UInt32

FIRST_VERIFIED_VERSION = (0, 12, 2)


def _multiply_in_64_bits(left: UInt32[Array, "..."], right: UInt32[Array, "..."]) -> Array:
    return ((left.astype(jnp.uint64) * right.astype(jnp.uint64)) >> 32).astype(jnp.uint32)


def lower_mulhi(context: mlir.LoweringRuleContext, *operands: ir.Value) -> Sequence[ir.Value]:
    """Lowers uint32 operands to a 64-bit product, and any others as JAX does."""
    (output_type,) = context.avals_out
    if output_type.dtype == jnp.uint32:
        with jax.enable_x64(True):
            return mlir.lower_fun(_multiply_in_64_bits, multiple_results=False)(context, *operands)
    lower_broadcast = mlir.lower_fun(jnp.broadcast_arrays)
    return [chlo.mulhi(*lower_broadcast(context.replace(avals_out=[output_type] * 2), *operands))]


def register_mulhi_lowering() -> None:
    if jax.__version_info__ < FIRST_VERIFIED_VERSION:
        mlir.register_lowering(jax.lax.mulhi_p, lower_mulhi)
