"""Reads named arrays from a dict, an NPZ file or an HDF5 file, and writes NPZ files."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError, require_extra
from plywise.core.spaces import get_leaf_spaces
from plywise.core.spec import Spec
from plywise.datasets.columns import flatten_columns, get_array_name
from plywise.datasets.recorded_episode import RecordedEpisode, decode_observations, has_action_masks
from plywise.datasets.source_arrays import SourceArrays
from plywise.datasets.stored_spec import deserialise_spec, serialise_spec

D4RL_NAMES = {"terminals": "terminations", "timeouts": "truncations"}
IGNORED_GROUPS = ("infos", "metadata")
"""D4RL stores simulator states and the collecting policy's weights under these names."""
SPEC_NAME = "spec"


def _is_ignored(name: object) -> bool:
    return str(name).split("/")[0] in IGNORED_GROUPS


def read_mapping(values: Mapping[str, object], name: str) -> SourceArrays:
    """Returns `values`, which have the names of the NPZ layout or those of D4RL."""
    arrays = flatten_columns({key: values[key] for key in values if not _is_ignored(key)})
    for d4rl_name, array_name in D4RL_NAMES.items():
        if d4rl_name in arrays:
            if array_name in arrays:
                raise UsageError(f"{name} has both {d4rl_name} and {array_name}; remove one")
            arrays[array_name] = arrays.pop(d4rl_name)
    if SPEC_NAME not in arrays:
        return SourceArrays(name, arrays)
    return SourceArrays(name, arrays, deserialise_spec(str(arrays.pop(SPEC_NAME)), name))


def read_npz_file(path: Path, name: str) -> SourceArrays:
    arrays = {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            for key in archive:
                try:
                    arrays[key] = None if _is_ignored(key) else archive[key]
                except (ValueError, zipfile.BadZipFile, zlib.error) as error:
                    raise UsageError(
                        f"the array {key} in {name} cannot be read as a numeric array: {error}"
                    ) from error
    except OSError as error:
        raise UsageError(f"could not read {name}: {error}") from error
    except zipfile.BadZipFile as error:
        raise UsageError(
            f"could not read {name} as a file from numpy.savez: {error}. A file in another format "
            "must end in .csv, .tsv, .parquet or .hdf5"
        ) from error
    return read_mapping(arrays, name)


def read_hdf5_file(path: Path, name: str) -> SourceArrays:
    require_extra(name, "minari", "h5py")
    import h5py

    arrays = {}

    def read_item(key: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and not _is_ignored(key):
            if item.external or item.is_virtual:
                raise UsageError(f"the array {key} in {name} refers to another file")
            arrays[key] = item[()]

    try:
        with h5py.File(path, "r") as file:
            # This does not follow links to other files.
            file.visititems(read_item)
    except OSError as error:
        raise UsageError(f"could not read {name} as an HDF5 file: {error}") from error
    return read_mapping(arrays, name)


def write_npz_file(path: Path, episodes: Sequence[RecordedEpisode], spec: Spec) -> None:
    """Writes `episodes` in the NPZ layout, together with `spec`."""
    arrays: dict[str, NDArray] = {SPEC_NAME: np.array(serialise_spec(spec))}
    has_masks = has_action_masks(episodes)
    for prefix, steps in (("", slice(-1)), ("next_", slice(1, None))):
        rows = np.concatenate([episode.observations[steps] for episode in episodes])
        names = map(
            get_array_name, get_leaf_spaces(spec.observation_space, f"{prefix}observations")
        )
        arrays.update(zip(names, decode_observations(spec.observations, rows), strict=True))
        if has_masks:
            masks = [episode.action_masks[steps] for episode in episodes]
            arrays[f"{prefix}action_masks"] = np.concatenate(masks)
    actions = spec.actions.to_leaf_values(np.concatenate([x.actions for x in episodes]))
    names = map(get_array_name, get_leaf_spaces(spec.action_space, "actions"))
    arrays.update(zip(names, actions, strict=True))
    arrays["rewards"] = np.concatenate([episode.rewards for episode in episodes])
    end_flags = np.concatenate([episode.make_end_flags() for episode in episodes], axis=1)
    arrays["terminations"], arrays["truncations"] = end_flags
    # Images shrink severalfold, whereas compressing floats gains little and slows reading.
    save_arrays = np.savez_compressed if spec.observations.dtype == np.uint8 else np.savez
    with path.open("wb") as file:
        save_arrays(file, allow_pickle=False, **arrays)
