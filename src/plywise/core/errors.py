"""Exceptions that are reported to the user. Each defines the command's exit code."""

import contextlib
import difflib
import importlib.util
from collections.abc import Iterable, Iterator

_NAME_ALIASES = {"lr": "learning_rate", "gamma": "discount", "environment": "env"}
"""Option names from other libraries, for which fuzzy matching would suggest the wrong option."""


class PlywiseError(Exception):
    exit_code = 1


class UsageError(PlywiseError, ValueError):
    """An invalid option, file or environment."""

    exit_code = 2


class OptionError(UsageError):
    """An invalid name or value of the option `option_name`."""

    def __init__(self, option_name: str, message: str):
        super().__init__(option_name, message)
        self.option_name = option_name

    def __str__(self) -> str:
        return self.args[1]


class UnusedOptionError(OptionError):
    """An option that has no effect. Its `message` is the reason, as in "without a cluster"."""

    def __str__(self) -> str:
        return f"{self.option_name} has no effect {self.args[1]}; remove it"


@contextlib.contextmanager
def attribute_errors_to(option_name: str) -> Iterator[None]:
    """Reraises any `UsageError` as an `OptionError` of `option_name`, with the same message."""
    try:
        yield
    except UsageError as error:
        raise OptionError(option_name, str(error)) from error


class UnsupportedGameError(UsageError):
    """A game for which tree search would silently give incorrect results."""

    def __init__(self, algorithm: str, reason: str, game: str = "this game"):
        super().__init__(algorithm, reason, game)
        self.algorithm, self.reason, self.game = algorithm, reason, game

    def __str__(self) -> str:
        return (
            f"{self.algorithm} does not support {self.game}: it {self.reason}. Use a "
            "single-player task, or a two-player zero-sum game with alternating turns and perfect "
            "information, whose observation contains the full state"
        )


class GoalMethodError(UsageError):
    """A `compute_reward` or `compute_terminated` that fails, or contradicts a real transition."""


class RunError(PlywiseError, RuntimeError):
    """A failure after a run has started."""


class ReplayLostError(RunError):
    """The replay buffer's process died. The run can resume from its last checkpoint."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM interrupted a run, which saved a checkpoint first.

    It does not derive from `Exception`, so that a sweep that skips failed runs still stops.
    """

    exit_code = 75


def make_unknown_name_error(category: str, name: str, known_names: Iterable[str]) -> UsageError:
    """Returns the error for a `name` that is not in `known_names`, suggesting the closest match."""
    names_by_lowercase = {candidate.lower(): candidate for candidate in known_names}
    stripped_name = name.lower().lstrip("-")
    query = name.lower().replace(stripped_name, _NAME_ALIASES.get(stripped_name, stripped_name))
    matches = difflib.get_close_matches(query, names_by_lowercase, n=1, cutoff=0.6)
    if matches:
        suggestion = f"did you mean {names_by_lowercase[matches[0]]!r}?"
    elif len(names_by_lowercase) <= 12:
        suggestion = f"choose from {', '.join(names_by_lowercase.values())}"
    else:
        suggestion = (
            "see `plywise list` for valid names, and a command's --help, such as "
            "`plywise train ALGORITHM --help`, for its options"
        )
    message = f"unknown {category} {name!r}; {suggestion}"
    return OptionError(name, message) if category in ("option", "key") else UsageError(message)


def require_extra(subject_name: str, extra: str, *modules: str) -> None:
    """Raises `UsageError` naming the package `extra` unless all `modules` are installed."""
    if not all(map(importlib.util.find_spec, modules)):
        raise UsageError(
            f"{subject_name} requires the {extra} extra: pip install 'plywise[{extra}]'"
        )
