"""Games written in Python, trained with the defaults and then checked in every state."""

import functools
import itertools
import operator
import tempfile
from pathlib import Path

import tic_tac_toe

import plywise
from benchmarks import ENVS_DIRECTORY
from benchmarks.envs.nim import HEAPS, Nim
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_in_parallel, run_training


def audit_nim(policy):
    """Counts suboptimal moves by Bouton's theorem: a state is losing if its heaps XOR to 0."""

    def is_losing(heaps):
        return not functools.reduce(operator.xor, heaps)

    game = Nim()
    winning_states = [
        x for x in itertools.product(*(range(size + 1) for size in HEAPS)) if not is_losing(x)
    ]
    error_count = 0
    for heaps in winning_states:
        mask = [move in game.legal_moves(heaps) for move in range(game.num_actions)]
        error_count += not is_losing(game.play(heaps, policy.act(game.observe(heaps), mask)))
    return {"errors": error_count, "positions": len(winning_states)}


def audit_tic_tac_toe(policy):
    return tic_tac_toe.audit_policy(
        lambda x, mask: policy.act({"observation": x, "action_mask": mask})
    )


GAMES = {
    "Nim": (f"{ENVS_DIRECTORY}/nim.py:Nim", audit_nim),
    "PettingZoo's tic-tac-toe": ("pettingzoo/classic.tictactoe_v3", audit_tic_tac_toe),
}


def measure_run(game, algorithm, seed):
    env, audit_policy = GAMES[game]
    with tempfile.TemporaryDirectory() as directory:
        run = run_training(algorithm, env, seed, directory=directory)
        policy = plywise.load(Path(directory, "run"))
        return run | {"game": game, "algorithm": algorithm} | audit_policy(policy)


def measure_case(quick):
    jobs = [("PettingZoo's tic-tac-toe", "muzero"), ("Nim", "muzero"), ("Nim", "alphazero")]
    return {"runs": run_in_parallel(measure_run, [(*job, SEEDS[0]) for job in jobs[2 * quick :]])}


def format_result(result):
    rows = [
        [
            *(run[key] for key in ("game", "algorithm", "seed")),
            f"{run['cpu_seconds']:.0f}",
            f"{run['errors']} of {run['positions']:,}",
            run["first"][0] + run["second"][0] if "first" in run else "",
        ]
        for run in result["runs"]
    ]
    header = [
        "Game",
        "Algorithm",
        "Seed",
        "CPU seconds",
        "States with a suboptimal move",
        "Games lost",
    ]
    return format_table(header, rows)
