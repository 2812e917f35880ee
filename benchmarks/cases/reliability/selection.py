"""Whether the selected policy and `reached` are valid on held-out episodes of a stochastic task."""

import statistics
import tempfile

import numpy as np

import plywise
from benchmarks.harness.subprocess_runner import SEEDS, format_table

ENV, UNTIL, RUN_COUNT, HELD_OUT_EPISODES = "FrozenLake-v1", 0.7, 20, 2000
STEPS_WITH_UNTIL, STEPS_WITHOUT, EVAL_EVERY = 300_000, 60_000, 5000


def evaluate_held_out(run, policy_name, seed):
    policy = plywise.load(run, policy_name)
    return plywise.evaluate(policy, ENV, episodes=HELD_OUT_EPISODES, num_envs=100, seed=seed)


def measure_selection(seed):
    with tempfile.TemporaryDirectory() as output_directory:
        options = {"steps": STEPS_WITHOUT, "eval_every": EVAL_EVERY, "seed": seed}
        run = plywise.train("ppo", ENV, out=output_directory, **options)
        best = latest = evaluate_held_out(run, "best", seed)
        if is_earlier := run.summary["best_steps"] != run.summary["steps"]:
            latest = evaluate_held_out(run, "latest", seed)
        differences = np.subtract(best.returns, latest.returns)
        return {
            "is_earlier": is_earlier,
            "is_worse": bool(
                differences.mean() < -2 * differences.std(ddof=1) / len(differences) ** 0.5
            ),
            "reported": run.summary["best_return"],
            "held_out_return": best.mean,
        }


def measure_until(seed):
    with tempfile.TemporaryDirectory() as output_directory:
        options = {"steps": STEPS_WITH_UNTIL, "eval_every": EVAL_EVERY, "seed": seed}
        run = plywise.train("ppo", ENV, out=output_directory, until=UNTIL, **options)
        summary = {name: run.summary[name] for name in ("reached", "steps")}
        return summary | {"held_out_return": evaluate_held_out(run, "best", seed).mean}


def measure_case(quick):
    seeds = range(SEEDS[0], SEEDS[0] + (1 if quick else RUN_COUNT))
    result = {"selections": [], "until": []}
    for name, measure_run in (("selections", measure_selection), ("until", measure_until)):
        for seed in seeds:
            result[name].append(measure_run(seed))
            print(name, seed, result[name][-1], flush=True)
    return result


def format_result(result):
    selections, reached = result["selections"], [run for run in result["until"] if run["reached"]]

    def count_runs(key):
        return f"{sum(run[key] for run in selections)} of {len(selections)}"

    def format_mean(key):
        return f"{statistics.fmean(run[key] for run in selections):.3f}"

    confirmed_count = sum(run["held_out_return"] >= UNTIL for run in reached)
    rows = [
        ["Runs that select an earlier policy than the latest", count_runs("is_earlier")],
        ["Runs whose policy is over two standard errors below the latest", count_runs("is_worse")],
        ["Mean `best_return`", format_mean("reported")],
        ["Mean return of those policies on held-out episodes", format_mean("held_out_return")],
        [f"Runs with `until` {UNTIL} that reach it", f"{len(reached)} of {len(result['until'])}"],
        [
            "Of those, runs that also reach it on held-out episodes",
            f"{confirmed_count} of {len(reached)}",
        ],
    ]
    return format_table(["Measure", "Result"], rows)
