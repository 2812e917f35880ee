"""The general-purpose agents with their defaults, on 13 tasks, at an equal CPU time per run."""

import os
import queue
from typing import NamedTuple

from benchmarks.harness.random_policy import measure_random_return
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_median,
    format_table,
    run_harness_module,
)


class Task(NamedTuple):
    algorithms: tuple[str, ...]
    episode_count: int
    """Evaluation episodes per run: more where they are short or their returns vary widely."""


DISCRETE_ALGORITHMS = ("ppo", "sac", "dqn", "pqn")
CONTINUOUS_ALGORITHMS = ("ppo", "sac", "td3", "flash-sac")
ALGORITHMS = tuple(dict.fromkeys(CONTINUOUS_ALGORITHMS + DISCRETE_ALGORITHMS))
TASKS_BY_HALF = {
    # No default may be chosen from results on this half.
    "reported": {
        "Acrobot-v1": Task(DISCRETE_ALGORITHMS, 50),
        "Taxi-v4": Task(DISCRETE_ALGORITHMS, 100),
        "gymnax/Freeway-MinAtar": Task(DISCRETE_ALGORITHMS, 10),
        "MountainCarContinuous-v0": Task(CONTINUOUS_ALGORITHMS, 20),
        "InvertedDoublePendulum-v5": Task(CONTINUOUS_ALGORITHMS, 20),
        "Reacher-v5": Task(CONTINUOUS_ALGORITHMS, 100),
    },
    "tuning": {
        "CartPole-v1": Task(DISCRETE_ALGORITHMS, 20),
        "FrozenLake-v1": Task(DISCRETE_ALGORITHMS, 500),
        "MountainCar-v0": Task(DISCRETE_ALGORITHMS, 50),
        "gymnax/Breakout-MinAtar": Task(DISCRETE_ALGORITHMS, 50),
        "jumanji/Snake-v1": Task(DISCRETE_ALGORITHMS, 20),
        "Pendulum-v1": Task(CONTINUOUS_ALGORITHMS, 100),
        "Hopper-v5": Task(CONTINUOUS_ALGORITHMS, 20),
    },
}
TRAINING_SECONDS, QUICK_TRAINING_SECONDS = 55, 2
TARGET_SCORE = 0.9
RANDOM_POLICY = "random"
PARALLEL_PARTS = os.process_cpu_count() or 1

_free_core_indices = queue.SimpleQueue()
for _core_index in range(PARALLEL_PARTS):
    _free_core_indices.put(_core_index)


def list_parts(quick):
    """Returns names of the form HALF/ALGORITHM/ENV. A quick run trains only on the tuning half."""
    return [
        f"{half}/{algorithm}/{env}"
        for half, tasks in TASKS_BY_HALF.items()
        for env, task in tasks.items()
        for algorithm in (RANDOM_POLICY, *task.algorithms)
        if not quick or env in ("CartPole-v1", "Pendulum-v1")
    ]


def measure_part(name, quick):
    """Returns one record per seed, each with a `held_out_return`."""
    half, algorithm, env = name.split("/", 2)
    episode_count = TASKS_BY_HALF[half][env].episode_count
    if algorithm == RANDOM_POLICY:
        return [{"held_out_return": measure_random_return(env, episode_count)}]
    job = {"algorithm": algorithm, "env": env, "episodes": episode_count}
    job["seconds"] = QUICK_TRAINING_SECONDS if quick else TRAINING_SECONDS
    job["core_index"], runs = _free_core_indices.get(), []
    try:
        for seed in SEEDS[: 1 if quick else 3]:
            run, resources = run_harness_module("timed_training", job | {"seed": seed})
            runs.append({"seed": seed} | run | resources)
    finally:
        _free_core_indices.put(job["core_index"])
    return runs


def compute_scores(median_returns, random_return):
    """Maps each return linearly, so that `random_return` is 0 and the best return is 1.

    If no return exceeds `random_return`, every score is 0.
    """
    span = max(median_returns.values()) - random_return
    return {
        algorithm: (median_return - random_return) / span if span > 0 else 0.0
        for algorithm, median_return in median_returns.items()
    }


def format_cell(runs, median_return, score):
    steps = compute_median(runs, lambda run: run["steps"])
    seconds = compute_median(runs, lambda run: run["cpu_seconds"])
    score_text = f"**{score:.2f}**" if score >= TARGET_SCORE else f"{score:.2f}"
    return f"{score_text} ({median_return:.4g}; {steps / 1000:,.0f}k steps; {seconds:.0f} s)"


def format_half(half, parts):
    rows, all_scores, tasks = [], [], TASKS_BY_HALF[half]
    for env, task in tasks.items():
        runs_by_algorithm = {
            algorithm: runs
            for algorithm in (RANDOM_POLICY, *task.algorithms)
            if (runs := parts.get(f"{half}/{algorithm}/{env}"))
        }
        medians = {
            algorithm: compute_median(runs, lambda run: run["held_out_return"])
            for algorithm, runs in runs_by_algorithm.items()
        }
        random_return = medians.pop(RANDOM_POLICY, None)
        if random_return is None or not medians:
            continue
        scores = compute_scores(medians, random_return)
        all_scores += scores.values()
        cells = dict.fromkeys(task.algorithms, "unmeasured") | {
            algorithm: format_cell(runs_by_algorithm[algorithm], medians[algorithm], score)
            for algorithm, score in scores.items()
        }
        rows.append([env, f"{random_return:.4g}", *(cells.get(x, "") for x in ALGORITHMS)])
    if not rows:
        return f"The {half} half is unmeasured."
    pair_count = sum(len(task.algorithms) for task in tasks.values())
    success_count = sum(score >= TARGET_SCORE for score in all_scores)
    summary = (
        f"In the {half} half, {success_count} of {len(all_scores)} pairs "
        f"({success_count / len(all_scores):.0%}) score {TARGET_SCORE} or more."
    )
    if len(all_scores) < pair_count:
        summary += f" Another {pair_count - len(all_scores)} are unmeasured."
    return f"{summary}\n\n{format_table(['Task', 'Random policy', *ALGORITHMS], rows)}"


def format_result(result):
    return "\n\n".join(format_half(half, result["parts"]) for half in TASKS_BY_HALF)
