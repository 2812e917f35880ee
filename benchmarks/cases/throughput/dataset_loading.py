"""Time and memory to load a million transitions of HalfCheetah's size, in each format."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from gymnasium import spaces

from benchmarks.harness.subprocess_runner import compute_median, format_table, run_harness_module
from plywise.core.spec import Spec
from plywise.datasets.array_formats import write_npz_file
from plywise.datasets.minari_format import write_minari_dataset
from plywise.datasets.recorded_episode import RecordedEpisode

EPISODE_COUNT, EPISODE_LENGTH, FEATURE_COUNT, ACTION_SIZE = 1000, 1000, 17, 6
SPEC = Spec(
    observation_space=spaces.Box(-np.inf, np.inf, (FEATURE_COUNT,), np.float64),
    action_space=spaces.Box(-1, 1, (ACTION_SIZE,)),
)
FILE_NAMES = {
    "NPZ": "log.npz",
    "D4RL HDF5, no next observations": "log.hdf5",
    "Minari, float64": "log-v0",
    "Parquet": "log.parquet",
    "CSV": "log.csv",
    "CSV, no next observations": "rows.csv",
}


def make_episode(generator):
    changes = generator.normal(size=(EPISODE_LENGTH + 1, FEATURE_COUNT))
    return RecordedEpisode(
        changes.cumsum(0).astype(np.float32),
        np.ones((EPISODE_LENGTH + 1, 0), bool),
        generator.uniform(-1, 1, (EPISODE_LENGTH, ACTION_SIZE)).astype(np.float32),
        generator.normal(size=EPISODE_LENGTH).astype(np.float32),
        False,
    )


def write_datasets(directory):
    import duckdb
    import h5py

    generator = np.random.default_rng(0)
    episodes = [make_episode(generator) for _ in range(EPISODE_COUNT)]
    write_npz_file(directory / "log.npz", episodes, SPEC)
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(directory)):
        write_minari_dataset(directory / "log-v0", "log-v0", episodes, SPEC)
    arrays = {name: x for name, x in np.load(directory / "log.npz").items() if name != "spec"}
    with h5py.File(directory / "log.hdf5", "w") as file:
        file.update({name: arrays[name] for name in ("observations", "actions", "rewards")})
        file.update(terminals=arrays["terminations"], timeouts=arrays["truncations"])
    columns = {name: array for name, array in arrays.items() if array.ndim == 1}
    for name, array in arrays.items():
        if array.ndim == 2:
            columns |= {f"{name}_{index}": x.copy() for index, x in enumerate(array.T)}
    table = duckdb.connect().register("log", columns).view("log")
    table.write_parquet(str(directory / "log.parquet"))
    table.write_csv(str(directory / "log.csv"))
    table.project("COLUMNS(lambda x: x NOT LIKE 'next%')").write_csv(str(directory / "rows.csv"))


def measure_format(path, repetition_count):
    runs = [
        run_harness_module("dataset_loader", {"data": str(path)})[0]
        for _ in range(repetition_count)
    ]
    keys = "seconds", "added_bytes", "transition_bytes"
    file_bytes = sum(x.stat().st_size for x in (path, *path.rglob("*")) if x.is_file())
    return {key: compute_median(runs, lambda run, key=key: run[key]) for key in keys} | {
        "file_bytes": file_bytes
    }


def measure_case(quick):
    with tempfile.TemporaryDirectory() as directory:
        write_datasets(Path(directory))
        formats = {
            name: measure_format(Path(directory, file_name), 1 if quick else 3)
            for name, file_name in FILE_NAMES.items()
        }
    return {"formats": formats}


def format_result(result):
    rows = [
        [
            name,
            f"{x['file_bytes'] / 1e6:,.0f}",
            f"{x['seconds']:.1f}",
            f"{x['added_bytes'] / 1e6:,.0f}",
            f"{x['added_bytes'] / x['transition_bytes']:.2f}",
        ]
        for name, x in result["formats"].items()
    ]
    header = [
        "Format",
        "File, MB",
        "Seconds",
        "Added peak memory, MB",
        "Memory / loaded transitions",
    ]
    return format_table(header, rows)
