"""Runs the plywise part of a benchmark case on several source trees, interleaved.

python -m benchmarks.compare_trees equal_work ../released . --seeds 3 --match CartPole

The trees run in short alternating time slices, so a change in the machine's speed affects them
equally. Each measured duration is divided by the number of trees, which gives the active time.
"""

import argparse
import itertools
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.cases.throughput import cold_start, equal_work, ppo_speed, time_to_score
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_training

SLICE_SECONDS = 0.1
TIME_EXPONENTS = {"speed": -1, "steps": 0, "reached": 0, "cpu_seconds": 0}
"""The power of time in the unit of each measurement that is not a wall-clock duration."""


def measure_time_to_score(env, task, seed):
    arguments = task["algorithm"], env, seed, "--until", task["until"], *task.get("flags", ())
    result = {}
    with tempfile.TemporaryDirectory() as directory:
        for cache in ("cold", "warm"):
            run = run_training(*arguments, directory=directory, name=cache)
            result[f"{cache} seconds"] = time_to_score.summarise_run(run)["seconds"]
    return result | {name: run[name] for name in ("eval_seconds", "steps", "reached")}


def list_cases(case_name):
    """Returns, by title, a function from a seed to its measurements."""
    if case_name == "cold_start":
        return {
            f"{algorithm} {env}": partial(cold_start.measure_cold_start, algorithm, env)
            for algorithm, env in cold_start.WORKLOADS.items()
        }
    if case_name == "equal_work":
        return {
            name: partial(equal_work.measure_plywise, *case[:3])
            for name, case in (ppo_speed.WORKLOADS | equal_work.WORKLOADS).items()
        }
    return {
        env: partial(measure_time_to_score, env, case) for env, case in time_to_score.TASKS.items()
    }


def measure_in_time_slices(measure_seed, seed, sources):
    """Returns `measure_seed(seed)` for each of `sources`."""

    def measure_source(source, connection):
        os.environ["PYTHONPATH"] = str(source)
        connection.send(measure_seed(seed))

    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in sources]
    processes = [
        context.Process(target=measure_source, args=(source, sender))
        for source, (_, sender) in zip(sources, pipes, strict=True)
    ]

    def send_signal(process, signal_number):
        if process.is_alive():
            os.killpg(process.pid, signal_number)

    try:
        for process in processes:
            process.start()
            os.setpgid(process.pid, 0)
            send_signal(process, signal.SIGSTOP)
        for process in itertools.cycle(processes):
            send_signal(process, signal.SIGCONT)
            time.sleep(SLICE_SECONDS)
            send_signal(process, signal.SIGSTOP)
            if not any(other_process.is_alive() for other_process in processes):
                break
    finally:
        for process in processes:
            send_signal(process, signal.SIGKILL)
    if any(process.exitcode for process in processes):
        raise SystemExit("a measurement failed")
    return [
        {
            name: value / len(sources) ** TIME_EXPONENTS.get(name, 1)
            for name, value in receiver.recv().items()
        }
        for receiver, _ in pipes
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["cold_start", "equal_work", "time_to_score"])
    parser.add_argument(
        "trees", nargs="+", type=Path, help="the baseline checkouts, then the new one"
    )
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, len(SEEDS) + 1))
    parser.add_argument("--match", default="", help="only the cases whose title contains this")
    arguments = parser.parse_args()
    sources = [tree.resolve() / "src" for tree in arguments.trees]
    for source in sources:
        if not (source / "plywise").is_dir():
            parser.error(f"{source} does not contain plywise")
    rows = []
    for title, measure_seed in list_cases(arguments.case).items():
        if arguments.match not in title:
            continue
        results = []
        for seed in SEEDS[: arguments.seeds]:
            results.append(measure_in_time_slices(measure_seed, seed, sources))
            print(title, seed, *results[-1], flush=True)
        for name in results[0][0]:
            medians = [
                statistics.median(run[name] for run in runs) for runs in zip(*results, strict=True)
            ]
            ratios = ", ".join(
                f"{medians[-1] / baseline:.2f}" for baseline in medians[:-1] if baseline
            )
            rows.append([title, name, *(f"{median:,.1f}" for median in medians), ratios])
    print(format_table(["Case", "Median of", *arguments.trees, "New / baseline"], rows))


if __name__ == "__main__":
    main()
