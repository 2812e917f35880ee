"""The part of a Dict observation that an actor reads, without the entries that only a critic reads.

The actor and the critic receive the same rows, so collection and replay need no special handling.
"""

from collections.abc import Collection
from types import ModuleType
from typing import TYPE_CHECKING

from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.observation_codec import ObservationCodec
from plywise.core.spaces import LeafSpace

if TYPE_CHECKING:
    from jaxtyping import Array


class ActorObservationCodec(ObservationCodec):
    """Has the rows of `full_codec`, but its `space` and `fields` omit `privileged_keys`.

    Encoding ignores any value under those keys, and writes a constant to their columns.
    """

    space: spaces.Dict

    def __init__(self, full_codec: ObservationCodec, privileged_keys: Collection[str]):
        full_space = full_codec.space
        assert isinstance(full_space, spaces.Dict)
        super().__init__(full_space)
        self._full_codec = full_codec
        placeholder = full_codec.decode_row(full_codec.placeholder_row)
        self._placeholders = {key: placeholder[key] for key in privileged_keys}
        self.space = spaces.Dict(
            [(key, space) for key, space in full_space.items() if key not in privileged_keys]
        )
        self.fields = [field for field in self.fields if field.leaf.path[0] not in privileged_keys]

    def _add_placeholders(self, value: object) -> dict[str, object]:
        return self._placeholders | {
            key: LeafSpace("observation", (key,), space).extract_value(value)
            for key, space in self.space.items()
        }

    def encode_observation(self, value: object) -> NDArray:
        return self._full_codec.encode_observation(self._add_placeholders(value))

    def encode_traced(
        self, array_module: ModuleType, value: object, *, as_floats: bool = False
    ) -> "Array":
        full_value = self._add_placeholders(value)
        return self._full_codec.encode_traced(array_module, full_value, as_floats=as_floats)
