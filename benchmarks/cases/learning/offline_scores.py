"""BC, IQL and TD3+BC on self-recorded MuJoCo logs, and the accuracy of fitted Q evaluation."""

import itertools
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.subprocess_runner import SEEDS, format_flags, format_table, run_cli
from plywise.storage.metrics_file import read_rows

BEHAVIOUR_STEPS = {"Hopper-v5": (40_000, 80_000), "HalfCheetah-v5": (40_000, 80_000)}
"""The training steps of the half-trained and of the expert FlashSAC policy."""
RECORDED_STEPS, EVALUATION_EPISODES, DISCOUNT = 50_000, 10, 0.99
RUNS = [("mixed", "bc"), ("mixed", "iql"), ("mixed", "td3-bc"), ("expert", "bc")]
CLEAR_GAP = 0.2
"""Two policies differ clearly if their discounted returns differ by this fraction of the larger."""
PARALLEL_PARTS = 2


def list_parts(quick):
    return list(BEHAVIOUR_STEPS)[: 1 if quick else None]


def record_datasets(env, directory, quick):
    """Returns the files of each dataset. Half of the mixed one is random."""
    medium_steps, expert_steps = (steps // (8 if quick else 1) for steps in BEHAVIOUR_STEPS[env])
    run, paths = directory / "behaviour", {}

    def record_dataset(name, *arguments):
        paths[name] = directory / f"{name}.npz"
        flags = {"steps": RECORDED_STEPS // (10 if quick else 1), "out": paths[name]}
        run_cli("record", *arguments, *format_flags(flags | {"seed": SEEDS[0]}))

    record_dataset("random", "random", "--env", env)
    flags = {"steps": medium_steps, "eval_episodes": 0, "seed": SEEDS[0], "out": run}
    run_cli("train", "flash-sac", env, *format_flags(flags))
    record_dataset("medium", run, "--no-deterministic")
    run_cli("resume", run, "--steps", expert_steps)
    record_dataset("expert", run)
    return {"mixed": [paths["random"], paths["medium"]], "expert": [paths["expert"]]}


def measure_run(env, algorithm, data, seed, run, quick):
    """Trains with the defaults and no environment, and then records the policy's true returns."""
    flags = {"seed": seed, "out": run, "eval_every": 0} | ({"updates": 500} if quick else {})
    summary = run_cli("train", algorithm, *(f"--data={x}" for x in data), *format_flags(flags))
    row = read_rows(run / "metrics.jsonl")[-1]
    flags = {"env": env, "episodes": EVALUATION_EPISODES, "seed": seed, "out": f"{run}.npz"}
    run_cli("record", run, *format_flags(flags))
    with np.load(f"{run}.npz") as arrays:
        episode_ends = np.flatnonzero(arrays["terminations"] | arrays["truncations"]) + 1
        episodes = np.split(arrays["rewards"].astype(float), episode_ends[:-1])
    return {
        "return": statistics.fmean(map(sum, episodes)),
        "discounted_return": statistics.fmean(x @ DISCOUNT ** np.arange(len(x)) for x in episodes),
        "estimate": row["fqe/discounted_return"],
        "logged_return": row["data/mean_return"],
        "logged_discounted_return": row["data/discounted_return"],
        "cpu_seconds": summary["cpu_seconds"],
    }


def measure_part(env, quick):
    with tempfile.TemporaryDirectory() as directory:
        datasets = record_datasets(env, Path(directory), quick)
        return {
            f"{dataset}/{algorithm}": [
                measure_run(
                    env,
                    algorithm,
                    datasets[dataset],
                    seed,
                    Path(directory, f"{dataset}-{algorithm}-{seed}"),
                    quick,
                )
                for seed in SEEDS[: 1 if quick else 3]
            ]
            for dataset, algorithm in RUNS
        }


def list_ranking_outcomes(runs):
    """Returns, for each pair of clearly different policies, whether FQE orders it correctly."""
    return [
        (first["estimate"] - second["estimate"]) * (first_return - second_return) > 0
        for first, second in itertools.combinations(runs, 2)
        for first_return, second_return in [
            (first["discounted_return"], second["discounted_return"])
        ]
        if abs(first_return - second_return)
        > CLEAR_GAP * max(abs(first_return), abs(second_return))
    ]


def format_result(result):
    columns = {
        "return": "Return",
        "logged_return": "Logged return",
        "discounted_return": "Discounted return",
        "estimate": "FQE estimate",
        "logged_discounted_return": "Logged, discounted",
        "cpu_seconds": "CPU seconds",
    }
    rows, outcomes = [], []
    for env, runs_by_name in result["parts"].items():
        for name, runs in runs_by_name.items():
            medians = (statistics.median(run[key] for run in runs) for key in columns)
            rows.append([env, *name.split("/"), *(f"{x:,.0f}" for x in medians)])
        mixed_runs = (runs for name, runs in runs_by_name.items() if name.startswith("mixed/"))
        outcomes += list_ranking_outcomes(itertools.chain(*mixed_runs))
    return (
        f"{format_table(['Environment', 'Dataset', 'Algorithm', *columns.values()], rows)}\n\n"
        f"On mixed data, FQE orders {sum(outcomes)} of the {len(outcomes)} pairs of policies "
        f"correctly whose discounted returns differ by more than {CLEAR_GAP:.0%}."
    )
