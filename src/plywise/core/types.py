"""Type aliases for JSON documents, option values and arrays."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxtyping import Array
    from numpy.typing import NDArray

# The containers are read-only and thus covariant, so that a `list[int]` is a `JsonValue`.
type JsonValue = bool | int | float | str | Sequence[JsonValue] | Mapping[str, JsonValue] | None
type JsonObject = dict[str, JsonValue]
# Option values by name. Before validation, and in `env_kwargs`, a value can be of any type.
type OptionValues = Mapping[str, object]
# An alias is evaluated lazily, so that `plywise --help` and workers need not import NumPy or JAX.
type NumpyOrJaxArray = NDArray | Array
