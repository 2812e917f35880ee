"""Determines where the episodes in sorted rows end, and which ends are terminations."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import OptionError, UsageError
from plywise.datasets.columns import DatasetColumns
from plywise.datasets.source_arrays import SourceArrays

END_FLAG_NAMES = "terminations", "truncations", "dones"


class EpisodeEnds(NamedTuple):
    """Flags with one value per row."""

    is_last_row: NDArray[np.bool_]
    is_last_step: NDArray[np.bool_]
    """Differs from `is_last_row` where an episode's last row has only its final observation."""
    terminated: NDArray[np.bool_]


def needs_episode_end(source: SourceArrays) -> bool:
    """Returns whether `source` leaves open which of its episode ends are terminations."""
    return not ("terminations" in source.arrays or {"dones", "truncations"} <= source.arrays.keys())


def get_following(values: NDArray[np.bool_], fill_value: bool = False) -> NDArray[np.bool_]:
    return np.append(values[1:], fill_value)


def find_episode_ends(
    source: SourceArrays, has_action: NDArray[np.bool_], episode_end: str | None
) -> EpisodeEnds:
    """Combines the end flags, `starts` and `episodes` of `source`, which must agree."""
    columns, arrays = DatasetColumns(source), source.arrays
    no_flags = np.zeros_like(has_action)
    is_first = columns.read_flags("starts", (), ~has_action) if "starts" in arrays else no_flags
    if "episodes" in arrays:
        is_first = is_first | (np.diff(columns.read_array("episodes"), prepend=-1) != 0)
    is_before_first = get_following(is_first, True)
    is_before_final_observation = get_following(~has_action) & ~is_before_first & has_action

    def read_step_flags(name: str) -> NDArray[np.bool_]:
        """A flag may be in the row of the final observation, instead of that of the last step."""
        flags = columns.read_flags(name, (), ~has_action) if name in arrays else no_flags
        return has_action & (flags | (get_following(flags) & is_before_final_observation))

    terminated, truncated, done = map(read_step_flags, END_FLAG_NAMES)
    is_flagged = terminated | truncated | done
    is_last_row = is_before_first | (is_flagged & ~is_before_final_observation)
    is_last_row[1:] |= (is_flagged & is_before_final_observation)[:-1]
    is_last_step = has_action & (
        is_last_row | (is_before_final_observation & get_following(is_last_row))
    )
    if "episodes" in arrays and (is_early := is_last_row & ~is_before_first).any():
        raise UsageError(
            f"{source.describe_row(is_early.argmax())} in {source.name} is flagged as the end of "
            "its episode, but the following row has the same episode ID; the rows are out of "
            "order, or two episodes share an ID"
        )
    if needs_episode_end(source) and episode_end is None:
        raise _make_episode_end_error(source)
    if "terminations" not in arrays and (
        episode_end == "termination" or not needs_episode_end(source)
    ):
        terminated = (done if "dones" in arrays else is_last_step) & ~truncated
    return EpisodeEnds(is_last_row, is_last_step, terminated)


def _make_episode_end_error(source: SourceArrays) -> OptionError:
    cause = f"the array terminations in {source.name} is missing, so it is unknown"
    if "dones" in source.arrays:
        cause = f"{source.describe_array('dones')} does not say"
    elif source.column_names:
        cause = f"{source.name} has no termination column, so it is unknown"
    return OptionError(
        "episode_end",
        f"{cause} whether an episode ends in a terminal state or at a time limit; "
        f"{'set termination_column' if source.column_names else 'add terminations'}, or set "
        "episode_end to termination or truncation if all episodes end alike",
    )
