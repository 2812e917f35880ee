"""Replaces corrupt entries of JAX's persistent compilation cache when they are read.

JAX neither writes entries atomically nor overwrites them, so a killed process or a full disk leaves
an entry that fails permanently. JAX has no public hook, so two of its internal functions are
wrapped.
"""

import functools
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache


@functools.cache
def enable_cache_repair() -> None:
    cache: Any = compilation_cache
    if not (read_entry := getattr(cache, "get_executable_and_time", None)):
        return

    def read_or_remove_entry(
        cache_key: str, *args: object, **kwargs: object
    ) -> tuple[object, int | None]:
        try:
            return read_entry(cache_key, *args, **kwargs)
        except Exception as error:
            try:
                Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
            except OSError:
                raise error from None
            # Report a cache miss, so that JAX compiles the program and rewrites the entry.
            return None, None

    cache.get_executable_and_time = read_or_remove_entry
    if zstd := getattr(cache, "zstd", None):
        # Without a checksum, a corrupt byte can decompress to incorrect machine code.
        options = {zstd.CompressionParameter.checksum_flag: 1}
        cache.compress_executable = functools.partial(zstd.compress, options=options)
