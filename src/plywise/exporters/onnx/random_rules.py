"""JAX's random number generation as ONNX operators, with the same bits for the same key.

ONNX's own random operators differ between runtimes, so they could not be verified. In the graph, a
key is one uint64, and a uint32 is the int32 with the same bits.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.exporters.onnx.graph import Equation, Graph, GraphValue, Operand
from plywise.exporters.onnx.primitive_rules import make_unsupported_error

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
UINT32 = np.dtype(np.uint32)

type InlineFunction = Callable[[Callable[..., Array], *tuple[Operand, ...]], Operand]
"""Takes a JAX function with one result and its operands, and adds the call to the graph."""


def _add_uint64_constant(graph: Graph, value: int) -> str:
    graph.int64_constants[name := f"uint64[{value}]"] = np.array(value, np.uint64)
    return name


def _cast_to_uint64(graph: Graph, name: str) -> str:
    return graph.add_cast(graph.add_cast(name, np.uint32), np.uint64)


def _cast_to_int32(graph: Graph, name: str) -> str:
    return graph.add_cast(graph.add_cast(name, np.uint32), np.int32)


def _shift_word(graph: Graph, name: str, direction: str) -> str:
    return graph.add_node("BitShift", name, _add_uint64_constant(graph, 32), direction=direction)


def _broadcast_operands(
    graph: Graph, shape: tuple[int, ...], operands: Iterable[Operand]
) -> list[str]:
    """Returns each operand as a uint64 tensor that broadcasts to [batch, *shape]."""
    return [
        _cast_to_uint64(graph, graph.reshape_value(x, x.shape or (1,) * len(shape)))
        for x in operands
    ]


def _add_philox_rounds(
    graph: Graph, equation: Equation, inline_function: InlineFunction, *operands: Operand
) -> list[GraphValue]:
    """Adds Philox4x32-10 (Salmon et al., 2011) on two key words and four counter words."""
    shape = equation.outvars[0].aval.shape
    add_node, add_constant = graph.add_node, partial(_add_uint64_constant, graph)
    words = _broadcast_operands(graph, shape, operands)
    keys, counters = words[:2], words[2:]
    for round_index in range(PHILOX_ROUNDS):
        next_counters = []
        for pair_index, source_index in enumerate((2, 0)):
            product = add_node(
                "Mul", counters[source_index], add_constant(PHILOX_MULTIPLIERS[1 - pair_index])
            )
            key = add_node(
                "Add",
                keys[pair_index],
                add_constant(round_index * PHILOX_KEY_INCREMENTS[pair_index]),
            )
            mixed_word = add_node(
                "BitwiseXor", _shift_word(graph, product, "RIGHT"), counters[2 * pair_index + 1]
            )
            mixed_word = add_node(
                "BitwiseAnd", add_node("BitwiseXor", mixed_word, key), add_constant(2**32 - 1)
            )
            # The high word of `product` is masked off in the next round, or by `_cast_to_int32`.
            next_counters += [mixed_word, product]
        counters = next_counters
    return [GraphValue(_cast_to_int32(graph, name), shape, shape, UINT32) for name in counters]


def _convert_right_shift(
    graph: Graph, equation: Equation, inline_function: InlineFunction, *operands: Operand
) -> GraphValue:
    aval = equation.outvars[0].aval
    if aval.dtype != UINT32:
        raise make_unsupported_error(f"shift_right_logical on {aval.dtype}")
    names = _broadcast_operands(graph, aval.shape, operands)
    result_name = _cast_to_int32(graph, graph.add_node("BitShift", *names, direction="RIGHT"))
    return GraphValue(result_name, aval.shape, aval.shape, aval.dtype)


def _wrap_key(
    graph: Graph, equation: Equation, inline_function: InlineFunction, key_data: Operand
) -> GraphValue:
    aval = equation.outvars[0].aval
    if aval.dtype != jax.eval_shape(wrap_key, DUMMY_KEY).dtype:
        raise make_unsupported_error(f"random keys of type {aval.dtype}")
    words = _cast_to_uint64(graph, graph.reshape_value(key_data, key_data.shape))
    high_word, low_word = (
        graph.add_node("Gather", words, graph.add_constant(n), axis=-1) for n in (0, 1)
    )
    packed_key = graph.add_node("BitwiseOr", _shift_word(graph, high_word, "LEFT"), low_word)
    return GraphValue(packed_key, aval.shape, aval.shape, aval.dtype)


def _unwrap_key(
    graph: Graph, equation: Equation, inline_function: InlineFunction, key: Operand
) -> GraphValue:
    if not isinstance(key, GraphValue):
        raise make_unsupported_error(f"{equation.primitive.name} of a constant key")
    packed_key = graph.reshape_value(key, (*key.shape, 1))
    words = graph.add_node("Concat", _shift_word(graph, packed_key, "RIGHT"), packed_key, axis=-1)
    return GraphValue(_cast_to_int32(graph, words), (*key.shape, 2), (*key.shape, 2), UINT32)


def _apply_generator(
    graph: Graph,
    equation: Equation,
    inline_function: InlineFunction,
    key: Operand,
    *operands: Operand,
) -> Operand:
    """Inlines JAX's own definition of `random_bits`, `random_split` or `random_fold_in`."""
    generator = jax.make_jaxpr(wrap_key)(DUMMY_KEY).eqns[0].params["impl"]
    name, parameters = equation.primitive.name, equation.params
    if parameters.get("num_streams", 1) != 1:
        raise make_unsupported_error("random_bits with several streams")
    function: Callable[..., Array] = {
        "random_bits": lambda x: generator.random_bits(
            x, parameters["bit_width"], parameters["shape"]
        ),
        "random_split": lambda x: generator.split(x, parameters["shape"]),
        "random_fold_in": generator.fold_in,
    }[name]
    for _ in key.shape:
        function = jax.vmap(function, (0, *(0 if x.shape else None for x in operands)))
    result = inline_function(
        function, _unwrap_key(graph, equation, inline_function, key), *operands
    )
    return result if name == "random_bits" else _wrap_key(graph, equation, inline_function, result)


def _bitcast_to_float(
    graph: Graph, equation: Equation, inline_function: InlineFunction, bits: GraphValue
) -> Operand:
    """Reinterprets uint32 `bits` as a normal float32, which is how JAX makes a uniform sample."""
    if (bits.dtype, equation.outvars[0].aval.dtype) != (UINT32, np.float32):
        raise make_unsupported_error("bitcast_convert_type")

    def decode_float(bits: jax.Array) -> jax.Array:
        mantissa = (bits & (2**23 - 1)).astype(np.float32) * 2.0**-23
        exponent = ((bits >> 23) & 255).astype(np.float32)
        return jnp.where(bits >> 31 == 1, -1.0, 1.0) * (1 + mantissa) * 2.0 ** (exponent - 127)

    return inline_function(decode_float, bits)


def _invert_erf(
    graph: Graph, equation: Equation, inline_function: InlineFunction, x: GraphValue
) -> Operand:
    def compute_erf_inv(x: jax.Array) -> jax.Array:
        """Winitzki's approximation, refined by Newton's method on erfc."""
        target_erfc, sqrt_pi = 1 - abs(x), math.sqrt(math.pi)
        logarithm = jnp.log(target_erfc * (2 - target_erfc)) / 0.147
        offset = 2 / (math.pi * 0.147) + 0.147 * logarithm / 2
        y = jnp.sqrt(jnp.maximum(jnp.sqrt(offset * offset - logarithm) - offset, 0))
        for _ in range(2):
            # For y > 2, 1 - erf(y) loses precision, and a continued fraction converges.
            denominator = clipped_y = jnp.maximum(y, 2)
            for depth in range(10, 0, -1):
                denominator = clipped_y + depth / 2 / denominator
            density = jnp.exp(-y * y) / sqrt_pi
            erfc = jnp.where(y > 2, density / denominator, 1 - jax.lax.erf(y))
            y += (erfc - target_erfc) / (2 * density)
        return jnp.sign(x) * y

    return inline_function(compute_erf_inv, x)


RANDOM_RULES: dict[str, Callable[..., Operand | Sequence[Operand]]] = {
    "bitcast_convert_type": _bitcast_to_float,
    "erf_inv": _invert_erf,
    "philox4x32": _add_philox_rounds,
    "random_unwrap": _unwrap_key,
    "random_wrap": _wrap_key,
    "shift_right_logical": _convert_right_shift,
}
RANDOM_RULES |= dict.fromkeys(("random_bits", "random_fold_in", "random_split"), _apply_generator)
