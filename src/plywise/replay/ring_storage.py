"""The storage of every replay buffer: interleaved rings that overwrite their oldest rows."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from plywise.core.sharding import scatter_rows


class RingStorage[Rows](NamedTuple):
    """Preallocated rows in rings of equal capacity. With scalar counters, there is a single ring.

    Row `i` of ring `r` is in slot `i * ring_count + r`, so the filled slots come first. The age of
    a row is the number of newer rows in its ring.
    """

    rows: Rows
    """A pytree of arrays whose first axis is the slot."""
    head: Int[Array, "*rings"]
    """The index of the next row to write."""
    size: Int[Array, "*rings"]
    reserved_count: Int[Array, ""] | None = None
    """The number of leading slots that are never overwritten. The rings start after them."""

    @property
    def slot_count(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    @property
    def _first_row(self) -> Array | int:
        return 0 if self.reserved_count is None else -(-self.reserved_count // self.head.size)

    @property
    def ring_capacity(self) -> Array | int:
        return self.slot_count // self.head.size - self._first_row

    @property
    def filled_slot_count(self) -> int:
        """The number of leading slots that contain every stored row. It cannot be traced."""
        return int(self._first_row + self.size.max()) * self.head.size

    def get_reserved_ring(self) -> Self:
        """Returns a view of the reserved slots as a single ring, which has not wrapped around."""
        assert self.reserved_count is not None
        return type(self)(self.rows, self.reserved_count[None], self.reserved_count[None])

    def to_slots(self, ring_index: Array, row_index: Array) -> Array:
        return (self._first_row + row_index) * self.head.size + ring_index

    def get_slots(self, ring_index: Array, age: Array) -> Array:
        """Returns the slot of the row with `age` in ring `ring_index`. The arguments broadcast."""
        return self.to_slots(ring_index, (self.head[ring_index] - 1 - age) % self.ring_capacity)

    def locate_slots(self, slots: Array) -> tuple[Array, Array]:
        """Inverts `get_slots`: returns the ring index and the age of the rows in `slots`."""
        row_index, ring_index = jnp.divmod(slots, self.head.size)
        row_index -= self._first_row
        return ring_index, (self.head[ring_index] - 1 - row_index) % self.ring_capacity

    def append_rows(
        self, rows: Rows, write_mask: Bool[Array, "time rings"] | None = None
    ) -> tuple[Self, Array]:
        """Returns the storage with `rows` appended, and their slots.

        With `write_mask`, `rows` is [time, rings, ...] and must fit in the rings. A masked row is
        skipped, and its slot is `slot_count`. Without it, `rows` is [time, ...] for a single ring.
        """
        capacity, ring_count = self.ring_capacity, self.head.size
        if write_mask is None:
            rows = jax.tree.map(lambda x: x[-capacity:], rows)
            row_count: Array | int = len(jax.tree.leaves(rows)[0])
            slots = (self.head + jnp.arange(row_count)) % capacity
        else:
            row_count = write_mask.sum(0, dtype=jnp.int32)
            row_index = (self.head[None] + jnp.cumsum(write_mask, 0) - 1) % capacity
            slots = self.to_slots(jnp.arange(ring_count)[None], row_index)
            slots = jnp.where(write_mask, slots, self.slot_count)

        def write_leaf(storage_leaf: Array, values: Array) -> Array:
            return scatter_rows(storage_leaf, slots, values)

        head, size = (
            (self.head + row_count) % capacity,
            jnp.minimum(self.size + row_count, capacity),
        )
        rows = jax.tree.map(write_leaf, self.rows, rows)
        return self._replace(rows=rows, head=head, size=size), slots
