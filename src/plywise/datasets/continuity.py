"""Checks that consecutive rows are consecutive steps, where no next observations confirm it."""

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import OptionError
from plywise.datasets.columns import DatasetColumns, split_rows
from plywise.datasets.source_arrays import SourceArrays, get_root_name

GAP_FACTOR = 1.5
"""A step interval above this multiple of the median is a gap."""
JUMP_FACTOR = 5
"""A jump is this many times larger than the changes before and after it."""
MIN_JUMP_CHANGE, MIN_UNRELATED_CHANGE = 0.5, 0.8
"""Changes are in units of the root mean square distance between two random rows."""
MIN_PAIR_COUNT, MAX_FEATURE_COUNT = 30, 1024
TIME_LIMIT_NAMES = "truncations", "dones", "starts", "episodes"
"""The arrays that can mark an episode's end at a time limit."""


def find_step_gaps(source: SourceArrays, is_last_row: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Returns the rows after which `steps` skips. Raises `UsageError` if it does not increase."""
    if "steps" not in source.arrays or is_last_row.all():
        return np.zeros_like(is_last_row)
    columns = DatasetColumns(source)
    steps = columns.read_array("steps")
    intervals = np.diff(steps, append=np.inf)
    if (is_reversal := (intervals <= 0) & ~is_last_row).any():
        index = is_reversal.argmax()
        raise columns.make_error(
            "steps",
            f"goes from {steps[index]:.15g} to {steps[index + 1]:.15g} in "
            f"{source.describe_row(index + 1)}, although the row before does not end an episode: "
            "the rows are out of order, or the end is unmarked; add each row's episode ID "
            "(episodes, or episode_column in a table)",
        )
    return (intervals > GAP_FACTOR * np.median(intervals[~is_last_row])) & ~is_last_row


def check_continuity(source: SourceArrays, has_successor: NDArray[np.bool_]) -> None:
    """Raises `OptionError` if a row in `has_successor` may not precede its next observation."""
    if not has_successor.any() or _has_episode_steps(source):
        return
    cause = _describe_discontinuity(source, has_successor)
    end_names = source.arrays.keys() & {"terminations", *TIME_LIMIT_NAMES}
    if not cause and end_names == {"terminations"}:
        cause = "it has no truncations or episode IDs, so episodes may end at unmarked time limits"
    if cause:
        raise OptionError(
            "assume_consecutive",
            f"{source.name} has no next observations, and {cause}. Add next observations, or "
            "episode IDs and step numbers (episode_column and step_column in a table); or set "
            "assume_consecutive if the rows are in order and every episode end is marked",
        )


def _has_episode_steps(source: SourceArrays) -> bool:
    """Returns whether `steps` identifies each row's successor, as it does within known episodes."""
    if "steps" not in source.arrays:
        return False
    # If the steps restart in each episode, `find_step_gaps` rejects an unmarked end.
    steps = DatasetColumns(source).read_array("steps")
    return "episodes" in source.arrays or bool((np.diff(steps) <= 0).any())


def _describe_discontinuity(source: SourceArrays, has_successor: NDArray[np.bool_]) -> str | None:
    """Returns the evidence, if any, that consecutive observations are not consecutive states."""
    if has_successor.sum() < MIN_PAIR_COUNT or (changes := _measure_changes(source)) is None:
        return None
    changes[~has_successor] = 0
    if np.mean(changes[has_successor] ** 2) > MIN_UNRELATED_CHANGE:
        return (
            "consecutive observations differ as much as random pairs do, so the rows may be out "
            "of order"
        )
    neighbours = np.maximum(np.roll(changes, 1), np.roll(changes, -1))
    is_jump = (changes > MIN_JUMP_CHANGE) & (changes > JUMP_FACTOR * neighbours)
    if not is_jump.any():
        return None
    return (
        f"the observation jumps after {is_jump.sum():,} rows that do not end an episode, which may "
        f"be gaps or unmarked episode ends; the first is {source.describe_row(is_jump.argmax())}"
    )


def _measure_changes(source: SourceArrays) -> NDArray | None:
    """Returns each row's distance to the following one, or None without continuous features."""
    columns = DatasetColumns(source)
    names = [name for name in source.arrays if get_root_name(name) == "observations"]
    arrays = [x.reshape(len(x), -1) for x in map(columns.read_array, names)]
    squared_changes, feature_count = np.zeros(len(arrays[0])), 0
    for array in arrays:
        if array.dtype.kind != "f" or array.shape[1] > MAX_FEATURE_COUNT:
            continue
        samples = array[:: len(split_rows(*array.shape))].astype(np.float64)
        variances = samples.var(0)
        # A category or a counter may change by its whole range in one step.
        is_continuous = (variances > 0) & (samples != samples.round()).any(0)
        weights = np.divide(0.5, variances, out=np.zeros_like(variances), where=is_continuous)
        feature_count += is_continuous.sum()
        for chunk in split_rows(len(array) - 1, array.shape[1]):
            differences = np.subtract(array[1:][chunk], array[:-1][chunk], dtype=np.float64)
            squared_changes[:-1][chunk] += differences**2 @ weights
    return np.sqrt(squared_changes / feature_count) if feature_count else None
