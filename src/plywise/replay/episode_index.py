"""Finds the newest row of any stored row's episode, with two lookups."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from plywise.replay.windows import RecordStorage


class EpisodeIndex(NamedTuple):
    """Numbers the episodes of each ring modulo its capacity, and gives number `i` row `i`'s slot.

    Every episode has a row, so an entry is not reused while the ring still holds its episode.
    """

    entries: Int[Array, " slots"]
    """For each row, the index of its episode in `last_slots`."""
    last_slots: Int[Array, " slots"]
    """For each episode, the slot of its newest row."""
    current_numbers: Int[Array, " rings"]
    """The number of the episode in progress."""

    @classmethod
    def init(cls, slot_count: int, ring_count: int) -> Self:
        return cls(*(jnp.zeros(size, jnp.int32) for size in (slot_count, slot_count, ring_count)))

    def add_rows(
        self,
        storage: RecordStorage,
        slots: Int[Array, "time rings"],
        is_final: Bool[Array, "time rings"],
    ) -> Self:
        """Indexes the `slots` that `storage.append_rows` returned. A final row ends its episode."""
        is_written = slots < storage.slot_count
        is_final &= is_written
        final_counts = is_final.cumsum(0, dtype=jnp.int32)
        numbers = (self.current_numbers[None] + final_counts - is_final) % storage.ring_capacity
        ring_indices = jnp.arange(slots.shape[1])
        entries = storage.to_slots(ring_indices[None], numbers)
        is_last = is_final | (slots == storage.get_slots(ring_indices, jnp.int32(0))[None])
        last_entries = jnp.where(is_last, entries, storage.slot_count)
        return type(self)(
            self.entries.at[slots].set(entries, mode="drop", unique_indices=True),
            self.last_slots.at[last_entries].set(slots, mode="drop", unique_indices=True),
            (self.current_numbers + final_counts[-1]) % storage.ring_capacity,
        )

    def get_last_slots(self, slots: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return self.last_slots[self.entries[slots]]
