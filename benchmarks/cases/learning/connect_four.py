"""AlphaZero after a fixed duration of self-play, against UCT with 1,000 rollouts per move."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_cli

MINUTES, GAME_COUNT = 30, 200


def train_and_evaluate_agent(algorithm, quick, core_count):
    minutes = 2 if quick else MINUTES
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        command = ["taskset", "-c", f"0-{core_count - 1}", sys.executable, "-m", "plywise", "train"]
        command += [algorithm, "pgx/connect_four", "--seed", SEEDS[0], "--steps", 10**10]
        with subprocess.Popen([*map(str, command), "--out", run_directory]) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60 * minutes)
                raise RuntimeError(f"{command} exited before {minutes} minutes")
            # On SIGTERM, the run saves a checkpoint and exits.
            process.terminate()
        options = "--latest", "--opponent", "rollouts", "--simulations", 64, "--seed", SEEDS[0]
        options += (
            "--episodes",
            GAME_COUNT,
            "--num-envs",
            50,
            *["--plan"] * (algorithm == "alphazero"),
        )
        result = run_cli("eval", run_directory, *options, cache=directory)
        summary = json.loads((run_directory / "summary.json").read_text())
    description = {"algorithm": algorithm, "minutes": minutes, "updates": summary["updates"]}
    return description | {key: result[key] for key in ("seats", "distinct_games", "policy_steps")}


def measure_case(quick):
    return train_and_evaluate_agent("alphazero", quick, core_count=2)


def format_result(run):
    row = [
        *(run[key] for key in ("algorithm", "minutes")),
        *(f"{run[key]:,}" for key in ("policy_steps", "updates")),
        *("{wins}, {draws}, {losses}".format(**record) for record in run["seats"].values()),
        f"**{sum(record['wins'] for record in run['seats'].values()) / GAME_COUNT:.1%}**",
    ]
    header = [
        "",
        "Minutes",
        "Steps",
        "Updates",
        "First player: wins, draws, losses",
        "Second player",
        "Win rate",
    ]
    return format_table(header, [row])
