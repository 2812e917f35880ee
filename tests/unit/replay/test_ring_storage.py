"""Appending to one ring or to several, and addressing rows by age."""

import jax.numpy as jnp

from plywise.replay.ring_storage import RingStorage


def test_single_ring_overwrites_its_oldest_rows():
    storage = RingStorage(jnp.zeros(3), jnp.int32(0), jnp.int32(0)).append_rows(
        jnp.float32([1, 2])
    )[0]
    storage, slots = storage.append_rows(jnp.float32([3, 4]))
    assert (storage.rows.tolist(), slots.tolist()) == ([4, 2, 3], [2, 0])
    assert (storage.head, storage.size) == (1, 3)


def test_single_ring_keeps_the_end_of_a_batch_that_exceeds_its_capacity():
    storage = RingStorage(jnp.zeros(3), jnp.int32(0), jnp.int32(0)).append_rows(jnp.arange(5.0))[0]
    assert (storage.rows.tolist(), storage.head, storage.size) == ([2, 3, 4], 0, 3)


def test_masked_append_advances_each_ring_separately():
    zero_counts = jnp.zeros(2, jnp.int32)
    storage, slots = RingStorage({"value": jnp.zeros(6)}, zero_counts, zero_counts).append_rows(
        {"value": jnp.float32([[1, 2], [3, 4]])}, jnp.array([[True, False], [True, True]])
    )
    assert slots.tolist() == [[0, storage.slot_count], [2, 1]]
    assert storage.size.tolist() == [2, 1]
    slots = storage.get_slots(ring_index=jnp.array([0, 0, 1]), age=jnp.array([0, 1, 0]))
    assert storage.rows["value"][slots].tolist() == [3, 1, 4]
