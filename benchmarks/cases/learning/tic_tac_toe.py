"""Whether any sequence of legal opponent moves defeats a trained tic-tac-toe policy."""

import tempfile
from pathlib import Path

from tic_tac_toe import audit_policy

import plywise
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_training


def measure_case(quick):
    runs = []
    for seed in SEEDS[: 1 if quick else 3]:
        with tempfile.TemporaryDirectory() as directory:
            step_flags = ("--steps", 300_000) if quick else ()
            run = run_training(
                "muzero",
                "pgx/tic_tac_toe",
                seed,
                *step_flags,
                directory=directory,
                use_cold_cache=False,
            )
            runs.append(run | audit_policy(plywise.load(Path(directory, "run")).act))
    return {"runs": runs}


def format_result(result):
    header = [
        "Seed",
        "Moves",
        "CPU seconds",
        "Lost moving first",
        "Lost moving second",
        "Suboptimal moves",
    ]
    rows = [
        [
            run["seed"],
            f"{run['steps']:,}",
            f"{run['cpu_seconds']:.0f}",
            *("{} of {} games".format(*run[player_order]) for player_order in ("first", "second")),
            f"{run['errors']} of {run['positions']:,} states",
        ]
        for run in result["runs"]
    ]
    return format_table(header, rows)
