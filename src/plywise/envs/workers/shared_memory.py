"""Allocates NumPy arrays in memory that several processes map.

The memory is a file without a name, which workers inherit as a descriptor. The kernel frees it when
the last process exits, however that happens, and the size of /dev/shm does not limit it.
"""

import ctypes
import math
import mmap
import os
import tempfile
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

CACHE_LINE_BYTES = 64
MFD_CLOEXEC = 1

_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
"""None on macOS. Portable builds of Python, such as uv's, may lack `os.memfd_create` on Linux."""


class ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    """In bytes, from the start of the array's region."""


class SharedRegion(NamedTuple):
    """The location of some arrays in a shared file. `offset` and `size` are in bytes."""

    offset: int
    size: int
    layouts: dict[str, ArrayLayout]

    def map_arrays(self, file_descriptor: int) -> dict[str, NDArray]:
        """Returns the arrays by name. The region is unmapped once all are garbage-collected."""
        memory = mmap.mmap(file_descriptor, self.size, offset=self.offset, trackfd=False)
        return {
            name: np.ndarray(shape, dtype, memory, offset)
            for name, (shape, dtype, offset) in self.layouts.items()
        }


def open_anonymous_file() -> BinaryIO:
    """Returns an empty file in memory or, without `memfd_create`, an unlinked temporary file."""
    # A sandbox may forbid the system call, which then returns -1.
    if _memfd_create and (descriptor := _memfd_create(b"plywise-workers", MFD_CLOEXEC)) >= 0:
        return os.fdopen(descriptor, "r+b")
    return tempfile.TemporaryFile()


def allocate_region(file: BinaryIO, arrays: Mapping[str, NDArray]) -> SharedRegion:
    """Appends zero-filled space to `file`, for arrays with the shapes and dtypes of `arrays`."""
    layouts, size = {}, 0
    for name, array in arrays.items():
        layouts[name] = ArrayLayout(array.shape, array.dtype, size)
        size += _round_up_size(array.nbytes, CACHE_LINE_BYTES)
    region = SharedRegion(
        file.seek(0, os.SEEK_END), _round_up_size(size, mmap.ALLOCATIONGRANULARITY), layouts
    )
    # Written now, because a lack of space for a sparse file would later cause SIGBUS.
    file.write(bytes(region.size))
    file.flush()
    return region


def _round_up_size(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
