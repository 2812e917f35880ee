"""RPC on Pendulum at two information budgets, compared with SAC under observation dropout."""

import statistics
import tempfile
from pathlib import Path

import plywise
from benchmarks.harness.plots import get_curve, plot_curves
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_in_parallel, run_training

STEPS, DROP_RATES = 10_000, (0, 0.5, 0.75)
VARIANTS = {f"RPC, {nats} nats": ("rpc", "--information-budget", nats) for nats in (1, 0.3)}
VARIANTS["SAC"] = ("sac",)


def measure_run(variant, seed):
    algorithm, *options = VARIANTS[variant]
    options += ["--steps", STEPS, "--eval-every", 1000, "--eval-episodes", 8]
    with tempfile.TemporaryDirectory() as directory:
        run_training(
            algorithm, "Pendulum-v1", seed, *options, directory=directory, use_cold_cache=False
        )
        run = plywise.Run(Path(directory, "run"))
        history, policy = run.history, plywise.load(run, "latest")
    scores = [
        plywise.evaluate(
            policy, "Pendulum-v1", episodes=64, seed=seed, drop_observations=drop_rate
        ).mean
        for drop_rate in DROP_RATES
    ]
    nats = get_curve(history, "learner/information")
    return {
        "curve": get_curve(history),
        "nats": nats,
        "multiplier": get_curve(history, "learner/price"),
        "scores": scores,
    }


def measure_case(quick):
    seeds = SEEDS[: 1 if quick else 3]
    return {
        "variants": {
            variant: run_in_parallel(measure_run, [(variant, seed) for seed in seeds])
            for variant in VARIANTS
        }
    }


def format_result(result):
    def format_last_values(runs, key):
        return ", ".join(f"{run[key][-1][1]:.2g}" for run in runs if run[key])

    def format_scores(runs, index):
        returns = [run["scores"][index] for run in runs]
        return f"**{statistics.median(returns):.0f}** ({', '.join(f'{x:.0f}' for x in returns)})"

    rows = [
        [
            variant,
            format_last_values(runs, "nats"),
            format_last_values(runs, "multiplier"),
            *(format_scores(runs, index) for index in range(len(DROP_RATES))),
        ]
        for variant, runs in result["variants"].items()
    ]
    return format_table(
        ["", "Nats per step", "Lagrange multiplier", *(f"{x:.0%} dropped" for x in DROP_RATES)],
        rows,
    )


def plot_result(result):
    def get_curves(key):
        variants = result["variants"].items()
        return {variant: [run[key] for run in runs] for variant, runs in variants if runs[0][key]}

    return plot_curves(
        {"Greedy return": get_curves("curve"), "Nats per step": get_curves("nats")}, ""
    )
