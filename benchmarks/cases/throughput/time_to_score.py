"""Process time, excluding evaluation, until 20 greedy episodes reach a target score."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_peer, run_training
from plywise.agents.on_policy.options import AUTO_ENTROPY_WEIGHT
from plywise.config.run_config import read_config

TIMEOUT_FACTOR = 2.5
"""A peer's timeout, as a multiple of plywise's time with a cold cache."""

# `settings` are the hyperparameters of RL Baselines3 Zoo.
TASKS = {
    "CartPole-v1": {
        "algorithm": "ppo",
        "until": 475,
        "num_envs": 8,
        "steps": 100_000,
        "decaying": ["learning_rate", "clip_range"],
        "settings": {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98}
        | {"n_epochs": 20, "learning_rate": 1e-3, "clip_range": 0.2},
    },
    "Acrobot-v1": {
        "algorithm": "ppo",
        "until": -100,
        "flags": ["--eval-every", 4096],
        "num_envs": 16,
        "steps": 1_000_000,
        "normalise": True,
        "settings": {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4},
    },
    "LunarLander-v3": {
        "algorithm": "ppo",
        "until": 200,
        "num_envs": 16,
        "steps": 1_000_000,
        "settings": {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999}
        | {"n_epochs": 4, "ent_coef": 0.01},
    },
    "Pendulum-v1": {
        "algorithm": "sac",
        "until": -200,
        "num_envs": 1,
        "steps": 20_000,
        "threads": 2,
        "settings": {"learning_rate": 1e-3},
    },
}
PEER_OPTION_NAMES = {
    "ppo": {"rollout_steps": "n_steps", "epochs": "n_epochs", "gae_lambda": "gae_lambda"}
    | {"entropy_weight": "ent_coef", "clip_range": "clip_range"},
    "sac": {"target_rate": "tau", "warmup_steps": "learning_starts"},
}


def make_matched_job(config):
    names = PEER_OPTION_NAMES[config["algorithm"]] | {"discount": "gamma"}
    names |= {name: name for name in ("learning_rate", "batch_size")}
    settings = {peer_name: config[plywise_name] for plywise_name, peer_name in names.items()}
    if settings.get("ent_coef") == "auto":
        # Every PPO task here has discrete actions.
        settings["ent_coef"] = AUTO_ENTROPY_WEIGHT
    settings["policy_kwargs"] = {"net_arch": config["hidden_sizes"]}
    job = {name: config[name] for name in ("algorithm", "until", "num_envs", "steps")}
    return job | {"settings": settings, "normalise": config["algorithm"] == "ppo"}


def summarise_run(run):
    seconds = run["process_seconds"] - run["eval_seconds"]
    return {"seconds": seconds, "steps": run["steps"], "reached": run["reached"]}


def measure_seed(env, task, seed, directory, peer_cache, timeout_factor):
    runs = {}
    for cache in task.get("caches", ("cold", "warm")):
        arguments = task["algorithm"], env, seed, "--until", task["until"], *task.get("flags", ())
        runs[f"plywise, {cache}"] = summarise_run(
            run_training(*arguments, directory=directory, name=cache)
        )
    if "settings" not in task:
        return runs
    config = read_config(Path(directory, "cold/config.toml"))
    timeout = timeout_factor * runs["plywise, cold"]["seconds"]
    common_settings = {"env": env, "seed": seed, "threads": 1, "eval_every": config["eval_every"]}
    jobs = {"Zoo": task}
    if task["algorithm"] in PEER_OPTION_NAMES:
        jobs = {"matched": make_matched_job(config)} | jobs
    for library in ("SB3", "SBX"):
        for settings_name, job in jobs.items():
            job = common_settings | job | {"timeout": timeout}
            if peer_cache and library == "SBX" and seed == SEEDS[0]:
                run_peer(library, job | {"timeout": 1e9, "until": -1e9}, cache=peer_cache)
            run = summarise_run(run_peer(library, job, cache=peer_cache))
            runs[f"{library}, {settings_name} settings"] = run
    return runs


def measure_tasks(tasks, quick, timeout_factor):
    """Times plywise on each of `tasks`, and the peers on those that have `settings`."""
    results = {}
    for env, task in tasks.items():
        # CartPole is the warm-cache comparison, so SBX also gets a compilation cache.
        with tempfile.TemporaryDirectory() as cache_directory:
            for seed in SEEDS[: 1 if quick else 3]:
                with tempfile.TemporaryDirectory() as directory:
                    runs = measure_seed(
                        env,
                        task,
                        seed,
                        directory,
                        cache_directory if env == "CartPole-v1" else None,
                        timeout_factor,
                    )
                print(env, seed, runs, flush=True)
                for name, run in runs.items():
                    results.setdefault(env, {}).setdefault(name, []).append(run)
    return {"tasks": results}


def format_seconds(run):
    return f"{'' if run['reached'] else 'over '}{run['seconds']:.1f}"


def get_median_run(runs):
    """Returns the median `seconds`: a lower bound unless each run at or below it has
    `reached` set.
    """
    seconds = statistics.median(run["seconds"] for run in runs)
    is_exact = all(run["reached"] for run in runs if run["seconds"] <= seconds)
    return {"seconds": seconds, "reached": is_exact}


def format_tasks(tasks, result):
    rows = []
    for env, libraries in result["tasks"].items():
        peers = [get_median_run(runs) for name, runs in libraries.items() if "plywise" not in name]
        fastest_peer = min(peers, key=lambda run: run["seconds"], default=None)
        for name, runs in libraries.items():
            speedup = ""
            if fastest_peer and "plywise" in name:
                ratio = fastest_peer["seconds"] / get_median_run(runs)["seconds"]
                speedup = f"{'' if fastest_peer['reached'] else 'at least '}{ratio:.1f}x"
            title = f"{tasks[env]['algorithm'].upper()}, {env} to {tasks[env]['until']}"
            rows.append(
                [
                    title if name == "plywise, cold" else "",
                    name,
                    format_seconds(get_median_run(runs)),
                    ", ".join(map(format_seconds, runs)),
                    ", ".join(f"{run['steps'] / 1e3:.1f}" for run in runs),
                    speedup,
                ]
            )
    header = [
        "Task",
        "Library",
        "Median, s",
        "Each seed",
        "Thousand steps",
        "Speedup over the best peer",
    ]
    return format_table(header, rows)


def measure_case(quick):
    return measure_tasks(TASKS, quick, TIMEOUT_FACTOR)


def format_result(result):
    return format_tasks(TASKS, result)
