"""CPU time per step and peak memory when one dimension of the job is scaled by 10."""

import tempfile

from benchmarks import ENVS_DIRECTORY
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_harness_module,
    run_in_parallel,
)

ENV = f"{ENVS_DIRECTORY}/ring_walk.py:RingWalk"
BASE_OPTIONS = {
    "ppo": {"num_envs": 8, "timed_steps": 40_960},
    "sac": {"num_envs": 8, "timed_steps": 1600, "replay_size": 10_000, "hidden_sizes": [64, 64]},
    "muzero": {"num_envs": 8, "timed_steps": 800, "replay_size": 10_000},
    "mbpo": {"num_envs": 1, "timed_steps": 400, "replay_size": 1000, "updates_per_step": 1},
    "pi-iw": {"num_envs": 8, "timed_steps": 16_000, "replay_size": 400},
}
DIMENSIONS = {"replay_size": "Replay", "num_envs": "Environments", "size": "Observation"}
DIMENSIONS |= {"length": "Episode", "run": "Run"}
TIMED_RECORD_COUNT = 2
"""The number of final logging intervals that are timed."""
SIMULATOR_CALLS_PER_STEP = {"pi-iw": 51}


def measure_step_cost(algorithm, dimension):
    options = {"size": 50, "length": 20} | BASE_OPTIONS[algorithm]
    if dimension in options:
        options[dimension] *= 10
    options["env_kwargs"] = {name: options.pop(name) for name in ("size", "length")}
    # The replay buffer is full before timing starts, and each logging interval has a checkpoint.
    interval, fill_steps = (
        options.pop("timed_steps") // TIMED_RECORD_COUNT,
        options.get("replay_size", 0),
    )
    fill_steps *= SIMULATOR_CALLS_PER_STEP.get(algorithm, 1)
    options |= {"warmup_steps": fill_steps} if fill_steps else {}
    record_count = -(-fill_steps // interval) + (1 + TIMED_RECORD_COUNT) * (
        10 if dimension == "run" else 1
    )
    options |= {"steps": record_count * interval, "log_every": interval}
    options |= {"checkpoint_every": interval, "eval_episodes": 0, "seed": SEEDS[0], "workers": 0}
    job = {"algorithm": algorithm, "env": ENV, "options": options}
    # Every run has a cold compilation cache, so that peak memory is comparable.
    with tempfile.TemporaryDirectory() as cache:
        samples, resources = run_harness_module("memory_monitor", job, cache=cache)
    first_sample, last_sample = samples[-1 - TIMED_RECORD_COUNT], samples[-1]
    seconds = last_sample["cpu_seconds"] - first_sample["cpu_seconds"]
    return {
        "step": seconds / (last_sample["steps"] - first_sample["steps"]),
        "megabytes": resources["megabytes"],
    }


def measure_case(quick):
    jobs = [
        (algorithm, dimension)
        for algorithm in list(BASE_OPTIONS)[: 1 if quick else None]
        for dimension in ("", *DIMENSIONS)
        if dimension != "replay_size" or dimension in BASE_OPTIONS[algorithm]
    ]
    runs = {}
    for (algorithm, dimension), result in zip(
        jobs, run_in_parallel(measure_step_cost, jobs), strict=True
    ):
        runs.setdefault(algorithm, {})[dimension] = result
    return {"runs": runs}


def format_result(result):
    def format_cell(run, base):
        return f"{run['step'] / base['step']:.2f}x, {run['megabytes'] - base['megabytes']:+,.0f} MB"

    rows = [
        [name, f"{runs['']['step'] * 1e6:,.0f} µs, {runs['']['megabytes']:,.0f} MB"]
        + [
            format_cell(runs[dimension], runs[""]) if dimension in runs else ""
            for dimension in DIMENSIONS
        ]
        for name, runs in result["runs"].items()
    ]
    return format_table(["", "Step time, peak memory", *DIMENSIONS.values()], rows)
