"""Bundles the user's modules and `cluster_files` for the Ray actors.

An actor mirrors the learner's directory layout under a temporary root, so imports and relative
paths still work. No other user file is uploaded.
"""

import contextlib
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from plywise.core.errors import UsageError
from plywise.distributed import environment_variables
from plywise.storage.source_index import PACKAGE_DIRECTORY, is_library_path

DIRECTORY_PREFIX = "plywise-worker-"
MAX_BUNDLE_BYTES = 256 * 2**20


def _compute_source_checksum() -> int:
    """Returns the CRC-32 of plywise's source, which can differ between installs of a version."""
    return zlib.crc32(
        b"".join(file.read_bytes() for file in sorted(PACKAGE_DIRECTORY.rglob("*.py")))
    )


def _find_user_modules() -> set[Path]:
    """Returns the files of imported user modules, except `__main__`, which is pickled by value."""
    modules = (module for name, module in list(sys.modules.items()) if not name.startswith("__"))
    file_names = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
    paths = (Path(name) for name in file_names if isinstance(name, str))
    return {path for path in paths if path.is_file() and not is_library_path(path)}


def _expand_cluster_files(cluster_files: Sequence[str]) -> set[Path]:
    files: set[Path] = set()
    for path in (Path(name).expanduser() for name in cluster_files):
        if not path.exists():
            raise UsageError(f"cluster_files lists {path}, which does not exist")
        files |= {file for file in (path, *path.rglob("*")) if file.is_file()}
    return files


def _to_absolute_path(path: str | Path) -> Path:
    # Symbolic links are not resolved, because they are part of the paths that the user's code
    # opens.
    return Path(os.path.normpath(Path(path).absolute()))


def rebase_path(path: str | Path, root: Path) -> Path:
    """Returns the absolute `path` as mirrored under `root`."""
    return root.joinpath(*Path(path).parts[1:])


@contextlib.contextmanager
def _create_locked_directory() -> Iterator[Path]:
    """Yields a locked temporary directory, after removing stale ones of killed processes."""
    for marker_path in Path(tempfile.gettempdir()).glob(f"{DIRECTORY_PREFIX}*/.taken"):
        with (
            contextlib.suppress(OSError),
            filelock.FileLock(marker_path.with_name(".lock"), timeout=0),
        ):
            shutil.rmtree(marker_path.parent)
    with (
        tempfile.TemporaryDirectory(prefix=DIRECTORY_PREFIX) as directory,
        filelock.FileLock(Path(directory, ".lock")),
    ):
        Path(directory, ".taken").touch()
        yield Path(directory)


class CodeBundle(NamedTuple):
    files: dict[Path, bytes]
    directory: Path
    import_paths: list[Path]
    variables: environment_variables.EnvironmentVariables
    source_checksum: int

    @classmethod
    def from_current_process(
        cls, cluster_files: Sequence[str], cluster_variables: Sequence[str]
    ) -> Self:
        paths = set(
            map(_to_absolute_path, _find_user_modules() | _expand_cluster_files(cluster_files))
        )
        if (total_bytes := sum(path.stat().st_size for path in paths)) > MAX_BUNDLE_BYTES:
            raise UsageError(
                f"your modules and cluster_files total {total_bytes / 2**20:,.0f} MiB, but the "
                f"limit is {MAX_BUNDLE_BYTES // 2**20} MiB; put large files on each machine "
                "instead"
            )
        package_roots = set()
        for name, module in list(sys.modules.items()):
            # An editable install is found by an import hook, not through `sys.path`.
            file = getattr(module, "__dict__", {}).get("__file__")
            if "." not in name and isinstance(file, str) and _to_absolute_path(file) in paths:
                package_roots.add(_to_absolute_path(file).parents[Path(file).stem == "__init__"])
        import_paths = [*map(_to_absolute_path, sys.path), *sorted(package_roots)]
        contents = {path: path.read_bytes() for path in paths}
        return cls(
            contents,
            Path.cwd(),
            import_paths,
            environment_variables.collect_variables(cluster_variables),
            _compute_source_checksum(),
        )

    @contextlib.contextmanager
    def unpack_files(self) -> Iterator[Path]:
        """Installs the bundle in this process, and yields the mirror of the learner's `/`."""
        if self.source_checksum != _compute_source_checksum():
            raise UsageError(
                "its plywise source differs from the learner's; install the same version on both "
                "machines"
            )
        environment_variables.install_variables(self.variables)
        with _create_locked_directory() as root:
            for path, content in self.files.items():
                rebase_path(path, root).parent.mkdir(parents=True, exist_ok=True)
                rebase_path(path, root).write_bytes(content)
            rebase_path(self.directory, root).mkdir(parents=True, exist_ok=True)
            mirrored_paths = [rebase_path(path, root) for path in self.import_paths]
            sys.path[:0] = [str(path) for path in mirrored_paths if path.exists()]
            with contextlib.chdir(rebase_path(self.directory, root)):
                yield root
