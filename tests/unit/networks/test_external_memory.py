"""Content-based reads and least-used writes of the external memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plywise.networks.external_memory import ExternalMemory


@pytest.mark.slow
def test_memory_fills_empty_rows_reads_by_content_and_overwrites_the_least_used():
    memory, write_mask = ExternalMemory(jnp.zeros((1, 2, 2)), jnp.zeros((1, 2))), jnp.ones(1, bool)
    query = jnp.float32([[[5, 0, 20]]])
    assert not memory.read_rows(query)[0].any()
    memory = memory.write_row(jnp.float32([[0, 3]]), write_mask)
    assert memory.read_rows(query)[0].tolist() == [[0, 3]]
    memory = memory.write_row(jnp.float32([[2, 0]]), write_mask)
    assert memory.usage.tolist() == [[0.5, 1]]
    np.testing.assert_allclose(memory.read_rows(query)[0], [[2, 0]], atol=1e-6)
    # A key strength of 1 + log 2, with cosine similarities of 1 and 0.
    _, attention = memory.read_rows(jnp.float32([[[0, 1, 0]]]))
    assert attention[0, 0, 0] == pytest.approx(2 * np.e / (2 * np.e + 1))
    memory = memory.add_usage(attention).write_row(jnp.float32([[7, 7]]), write_mask)
    assert memory.contents[0].T.tolist() == [[0, 3], [7, 7]]


def test_full_memory_with_uniform_reads_keeps_the_newest_rows():
    def step(memory, value):
        _, attention = memory.read_rows(jnp.zeros((1, 4, 2)))
        return memory.add_usage(attention).write_row(value.reshape(1, 1), jnp.ones(1, bool)), None

    memory, _ = jax.lax.scan(
        step, ExternalMemory(jnp.zeros((1, 1, 16)), jnp.zeros((1, 16))), jnp.arange(200.0)
    )
    assert set(range(192, 200)) < set(memory.contents.ravel().tolist())
