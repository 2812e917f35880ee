"""Statistical tests of the hash generator."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from plywise.core.hash_prng import convert_to_hash_key
from plywise.core.prng import DUMMY_KEY, wrap_key


@jax.jit
def sample_from_related_keys():
    key = convert_to_hash_key(jax.random.split(wrap_key(DUMMY_KEY))[0])
    folded_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(256))
    keys = jnp.concatenate([jax.random.split(key, 256), folded_keys])
    return jax.random.key_data(keys), jax.vmap(lambda key: jax.random.bits(key, (512,)))(keys)


def test_bits_are_uniform_and_independent_within_and_across_keys():
    key_data, bits = map(np.asarray, sample_from_related_keys())
    assert len(np.unique(key_data)) == key_data.size
    for shift in range(0, 32, 4):
        nibbles = bits >> shift & 15
        for pairs in (16 * nibbles[::2] + nibbles[1::2], 16 * nibbles[:, ::2] + nibbles[:, 1::2]):
            assert 1e-4 < stats.chisquare(np.bincount(pairs.ravel())).pvalue < 1 - 1e-4
    correlations = np.corrcoef(bits)[np.triu_indices(len(bits), 1)]
    assert np.abs(correlations).max() < 5.5 / np.sqrt(bits.shape[1])
