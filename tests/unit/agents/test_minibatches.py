"""Minibatch shuffling of the on-policy algorithms."""

import jax
import numpy as np

from plywise.agents.on_policy.minibatches import sample_minibatch_indices

KEY = jax.random.key(0)


def test_each_epoch_is_a_new_permutation_and_no_sample_is_always_dropped():
    epochs = np.array(jax.jit(lambda: sample_minibatch_indices(KEY, 50, 30, 4))()).reshape(30, 48)
    assert all(len(set(epoch)) == 48 for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) > 28
    assert np.bincount(epochs.ravel(), minlength=50).min() > 24
