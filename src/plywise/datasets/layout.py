"""Converts logged rows to the NPZ layout, in which every row is a complete transition."""

import dataclasses
import logging

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError, make_unknown_name_error
from plywise.datasets.columns import DatasetColumns
from plywise.datasets.continuity import check_continuity, find_step_gaps
from plywise.datasets.episode_ends import EpisodeEnds, find_episode_ends, get_following
from plywise.datasets.options import DatasetOptions
from plywise.datasets.row_order import sort_rows
from plywise.datasets.source_arrays import SourceArrays, get_root_name

STATE_ROOTS = "observations", "action_masks"
"""The arrays that have a counterpart named `next_...`."""
LOG_NAMES = "dones", "episodes", "steps"
"""The arrays that the conversion replaces by `terminations`, `truncations` and `starts`."""
KNOWN_ROOTS = (
    *STATE_ROOTS,
    *(f"next_{root}" for root in STATE_ROOTS),
    *("actions", "rewards", "terminations", "truncations", "starts", *LOG_NAMES),
)

logger = logging.getLogger("plywise")


def convert_to_npz_layout(source: SourceArrays, options: DatasetOptions) -> SourceArrays:
    """Returns `source` in order, with next observations and both end flags."""
    for name in source.arrays:
        if get_root_name(name) not in KNOWN_ROOTS:
            raise make_unknown_name_error(f"array in {source.name}:", name, KNOWN_ROOTS)
    for root in ("observations", "actions", "rewards"):
        if not source.has_root(root):
            DatasetColumns(source).read_array(root)
    has_next_observations = source.has_root("next_observations")
    if (
        has_next_observations
        and "terminations" in source.arrays
        and not source.arrays.keys() & LOG_NAMES
    ):
        return source
    source = sort_rows(source)
    row_count = len(DatasetColumns(source).read_array("rewards"))
    has_action = np.ones(row_count, bool) if has_next_observations else _find_action_rows(source)
    ends = find_episode_ends(source, has_action, options.episode_end)
    arrays = {name: x for name, x in source.arrays.items() if name not in LOG_NAMES}
    arrays |= {"terminations": ends.terminated, "truncations": ends.is_last_step}
    if "starts" not in arrays and ("episodes" in source.arrays or not has_next_observations):
        arrays["starts"] = np.append(True, ends.is_last_row[:-1])
    transitions = dataclasses.replace(source, arrays=arrays)
    if has_next_observations:
        return transitions
    has_successor = _find_successors(source, ends, has_action)
    if not options.assume_consecutive:
        check_continuity(source, has_successor)
    return _add_next_observations(
        transitions, has_successor, has_action & (has_successor | ends.terminated)
    )


def _find_action_rows(source: SourceArrays) -> NDArray[np.bool_]:
    """Returns which rows have an action or a reward. The others have only an observation."""
    columns, empty_masks = DatasetColumns(source), []
    for name in source.arrays:
        if get_root_name(name) in ("actions", "rewards"):
            array = columns.read_array(name)
            empty_masks.append(np.isnan(array).reshape(len(array), -1).all(1))
        elif get_root_name(name) == "observations":
            # Validated before it also becomes the previous row's next observation.
            columns.read_column(name)
    return ~np.all(empty_masks, axis=0)


def _find_successors(
    source: SourceArrays, ends: EpisodeEnds, has_action: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Returns which rows are followed by their next observation."""
    is_gap = find_step_gaps(source, ends.is_last_row) | (~has_action & ~ends.is_last_row)
    if is_gap.any():
        logger.warning(
            "%s has %s gaps, where steps are skipped or a row has no action and reward; the first "
            "follows %s. Each is treated as a truncation",
            *(source.name, f"{is_gap.sum():,}", source.describe_row(is_gap.argmax())),
        )
    return ~(is_gap | ends.is_last_row)


def _add_next_observations(
    source: SourceArrays, has_successor: NDArray[np.bool_], keep_mask: NDArray[np.bool_]
) -> SourceArrays:
    """Returns the rows in `keep_mask`. One without a successor gets its own observation again."""
    if not len(indices := np.flatnonzero(keep_mask)):
        raise UsageError(
            f"{source.name} contains no transition: it has no next observations, and no episode "
            "has a second row or a termination"
        )
    columns, next_indices = DatasetColumns(source), indices + has_successor[indices]
    arrays, column_names = {}, dict(source.column_names)
    for name in source.arrays:
        array = columns.read_array(name)
        arrays[name] = array[indices]
        if get_root_name(name) in STATE_ROOTS and f"next_{name}" not in source.arrays:
            arrays[f"next_{name}"] = array[next_indices]
            if name in column_names:
                column_names[f"next_{name}"] = column_names[name]
    arrays["truncations"] |= ~get_following(keep_mask)[indices]
    return dataclasses.replace(source.select_rows(indices, arrays), column_names=column_names)
