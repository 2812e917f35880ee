"""Search spaces, which map each option to a list of choices or a range."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import TypedDict

from optuna import distributions

from plywise.agents import registry
from plywise.config.run_config import read_config
from plywise.config.run_options import RunOptions
from plywise.core.errors import UsageError, make_unknown_name_error
from plywise.core.options import UNSET, get_union_members, parse_mapping, validate_option
from plywise.core.types import OptionValues


class SearchRange(TypedDict):
    low: float
    high: float
    log: bool


type SearchEntry = list[object] | SearchRange
type SearchSpace = dict[str, SearchEntry]
type SearchSpaceSource = dict[str, object] | str | os.PathLike[str]

SEARCHABLE_RUN_OPTIONS = ("num_envs",)
"""Other run options change the task, the budget or the scoring, which all trials must share."""
ENTRY_FORMATS = "a list of choices, or a range such as { low = 1e-4, high = 1e-2, log = true }"


def load_default_space(algorithm: str) -> dict[str, object]:
    """Returns the union of the tables in spaces.toml that apply to `algorithm`."""
    text = (resources.files("plywise.tools.tuning") / "spaces.toml").read_text("utf-8")
    tables = [table for key, table in tomllib.loads(text).items() if algorithm in key.split("|")]
    return {name: entry for table in tables for name, entry in table.items()}


def read_space(source: SearchSpaceSource, name: str) -> dict[str, object]:
    """Reads a search space from a TOML file, JSON string or mapping. `name` is used in errors."""
    if not isinstance(source, dict) and not str(source).lstrip().startswith("{"):
        source = read_config(Path(source).expanduser())
    return parse_mapping(source, name, '{"batch_size": [64, 128]}')


def _get_searchable_fields(algorithm: str) -> dict[str, dataclasses.Field]:
    fields = [
        field for field in dataclasses.fields(RunOptions) if field.name in SEARCHABLE_RUN_OPTIONS
    ]
    fields += dataclasses.fields(registry.resolve_algorithm_class(algorithm))
    return {field.name: field for field in fields}


def _validate_entry(field: dataclasses.Field, entry: object) -> SearchEntry:
    """Returns `entry` as a list of distinct valid choices or a valid range for `field`."""

    def validate_value(value: object) -> object:
        converted_value = validate_option(
            field.name, value, field.type, **field.metadata.get("limits", {})
        )
        return UNSET if converted_value is None else json.loads(json.dumps(converted_value))

    if isinstance(entry, list) and entry:
        return list({json.dumps(choice): choice for choice in map(validate_value, entry)}.values())
    if not isinstance(entry, dict) or entry.keys() - {"log"} != {"low", "high"}:
        raise UsageError(f"{field.name} must be {ENTRY_FORMATS}; got {entry!r}")
    types = get_union_members(field.type)
    if float not in types and int not in types:
        raise UsageError(f"{field.name} is not a numeric scalar, so it requires a list of choices")
    number_type = float if float in types else int
    low, high = (
        validate_option(field.name, validate_value(entry[bound]), number_type)
        for bound in ("low", "high")
    )
    is_log_scale = validate_option(f"log of {field.name}", entry.get("log", False), bool)
    if low >= high:
        raise UsageError(f"{field.name} requires low < high, got low={low} and high={high}")
    if is_log_scale and low <= 0:
        raise UsageError(f"{field.name} requires low > 0 on a log scale, got low={low}")
    return {"low": low, "high": high, "log": is_log_scale}


def validate_space(algorithm: str, space: Mapping[str, object]) -> SearchSpace:
    """Returns `space` with each value converted to its option's type and checked against limits."""
    fields = _get_searchable_fields(algorithm)
    try:
        for name in space.keys() - fields.keys():
            if name in RunOptions.get_names():
                raise UsageError(
                    f"{name} must be the same in every trial; pass it as a fixed option"
                )
            raise make_unknown_name_error("option", name, fields)
        return {name: _validate_entry(fields[name], entry) for name, entry in space.items()}
    except UsageError as error:
        raise UsageError(f"in the search space: {error}") from None


def make_distributions(space: SearchSpace) -> dict[str, distributions.BaseDistribution]:
    """Returns the Optuna distribution of each entry in `space`.

    Choices are sampled by index, because Optuna does not accept list values such as `hidden_sizes`.
    """

    def make_distribution(entry: SearchEntry) -> distributions.BaseDistribution:
        if isinstance(entry, list):
            return distributions.CategoricalDistribution(range(len(entry)))
        is_integer = isinstance(entry["low"], int)
        distribution_class: Callable[..., distributions.BaseDistribution] = (
            distributions.IntDistribution if is_integer else distributions.FloatDistribution
        )
        return distribution_class(**entry)

    return {name: make_distribution(entry) for name, entry in space.items()}


def decode_point(space: SearchSpace, point: dict[str, float]) -> dict[str, object]:
    """Converts the Optuna parameters `point` to option values."""

    def decode_value(entry: SearchEntry, sampled_value: float) -> object:
        if isinstance(entry, list):
            return entry[int(sampled_value)]
        # Round to four significant digits: a study cannot resolve smaller differences, and users
        # copy these values.
        rounded_value = (
            sampled_value if isinstance(sampled_value, int) else float(f"{sampled_value:.4g}")
        )
        return min(max(rounded_value, entry["low"]), entry["high"])

    return {name: decode_value(entry, point[name]) for name, entry in space.items()}


def encode_point(space: SearchSpace, options: OptionValues) -> dict[str, float] | None:
    """Returns the Optuna parameters for `options`, or None if they are outside `space`."""
    point: dict[str, float] = {}
    for name, entry in space.items():
        value = options.get(name, UNSET)
        if isinstance(entry, list) and value in entry:
            point[name] = entry.index(value)
        elif isinstance(entry, dict) and isinstance(value, int | float):
            if not entry["low"] <= value <= entry["high"]:
                return None
            point[name] = value
        else:
            return None
    return point
