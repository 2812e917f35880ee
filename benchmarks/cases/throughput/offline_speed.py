"""Updates per second of IQL against d3rlpy's, with equal networks and batch sizes."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

import plywise
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_peer,
    train_with_history,
)

REPETITION_COUNT, PEER_UPDATES = 3, 300
TRANSITION_COUNT, OBSERVATION_SIZE, ACTION_SIZE, EPISODE_LENGTH = 100_000, 17, 6, 500
"""Random values with the shapes of HalfCheetah. The values do not affect the speed."""


def list_workloads():
    """Returns the options and the update count of each workload."""
    defaults = plywise.IQL()
    return {
        "plywise's default sizes": (list(defaults.hidden_sizes), defaults.batch_size, 5000),
        "d3rlpy's default sizes": ([256, 256], 256, 1000),
    }


def write_dataset(path):
    generator = np.random.default_rng(0)
    observations = generator.standard_normal((TRANSITION_COUNT + 1, OBSERVATION_SIZE), np.float32)
    np.savez(
        path,
        observations=observations[:-1],
        actions=generator.uniform(-1, 1, (TRANSITION_COUNT, ACTION_SIZE)).astype(np.float32),
        rewards=generator.standard_normal(TRANSITION_COUNT, np.float32),
        next_observations=observations[1:],
        terminations=(np.arange(TRANSITION_COUNT) + 1) % EPISODE_LENGTH == 0,
    )


def measure_repetition(data, hidden_sizes, batch_size, update_count, seed):
    options = {"data": str(data), "hidden_sizes": hidden_sizes, "batch_size": batch_size}
    run_options = {"updates": update_count, "log_every": update_count // 5}
    run_options |= {"holdout_fraction": 0, "fqe_updates": 0, "n_step": 1}
    run = train_with_history("iql", "none", seed, *format_flags(options | run_options))
    job = options | {"updates": PEER_UPDATES, "seed": seed}
    peer_runs = [run_peer("d3rlpy", job | {"threads": threads}) for threads in (1, 2)]
    return {
        "speeds": [compute_throughput(run["history"]), *(x["speed"] for x in peer_runs)],
        "version": peer_runs[0]["version"],
    }


def measure_case(quick):
    workloads = {}
    with tempfile.TemporaryDirectory() as directory:
        write_dataset(data := Path(directory, "logs.npz"))
        for title, (hidden_sizes, batch_size, update_count) in list_workloads().items():
            name = f"{title}: {' x '.join(map(str, hidden_sizes))}, batch {batch_size}"
            workloads[name] = [
                measure_repetition(data, hidden_sizes, batch_size, update_count, seed)
                for seed in SEEDS[: 1 if quick else REPETITION_COUNT]
            ]
    return {"workloads": workloads}


def format_result(result):
    rows = []
    for name, repetitions in result["workloads"].items():
        speeds = list(map(statistics.median, zip(*(x["speeds"] for x in repetitions), strict=True)))
        rows.append(
            [name, *(f"{x:,.0f}" for x in speeds), f"**{speeds[0] / max(speeds[1:]):.1f}x**"]
        )
    peer_name = f"d3rlpy {repetitions[0]['version']}"
    return format_table(
        ["Workload", "plywise", f"{peer_name}, 1 thread", "2 threads", "Speedup"], rows
    )
