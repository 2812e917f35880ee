"""MADDPG throughput against AgileRL at equal work, and its time and memory by agent count."""

import json
import statistics

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_peer,
    train_with_history,
)

MPE2 = "pettingzoo/mpe2.simple_spread_v4", {"continuous_actions": True}
JAXMARL = "jaxmarl/MPE_simple_spread_v3", {"action_type": "Continuous"}
WORKLOAD = {"num_envs": 20, "batch_size": 1024, "updates_per_step": 0.01, "hidden_sizes": [64, 64]}
WORKLOAD |= {"warmup_steps": 1000, "replay_size": 100_000}
PEER_JOB = {"num_envs": 20, "batch_size": 1024, "learn_step": 100, "steps": 14_000}
PEER_JOB["networks"] = {
    "latent_dim": 32,
    "encoder_config": {"hidden_size": [32], "layer_norm": False},
    "head_config": {"hidden_size": [64], "layer_norm": False},
}


def measure_plywise(env, kwargs, seed, steps, options):
    options = options | {"steps": steps, "log_every": steps // 5, "eval_episodes": 0}
    run = train_with_history(
        "maddpg", env, seed, "--env-kwargs", json.dumps(kwargs), *format_flags(options)
    )
    return {
        "speed": compute_throughput(run["history"]),
        "start_up": run["start_up"],
        "peak_megabytes": run["megabytes"],
    }


def measure_peer(threads, seed):
    result = run_peer("AgileRL", PEER_JOB | {"threads": threads, "seed": seed})
    return result | {"speed": result["steps_per_second"]}


def measure_case(quick):
    measurements = {
        "plywise, mpe2": lambda seed: measure_plywise(*MPE2, seed, 40_000, WORKLOAD),
        "plywise, JaxMARL": lambda seed: measure_plywise(*JAXMARL, seed, 100_000, WORKLOAD),
        "AgileRL, 1 thread": lambda seed: measure_peer(1, seed),
        "AgileRL, 2 threads": lambda seed: measure_peer(2, seed),
    }
    repetitions = [
        {name: measure_seed(seed) for name, measure_seed in measurements.items()}
        for seed in SEEDS[: 1 if quick else 3]
    ]
    runs_by_agent_count = {}
    for agent_count, steps in ((3, 40_000), (10, 10_000), (30, 2500)):
        kwargs = JAXMARL[1] | {"num_agents": agent_count, "num_landmarks": agent_count}
        runs_by_agent_count[agent_count] = measure_plywise(
            JAXMARL[0], kwargs, SEEDS[0], steps, {"warmup_steps": 400}
        )
    return {"repetitions": repetitions, "sizes": runs_by_agent_count}


def format_result(result):
    speeds = {
        name: sorted(x[name]["speed"] for x in result["repetitions"])
        for name in result["repetitions"][0]
    }
    best_peer_speed = max(
        statistics.median(rates) for name, rates in speeds.items() if "AgileRL" in name
    )
    rows = [
        [
            name,
            f"{statistics.median(rates):,.0f}",
            f"{rates[0]:,.0f} to {rates[-1]:,.0f}",
            f"{statistics.median(rates) / best_peer_speed:.2f}x" if "plywise" in name else "",
        ]
        for name, rates in speeds.items()
    ]
    version = result["repetitions"][0]["AgileRL, 1 thread"]["version"]
    speed_table = format_table(["Library", "Steps/s", "Range", f"Against AgileRL {version}"], rows)
    rows = [
        [
            agent_count,
            f"{run['speed']:,.0f}",
            f"{run['start_up']:.0f}",
            f"{run['peak_megabytes']:,.0f}",
        ]
        for agent_count, run in result["sizes"].items()
    ]
    return f"{speed_table}\n\n{format_table(['Agents', 'Steps/s', 'Start-up, s', 'Peak MB'], rows)}"
