"""Evaluates a small traced JAX function with NumPy, which is faster than one call into XLA.

Calling a compiled program costs as much as about 50 NumPy operations on short vectors. A
`NumpyProgram` gives every intermediate value a fixed buffer, so a reshape, slice or transpose
becomes a view that is created once. Operations that depend only on constants also run once.
Results equal those of XLA up to floating-point rounding.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.jaxpr_types import get_array_type

MAX_STEPS, MAX_BUFFER_SIZE = 120, 2**13
"""XLA is faster for a program with more NumPy calls, or with a larger non-constant array."""

_DTYPES = frozenset(map(np.dtype, ("bool", "uint8", "int32", "uint32", "float32")))
_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})
_IDENTITIES = frozenset({"copy", "optimization_barrier", "stop_gradient"})
_UFUNCS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("abs", "add", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sign", "sqrt", "square", "tanh")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "not", "or")},
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "sub": np.subtract,
}
_REDUCTIONS = {f"reduce_{name}": _UFUNCS[name] for name in ("and", "max", "min", "or")} | {
    "reduce_sum": np.add
}
_RESHAPES_AT_EQUAL_SIZE = {
    "concatenate",
    "convert_element_type",
    "reshape",
    "squeeze",
    *_REDUCTIONS,
}
"""With one non-empty operand of the result's size and dtype, these change at most the shape."""

type _AxisPair = tuple[Sequence[int], Sequence[int]]
type _Step = Callable[[], object]


class _UnsupportedProgramError(Exception):
    pass


class _Value(NamedTuple):
    array: NDArray
    is_constant: bool


class NumpyProgram:
    """A traced function with its first argument bound to constants. Calls are thread-safe."""

    def __init__(self, traced: jax.stages.Traced):
        jaxpr = dce_jaxpr(traced.jaxpr.jaxpr, True, instantiate=True)[0]
        _require_supported_dtypes(jaxpr.invars)
        constant_count = len(jax.tree.leaves(traced.args_info[0][0]))
        buffers = [_allocate_buffer(variable) for variable in jaxpr.invars]
        self._constant_buffers = buffers[:constant_count]
        self._input_buffers = buffers[constant_count:]
        self._steps: list[_Step] = []
        self._constant_steps: list[_Step] = []
        arguments = [_Value(buffer, index < constant_count) for index, buffer in enumerate(buffers)]
        outputs = self._translate_jaxpr(jaxpr, traced.jaxpr.consts, arguments)
        if len(self._steps) > MAX_STEPS:
            raise _UnsupportedProgramError
        self._output_buffers = [output.array for output in outputs]
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Returns this program itself, because copies of its views would not share their memory."""
        return self

    @np.errstate(all="ignore")
    def set_constants(self, constants: PyTree) -> None:
        """Binds the first argument to a copy of `constants`, which must have its traced types."""
        with self._lock:
            leaves = jax.tree.leaves(constants)
            for buffer, leaf in zip(self._constant_buffers, leaves, strict=True):
                buffer[...] = np.asarray(leaf)
            for step in self._constant_steps:
                step()

    @np.errstate(all="ignore")
    def __call__(self, *input_leaves: NDArray | jax.Array) -> list[NDArray]:
        """Returns the leaves of the result, given the leaves of the unbound arguments."""
        with self._lock:
            for buffer, leaf in zip(self._input_buffers, input_leaves, strict=True):
                buffer[...] = leaf
            for step in self._steps:
                step()
            return [buffer.copy() for buffer in self._output_buffers]

    def _translate_jaxpr(
        self, jaxpr: Jaxpr, constants: Sequence[object], arguments: list[_Value]
    ) -> list[_Value]:
        if jaxpr.effects:
            raise _UnsupportedProgramError
        _require_supported_dtypes(jaxpr.constvars)
        inputs = [_Value(np.asarray(x), True) for x in constants] + arguments
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read_value(atom: Var | Literal) -> _Value:
            if isinstance(atom, Literal):
                return _Value(np.array(atom.val, get_array_type(atom).dtype), True)
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._translate_equation(equation, list(map(read_value, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_value, jaxpr.outvars))

    def _translate_equation(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, parameters = equation.primitive.name, equation.params
        if name in _CALLS:
            callee = parameters.get("call_jaxpr") or parameters["jaxpr"]
            constants = getattr(callee, "consts", ())
            return self._translate_jaxpr(getattr(callee, "jaxpr", callee), constants, operands)
        if name in _IDENTITIES:
            return operands
        _require_supported_dtypes(equation.outvars)
        arrays = [operand.array for operand in operands]
        is_constant = all(x.is_constant or not x.array.size for x in operands)
        if (views := _make_views(equation, *arrays)) is not None:
            return [_Value(view, is_constant) for view in views]
        output = _allocate_buffer(equation.outvars[0])
        if len(equation.outvars) > 1 or (output.size > MAX_BUFFER_SIZE and not is_constant):
            raise _UnsupportedProgramError
        if name in _UFUNCS and not is_constant:
            arrays = [self._expand_constant(operand, output.shape) for operand in operands]
        steps = _make_steps(equation, output, *arrays) if output.size else []
        (self._constant_steps if is_constant else self._steps).extend(steps)
        return [_Value(output, is_constant)]

    def _expand_constant(self, operand: _Value, shape: tuple[int, ...]) -> NDArray:
        """Returns `operand`, broadcast in advance if constant, which halves the time of a ufunc."""
        if not operand.is_constant:
            return operand.array
        buffer = np.zeros(shape, operand.array.dtype)
        self._constant_steps.append(_make_copy(buffer, operand.array))
        return buffer


def make_numpy_program(traced: jax.stages.Traced) -> NumpyProgram | None:
    """Translates `traced`, whose first argument the caller must then pass to `set_constants`.

    Returns None if the program is large, or has an operation without a NumPy rule, such as random
    sampling, control flow or a convolution.
    """
    with contextlib.suppress(_UnsupportedProgramError):
        return NumpyProgram(traced)
    return None


def has_same_types(tree: PyTree, other_tree: PyTree) -> bool:
    """Returns whether both trees have the same structure, shapes and dtypes.

    A program's buffers have fixed types, whereas a custom agent may change those of its state.
    """

    def describe_types(tree: PyTree) -> object:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(np.shape(x), getattr(x, "dtype", None)) for x in leaves]

    return describe_types(tree) == describe_types(other_tree)


def _require_supported_dtypes(variables: Sequence[Var]) -> None:
    if any(getattr(x.aval, "dtype", None) not in _DTYPES for x in variables):
        raise _UnsupportedProgramError


def _allocate_buffer(variable: Var) -> NDArray:
    value_type = get_array_type(variable)
    return np.zeros(value_type.shape, value_type.dtype)


def _make_views(equation: JaxprEqn, *operands: NDArray) -> list[NDArray] | None:
    """Returns the results of `equation` as views of `operands`, or None if they need a buffer."""
    name, parameters = equation.primitive.name, equation.params
    output_type = get_array_type(equation.outvars[0])
    shape, dtype = output_type.shape, output_type.dtype
    match name, [x for x in operands if x.size] or operands:
        case "broadcast_in_dim", [x]:
            new_axes = set(range(len(shape))) - set(parameters["broadcast_dimensions"])
            return [np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)]
        case "transpose", [x]:
            return [x.transpose(parameters["permutation"])]
        case "slice", [x]:
            bounds = parameters["start_indices"], parameters["limit_indices"]
            slices = map(slice, *bounds, parameters["strides"] or [1] * x.ndim, strict=True)
            index: tuple[slice | EllipsisType, ...] = (*slices, ...)
            return [x[index]]
        case "split", [x]:
            ends = list(itertools.accumulate(parameters["sizes"]))
            return np.split(x, ends[:-1], parameters["axis"])
        case "reshape", _ if parameters["dimensions"] is not None:
            raise _UnsupportedProgramError
        case _, [x] if name in _RESHAPES_AT_EQUAL_SIZE and x.dtype == dtype:
            # NumPy raises if the sizes differ, or if the strides allow no view.
            with contextlib.suppress(ValueError):
                return [x.reshape(shape, copy=False)]
    return None


def _make_steps(equation: JaxprEqn, output: NDArray, *operands: NDArray) -> list[_Step]:
    """Returns the NumPy calls that write the result of `equation` into `output`."""
    name, parameters = equation.primitive.name, equation.params
    match name, operands:
        case "div", _ if output.dtype.kind != "f":
            raise _UnsupportedProgramError
        case _, _ if name in _UFUNCS:
            # NumPy broadcasts a 0-dimensional operand much faster than one with axes of size 1.
            inputs = (x.reshape(()) if x.size == 1 < output.size else x for x in operands)
            return [partial(_UFUNCS[name], *inputs, out=output)]
        case _, [x] if name in _REDUCTIONS and (x.size or name == "reduce_sum"):
            return [partial(_REDUCTIONS[name].reduce, x, parameters["axes"], x.dtype, output)]
        case "argmax", [x]:
            indices = np.zeros(output.shape, np.intp)
            return [partial(x.argmax, parameters["axes"][0], indices), _make_copy(output, indices)]
        case "clamp", [low, x, high]:
            return [partial(x.clip, low, high, output)]
        case "concatenate", _:
            axis = parameters["dimension"]
            parts = np.split(output, np.cumsum([x.shape[axis] for x in operands[:-1]]), axis)
            return [_make_copy(*pair) for pair in zip(parts, operands, strict=True) if pair[1].size]
        case "convert_element_type", [x] if x.dtype.kind != "f" or output.dtype == bool:
            # Only XLA defines the result for a float outside the range of an integer dtype.
            return [_make_copy(output, x)]
        case "dot_general", [left, right] if left.dtype == right.dtype == output.dtype:
            return [_make_product(output, left, right, *parameters["dimension_numbers"])]
        case "integer_pow", [x]:
            return [partial(np.power, x, np.array(parameters["y"], x.dtype), output)]
        case "iota", _:
            return [_make_copy(output, np.indices(output.shape)[parameters["dimension"]])]
        case "logistic", [x]:
            one = np.ones((), x.dtype)
            return [
                partial(np.negative, x, output),
                partial(np.exp, output, output),
                partial(np.add, output, one, output),
                partial(np.reciprocal, output, output),
            ]
        case "reshape", [x]:
            return [_make_copy(output.reshape(x.shape), x)]
        case "rsqrt", [x]:
            return [partial(np.sqrt, x, output), partial(np.reciprocal, output, output)]
        case "select_n", [condition, if_false, if_true] if condition.dtype == bool:
            return [
                _make_copy(output, if_false),
                partial(np.copyto, output, if_true, where=condition),
            ]
    raise _UnsupportedProgramError


def _make_product(
    output: NDArray,
    left: NDArray,
    right: NDArray,
    contracted_axes: _AxisPair,
    batch_axes: _AxisPair,
) -> _Step:
    """Returns the call for a `dot_general` of vectors, matrices or stacks of matrices."""
    leading_axes = tuple(range(left.ndim - 2))
    if len(contracted_axes[0]) != 1 or any(tuple(axes) != leading_axes for axes in batch_axes):
        raise _UnsupportedProgramError
    left = np.moveaxis(left, contracted_axes[0], -1)
    right = np.moveaxis(right, contracted_axes[1], len(leading_axes))
    if max(left.ndim, right.ndim) <= 2 and output.ndim:
        # `dot` has half the call overhead of `matmul`.
        return partial(left.dot, right, output)
    if left.ndim != right.ndim:
        raise _UnsupportedProgramError
    return partial(np.matmul, left, right, output)


def _make_copy(destination: NDArray, source: NDArray) -> _Step:
    return partial(destination.__setitem__, ..., source)
