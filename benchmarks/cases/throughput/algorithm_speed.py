"""Per-phase speed of every algorithm on a small and a large task, against peers and a bound."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.harness.flop_counter import measure_peak_flops
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_harness_module,
    run_peer,
    run_training,
)
from plywise.storage.metrics_file import read_rows

MOUNTAIN_CAR, CONTINUOUS_CAR = "MountainCar-v0", "MountainCarContinuous-v0"
MULTI_AGENT_ENVS = "pettingzoo/mpe2.simple_reference_v3", "pettingzoo/mpe2.simple_world_comm_v3"
FAMILIES = [
    ("ppo a2c trpo merlin", (MOUNTAIN_CAR, "Humanoid-v5"), 2048),
    ("ddpg td3 sac rpc", (CONTINUOUS_CAR, "Humanoid-v5"), 100),
    ("muzero", (MOUNTAIN_CAR, "Ant-v5"), 200),
    ("alphazero", (MOUNTAIN_CAR, "pgx/othello"), 10_880),
    ("pi-iw", (MOUNTAIN_CAR, "maze/many-rooms"), 2000),
    ("pi-hiw", ("maze/corridor", "maze/many-rooms"), 2000),
    ("pets mbpo me-ppo me-trpo", (CONTINUOUS_CAR, "HalfCheetah-v5"), 200),
    ("maddpg matd3 masac mad3pg", MULTI_AGENT_ENVS, 1000),
]
"""Per family: the algorithms, the environments and the logging interval in steps."""
CASES = [
    (name, env, log_interval)
    for names, envs, log_interval in FAMILIES
    for name in names.split()
    for env in envs
]

SMALL, MEDIUM, WIDE = ({"policy_kwargs": {"net_arch": [width] * 2}} for width in (64, 128, 256))
ON_POLICY = SMALL | {"n_steps": 128, "batch_size": 256}
OFF_POLICY = WIDE | {"batch_size": 256, "learning_starts": 100}
PEERS = {
    "ppo": (("SB3", "SBX"), ON_POLICY | {"n_epochs": 10}),
    "a2c": (("SB3",), SMALL | {"n_steps": 8}),
    "trpo": (("SB3-Contrib",), ON_POLICY | {"n_critic_updates": 10, "cg_max_steps": 10}),
    "ddpg": (("SB3", "SBX"), OFF_POLICY),
    "td3": (("SB3", "SBX"), OFF_POLICY),
    "sac": (("SB3", "SBX"), OFF_POLICY | MEDIUM | {"batch_size": 128, "n_steps": 3}),
}
"""Per algorithm: the peer libraries, and settings that match the work of plywise's defaults."""


def compute_training_throughput(history):
    return compute_throughput([row for row in history if row["updates"]])


def measure_plywise(algorithm, env, log_interval):
    options = {"log_every": log_interval, "eval_episodes": 0}
    with tempfile.TemporaryDirectory() as directory:
        api_options, start_time = (
            options | {"seed": SEEDS[0], "out": f"{directory}/python"},
            time.time(),
        )
        job = {"algorithm": algorithm, "env": env, "options": api_options}
        result, _ = run_harness_module("phase_timer", job, cache=Path(directory, "cache"))
        history, summary = result.pop("history"), result.pop("summary")
        result |= {
            "python": compute_training_throughput(history),
            "compilation": summary["compile_seconds"],
        }
        result["import"] = history[0]["time"] - history[0]["seconds"] - start_time

        options["steps"], start_time = summary["steps"], time.time()
        run = run_training(algorithm, env, SEEDS[0], *format_flags(options), directory=directory)
        history = read_rows(Path(directory, "run/metrics.jsonl"))
    import_seconds = history[0]["time"] - history[0]["seconds"] - start_time
    return result | {
        "command": compute_training_throughput(history),
        "start_up": import_seconds + run["compile_seconds"],
    }


def measure_peers(algorithm, env, num_envs):
    libraries, settings = PEERS.get(algorithm, ((), None))
    job = {"algorithm": algorithm, "env": env, "seed": SEEDS[0], "num_envs": num_envs}
    job |= {"steps": 10**9, "timed_for": 2.5, "timed_from": 200 * num_envs, "settings": settings}
    configs = {name: (name, {"threads": 2 if settings is OFF_POLICY else 1}) for name in libraries}
    # plywise runs expensive environments in worker processes, so the peer also uses them.
    if libraries and num_envs > 1 and env not in (MOUNTAIN_CAR, CONTINUOUS_CAR):
        configs[f"{libraries[0]}, in processes"] = libraries[0], {"threads": 1, "processes": True}
    return {
        label: run_peer(library, job | overrides) for label, (library, overrides) in configs.items()
    }


def measure_algorithm(algorithm, env, log_interval):
    result = {"algorithm": algorithm, "env": env} | measure_plywise(algorithm, env, log_interval)
    result["peers"] = measure_peers(algorithm, env, result["num_envs"])
    print(result, flush=True)
    return result


def measure_case(quick):
    peak_flops = [measure_peak_flops()]
    cases = [measure_algorithm(*case) for case in CASES[:: 14 if quick else 1]]
    return {
        "cases": cases,
        "peak_flops": max(*peak_flops, measure_peak_flops()),
        "cores": os.cpu_count(),
    }


def compute_upper_bound(case, result):
    """Returns the steps/s if all cores ran only the simulator and the matrix multiplications."""
    simulator_seconds = case["simulator"] / min(result["cores"], case["num_envs"])
    total_seconds = case["simulator"] / result["cores"] + case["flops"] / result["peak_flops"]
    return 1 / max(simulator_seconds, total_seconds)


def format_result(result):
    speed_rows, phase_rows = [], []
    for case in result["cases"]:
        label_cells = [case["algorithm"], case["env"].removeprefix("pettingzoo/mpe2.")]
        fastest_peer = max(
            case["peers"].items(), key=lambda x: x[1]["steps_per_second"], default=None
        )
        peer_cells = ["", ""]
        if fastest_peer:
            rate = fastest_peer[1]["steps_per_second"]
            peer_cells = [f"{rate:,.0f} ({fastest_peer[0]})", f"**{case['command'] / rate:.1f}x**"]
        upper_bound = compute_upper_bound(case, result)
        rates = [f"{case[label]:,.0f}" for label in ("command", "python")]
        speed_rows.append(
            [
                *label_cells,
                *rates,
                *peer_cells,
                f"{upper_bound:,.0f}",
                f"{case['command'] / upper_bound:.0%}",
            ]
        )

        def format_cell(phase, scale, digits=0, case=case):
            peer_values = [
                peer_result[phase] for peer_result in case["peers"].values() if phase in peer_result
            ]
            suffix = f" ({min(peer_values) * scale:,.{digits}f})" if peer_values else ""
            return f"{case[phase] * scale:,.{digits}f}{suffix}"

        cells = [format_cell("start_up", 1, 1), format_cell("compilation", 1, 1)]
        cells += [format_cell(phase, 1e6) for phase in ("collection", "learning", "evaluation")]
        phase_rows.append(
            [
                *label_cells,
                *cells,
                format_cell("checkpoint", 1e3),
                format_cell("load", 1e3),
                format_cell("act", 1e6),
            ]
        )
    speed_header = [
        "Algorithm",
        "Task",
        "CLI",
        "Python",
        "Fastest peer",
        "Ratio",
        "Upper bound",
        "Fraction of bound",
    ]
    phase_header = [
        "Algorithm",
        "Task",
        "Start-up, s",
        "Compilation, s",
        "Collection, µs",
        "Learning, µs",
    ]
    phase_header += ["Evaluation, µs", "Checkpoint, ms", "`load`, ms", "`act`, µs"]
    return (
        f"{format_table(speed_header, speed_rows)}\n\n{format_table(phase_header, phase_rows)}\n\n"
        f"Large float32 matrix multiplications reach {result['peak_flops'] / 1e9:.0f} GFLOP/s."
    )
