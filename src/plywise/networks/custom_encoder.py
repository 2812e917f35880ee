"""Wraps a user-supplied network as a module, for use in an observation encoder."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from plywise.core.errors import PlywiseError, UsageError
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.pytree import get_named_leaves
from plywise.networks.parameter_layout import declare_parameter

type NetworkFactory = Callable[[PRNGKeyArray, PyTree], PyTree]
"""Maps a key and an example observation to a callable pytree from observation to features."""


def _is_trainable(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _build_and_validate_network(
    make_network: NetworkFactory, example: PyTree
) -> tuple[PyTree, int]:
    """Returns an instance of the network, and its feature size."""
    try:
        network = make_network(wrap_key(DUMMY_KEY), example)
        features = jax.eval_shape(lambda observation: network(observation), example)
    except PlywiseError:
        raise
    except Exception as error:
        shapes = jax.tree.map(jnp.shape, example)
        raise UsageError(
            "network must be a function, and network(key, example) must return a module that "
            f"accepts one observation of shape {shapes}; "
            f"it raised {type(error).__name__}: {error}"
        ) from error
    if not any(map(_is_trainable, jax.tree.leaves(network))):
        raise UsageError(
            "the network has no trainable weights: they must be leaves of its pytree, as in an "
            "Equinox module or jax.tree_util.Partial(function, weights)"
        )
    if getattr(features, "ndim", None) != 1:
        raise UsageError(f"the network must return a 1-D feature vector, got {features}")
    return network, features.size


class CustomEncoder(eqx.Module):
    """The network that `make_network` builds for observations like `example`."""

    weights: OrderedDict[str, Array]
    """The network's trainable leaves, in order, keyed by their paths."""
    size: int = eqx.field(static=True)
    _assemble_network: Callable[[Iterator[Array]], PyTree] = eqx.field(static=True)

    def __init__(self, make_network: NetworkFactory, example: PyTree):
        network, self.size = _build_and_validate_network(make_network, example)

        def init_weights(key: PRNGKeyArray) -> Array:
            leaves = jax.tree.leaves(make_network(key, example))
            return jnp.concatenate([leaf.ravel() for leaf in leaves if _is_trainable(leaf)])

        leaves = [item for item in get_named_leaves(network).items() if _is_trainable(item[1])]
        # The initialiser of the first leaf returns the values of all of them.
        self.weights = OrderedDict(
            (name, declare_parameter(leaf.shape, initialiser=None if index else init_weights))
            for index, (name, leaf) in enumerate(leaves)
        )
        self._assemble_network = lambda weights: jax.tree.map(
            lambda leaf: next(weights).astype(leaf.dtype) if _is_trainable(leaf) else leaf, network
        )

    def __call__(self, observations: PyTree) -> Float[Array, "batch features"]:
        network = self._assemble_network(iter(self.weights.values()))
        return jax.vmap(lambda observation: network(observation))(observations).astype(jnp.float32)
