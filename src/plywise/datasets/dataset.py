"""Opens the sources of a `data` option, in any supported format."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.core.timestep import Transition
from plywise.datasets.episode_ends import needs_episode_end
from plywise.datasets.formats import read_source
from plywise.datasets.layout import convert_to_npz_layout
from plywise.datasets.options import (
    COLUMN_OPTIONS,
    CSV_OPTIONS,
    SPACE_OPTIONS,
    DatasetOptions,
    InMemoryData,
    normalise_data,
)
from plywise.datasets.source_arrays import SourceArrays
from plywise.datasets.space_inference import infer_spec
from plywise.datasets.table_format import is_csv_name
from plywise.datasets.transitions import read_transitions


class Dataset:
    """The contents of `data`: one source that `read_source` accepts, or a list of them.

    Construction reads each file once, and the instance keeps its contents in memory.
    """

    def __init__(self, data: object, options: DatasetOptions | None = None):
        self._options = options or DatasetOptions()
        data = normalise_data(data)
        sources = data.sources if isinstance(data, InMemoryData) else data
        sources = sources if isinstance(sources, tuple) else (sources,)
        self._sources: list[SourceArrays] = []
        active_options: set[str] = set()
        for index, value in enumerate(sources):
            name = f"data[{index}]" if len(sources) > 1 else "the data"
            source = read_source(value, name, self._options)
            active_options.update(_list_active_options(source))
            self._sources.append(convert_to_npz_layout(source, self._options))
        for names, reason in (
            (COLUMN_OPTIONS.values(), "unless data is a table"),
            (CSV_OPTIONS, "unless data is a CSV file"),
            (["episode_end"], "on data that flags its terminations"),
            (["assume_consecutive"], "on data that has next observations"),
        ):
            self._options.reject_inactive_options(set(names) - active_options, reason)

    @functools.cached_property
    def spec(self) -> Spec:
        """The spaces that the sources store, or else those of the options and the values."""
        stored_specs = [(x.name, x.spec) for x in self._sources if x.spec]
        if not stored_specs:
            return infer_spec(self._sources, self._options)
        first_name, first_spec = stored_specs[0]
        self._options.reject_inactive_options(
            SPACE_OPTIONS, f"with {first_name}, which stores its spaces"
        )
        for name, spec in stored_specs[1:]:
            if not _is_compatible(first_spec, spec):
                raise UsageError(
                    f"{name} has the spaces {spec.observation_space} and {spec.action_space}, but "
                    f"{first_name} has {first_spec.observation_space} and {first_spec.action_space}"
                )
        return first_spec

    def read_transitions(self, spec: Spec) -> Transition[NDArray]:
        """Returns the validated transitions, encoded for `spec`, with one row per step.

        Each run of consecutive rows ends in a row that is `terminated` or `truncated`. `extras`
        flags the rows that start an episode: none if the rows are not in temporal order. Arrays may
        share memory with the source, and must not be modified.
        """
        has_space_options = any(getattr(self._options, name) for name in SPACE_OPTIONS)
        if has_space_options and not _is_compatible(self.spec, spec):
            self._options.reject_inactive_options(
                SPACE_OPTIONS, "with an environment, which determines the spaces"
            )
        return _concatenate_transitions([read_transitions(x, spec) for x in self._sources])


def load_dataset(
    data: object, spec: Spec, options: DatasetOptions | None = None
) -> Transition[NDArray]:
    """Returns the transitions in `data`, as `Dataset.read_transitions` does."""
    return Dataset(data, options).read_transitions(spec)


def _list_active_options(source: SourceArrays) -> Iterator[str]:
    if source.column_names:
        yield from COLUMN_OPTIONS.values()
    if is_csv_name(source.name):
        yield from CSV_OPTIONS
    if needs_episode_end(source):
        yield "episode_end"
    if not source.has_root("next_observations"):
        yield "assume_consecutive"


def _is_compatible(first_spec: Spec, second_spec: Spec) -> bool:
    try:
        check_spec_compatibility(first_spec, second_spec, "the data")
    except UsageError:
        return False
    return True


def _concatenate_transitions(parts: Sequence[Transition[NDArray]]) -> Transition[NDArray]:
    if len(parts) == 1:
        return parts[0]
    fields = zip(*parts, strict=True)
    return Transition._make(None if x[0] is None else np.concatenate(x) for x in fields)
