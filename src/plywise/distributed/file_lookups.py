"""Detects files that a worker's environment accesses, and that only the learner's host has.

A worker records each failed lookup and each directory listing of the user's code as a glob pattern.
The learner repeats it on its own disk, so no file name is sent unless the code requested it.
"""

import builtins
import functools
import glob
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from plywise.core.errors import UsageError
from plywise.storage.source_index import is_user_file

Lookups = dict[str, set[str]]
"""The worker's matches for each pattern, all as absolute paths on the learner's machine."""

INTERNAL_MODULES = ("glob", "importlib", "inspect", "linecache", "pkgutil", "tempfile")
"""Modules whose file lookups are internal, and are therefore not recorded."""
SYSTEM_DIRECTORIES = ("/dev/", "/proc/", "/run/", "/sys/")

_list_matches = functools.partial(glob.iglob, recursive=True)


class LookupRecorder:
    def __init__(self, root: Path, directory: Path):
        """`root` mirrors the learner's `/`, and `directory` is the learner's working directory."""
        self._root, self._directory = str(root.resolve()), f"{directory}/"
        self._recorded: set[str] = set()
        self._pending: set[str] = set()
        self._is_busy = False

    def install_hooks(self) -> None:
        """Wraps Python's file functions in this process. An audit hook would omit `stat`."""
        builtins.open = io.open = self._wrap_lookup(io.open)
        supported_function_sets = [
            x for name, x in vars(os).items() if name.startswith("supports_")
        ]
        for name in ("access", "lstat", "open", "stat", "listdir", "scandir"):
            original_function = getattr(os, name)
            wrap_function = self._wrap_listing if name.endswith("dir") else self._wrap_lookup
            setattr(os, name, wrapper := wrap_function(original_function))
            for functions in supported_function_sets:
                if isinstance(functions, set) and original_function in functions:
                    functions.add(wrapper)
        iglob, path_glob = glob.iglob, Path.glob

        def record_iglob(
            pathname: str, *, root_dir: str | os.PathLike[str] | None = None, **keywords: Any
        ) -> Iterator[str]:
            self._record_lookup(root_dir or ".", pathname)
            return iglob(pathname, root_dir=root_dir, **keywords)

        def record_path_glob(path: Path, pattern: str, **keywords: bool) -> Iterator[Path]:
            self._record_lookup(path, pattern)
            return path_glob(path, pattern, **keywords)

        glob.iglob, Path.glob = record_iglob, record_path_glob  # type: ignore[assignment]

    def _wrap_lookup(self, function: Callable[..., object]) -> Callable[..., Any]:
        @functools.wraps(function)
        def look_up_file(*arguments: object, **keywords: object) -> object:
            result: object = False
            try:
                result = function(*arguments, **keywords)
            finally:
                # `os.access` returns False, and the others raise.
                if result is False and keywords.get("dir_fd") is None:
                    paths = *arguments[:1], keywords.get("file", keywords.get("path"))
                    self._record_lookup(paths[0])
            return result

        return look_up_file

    def _wrap_listing(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def list_directory(path: object = None) -> object:
            self._record_lookup("." if path is None else path, "*")
            return function(path)

        return list_directory

    def _record_lookup(self, path: object, pattern: str = "") -> None:
        if self._is_busy or not isinstance(path, str | bytes | os.PathLike):
            return
        self._is_busy = True
        try:
            base_path = Path(glob.escape(str(Path(os.fsdecode(path)).absolute())))
            full_pattern = os.path.normpath(base_path / os.fsdecode(pattern))
            if full_pattern not in self._recorded and self._is_user_lookup(full_pattern, pattern):
                self._recorded.add(full_pattern)
                self._pending.add(full_pattern)
        finally:
            self._is_busy = False

    def _is_user_lookup(self, full_pattern: str, pattern: str) -> bool:
        """Returns whether user code made the lookup, directly or via a library on a user path."""
        frame: FrameType | None = sys._getframe()
        is_library_call = False
        while frame and not is_user_file(frame.f_code.co_filename):
            module = str(frame.f_globals.get("__name__"))
            package = module.partition(".")[0]
            is_glob_call = module == "glob" and frame.f_code.co_name == "glob" and pattern
            if package in INTERNAL_MODULES and not is_glob_call:
                return False
            is_library_call |= module != __name__ and package not in sys.stdlib_module_names
            frame = frame.f_back
        if frame is None or full_pattern.startswith(SYSTEM_DIRECTORIES):
            return False
        if not is_library_call or full_pattern.startswith(self._root):
            return True
        is_hidden = "/." in full_pattern[len(self._directory) - 1 :]
        return (
            self._directory != "//" and full_pattern.startswith(self._directory) and not is_hidden
        )

    def get_lookups(self, *, should_clear: bool) -> Lookups:
        """Returns the pending patterns and their current matches, including newly created files."""
        patterns = sorted(self._pending)
        if should_clear:
            self._pending.clear()
        return {
            x.removeprefix(self._root): {y.removeprefix(self._root) for y in _list_matches(x)}
            for x in patterns
        }


def require_files_sent(lookups: Lookups) -> None:
    """On the learner: raises `UsageError` if a lookup finds a file that the worker lacks."""
    for pattern, worker_matches in lookups.items():
        for match in _list_matches(pattern):
            path = Path(match)
            if match in worker_matches or "__pycache__" in path.parts:
                continue
            if path.is_file() or any(x.is_file() for x in path.rglob("*")):
                raise UsageError(
                    f"your code looks for {match}, which exists only for the learner; list it in "
                    "cluster_files and open it by a relative path, or put it on every machine"
                )
