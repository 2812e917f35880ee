"""Conversion rules from JAX primitives to ONNX operators, for policies and basic arithmetic.

A rule takes the graph, the equation and its operands, at least one of which is a `GraphValue`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np

from plywise.core.errors import UsageError
from plywise.exporters.onnx.graph import (
    Equation,
    Graph,
    GraphValue,
    Operand,
    Shape,
    squeeze_shape,
    widen_dtype,
)

SAME_NAME_OPERATORS = (
    "abs add ceil div erf exp floor log max min mul neg pow sign sqrt sub and or not xor"
)
SAME_NAME_OPERATORS += " sin cos tan asin acos atan sinh cosh tanh"
OPERATORS = {name: name.capitalize() for name in SAME_NAME_OPERATORS.split()}
OPERATORS |= {"logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "gt": "Greater"}
OPERATORS |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}


def make_unsupported_error(operation: str) -> UsageError:
    return UsageError(
        f"this policy uses JAX's {operation}, which plywise cannot convert to ONNX; use the format "
        "stablehlo"
    )


def _make_result(equation: Equation, name: str, stored_shape: Shape | None = None) -> GraphValue:
    aval = equation.outvars[0].aval
    return GraphValue(
        name, aval.shape if stored_shape is None else stored_shape, aval.shape, aval.dtype
    )


def _add_where_nodes(
    graph: Graph, dtype: np.dtype, condition: str, on_true: str, on_false: str
) -> str:
    if dtype.kind != "b":
        return graph.add_node("Where", condition, on_true, on_false)
    false_case = graph.add_node("And", graph.add_node("Not", condition), on_false)
    return graph.add_node("Or", graph.add_node("And", condition, on_true), false_case)


def _add_elementwise_nodes(graph: Graph, equation: Equation, names: list[str]) -> str:
    add_node, x, parameters = graph.add_node, names[0], equation.params
    input_dtype, dtype = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    add_constant = partial(graph.add_constant, dtype=input_dtype)
    match equation.primitive.name:
        case "and" | "or" | "not" | "xor" as name if dtype.kind != "b":
            return add_node(f"Bitwise{name.capitalize()}", *names)
        case "ne":
            return add_node("Not", add_node("Equal", *names))
        case "rsqrt":
            return add_node("Reciprocal", add_node("Sqrt", x))
        case "square":
            return add_node("Mul", x, x)
        case "integer_pow":
            return add_node("Pow", x, add_constant(parameters["y"]))
        case "log1p":
            return add_node("Log", add_node("Add", x, add_constant(1)))
        case "expm1":
            return add_node("Sub", add_node("Exp", x), add_constant(1))
        case "rem":
            return add_node("Mod", *names, fmod=1)
        case "is_finite":
            return add_node("Less", add_node("Abs", x), add_constant(np.inf))
        case "round" if parameters["rounding_method"].name == "TO_NEAREST_EVEN":
            return add_node("Round", x)
        case "clamp":
            return add_node("Min", add_node("Max", x, names[1]), names[2])
        case "select_n" if input_dtype.kind == "b":
            return _add_where_nodes(graph, dtype, x, names[2], names[1])
        case "convert_element_type":
            return (
                x
                if widen_dtype(input_dtype) == widen_dtype(dtype)
                else graph.add_cast(x, widen_dtype(dtype))
            )
        case "atan2":
            is_upper_half, is_left_half = (
                add_node("GreaterOrEqual", x, add_constant(0)),
                add_node("Less", names[1], add_constant(0)),
            )
            quadrant_offset = add_node(
                "Where",
                is_left_half,
                add_node("Where", is_upper_half, add_constant(np.pi), add_constant(-np.pi)),
                add_constant(0),
            )
            ratio = add_node(
                "Where", add_node("Equal", x, add_constant(0)), x, add_node("Div", *names)
            )
            return add_node("Add", add_node("Atan", ratio), quadrant_offset)
        case name if name in OPERATORS:
            return add_node(OPERATORS[name], *names)
    raise make_unsupported_error(equation.primitive.name)


def convert_elementwise(graph: Graph, equation: Equation, *operands: Operand) -> GraphValue:
    shape = equation.outvars[0].aval.shape

    def align_operand(x: Operand) -> str:
        sizes = zip(x.shape or (1,) * len(shape), shape, strict=True)
        return graph.reshape_value(x, [operand_size for operand_size, size in sizes if size != 1])

    name = _add_elementwise_nodes(graph, equation, list(map(align_operand, operands)))
    return _make_result(equation, name, squeeze_shape(shape))


def _convert_reshape(graph: Graph, equation: Equation, x: GraphValue) -> GraphValue:
    if equation.primitive.name == "reshape" and equation.params["dimensions"]:
        x = graph.transpose_value(x, equation.params["dimensions"])
    return _make_result(equation, x.name, x.stored_shape)


def _convert_broadcast(graph: Graph, equation: Equation, x: GraphValue) -> GraphValue:
    shape = equation.params["shape"]
    if math.prod(shape) == math.prod(x.shape):
        return _convert_reshape(graph, equation, x)
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    name = graph.reshape_value(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return _make_result(
        equation, graph.add_node("Expand", name, graph.add_int64_constant((1, *shape)))
    )


def _convert_slice(graph: Graph, equation: Equation, x: GraphValue) -> GraphValue:
    starts, ends = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * len(starts)
    slice_inputs = map(graph.add_int64_constant, (starts, ends, range(1, 1 + len(starts)), strides))
    return _make_result(
        equation, graph.add_node("Slice", graph.reshape_value(x, x.shape), *slice_inputs)
    )


def _convert_split(graph: Graph, equation: Equation, x: GraphValue) -> list[GraphValue]:
    source, axis, end, parts = graph.reshape_value(x, x.shape), equation.params["axis"], 0, []
    for aval in (variable.aval for variable in equation.outvars):
        start, end = end, end + aval.shape[axis]
        name = graph.add_node(
            "Slice", source, *(graph.add_int64_constant([n]) for n in (start, end, axis + 1))
        )
        parts.append(GraphValue(name, aval.shape, aval.shape, aval.dtype))
    return parts


def _convert_concatenate(graph: Graph, equation: Equation, *parts: Operand) -> Operand:
    parts = tuple(part for part in parts if math.prod(part.shape))
    if len(parts) == 1:
        return parts[0]
    names = [graph.broadcast_to_batch(part, part.shape) for part in parts]
    return _make_result(
        equation, graph.add_node("Concat", *names, axis=equation.params["dimension"] + 1)
    )


def _convert_data_movement(
    is_data: Callable[[int], bool], graph: Graph, equation: Equation, *operands: Operand
) -> list[GraphValue]:
    """Converts a primitive that only rearranges elements into an ONNX Gather.

    The primitive is run on element indices, which gives the indices to gather.
    `is_data(operand_index)` is true for a data operand, and false for an index operand.
    """
    index_operands, flat_inputs, element_count = list(operands), [], 0
    for operand_index, x in enumerate(operands):
        if is_data(operand_index):
            index_operands[operand_index] = element_count + jnp.arange(math.prod(x.shape)).reshape(
                x.shape
            )
            element_count += math.prod(x.shape)
            flat_inputs.append(graph.flatten_value(x))
        elif isinstance(x, GraphValue):
            raise make_unsupported_error(
                f"{equation.primitive.name} with indices that depend on the input"
            )
    source = graph.add_node("Concat", *flat_inputs, axis=1) if flat_inputs[1:] else flat_inputs[0]
    gather_indices = equation.primitive.bind(*index_operands, **equation.params)
    return [
        GraphValue(
            graph.add_node("Gather", source, graph.add_constant(x), axis=1),
            x.shape,
            x.shape,
            output_variable.aval.dtype,
        )
        for x, output_variable in zip(
            gather_indices if equation.primitive.multiple_results else [gather_indices],
            equation.outvars,
            strict=True,
        )
    ]


def _convert_gather(
    graph: Graph, equation: Equation, source: Operand, index: Operand
) -> GraphValue | list[GraphValue]:
    """Converts `gather`. An input-dependent `index` may only select whole rows of a constant."""
    dimension_numbers, leading_shape = equation.params["dimension_numbers"], index.shape[:-1]
    shape = equation.outvars[0].aval.shape
    selects_rows = (
        dimension_numbers.start_index_map == dimension_numbers.collapsed_slice_dims == (0,)
    )
    selects_rows &= dimension_numbers.offset_dims == tuple(range(len(leading_shape), len(shape)))
    if isinstance(source, GraphValue) or not (
        selects_rows and shape == leading_shape + source.shape[1:]
    ):
        return _convert_data_movement(
            lambda operand_index: operand_index == 0, graph, equation, source, index
        )
    index_bounds = graph.add_constant(0), graph.add_constant(len(source) - 1)
    clipped_index = graph.add_node("Clip", graph.reshape_value(index, leading_shape), *index_bounds)
    return _make_result(
        equation, graph.add_node("Gather", graph.add_constant(source), clipped_index)
    )


def _convert_pad(
    graph: Graph, equation: Equation, x: Operand, padding_value: Operand
) -> Operand | list[GraphValue]:
    low_padding, high_padding, interior_padding = zip(
        *equation.params["padding_config"], strict=True
    )
    if any(interior_padding) or isinstance(padding_value, GraphValue):
        return _convert_data_movement(lambda _: True, graph, equation, x, padding_value)
    if not any(low_padding + high_padding):
        return x
    widths = graph.add_int64_constant((0, *low_padding, 0, *high_padding))
    return _make_result(
        equation,
        graph.add_node(
            "Pad", graph.reshape_value(x, x.shape), widths, graph.add_constant(padding_value)
        ),
    )


def _convert_reduction(
    operator: str, graph: Graph, equation: Equation, x: GraphValue
) -> GraphValue:
    axes, name = [axis + 1 for axis in equation.params["axes"]], graph.reshape_value(x, x.shape)
    if not axes:
        return x
    is_bool = x.dtype.kind == "b"
    name = graph.add_cast(name, np.int32) if is_bool else name
    if operator.startswith("Arg"):
        indices = graph.add_node(operator, name, axis=axes[0], keepdims=0)
        return _make_result(equation, graph.add_cast(indices, np.int32))
    name = graph.add_node(operator, name, graph.add_int64_constant(axes), keepdims=0)
    return _make_result(equation, graph.add_cast(name, bool) if is_bool else name)


def _convert_dot_general(graph: Graph, equation: Equation, *operands: Operand) -> GraphValue:
    contracting_axes, batch_axes = equation.params["dimension_numbers"]
    free_axes = [
        [
            axis
            for axis in range(len(x.shape))
            if axis not in (*contracting_axes[operand_index], *batch_axes[operand_index])
        ]
        for operand_index, x in enumerate(operands)
    ]
    # The batched operand goes first, so that the whole batch needs one product with the weights.
    left_index, right_index = (0, 1) if isinstance(operands[0], GraphValue) else (1, 0)

    def count_elements(operand_index: int, axes: Sequence[Sequence[int]]) -> int:
        return math.prod(operands[operand_index].shape[axis] for axis in axes[operand_index])

    group_count, row_count = (
        count_elements(left_index, batch_axes),
        count_elements(left_index, free_axes),
    )
    inner_size, column_count = (
        count_elements(left_index, contracting_axes),
        count_elements(right_index, free_axes),
    )
    left_operand = graph.transpose_value(
        operands[left_index],
        [*batch_axes[left_index], *free_axes[left_index], *contracting_axes[left_index]],
    )
    right_operand = graph.transpose_value(
        operands[right_index],
        [*batch_axes[right_index], *contracting_axes[right_index], *free_axes[right_index]],
    )
    if group_count == 1 and not isinstance(right_operand, GraphValue):
        leading_shape = squeeze_shape([row_count])
        right_name = graph.add_constant(right_operand.reshape(inner_size, column_count))
    else:
        leading_shape, right_name = (
            (group_count, row_count),
            graph.reshape_value(right_operand, (group_count, inner_size, column_count)),
        )
    name = graph.add_node(
        "MatMul", graph.reshape_value(left_operand, (*leading_shape, inner_size)), right_name
    )
    result = GraphValue(
        name,
        (*leading_shape, column_count),
        (group_count, row_count, column_count),
        left_operand.dtype,
    )
    result = graph.transpose_value(result, (0, 2, 1)) if left_index else result
    return _make_result(equation, result.name, result.stored_shape)


def _convert_convolution(
    graph: Graph, equation: Equation, x: Operand, kernel: Operand
) -> GraphValue:
    parameters = equation.params
    image_axes, kernel_axes, output_axes = parameters["dimension_numbers"]
    x = graph.transpose_value(x, image_axes)
    if isinstance(kernel, GraphValue) or x.shape[0] != 1 or set(parameters["lhs_dilation"]) != {1}:
        raise make_unsupported_error(
            "convolution with an input-dependent kernel, a batch axis or input dilation"
        )
    name = graph.add_node(
        "Conv",
        graph.reshape_value(x, x.shape[1:]),
        graph.add_constant(graph.transpose_value(kernel, kernel_axes)),
        strides=parameters["window_strides"],
        dilations=parameters["rhs_dilation"],
        pads=np.transpose(parameters["padding"]).ravel().tolist(),
        group=parameters["feature_group_count"],
    )
    shape = tuple(equation.outvars[0].aval.shape[axis] for axis in output_axes)
    return graph.transpose_value(
        GraphValue(name, shape[1:], shape, x.dtype), np.argsort(output_axes).tolist()
    )


def _convert_identity(graph: Graph, equation: Equation, *operands: Operand) -> list[Operand]:
    return list(operands)


PRIMITIVE_RULES: dict[str, Callable[..., Operand | Sequence[Operand]]] = {
    "broadcast_in_dim": _convert_broadcast,
    "concatenate": _convert_concatenate,
    "conv_general_dilated": _convert_convolution,
    "dot_general": _convert_dot_general,
    "gather": _convert_gather,
    "pad": _convert_pad,
    "reshape": _convert_reshape,
    "slice": _convert_slice,
    "split": _convert_split,
    "squeeze": _convert_reshape,
    "transpose": lambda graph, equation, x: graph.transpose_value(
        x, equation.params["permutation"]
    ),
    "argmax": partial(_convert_reduction, "ArgMax"),
    "argmin": partial(_convert_reduction, "ArgMin"),
    "reduce_and": partial(_convert_reduction, "ReduceMin"),
    "reduce_max": partial(_convert_reduction, "ReduceMax"),
    "reduce_min": partial(_convert_reduction, "ReduceMin"),
    "reduce_or": partial(_convert_reduction, "ReduceMax"),
    "reduce_prod": partial(_convert_reduction, "ReduceProd"),
    "reduce_sum": partial(_convert_reduction, "ReduceSum"),
    "dynamic_slice": partial(_convert_data_movement, lambda operand_index: operand_index == 0),
    "dynamic_update_slice": partial(
        _convert_data_movement, lambda operand_index: operand_index < 2
    ),
    "scatter": partial(_convert_data_movement, lambda operand_index: operand_index != 1),
}
PRIMITIVE_RULES |= dict.fromkeys(
    ("copy", "optimization_barrier", "stop_gradient"), _convert_identity
)
PRIMITIVE_RULES |= dict.fromkeys(
    ("rev", "stack", "tile", "unstack"), partial(_convert_data_movement, lambda _: True)
)
"""A primitive without a rule here is passed to `convert_elementwise`."""
