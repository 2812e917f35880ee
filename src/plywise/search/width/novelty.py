"""Atoms and novelty tables (Lipovetzky and Geffner, 2012)."""

import functools
import itertools
import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError

Width = int | Literal["full"]
VALUE_BITS = 40
MAX_TUPLES = 2**20
"""The maximum number of feature tuples per state."""
UNSEEN_DEPTH = np.iinfo(np.int32).max


class _KeyIndexer:
    """Assigns consecutive indices to distinct int64 keys."""

    def __init__(self) -> None:
        # A maximal sentinel key keeps every `searchsorted` result in bounds.
        self._keys, self._indices = np.array([np.iinfo(np.int64).max]), np.zeros(1, np.intp)

    def __len__(self) -> int:
        return len(self._keys) - 1

    def __call__(self, keys: NDArray[np.int64]) -> NDArray[np.intp]:
        sorted_indices = self._keys.searchsorted(keys)
        if np.count_nonzero(is_new := self._keys[sorted_indices] != keys):
            new_keys = np.unique(keys[is_new])
            insertion_indices = self._keys.searchsorted(new_keys)
            self._indices = np.insert(
                self._indices, insertion_indices, len(self) + np.arange(len(new_keys))
            )
            self._keys = np.insert(self._keys, insertion_indices, new_keys)
            sorted_indices = self._keys.searchsorted(keys)
        return self._indices[sorted_indices]


@functools.cache
def _enumerate_tuples(feature_count: int, width: int) -> NDArray[np.intp]:
    """Returns all combinations of `width` feature indices, with shape [width, tuples]."""
    if (tuple_count := math.comb(feature_count, width)) > MAX_TUPLES:
        raise UsageError(
            f"width {width} gives {tuple_count:,} tuples of {feature_count:,} features, but the "
            f"limit is {MAX_TUPLES:,}; use a smaller width, or fewer features"
        )
    return np.array(list(itertools.combinations(range(feature_count), width))).T.copy()


class AtomIndexer:
    """Assigns consecutive indices to atoms on first use, so that a novelty table can be an array.

    An atom is a tuple of `width` features together with their values.
    """

    def __init__(self, width: Width, feature_count: int):
        self._offsets = np.arange(feature_count, dtype=np.int64) << VALUE_BITS
        self._state_indices: dict[bytes, int] | None = None
        if width == "full" or width >= feature_count:
            self._state_indices, width = {}, 1
        self._tuples = _enumerate_tuples(feature_count, width) if width > 1 else None
        self._key_indexers = [_KeyIndexer() for _ in range(width)]
        self.atoms_per_state = (
            1 if self._state_indices is not None else math.comb(feature_count, width)
        )

    def __len__(self) -> int:
        return len(self._key_indexers[-1] if self._state_indices is None else self._state_indices)

    def __call__(self, features: NDArray) -> NDArray[np.intp]:
        if self._state_indices is not None:
            return np.array(
                [self._state_indices.setdefault(to_feature_key(features), len(self._state_indices))]
            )
        single_atoms = self._key_indexers[0](self._offsets + features)
        if self._tuples is None:
            return single_atoms
        # Each key packs a shorter tuple's index with one more atom, so keys never collide.
        atoms = single_atoms[self._tuples[0]]
        for indexer, feature_indices in zip(self._key_indexers[1:], self._tuples[1:], strict=True):
            atoms = indexer(atoms << 32 | single_atoms[feature_indices])
        return atoms


def to_feature_key(features: NDArray) -> bytes:
    return features.astype(np.int64).tobytes()


def validate_features(raw_features: object, expected_count: int | None, name: str) -> NDArray:
    """Returns a flat copy of `raw_features`, which must have `expected_count` entries if set."""
    try:
        features = np.array(raw_features).ravel()
    except ValueError as error:
        raise UsageError(f"{name} must be a flat sequence, got {raw_features!r:.200}") from error
    if features.dtype.kind not in "biu" or not len(features):
        raise UsageError(f"{name} must be integers or booleans, got {raw_features!r:.200}")
    if expected_count not in (None, len(features)):
        raise UsageError(
            f"the root has {expected_count} {name}, but a successor has {len(features)}"
        )
    if features.itemsize < 8:
        return features
    if np.abs(features).max() >> (VALUE_BITS - 1):
        raise UsageError(
            f"{name} must be below 2 ** {VALUE_BITS - 1} in magnitude, got {raw_features!r:.200}"
        )
    return features.astype(np.int64)


class NoveltyTable:
    """The minimum depth at which each atom has been seen."""

    def __init__(self, atom_indexer: AtomIndexer):
        self._atom_indexer, self._depths = atom_indexer, np.zeros(0, np.int32)

    def _get_depths(self, atoms: NDArray[np.intp]) -> NDArray[np.int32]:
        try:
            return self._depths[atoms]
        except IndexError:
            old_depths, self._depths = (
                self._depths,
                np.full(len(self._atom_indexer) * 5 // 4, UNSEEN_DEPTH, np.int32),
            )
            self._depths[: len(old_depths)] = old_depths
            return self._depths[atoms]

    def insert_atoms(self, atoms: NDArray[np.intp], depth: int) -> bool:
        """Records `atoms` at `depth`, and returns whether any has a new minimum depth."""
        depths = self._get_depths(atoms)
        # On small arrays `argmax` takes a fifth of the time of `max`.
        if depths[depths.argmax()] <= depth:
            return False
        self._depths[atoms] = np.minimum(depths, depth)
        return True

    def is_still_novel(self, atoms: NDArray[np.intp], depth: int) -> bool:
        """Returns whether any of the recorded `atoms` has a minimum depth >= `depth`."""
        depths = self._get_depths(atoms)
        return depths[depths.argmax()] >= depth
