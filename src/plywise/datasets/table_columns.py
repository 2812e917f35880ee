"""Assigns the columns of a table to the arrays of the NPZ layout, by options or by their names."""

import difflib
import fnmatch
import logging
import re
from collections.abc import Sequence

from plywise.core.errors import OptionError, UsageError
from plywise.datasets.options import COLUMN_OPTIONS, DatasetOptions

VECTOR_PREFIXES = {
    "next_action_masks": "next_action_masks?",
    "action_masks": "action_masks?",
    "next_observations": "next_(?:observations?|obs|states?)",
    "observations": "observations?|obs|states?",
    "actions": "actions?|act",
}
"""Regular expressions. An optional key and an optional index follow, as in `obs_position_0`."""
SCALAR_NAMES = {
    "rewards": ("reward", "rewards"),
    "terminations": ("terminated", "termination", "terminations", "terminal", "terminals"),
    "truncations": ("truncated", "truncation", "truncations", "timeout", "timeouts"),
    "dones": ("done", "dones"),
    "starts": ("starts", "is_first"),
    "episodes": ("episode", "episodes", "episode_id", "episode_index"),
    "steps": ("step", "steps", "step_index", "timestep", "time_step", "time", "timestamp"),
}
"""In order of precedence."""
_SUFFIX_PATTERN = (
    r"(?:[_./\[]?(?P<index>\d+)\]?|[_./](?P<key>.+?)(?:[_.\[](?P<key_index>\d+)\]?)?)?"
)
_ROW_INDEX_PATTERN = r"column0+|unnamed:_0|__index_level_0__"
"""The names of the row index that pandas writes."""

logger = logging.getLogger("plywise")


def normalise_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def assign_columns(
    header: Sequence[str], options: DatasetOptions, source_name: str, header_hint: str = ""
) -> dict[str, list[str]]:
    """Returns the columns of each array. It does not depend on the order or case of `header`.

    `header_hint` is appended to the error about a missing column.
    """
    columns: dict[str, str] = {}
    for column in header:
        if (other := columns.setdefault(normalise_column_name(column), column)) != column:
            raise UsageError(f"{source_name} has both columns {other!r} and {column!r}; rename one")
    assignment = {
        root: _select_columns(option_name, value, columns, source_name, header_hint)
        for root, option_name in COLUMN_OPTIONS.items()
        if (value := getattr(options, option_name)) is not None
    }
    if "observations" in assignment and "next_observations" not in assignment:
        assignment["next_observations"] = _find_next_columns(
            assignment["observations"], columns, source_name
        )
    selected_columns = {column for names in assignment.values() for column in names}
    unused_columns = {name: x for name, x in columns.items() if x not in selected_columns}
    for root, names in SCALAR_NAMES.items():
        assignment.setdefault(root, [unused_columns[x] for x in names if x in unused_columns][:1])
    for root, prefix in VECTOR_PREFIXES.items():
        pattern = re.compile(f"(?:{prefix}){_SUFFIX_PATTERN}")
        matches = {
            unused_columns.pop(name): match
            for name in list(unused_columns)
            if (match := pattern.fullmatch(name))
        }
        if root not in assignment:
            assignment |= _group_vector_columns(root, matches, source_name)
    assignment = {name: names for name, names in assignment.items() if names}
    for root in ("observations", "actions", "rewards"):
        if not any(name.partition("/")[0] == root for name in assignment):
            raise OptionError(
                COLUMN_OPTIONS[root],
                f"{source_name} has no column of {root} among {list(header)!r:.300}; set "
                f"{COLUMN_OPTIONS[root]}{header_hint}",
            )
    used_columns = {column for names in assignment.values() for column in names}
    if ignored_columns := [
        column
        for name, column in columns.items()
        if column not in used_columns and not re.fullmatch(_ROW_INDEX_PATTERN, name)
    ]:
        logger.warning(
            "in %s, these columns are not used: %s", source_name, ", ".join(ignored_columns)
        )
    return dict(sorted(assignment.items()))


def _select_columns(
    option_name: str,
    patterns: str | Sequence[str],
    columns: dict[str, str],
    source_name: str,
    header_hint: str,
) -> list[str]:
    """Returns the columns that an option names. A pattern's matches are sorted: x2 before x10."""

    def get_sort_key(name: str) -> list[str | int]:
        return [int(x) if index % 2 else x for index, x in enumerate(re.split(r"(\d+)", name))]

    names = []
    is_scalar = isinstance(patterns, str)
    for pattern in filter(None, [patterns] if isinstance(patterns, str) else patterns):
        name = normalise_column_name(pattern)
        matches = [name] if name in columns else [] if is_scalar else fnmatch.filter(columns, name)
        if not matches:
            close_names = difflib.get_close_matches(name, columns, n=1)
            suggestion = (
                f"; did you mean {columns[close_names[0]]!r}?" if close_names else header_hint
            )
            raise OptionError(
                option_name,
                f"{option_name} names {pattern!r}, but {source_name} has the columns "
                f"{list(columns.values())!r:.300}{suggestion}",
            )
        names += sorted(matches, key=get_sort_key)
    return [columns[name] for name in dict.fromkeys(names)]


def _find_next_columns(
    observation_columns: Sequence[str], columns: dict[str, str], source_name: str
) -> list[str]:
    """Returns the column `next_NAME` or `NAME_next` of every observation column, or none."""
    names = map(normalise_column_name, observation_columns)
    matches = [columns.get(f"next_{name}") or columns.get(f"{name}_next") for name in names]
    if any(matches) and not all(matches):
        raise OptionError(
            "next_observation_columns",
            f"{source_name} has the next value of some observation columns, but not of "
            f"{observation_columns[matches.index(None)]!r}; set next_observation_columns",
        )
    return list(filter(None, matches))


def _group_vector_columns(
    root: str, matches: dict[str, re.Match[str]], source_name: str
) -> dict[str, list[str]]:
    """Returns the array `root` from numbered columns, or one array `root/KEY` for each key."""
    groups: dict[str, list[tuple[int, str]]] = {}
    for column, match in matches.items():
        name = f"{root}/{match['key']}" if match["key"] else root
        groups.setdefault(name, []).append(
            (int(match["index"] or match["key_index"] or -1), column)
        )
    for group in groups.values():
        group.sort()
        indices = [index for index, _ in group]
        is_consecutive = indices in ([-1], [*range(len(group))], [*range(1, len(group) + 1)])
        if not is_consecutive or (root in groups and len(groups) > 1):
            raise UsageError(
                f"the columns {list(matches)!r:.300} in {source_name} do not form the {root}: they "
                "must be numbered consecutively from 0 or 1, or all have names after the prefix; "
                "rename them" + f", or set {COLUMN_OPTIONS.get(root)}" * (root in COLUMN_OPTIONS)
            )
    return {name: [column for _, column in group] for name, group in groups.items()}
