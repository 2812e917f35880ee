"""Process time, excluding evaluation, until HER solves a goal-conditioned task, against SB3's."""

import tempfile
import time
from pathlib import Path

from benchmarks import ENVS_DIRECTORY
from benchmarks.cases.throughput.time_to_score import format_seconds, get_median_run, summarise_run
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_harness_module,
    run_peer,
)

ALGORITHM, EVAL_EVERY, CONTROL = "sac", 2000, "plywise, without HER"
TIMEOUT_FACTOR = 3.2
"""A peer's timeout, as a multiple of plywise's time with a cold cache."""
TASKS = {
    "GoalReachEnv": {
        "env": f"{ENVS_DIRECTORY / 'goal_reach.py'}:GoalReachEnv",
        "until": -7,
        "steps": 30_000,
    },
    # An episode that ends at the goal returns 1 or 0, so its mean is the success rate.
    "PointMaze_UMaze-v3": {
        "env": "PointMaze_UMaze-v3",
        "eval_env_kwargs": {"continuing_task": False},
        "until": 0.9,
        "steps": 100_000,
    },
}
# The hyperparameters of RL Baselines3 Zoo for FetchReach.
ZOO_JOB = {
    "num_envs": 1,
    "settings": {"gamma": 0.95, "learning_rate": 1e-3, "batch_size": 256, "learning_starts": 1000}
    | {"policy_kwargs": {"net_arch": [64, 64]}},
}
MAX_EPISODE_STEPS = 300


def make_matched_job(config):
    names = {"gamma": "discount", "tau": "target_rate", "learning_rate": "learning_rate"}
    settings = {name: config[x] for name, x in (names | {"batch_size": "batch_size"}).items()}
    iteration_steps = config["num_envs"] * config["rollout_steps"]
    settings |= {
        "policy_kwargs": {"net_arch": config["hidden_sizes"]},
        "train_freq": config["rollout_steps"],
        "gradient_steps": max(1, round(iteration_steps * config["updates_per_step"])),
        # SB3's buffer cannot be sampled before an episode has ended.
        "learning_starts": max(config["warmup_steps"], MAX_EPISODE_STEPS * config["num_envs"]),
    }
    return {"num_envs": config["num_envs"], "settings": settings}


def list_parts(quick):
    return [f"{name}/{seed}" for name in TASKS for seed in SEEDS[: 1 if quick else 3]]


def measure_part(name, quick):
    task_name, seed = name.split("/")
    task, runs = TASKS[task_name], {}
    with tempfile.TemporaryDirectory() as directory:

        def train(label, **options):
            job = task | {"algorithm": ALGORITHM, "seed": int(seed), "eval_every": EVAL_EVERY}
            job |= options | {"out": str(Path(directory, label))}
            start_time = time.perf_counter()
            result, _ = run_harness_module("score_timer", job, cache=Path(directory, "cache"))
            result["process_seconds"] = time.perf_counter() - start_time
            runs[label] = summarise_run(result) | {"score": result["score"]}
            return result

        result = train("plywise, cold")
        train("plywise, warm")
        train(CONTROL, steps=min(task["steps"], 2 * result["steps"]), her=False)
    jobs = {"matched": make_matched_job(result["config"]), "Zoo": ZOO_JOB}
    common_settings = {"algorithm": "sac", "her": True, "normalise": True, "threads": 1}
    common_settings |= {"seed": int(seed), "eval_every": EVAL_EVERY, "normalise_reward": False}
    timeout = TIMEOUT_FACTOR * runs["plywise, cold"]["seconds"]
    for label, job in jobs.items():
        result = run_peer("SB3", task | common_settings | job | {"timeout": timeout})
        runs[f"SB3, {label} settings"] = summarise_run(result) | {"score": result.get("score")}
    return runs


def format_result(result):
    rows = []
    for task_name, task in TASKS.items():
        parts = [part for name, part in result["parts"].items() if name.startswith(task_name)]
        runs_by_label = {label: [part[label] for part in parts] for label in next(iter(parts), ())}
        medians = {label: get_median_run(runs) for label, runs in runs_by_label.items()}
        peers = [run for label, run in medians.items() if label.startswith("SB3")]
        for label, runs in runs_by_label.items():
            peer, speedup = min(peers, key=lambda run: run["seconds"]), ""
            if label.startswith("plywise") and medians[label]["reached"]:
                ratio = peer["seconds"] / medians[label]["seconds"]
                speedup = f"{'' if peer['reached'] else 'at least '}{ratio:.1f}x"
            rows.append(
                [
                    f"{task_name} to {task['until']}" if label == "plywise, cold" else "",
                    label,
                    format_seconds(medians[label]),
                    ", ".join(map(format_seconds, runs)),
                    ", ".join(f"{run['steps'] / 1e3:.1f}" for run in runs),
                    ", ".join("none" if x["score"] is None else f"{x['score']:.3g}" for x in runs),
                    speedup,
                ]
            )
    header = ["Task", "Library", "Median, s", "Each seed", "Thousand steps", "Last evaluation"]
    return format_table([*header, "Speedup over the best peer"], rows)
