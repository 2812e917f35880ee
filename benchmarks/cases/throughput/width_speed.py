"""Simulator calls per second during training, against a network-only bound, and memory use."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import plywise
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    train_with_history,
)
from plywise.collectors.base import StepCounters
from plywise.collectors.width_planner import WidthPlanner
from plywise.config.run_config import RunConfig
from plywise.training.builder import TrainingComponents

MAZE, TREE_COUNT = "maze/two-walls", 8
BASELINE = {"simulations": 50, "batch_size": 32, "updates_per_step": 0.02, "replay_size": 1000}
BASELINE |= {"hidden_sizes": [256]}
BASELINE |= {"optimizer": "rmsprop", "learning_rate": 7e-4, "l2": 1e-3, "discount": 0.99}


def measure_upper_bound():
    """Returns the calls/s if each cost only a forward pass (batch size 8) and 1/50 of an update."""
    with contextlib.ExitStack() as stack:
        components = TrainingComponents(
            RunConfig.from_options("pi-iw", MAZE, BASELINE, use_preset=False), MAZE, stack
        )
        state, agent = components.init_train_state(0), components.policy.agent
        components.collector.start_collection(0)
        trajectory = components.collector.collect_trajectory(
            state.agent.policy, StepCounters(0, 0, 0)
        )
        train_step = components.compile_train_step()
        evaluate_states, seconds = jax.jit(agent.evaluate_states), []
        for _ in range(31):
            weights = jax.block_until_ready(agent.unpack_policy(state.agent.policy))
            start_time = time.perf_counter()
            for _ in range(BASELINE["simulations"]):
                jax.block_until_ready(evaluate_states(weights, trajectory.observation[0]))
            state, metric_sums = train_step(state, trajectory, np.uint32(0), np.int32(TREE_COUNT))
            metric_sums.block_until_ready()
            seconds.append(time.perf_counter() - start_time)
    return TREE_COUNT * BASELINE["simulations"] / statistics.median(seconds)


def measure_memory(steps):
    """Returns the peak resident MB and tree size per quarter of a run that reaches the node cap."""
    samples, plan_steps = [], WidthPlanner.plan_steps

    def plan_steps_and_sample_memory(self, *arguments):
        planned_steps = plan_steps(self, *arguments)
        samples.append(
            (
                psutil.Process().memory_info().rss / 1e6,
                [search.node_count for search in self.searches],
            )
        )
        return planned_steps

    WidthPlanner.plan_steps = plan_steps_and_sample_memory
    with tempfile.TemporaryDirectory() as directory:
        options = {"simulations": 2000, "updates_per_step": 0.001, "tiles": 16, "eval_episodes": 0}
        plywise.train("pi-hiw", "maze/many-rooms", steps=steps, out=Path(directory), **options)
    WidthPlanner.plan_steps = plan_steps
    quarters = np.array_split(np.arange(len(samples)), 4)
    return [
        [
            max(samples[index][0] for index in quarter),
            max(max(samples[index][1]) for index in quarter),
        ]
        for quarter in quarters
    ]


def measure_case(quick):
    repetitions = []
    for seed in SEEDS[: 1 if quick else 3]:
        options = BASELINE | {"steps": 60_000, "eval_episodes": 0}
        run = train_with_history("pi-iw", MAZE, seed, *format_flags(options))
        repetitions.append(
            {
                "speed": compute_throughput(run["history"]),
                "upper_bound": measure_upper_bound(),
                "peak_megabytes": run["megabytes"],
            }
        )
    return {"repetitions": repetitions, "memory": measure_memory(100_000 if quick else 300_000)}


def format_result(result):
    def format_row(title, values, format_spec):
        formatted_values = ", ".join(format(value, format_spec) for value in values)
        return [title, format(statistics.median(values), format_spec), formatted_values]

    repetitions = result["repetitions"]
    rows = [
        format_row("Simulator calls/s", [x["speed"] for x in repetitions], ".0f"),
        format_row("Network-only upper bound", [x["upper_bound"] for x in repetitions], ".0f"),
        format_row(
            "Fraction of the bound", [x["speed"] / x["upper_bound"] for x in repetitions], ".0%"
        ),
        format_row("Peak memory, MB", [x["peak_megabytes"] for x in repetitions], ".0f"),
    ]
    megabytes, node_counts = (
        [f"{x:,.0f}" for x in column] for column in zip(*result["memory"], strict=True)
    )
    memory_table = format_table(
        ["Quarter of the run", 1, 2, 3, 4],
        [["Peak MB", *megabytes], ["Largest tree", *node_counts]],
    )
    return f"{format_table(['pi-IW+', 'Median', 'Each repetition'], rows)}\n\n{memory_table}"
