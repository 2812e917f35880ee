"""Identifies the contents of a dataset, so that a resumed run can detect a change."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from plywise.core.timestep import Transition


def compute_dataset_fingerprint(transitions: Transition[NDArray]) -> str:
    """Returns a hash of the encoded `transitions`, which is independent of the file's format."""
    digest = hashlib.sha256()
    for array in transitions:
        if array is not None:
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
