"""The `data` option's values, and the options that describe a dataset."""

import dataclasses
import os
from typing import Literal

from plywise.core.errors import OptionError
from plywise.core.options import Options, option

SPACE_OPTIONS = ("action_type", "num_actions", "action_low", "action_high", "observation_type")
"""The options that describe the spaces if neither an environment nor the dataset does."""
COLUMN_OPTIONS = {
    "observations": "observation_columns",
    "next_observations": "next_observation_columns",
    "actions": "action_columns",
    "rewards": "reward_column",
    "terminations": "termination_column",
    "truncations": "truncation_column",
    "episodes": "episode_column",
    "steps": "step_column",
}
"""The option that names a table's columns for each array."""
CSV_OPTIONS = ("csv_decimal", "csv_encoding", "csv_skip_rows")


@dataclasses.dataclass(frozen=True, eq=False)
class InMemoryData:
    """The sources of `data` if any is a Python object, which a run directory does not store."""

    sources: tuple[object, ...]


def normalise_data(data: object) -> str | tuple[str, ...] | InMemoryData | None:
    """Returns one path as a string, several as a tuple, and any other sources as `InMemoryData`."""
    if data is None or isinstance(data, InMemoryData):
        return data
    sources = tuple(data) if isinstance(data, list | tuple) else (data,)
    if not sources:
        raise OptionError("data", "data must name at least one dataset, got an empty list")
    paths = tuple(os.fspath(x) for x in sources if isinstance(x, str | os.PathLike))
    if len(paths) < len(sources):
        return InMemoryData(sources)
    return paths[0] if len(paths) == 1 else paths


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetOptions(Options):
    """All are None by default, so that a run without data stores none of them."""

    observation_columns: tuple[str, ...] | None = option(
        None,
        "table columns or patterns that form the observation, in order; if unset, obs_0, obs_1 "
        "and so on",
    )
    next_observation_columns: tuple[str, ...] | None = option(
        None,
        "table columns of the next observation; if unset, those prefixed with next_, or else "
        "the following row",
    )
    action_columns: tuple[str, ...] | None = option(
        None,
        "table columns or patterns that form the action, in order; if unset, action, or "
        "action_0, action_1 and so on",
    )
    reward_column: str | None = option(None, "table column of the reward; if unset, reward")
    termination_column: str | None = option(
        None, "table column that flags a terminal state; if unset, terminated"
    )
    truncation_column: str | None = option(
        None, "table column that flags a time limit; if unset, truncated"
    )
    episode_column: str | None = option(None, "table column of the episode ID; if unset, episode")
    step_column: str | None = option(
        None,
        "table column of the step number or time, which orders the rows and reveals gaps; if "
        "unset, step or time",
    )
    episode_end: Literal["termination", "truncation"] | None = option(
        None, "whether episodes end in a terminal state or at a time limit, if data does not say"
    )
    assume_consecutive: bool | None = option(
        None,
        "in data without next observations, skips the checks for unordered rows and unmarked "
        "episode ends",
    )
    csv_decimal: Literal["point", "comma"] | None = option(
        None, "decimal separator of a CSV file; if unset, point"
    )
    csv_encoding: Literal["utf-8", "utf-16", "latin-1"] | None = option(
        None, "text encoding of a CSV file; if unset, utf-8"
    )
    csv_skip_rows: int | None = option(
        None, "number of lines above the header of a CSV file; if unset, detected", low=0
    )
    action_type: Literal["discrete", "continuous"] | None = option(
        None, "whether integer actions in data are categories or quantities, without an environment"
    )
    num_actions: tuple[int, ...] | None = option(
        None,
        "number of discrete actions in data, from 0, per component; if unset, the recorded range",
        low=1,
    )
    action_low: tuple[float, ...] | None = option(
        None,
        "lower bound of the continuous actions in data, for all dimensions or for each; if unset, "
        "the recorded minimum",
    )
    action_high: tuple[float, ...] | None = option(
        None,
        "upper bound of the continuous actions in data, for all dimensions or for each; if unset, "
        "the recorded maximum",
    )
    observation_type: Literal["discrete", "continuous"] | None = option(
        None, "whether an observation in data that is one integer is a category or a quantity"
    )

    def validate_combination(self) -> None:
        if (self.action_low is None) != (self.action_high is None):
            name = "action_high" if self.action_low is None else "action_low"
            raise OptionError(name, "action_low and action_high must be set together")
        if self.num_actions and self.action_type == "continuous":
            raise OptionError(
                "num_actions", "num_actions requires discrete actions, got action_type=continuous"
            )
