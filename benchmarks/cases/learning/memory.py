"""Delayed-recall accuracy of MERLIN, recurrent PPO and feed-forward PPO."""

import dataclasses
import tempfile
from pathlib import Path

import plywise
from benchmarks import ENVS_DIRECTORY
from benchmarks.envs.cue_recall import Cue
from benchmarks.harness.plots import get_curve, plot_curves
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_in_parallel, run_training

DELAYS, STEPS = (10, 30), 80_000
VARIANTS = {"MERLIN": ("merlin",), "Recurrent PPO": ("ppo", "--recurrent"), "PPO": ("ppo",)}


def measure_run(delay, variant, seed):
    algorithm, *options = VARIANTS[variant]
    options += ["--env-kwargs", f'{{"delay": {delay}}}', "--steps", STEPS, "--eval-every", 8000]
    with tempfile.TemporaryDirectory() as directory:
        run_training(
            algorithm,
            f"{ENVS_DIRECTORY}/cue_recall.py:Cue",
            seed,
            *options,
            "--eval-episodes",
            200,
            directory=directory,
            use_cold_cache=False,
        )
        run = plywise.Run(Path(directory, "run"))
        result, policy = {"curve": get_curve(run.history)}, plywise.load(run, "latest")
    if variant == "MERLIN":
        ablated_agent = dataclasses.replace(policy.agent.options, memory_reads=False).build(
            policy.spec
        )
        policy = plywise.Policy(ablated_agent, policy.spec, policy.weights)
        result["return_without_reads"] = plywise.evaluate(
            policy, lambda: Cue(delay), episodes=200, num_envs=200
        ).mean
    return result


def measure_case(quick):
    def measure_variant(delay, variant):
        return run_in_parallel(
            measure_run, [(delay, variant, seed) for seed in SEEDS[: 1 if quick else 3]]
        )

    return {
        "tasks": {
            f"Delay {delay}": {variant: measure_variant(delay, variant) for variant in VARIANTS}
            for delay in DELAYS
        }
    }


def format_result(result):
    def format_cells(variant, get_score):
        return [
            ", ".join(f"{get_score(run):.0%}" for run in variants[variant])
            for variants in result["tasks"].values()
        ]

    rows = [
        [variant, *format_cells(variant, lambda run: run["curve"][-1][1])] for variant in VARIANTS
    ]
    rows.insert(
        1,
        [
            "MERLIN, memory reads zeroed",
            *format_cells("MERLIN", lambda run: run["return_without_reads"]),
        ],
    )
    return format_table(["Accuracy, by seed", *result["tasks"]], rows)


def plot_result(result):
    tasks = result["tasks"].items()
    curves = {
        task: {variant: [run["curve"] for run in runs] for variant, runs in variants.items()}
        for task, variants in tasks
    }
    return plot_curves(curves, "Accuracy")
