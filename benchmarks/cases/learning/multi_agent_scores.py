"""Mean returns of the multi-agent algorithms on mpe2, on 500 held-out episodes."""

import json
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np

import plywise
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)

SPREAD, SPEAKER, TAG = (
    f"pettingzoo/mpe2.simple_{name}_v4" for name in ("spread", "speaker_listener", "tag")
)
EPISODES = 500
SPREAD_VARIANTS = [(name, True) for name in ("maddpg", "matd3", "masac", "mad3pg")]
SPREAD_VARIANTS += [("maddpg", False), ("masac", False)]
ACTION_FORCES = 0.5 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


def select_scripted_actions(observations):
    """The speaker sends the goal; the listener minimises its resting distance from that goal."""
    velocity, landmarks, message = np.split(observations["listener_0"], [2, 8])
    goal = message @ landmarks.reshape(3, 2) if message.any() else landmarks.reshape(3, 2).mean(0)
    rest_positions = 0.1 * velocity + 0.4 * (0.75 * velocity + ACTION_FORCES)
    action = np.linalg.norm(goal - rest_positions, axis=1).argmin()
    return {"speaker_0": int(observations["speaker_0"].argmax()), "listener_0": int(action)}


def select_random_actions(observations, generator=np.random.default_rng(0)):  # noqa: B008
    return {name: int(generator.integers(3 if "speaker" in name else 5)) for name in observations}


def measure_run(algorithm, env, seed, options, eval_variants=((),)):
    with tempfile.TemporaryDirectory() as directory:
        run = run_training(algorithm, env, seed, "--workers", 0, *options, directory=directory)
        eval_arguments = "eval", Path(directory, "run"), "--episodes", EPISODES, "--seed", seed
        results = [
            run_cli(*eval_arguments, *eval_flags, cache=directory) for eval_flags in eval_variants
        ]
    return {"steps": run["steps"], "results": [summarise_returns(result) for result in results]}


def summarise_returns(result):
    returns = result["team_returns"] | {"all": result["returns"]}
    return {
        team: [statistics.fmean(x), statistics.stdev(x) / len(x) ** 0.5]
        for team, x in returns.items()
    }


def measure_case(quick):
    seeds = SEEDS[: 1 if quick else 3]
    # The threshold has a margin, because the evaluation that stops a run is biased upwards.
    stop_flags = "--steps", 500_000, "--until", -33, "--eval-episodes", 100
    jobs = [
        (
            name,
            SPREAD,
            seed,
            (*stop_flags, "--env-kwargs", json.dumps({"continuous_actions": is_continuous})),
        )
        for name, is_continuous in SPREAD_VARIANTS
        for seed in seeds
    ]
    jobs += [("maddpg", SPEAKER, seed, ("--steps", 60_000)) for seed in seeds]
    tag_flags = "--steps", 150_000, "--eval-every", 0, "--teams", json.dumps({"agent": "masac"})
    jobs += [
        ("matd3", TAG, seeds[0], tag_flags, ((), ("--team", "agent"), ("--team", "adversary")))
    ]
    *runs, tag_run = run_in_parallel(measure_run, jobs)
    groups = [runs[start : start + len(seeds)] for start in range(0, len(runs), len(seeds))]
    baseline_returns = [
        plywise.evaluate(policy, SPEAKER, episodes=EPISODES, seed=1).mean
        for policy in (select_random_actions, select_scripted_actions)
    ]
    return {
        "spread": groups[:-1],
        "speaker": groups[-1],
        "baseline_returns": baseline_returns,
        "tag": tag_run["results"],
    }


def get_scores(runs):
    return [run["results"][0]["all"][0] for run in runs]


def format_result(result):
    rows = [
        [
            f"`{name}`",
            "continuous" if is_continuous else "discrete",
            f"{statistics.median(get_scores(runs)):.1f}",
            ", ".join(f"{score:.1f}" for score in get_scores(runs)),
            ", ".join(f"{run['steps'] / 1000:.0f}" for run in runs),
        ]
        for (name, is_continuous), runs in zip(SPREAD_VARIANTS, result["spread"], strict=True)
    ]
    spread_table = format_table(
        ["`simple_spread`", "Actions", "Median", "Each seed", "Thousand steps"], rows
    )

    (random_return, scripted_return), speaker_scores = (
        result["baseline_returns"],
        get_scores(result["speaker"]),
    )
    normalised_scores = ", ".join(
        f"{(score - random_return) / (scripted_return - random_return):.0%}"
        for score in speaker_scores
    )
    row = [
        "`maddpg`, 60,000 steps",
        f"{random_return:.1f}",
        f"{scripted_return:.1f}",
        ", ".join(f"{x:.1f}" for x in speaker_scores),
    ]
    header = ["`simple_speaker_listener`", "Random", "Scripted", "Each seed", "Normalised score"]
    speaker_table = format_table(header, [[*row, normalised_scores]])

    trained_result, *random_opponent_results = result["tag"]
    rows = []
    for (team, name), random_result in zip(
        (("adversary", "matd3"), ("agent", "masac")), random_opponent_results, strict=True
    ):
        (mean, error), (random_mean, random_error) = trained_result[team], random_result[team]
        cells = f"{mean:.1f} ± {error:.1f}", f"{random_mean:.1f} ± {random_error:.1f}"
        rows.append(
            [
                f"{team}, `{name}`",
                *cells,
                f"{(mean - random_mean) / math.hypot(error, random_error):.1f}",
            ]
        )
    header = [
        "`simple_tag`, 150,000 steps",
        "Trained",
        "Replaced by random",
        "Difference, standard errors",
    ]
    return f"{spread_table}\n\n{speaker_table}\n\n{format_table(header, rows)}"
