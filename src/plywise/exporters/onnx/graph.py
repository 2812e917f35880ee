"""An ONNX graph builder. Values are described per example, and have a dynamic batch axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, overload

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jaxtyping import Array, ArrayLike
from numpy.typing import DTypeLike
from onnx import helper

Shape = tuple[int, ...]


class GraphValue(NamedTuple):
    """A value that depends on the inputs. All other values are constants, kept as JAX arrays."""

    name: str
    stored_shape: Shape
    """The ONNX tensor's shape after the batch axis. It is reshaped to `shape` only on demand."""
    shape: Shape
    dtype: np.dtype


type Operand = GraphValue | Array


class Variable(Protocol):
    aval: ShapedArray


class Equation(Protocol):
    """A `JaxprEqn` whose variables are all arrays. JAX's own type declares no shape or dtype."""

    primitive: Primitive
    params: dict[str, Any]
    invars: list[Variable]
    outvars: list[Variable]


def squeeze_shape(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def widen_dtype(dtype: DTypeLike) -> np.dtype:
    """Returns bool, float32 or int32, as ONNX runtimes have few operators for narrow types."""
    return np.dtype({"b": bool, "f": np.float32}.get(np.dtype(dtype).kind, np.int32))


def to_onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, first_input: str):
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        """These may be tracers, because they depend on the weights."""
        self.int64_constants: dict[str, np.ndarray] = {}
        """Shapes, axes and other constants for which ONNX requires 64-bit integers."""
        self._first_input = first_input

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def add_constant(self, value: ArrayLike, dtype: jax.typing.DTypeLike | None = None) -> str:
        name, array = f"constant_{len(self.constants)}", jnp.asarray(value, dtype)
        self.constants[name] = array.astype(widen_dtype(array.dtype))
        return name

    def add_int64_constant(self, values: Sequence[int]) -> str:
        name = f"integers{list(map(int, values))}"
        self.int64_constants[name] = np.array(values, np.int64)
        return name

    def add_cast(self, name: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", name, to=to_onnx_type(dtype))

    def reshape_value(self, value: Operand, shape: Sequence[int]) -> str:
        """Returns the name of `value` reshaped to [batch, *shape]. A constant has batch size 1."""
        if not isinstance(value, GraphValue):
            return self.add_constant(jnp.reshape(value, (1, *shape)))
        if value.stored_shape == tuple(shape):
            return value.name
        return self.add_node("Reshape", value.name, self.add_int64_constant((0, *shape)))

    def broadcast_to_batch(self, value: Operand, shape: Sequence[int]) -> str:
        """Returns the result of `reshape_value`, with a constant repeated along the batch axis."""
        name = self.reshape_value(value, shape)
        if isinstance(value, GraphValue):
            return name
        batch_size = self.add_node("Shape", self._first_input, end=1)
        full_shape = (
            self.add_node("Concat", batch_size, self.add_int64_constant(shape), axis=0)
            if shape
            else batch_size
        )
        return self.add_node("Expand", name, full_shape)

    @overload
    def transpose_value(self, value: GraphValue, permutation: Sequence[int]) -> GraphValue: ...
    @overload
    def transpose_value(self, value: Array, permutation: Sequence[int]) -> Array: ...
    def transpose_value(self, value: Operand, permutation: Sequence[int]) -> Operand:
        if not isinstance(value, GraphValue):
            return jnp.transpose(value, permutation)
        shape = tuple(value.shape[axis] for axis in permutation)
        nontrivial_axes = [axis for axis in permutation if value.shape[axis] != 1]
        if nontrivial_axes == sorted(nontrivial_axes):
            return value._replace(shape=shape)
        stored_permutation = [0] + [
            1 + sorted(nontrivial_axes).index(axis) for axis in nontrivial_axes
        ]
        name = self.add_node(
            "Transpose",
            self.reshape_value(value, squeeze_shape(value.shape)),
            perm=stored_permutation,
        )
        return GraphValue(name, squeeze_shape(shape), shape, value.dtype)

    def flatten_value(self, value: Operand) -> str:
        return self.broadcast_to_batch(value, (math.prod(value.shape),))
