"""Sorts the rows of a dataset by its `episodes` and `steps` arrays."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.datasets.columns import DatasetColumns
from plywise.datasets.source_arrays import SourceArrays

MIN_SHUFFLED_DECREASE_FRACTION = 0.4
"""`steps` decreases after half of all shuffled rows, but only once per episode if it restarts."""
MAX_EXACT_FLOAT64 = 2**53


def sort_rows(source: SourceArrays) -> SourceArrays:
    """Returns `source` with NumPy arrays, in temporal order as far as its arrays determine that.

    `episodes` become integers, and `steps` float64. Without `episodes`, steps that repeat or rarely
    decrease leave the order unchanged, because they may restart in each episode.
    """
    columns = DatasetColumns(source)
    readers = {"episodes": _read_episode_indices, "steps": _read_steps}
    arrays = {
        name: readers.get(name, DatasetColumns.read_array)(columns, name) for name in source.arrays
    }
    source = dataclasses.replace(source, arrays=arrays)
    episodes, steps = arrays.get("episodes"), arrays.get("steps")
    if episodes is not None:
        is_same_episode = episodes[1:] == episodes[:-1]
        is_contiguous = (~is_same_episode).sum() == episodes.max()
        if steps is None:
            return source if is_contiguous else _drop_interleaved_episodes(source, episodes)
        if is_contiguous and (np.diff(steps)[is_same_episode] > 0).all():
            return source
    elif steps is None or (np.diff(steps) < 0).sum() <= MIN_SHUFFLED_DECREASE_FRACTION * len(steps):
        return source
    order = np.lexsort([steps] if episodes is None else [steps, episodes])
    is_duplicate = np.diff(steps[order]) == 0
    if episodes is None and is_duplicate.any():
        return source
    if (
        episodes is not None
        and (is_duplicate := is_duplicate & (np.diff(episodes[order]) == 0)).any()
    ):
        first_index, second_index = order[is_duplicate.argmax() :][:2]
        raise columns.make_error(
            "steps",
            f"contains {steps[first_index]:.15g} twice in one episode, in "
            f"{source.describe_row(first_index)} and {source.describe_row(second_index)}; remove "
            "the duplicate, or give each episode its own ID",
        )
    return source.select_rows(order, {name: array[order] for name, array in arrays.items()})


def _read_vector(columns: DatasetColumns, name: str, kinds: str) -> NDArray:
    values = columns.read_array(name, kinds)
    if values.size != len(values):
        raise columns.make_error(name, f"has shape {values.shape}; expected one value per step")
    if values.dtype.kind in "fmM":
        columns.require_valid(name, values, np.isfinite(values), "finite")
    return values.reshape(-1)


def _read_steps(columns: DatasetColumns, name: str) -> NDArray[np.float64]:
    return _read_vector(columns, name, "iufmM").astype(np.float64)


def _read_episode_indices(columns: DatasetColumns, name: str) -> NDArray[np.intp]:
    """Returns the rank of each row's episode ID, which may be a number or a string."""
    episode_ids = _read_vector(columns, name, "biufmMSTU")
    if episode_ids.dtype.kind in "TU":
        columns.require_valid(name, episode_ids, episode_ids != "", "an episode ID")
    elif episode_ids.dtype == np.float64:
        requirement = "below 2**53, above which float64 merges IDs; use smaller numbers or strings"
        is_exact = np.abs(episode_ids) < MAX_EXACT_FLOAT64
        columns.require_valid(name, episode_ids, is_exact, requirement)
    starts = np.flatnonzero(np.append(True, episode_ids[1:] != episode_ids[:-1]))
    _, ranks = np.unique(episode_ids[starts], return_inverse=True)
    return np.repeat(ranks, np.diff(starts, append=len(episode_ids)))


def _drop_interleaved_episodes(source: SourceArrays, episodes: NDArray) -> SourceArrays:
    """Returns `source` without `episodes`, if its rows are complete transitions in any order."""
    if source.has_root("next_observations") and "terminations" in source.arrays:
        arrays = {name: x for name, x in source.arrays.items() if name != "episodes"}
        return dataclasses.replace(source, arrays=arrays)
    starts = np.flatnonzero(np.diff(episodes, prepend=-1))
    first_occurrences = np.unique(episodes[starts], return_index=True)[1]
    raise UsageError(
        f"{source.describe_array('episodes')} returns to an earlier episode in "
        f"{source.describe_row(np.delete(starts, first_occurrences)[0])}, so the rows are out of "
        "order; sort them, or add their step numbers or times (steps, or step_column in a table)"
    )
