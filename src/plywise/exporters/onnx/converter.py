"""Converts a program to an ONNX model.

The program is traced for one example, and each operator gains a leading batch axis. JAX computes
the values that depend only on the weights, which are stored as constants. The graph is therefore
built once, and exporting another version of the weights costs one compiled call.
"""

import json
import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, ArrayLike, PyTree
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from plywise.core.pytree import Arrays
from plywise.core.types import JsonObject
from plywise.exporters.onnx.graph import (
    Equation,
    Graph,
    GraphValue,
    Operand,
    Variable,
    to_onnx_type,
    widen_dtype,
)
from plywise.exporters.onnx.primitive_rules import (
    PRIMITIVE_RULES,
    convert_elementwise,
    make_unsupported_error,
)
from plywise.exporters.onnx.random_rules import RANDOM_RULES
from plywise.exporters.programs import Program
from plywise.exporters.signature import NamedShapes
from plywise.networks.cpu_kernels import use_native_convolutions

OPSET, IR_VERSION = 18, 8
CALL_PRIMITIVES = (
    "jit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
    "remat2",
)


class _Translator:
    """Translates a jaxpr, eliminating common subexpressions as XLA would.

    For example, a planner's action and its logits share their computation.
    """

    def __init__(self, graph: Graph):
        self._graph = graph
        self._arrays: dict[Hashable, Array] = {}
        self._cache: dict[Hashable, tuple[Sequence[Operand], list[Operand]]] = {}

    def _intern_array(self, value: ArrayLike, aval: ShapedArray) -> Array:
        value = np.asarray(value, aval.dtype)
        key = value.dtype, value.shape, value.tobytes()
        return self._arrays.setdefault(key, jnp.asarray(value))

    def __call__(
        self, jaxpr: Any, constants: Sequence[ArrayLike], arguments: Sequence[Operand]
    ) -> list[Operand]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read_variable(variable: Variable) -> Operand:
            aval = variable.aval
            if not math.prod(aval.shape):
                return self._intern_array(np.zeros(aval.shape), aval)
            value = variable.val if isinstance(variable, Literal) else values[variable]
            return (
                value
                if isinstance(value, GraphValue | jax.Array)
                else self._intern_array(value, aval)
            )

        for equation in jaxpr.eqns:
            if any(math.prod(variable.aval.shape) for variable in equation.outvars):
                results = self._translate_equation(
                    equation, list(map(read_variable, equation.invars))
                )
                values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_variable, jaxpr.outvars))

    def _inline_function(self, function: Callable[..., Array], *operands: Operand) -> Operand:
        with jax.disable_jit():
            shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
            closed_jaxpr = jax.make_jaxpr(function)(*shapes)
        return self(closed_jaxpr.jaxpr, closed_jaxpr.consts, operands)[0]

    def _select_branch(
        self, branches: Sequence[ClosedJaxpr], index: Operand, *operands: Operand
    ) -> list[Operand]:
        """Computes both branches of a `cond`, as the examples of a batch may differ in branch."""
        results = [self(branch.jaxpr, branch.consts, operands) for branch in branches]
        return [
            self._inline_function(
                lambda branch_index, on_false, on_true: jnp.where(
                    branch_index > 0, on_true, on_false
                ),
                index,
                *branch_outputs,
            )
            for branch_outputs in zip(*results, strict=True)
        ]

    def _translate_equation(self, equation: Equation, operands: list[Operand]) -> Sequence[Operand]:
        primitive, parameters = equation.primitive, equation.params
        if primitive.name in CALL_PRIMITIVES:
            callee = parameters.get("call_jaxpr") or parameters["jaxpr"]
            return self(getattr(callee, "jaxpr", callee), getattr(callee, "consts", ()), operands)
        if primitive.name == "cond" and len(parameters["branches"]) == 2:
            return self._select_branch(parameters["branches"], *operands)
        key = (
            primitive,
            *parameters.items(),
            *(x if type(x) is GraphValue else id(x) for x in operands),
        )
        if key not in self._cache:
            rank = len(equation.outvars[0].aval.shape)
            if not any(isinstance(x, GraphValue) for x in operands):
                results = primitive.bind(*operands, **parameters)
            elif primitive.name in RANDOM_RULES:
                rule = RANDOM_RULES[primitive.name]
                results = rule(self._graph, equation, self._inline_function, *operands)
            elif primitive.name in PRIMITIVE_RULES:
                results = PRIMITIVE_RULES[primitive.name](self._graph, equation, *operands)
            elif all(len(x.shape) in (0, rank) for x in operands):
                results = convert_elementwise(self._graph, equation, *operands)
            else:
                raise make_unsupported_error(primitive.name)
            # The cache references the operands, so that no other object can reuse their `id`.
            self._cache[key] = results if type(results) in (list, tuple) else [results], operands
        return self._cache[key][0]


def _make_value_infos(shapes: NamedShapes) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, to_onnx_type(x.dtype), ["batch", *x.shape])
        for name, x in shapes.items()
    ]


def _remove_dead_nodes(
    nodes: list[onnx.NodeProto], outputs: NamedShapes
) -> tuple[list[onnx.NodeProto], set[str]]:
    live_nodes, live_names = [], set(outputs)
    for node in reversed(nodes):
        if node.output[0] in live_names:
            live_nodes.append(node)
            live_names.update(node.input)
    return live_nodes[::-1], live_names


class OnnxWriter:
    def __init__(self, program: Program, weights: PyTree, is_sequential: bool):
        """Uses only the shapes of `weights`. `is_sequential` is unused: ONNX omits the search."""
        self._program = program
        # Without jit, JAX unrolls its loops, which here are over one step or a small ensemble.
        with jax.disable_jit(), use_native_convolutions():
            trace = jax.make_jaxpr(program.function, return_shape=True)
            self._traced, self.outputs = trace(weights, program.inputs)
        self._compute_constants = jax.jit(self._build_graph).lower(weights).compile()

    @staticmethod
    def describe_compatibility() -> str:
        return f"any runtime of ONNX opset {OPSET} and IR version {IR_VERSION}"

    def _build_graph(self, weights: PyTree) -> dict[str, Array | NDArray]:
        """Builds the graph as a side effect of tracing, and returns the constants that it uses."""
        inputs = self._program.inputs
        self._graph = graph = Graph(next(iter(inputs)))
        input_values = {}
        for name, x in inputs.items():
            widened_name = (
                name
                if x.dtype == widen_dtype(x.dtype)
                else graph.add_cast(name, widen_dtype(x.dtype))
            )
            input_values[name] = GraphValue(widened_name, x.shape, x.shape, x.dtype)
        jaxpr, _ = dce_jaxpr(self._traced.jaxpr, [True] * len(self.outputs), instantiate=True)
        arguments = jax.tree.leaves(weights) + [input_values[name] for name in sorted(input_values)]
        results = _Translator(graph)(jaxpr, self._traced.consts, arguments)
        for (name, x), result in zip(sorted(self.outputs.items()), results, strict=True):
            value = graph.broadcast_to_batch(result, x.shape)
            graph.nodes.append(helper.make_node("Cast", [value], [name], to=to_onnx_type(x.dtype)))
        graph.nodes, live_names = _remove_dead_nodes(graph.nodes, self.outputs)
        return {
            name: x
            for name, x in (graph.constants | graph.int64_constants).items()
            if name in live_names
        }

    def serialise_program(self, weights: PyTree, metadata: JsonObject) -> bytes:
        constants = jax.device_get(self._compute_constants(weights))
        tensors = [
            numpy_helper.from_array(self._graph.int64_constants.get(name, x), name)
            for name, x in constants.items()
        ]
        value_infos = _make_value_infos(self._program.inputs), _make_value_infos(self.outputs)
        model = helper.make_model(
            helper.make_graph(self._graph.nodes, self._program.name, *value_infos, tensors),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="plywise",
            model_version=metadata["version"],
        )
        helper.set_model_props(model, {"plywise": json.dumps(metadata)})
        return model.SerializeToString()

    def make_runner(self, data: bytes, weights: PyTree) -> Callable[[Arrays], Arrays]:
        # onnxruntime starts its telemetry on import, before its API can disable it.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime  # type: ignore[import-untyped]

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        output_names = list(self.outputs)
        return lambda inputs: dict(
            zip(output_names, session.run(output_names, inputs), strict=True)
        )
