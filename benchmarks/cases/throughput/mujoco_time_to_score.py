"""Process time, excluding evaluation, until FlashSAC and the peers reach MuJoCo target scores.

A part is one task and one contender. A peer's timeout is a multiple of plywise's stored median, so
plywise's part comes first.
"""

import json
import statistics
import tempfile

from benchmarks import RESULTS_DIRECTORY
from benchmarks.cases.throughput.time_to_score import format_seconds, get_median_run, summarise_run
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_peer, run_training
from plywise import FlashSAC

TARGET_SCORES = {"HalfCheetah-v5": 6000, "Walker2d-v5": 3000, "Hopper-v5": 2500, "Ant-v5": 3000}
UNRACED_SCORES = {"Humanoid-v5": 5000}
"""Tasks on which no peer is timed."""
MAX_STEPS, EVAL_EVERY = 1_000_000, 10_000
TIMEOUT_FACTORS = {"published": 8.5, "matched": 3.2}
PEER_ALGORITHMS = ("sac", "tqc", "crossq")
"""All from SBX, whose SAC is faster than SB3's in `equal_work`."""
CONTENDERS = [
    "plywise",
    *(f"{algorithm}-{settings}" for settings in TIMEOUT_FACTORS for algorithm in PEER_ALGORITHMS),
]
QUICK_OPTIONS = {"steps": 10_400, "eval_every": 10_400}


def make_peer_settings(algorithm, settings_name):
    """Returns the library's published defaults, or FlashSAC's sizes, rates and update ratio."""
    if settings_name == "published":
        return {"learning_starts": 10_000}
    defaults = FlashSAC()
    settings = {
        "policy_kwargs": {"net_arch": list(defaults.hidden_sizes)},
        "batch_size": defaults.batch_size,
        "learning_starts": defaults.warmup_steps,
        "learning_rate": defaults.learning_rate,
        "n_steps": defaults.n_step,
        "train_freq": defaults.rollout_steps,
        "gradient_steps": round(defaults.rollout_steps * defaults.updates_per_step),
    }
    # CrossQ has no target network.
    return settings if algorithm == "crossq" else settings | {"tau": defaults.target_rate}


def list_parts(quick):
    if quick:
        return ["Hopper-v5/plywise"]
    names = [f"{env}/plywise" for env in TARGET_SCORES | UNRACED_SCORES]
    return names + [f"{env}/{name}" for name in CONTENDERS[1:] for env in TARGET_SCORES]


def measure_plywise(env, seed, options):
    flags = "--steps", options["steps"], "--eval-every", options["eval_every"]
    target_score = (TARGET_SCORES | UNRACED_SCORES)[env]
    with tempfile.TemporaryDirectory() as directory:
        arguments = "flash-sac", env, seed, "--until", target_score, *flags
        return run_training(*arguments, directory=directory)


def measure_peer(env, seed, options, contender):
    algorithm, settings_name = contender.split("-")
    parts = json.loads((RESULTS_DIRECTORY / "cpu/mujoco_time_to_score.json").read_text())["parts"]
    seconds = get_median_run(parts[f"{env}/plywise"])["seconds"]
    job = {"algorithm": algorithm, "env": env, "seed": seed, "num_envs": 1, "threads": 2}
    job |= {"until": TARGET_SCORES[env], "timeout": TIMEOUT_FACTORS[settings_name] * seconds}
    return run_peer(
        "SBX", job | options | {"settings": make_peer_settings(algorithm, settings_name)}
    )


def measure_part(name, quick):
    (env, contender), runs = name.split("/"), []
    options = QUICK_OPTIONS if quick else {"steps": MAX_STEPS, "eval_every": EVAL_EVERY}
    for seed in SEEDS[: 1 if quick else 3]:
        if contender == "plywise":
            runs.append(summarise_run(measure_plywise(env, seed, options)))
        elif sum(not run["reached"] for run in runs) < 2:
            # After two timeouts, a third seed cannot lower the median.
            runs.append(summarise_run(measure_peer(env, seed, options, contender)))
        print(name, seed, runs[-1], flush=True)
    return runs


def compute_speedups(parts, settings_name):
    """Returns each task's speedup over the fastest peer, where all of them have been measured."""
    speedups = {}
    for env in TARGET_SCORES:
        names = [f"{env}/{algorithm}-{settings_name}" for algorithm in PEER_ALGORITHMS]
        if all(name in parts for name in names):
            peer_seconds = min(get_median_run(parts[name])["seconds"] for name in names)
            speedups[env] = peer_seconds / get_median_run(parts[f"{env}/plywise"])["seconds"]
    return speedups


def format_result(result):
    parts, rows = result["parts"], []
    for env, target_score in (TARGET_SCORES | UNRACED_SCORES).items():
        for contender in CONTENDERS:
            if runs := parts.get(f"{env}/{contender}"):
                is_peer = contender != "plywise"
                median_run = get_median_run(runs)
                ratio = median_run["seconds"] / get_median_run(parts[f"{env}/plywise"])["seconds"]
                rows.append(
                    [
                        "" if is_peer else f"{env} to {target_score:,}",
                        f"SBX, {contender.replace('-', ', ')}" if is_peer else "plywise, flash-sac",
                        format_seconds(median_run),
                        ", ".join(map(format_seconds, runs)),
                        ", ".join(f"{run['steps'] / 1e3:.0f}" for run in runs),
                        f"{'' if median_run['reached'] else 'over '}{ratio:.1f}x" * is_peer,
                    ]
                )
    header = ["Task", "Library", "Median, s", "Each seed", "Thousand steps", "Time over plywise's"]
    lines = [format_table(header, rows), ""]
    for settings_name in TIMEOUT_FACTORS:
        speedups = compute_speedups(parts, settings_name)
        summary = "not fully measured"
        if len(speedups) == len(TARGET_SCORES):
            summary = f"at least {statistics.geometric_mean(speedups.values()):.1f}x"
        lines.append(f"- Geometric mean speedup over the best {settings_name} peer: {summary}.")
    return "\n".join(lines)
