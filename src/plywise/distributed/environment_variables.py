"""Detects a missing environment variable, which could silently change a worker's task.

Variables can hold secrets, so only the values of those in `cluster_variables` are sent. A worker
receives the names of the others, and fails if user code reads one that only the learner has.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

from plywise.core.errors import UsageError
from plywise.storage.source_index import is_user_file

EnvironmentVariables = dict[str, str | None]


def collect_variables(cluster_variables: Sequence[str]) -> EnvironmentVariables:
    """Returns this process's variables, with None as the value of all but `cluster_variables`."""
    for name in cluster_variables:
        if name not in os.environ:
            raise UsageError(f"cluster_variables lists {name}, which is not set")
    return {
        name: value if name in cluster_variables else None for name, value in os.environ.items()
    }


def install_variables(variables: EnvironmentVariables) -> None:
    """Sets the values in `variables`, and makes user code fail if it reads a learner-only name."""
    os.environ.update({name: value for name, value in variables.items() if value is not None})

    class CheckedEnviron(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            try:
                return super().__getitem__(name)
            except KeyError:
                if name in variables and is_user_file(_get_caller_filename()):
                    raise UsageError(
                        f"your code reads the environment variable {name}, which is set only for "
                        "the learner; list it in cluster_variables, or set it for `ray start`"
                    ) from None
                raise

    os.environ.__class__ = CheckedEnviron


def _get_caller_filename() -> str:
    """Returns the file whose code read the variable, whether by `in`, `get` or `getenv`."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame.f_code.co_filename
