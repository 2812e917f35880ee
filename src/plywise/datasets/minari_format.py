"""Reads and writes local Minari datasets. Nothing is downloaded, and no environment is created."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError, require_extra
from plywise.core.spaces import assemble_value, get_leaf_spaces
from plywise.core.spec import Spec
from plywise.datasets.columns import get_array_name
from plywise.datasets.recorded_episode import RecordedEpisode, decode_observations, has_action_masks
from plywise.datasets.source_arrays import SourceArrays
from plywise.datasets.stored_spec import deserialise_spec, serialise_spec
from plywise.envs.adapters.gymnasium_env import MASK_KEY

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

MINARI_PREFIX = "minari/"
SPEC_KEY = "plywise_spec"
"""The metadata entry with the properties that spaces lack, such as privileged keys."""


def parse_minari_id(name: str) -> str | None:
    """Returns the ID in `minari/ID`, or None if `name` is a path, as one with a file suffix is."""
    if not name.startswith(MINARI_PREFIX) or Path(name).suffix:
        return None
    dataset_id = name.removeprefix(MINARI_PREFIX)
    if not re.fullmatch(r"([-\w]{2,}/)*[-\w]+-v\d+", dataset_id):
        raise UsageError(
            "a Minari dataset is named minari/NAMESPACE/NAME-vN, as in minari/plant/logs-v0, "
            f"where the namespace is optional and has at least two characters; got {name!r}"
        )
    return dataset_id


def get_minari_directory(dataset_id: str) -> Path:
    """Returns where Minari keeps `dataset_id`, whether or not it exists."""
    require_extra(MINARI_PREFIX + dataset_id, "minari", "minari", "h5py")
    from minari.storage import get_dataset_path

    try:
        return get_dataset_path(dataset_id)
    except OSError as error:
        raise UsageError(
            f"could not open Minari's root directory: {error}; set MINARI_DATASETS_PATH"
        ) from error


def is_minari_directory(path: Path) -> bool:
    return (path / "data" / "metadata.json").is_file()


@contextlib.contextmanager
def _convert_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (
        AssertionError,
        ImportError,
        LookupError,
        NotImplementedError,
        OSError,
        TypeError,
        ValueError,
    ) as error:
        raise UsageError(f"could not read {name} as a Minari dataset: {error!r:.300}") from error


def read_minari_id(dataset_id: str) -> SourceArrays:
    name = MINARI_PREFIX + dataset_id
    if not is_minari_directory(directory := get_minari_directory(dataset_id)):
        raise UsageError(
            f"{name} is not in {directory}, and plywise never downloads a dataset; run `minari "
            f"download {dataset_id}`, or set MINARI_DATASETS_PATH"
        )
    return read_minari_directory(directory, name)


def read_minari_directory(directory: Path, name: str) -> SourceArrays:
    require_extra(name, "minari", "minari")
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage

    with _convert_read_errors(name):
        # For a missing space, Minari would create the environment that the metadata names.
        metadata = MinariStorage.read_raw_metadata(directory / "data")
        for key in ("observation_space", "action_space"):
            if key not in metadata:
                raise UsageError(
                    f"{name} does not store its {key}, so opening it would run the environment's "
                    "code that it names; if you trust it, pass data=minari.load_dataset(ID)"
                )
        return read_minari_dataset(MinariDataset(directory / "data"), name)


def read_minari_dataset(dataset: MinariDataset, name: str) -> SourceArrays:
    """Returns the steps of the episodes that `dataset` selects."""
    with _convert_read_errors(name):
        spec = Spec(observation_space=dataset.observation_space, action_space=dataset.action_space)
        if stored_spec := dataset.storage.metadata.get(SPEC_KEY):
            spec = deserialise_spec(stored_spec, name)
        # Allocating once avoids a second copy of the whole dataset.
        arrays: dict[str, NDArray] = {}
        step_count, start = dataset.total_steps, 0
        for episode in dataset.iterate_episodes():
            columns, stop = _get_episode_columns(episode, spec), start + len(episode.rewards)
            arrays = arrays or {
                key: np.empty((step_count, *x.shape[1:]), x.dtype) for key, x in columns.items()
            }
            _check_episode(columns, arrays, stop, f"episode {episode.id} of {name}")
            for key, values in columns.items():
                # An episode may have a wider dtype than the first, as for rewards of 0 and 0.5.
                arrays[key] = arrays[key].astype(np.result_type(arrays[key], values), copy=False)
                arrays[key][start:stop] = values
            start = stop
    if not start:
        raise UsageError(f"{name} contains no episodes")
    return SourceArrays(name, {key: array[:start] for key, array in arrays.items()}, spec)


def _get_episode_columns(episode: EpisodeData, spec: Spec) -> dict[str, NDArray]:
    step_indices = np.arange(len(episode.rewards))
    columns = {
        "rewards": episode.rewards,
        "terminations": episode.terminations,
        "truncations": (episode.truncations != 0) | (step_indices == step_indices[-1]),
        "starts": step_indices == 0,
    }
    for leaf in get_leaf_spaces(spec.action_space, "actions"):
        columns[get_array_name(leaf)] = np.asarray(leaf.extract_value(episode.actions))
    sequences = {
        get_array_name(leaf): np.asarray(leaf.extract_value(episode.observations))
        for leaf in get_leaf_spaces(spec.observation_space, "observations")
    }
    if spec.actions.sizes and MASK_KEY in (episode.infos or {}):
        sequences["action_masks"] = np.asarray(episode.infos[MASK_KEY])
    for name, values in sequences.items():
        columns[name], columns[f"next_{name}"] = values[:-1], values[1:]
        if values.dtype == np.float64:
            # Only `observations` needs its full precision, for the check that it fits in float32.
            with np.errstate(over="ignore"):
                columns[f"next_{name}"] = values[1:].astype(np.float32)
    return columns


def _check_episode(
    columns: dict[str, NDArray], arrays: dict[str, NDArray], stop: int, episode_name: str
) -> None:
    """Raises `UsageError` unless an episode's `columns` fit in `arrays`, ending at row `stop`."""
    for key in sorted(columns.keys() ^ arrays.keys()):
        raise UsageError(f"only one of {episode_name} and the first episode has {key}")
    if stop > len(arrays["rewards"]):
        raise UsageError(f"{episode_name} exceeds the total_steps in the dataset's metadata")
    for key, values in columns.items():
        expected_shape = len(columns["rewards"]), *arrays[key].shape[1:]
        if values.shape != expected_shape:
            raise UsageError(
                f"{episode_name} has {key} of shape {values.shape}, expected {expected_shape}; an "
                "episode must store one more observation than it has rewards"
            )


def write_minari_dataset(
    directory: Path, dataset_id: str, episodes: Sequence[RecordedEpisode], spec: Spec
) -> None:
    """Writes `episodes` to the new `directory`, without JPEG compression. Masks go in `infos`."""
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces

    has_masks, codec = has_action_masks(episodes), spec.observations

    def make_buffer(episode: RecordedEpisode) -> EpisodeBuffer:
        columns = zip(codec.fields, decode_observations(codec, episode.observations), strict=True)
        observations = (x.astype(field.leaf.space.dtype, copy=False) for field, x in columns)
        actions = spec.actions.to_leaf_values(episode.actions)
        terminations, truncations = episode.make_end_flags()
        return EpisodeBuffer(
            observations=assemble_value(spec.observation_space, observations),
            actions=assemble_value(spec.action_space, iter(actions)),
            rewards=episode.rewards,
            terminations=terminations,
            truncations=truncations,
            infos={MASK_KEY: episode.action_masks.astype(np.int8)} if has_masks else {},
        )

    directory.mkdir()
    storage = MinariStorage.new(
        directory / "data", spec.observation_space, spec.action_space, jpeg_encoding=False
    )
    storage.update_metadata(
        {
            "dataset_id": dataset_id,
            "minari_version": minari.__version__,
            SPEC_KEY: serialise_spec(spec),
        }
    )
    storage.update_episodes(map(make_buffer, episodes))
    if (namespace := dataset_id.rpartition("/")[0]) and namespace not in list_local_namespaces():
        create_namespace(namespace)
