"""Throughput against the peer libraries, with equal networks, batch sizes and updates per step."""

import statistics

from benchmarks.harness.flop_counter import measure_peak_flops
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_peer,
    train_with_history,
)

REPETITION_COUNT = 3
PPO = {"num_envs": 8, "rollout_steps": 128, "epochs": 4, "batch_size": 256}
PPO |= {"learning_rate": 3e-4, "discount": 0.99, "gae_lambda": 0.95, "entropy_weight": 0.0}
REJAX_PPO = {"num_epochs": 4, "num_minibatches": 4, "agent_kwargs": {"activation": "tanh"}}


def make_sac_workload(width, steps, library):
    """Returns a workload on the environment type that `library` supports.

    The peer runs `steps // 2` steps, which takes about as long as `steps` in plywise.
    """
    sizes = [width, width]
    options = {"hidden_sizes": sizes, "batch_size": 256, "warmup_steps": 100}
    options |= {"steps": steps, "log_every": steps // 8}
    if library == "rejax":
        job = {"steps": steps // 2, "settings": {"fill_buffer": 0, "hidden_layer_sizes": sizes}}
        return "sac", "gymnax/Pendulum-v1", options, {library: job}
    job = {"num_envs": 1, "threads": 1, "steps": steps // 2, "timed_from": 200}
    job["settings"] = {"policy_kwargs": {"net_arch": sizes}}
    return "sac", "Pendulum-v1", options, {library: job}


WORKLOADS = {
    "SAC 64 wide, Pendulum on Gymnasium": make_sac_workload(64, 4000, "SBX"),
    "SAC 64 wide, Pendulum on gymnax": make_sac_workload(64, 4000, "rejax"),
    "SAC 256 wide, Pendulum on Gymnasium": make_sac_workload(256, 1000, "SBX"),
}
SAC_UPDATE_FLOPS = 16 * 2 * 256**3
"""Hidden-layer FLOPs of one update at width and batch size 256.

There are 16 matrix multiplications: 1 in the actor and 2 in the critics for the target, 6 to train
the critics, and 7 to train the actor.
"""


def measure_plywise(algorithm, env, options, seed):
    run = train_with_history(algorithm, env, seed, *format_flags(options | {"eval_episodes": 0}))
    return {"speed": compute_throughput(run["history"]), "start_up": run["start_up"]}


def measure_peer(name, algorithm, env, job, seed):
    job = job | {"algorithm": algorithm, "env": env.removeprefix("gymnax/"), "seed": seed}
    result = run_peer(name.partition(",")[0], job)
    times = {
        "speed": result["steps_per_second"],
        "start_up": result["timed_at"] - result["start_time"],
    }
    return times | {name: result[name] for name in ("version", "device")}


def compare_workloads(workloads, quick):
    """Returns each library's repetitions, by workload. The libraries alternate."""
    comparisons = {}
    for title, (algorithm, env, options, peers) in workloads.items():
        repetitions = comparisons[title] = {name: [] for name in ("plywise", *peers)}
        for seed in SEEDS[: 1 if quick else REPETITION_COUNT]:
            repetitions["plywise"].append(measure_plywise(algorithm, env, options, seed))
            for name, job in peers.items():
                repetitions[name].append(measure_peer(name, algorithm, env, job, seed))
        print(
            title, {name: [round(x["speed"]) for x in runs] for name, runs in repetitions.items()}
        )
    return comparisons


def measure_case(quick):
    comparisons = compare_workloads(WORKLOADS, quick)
    peak_flops = [measure_peak_flops() for _ in range(REPETITION_COUNT)]
    return {"comparisons": comparisons, "peak_flops": peak_flops}


def get_median(runs, key):
    return statistics.median(run[key] for run in runs)


def format_comparisons(comparisons):
    rows = []
    for title, repetitions in comparisons.items():
        for name, runs in repetitions.items():
            speeds, is_plywise = sorted(run["speed"] for run in runs), name == "plywise"
            ratio = get_median(repetitions["plywise"], "speed") / get_median(runs, "speed")
            rows.append(
                [
                    title if is_plywise else "",
                    name if is_plywise else f"{name} ({runs[0]['version']})",
                    f"{get_median(runs, 'speed'):,.0f}",
                    f"{speeds[0]:,.0f} to {speeds[-1]:,.0f}",
                    f"{get_median(runs, 'start_up'):.1f}",
                    "" if is_plywise else f"{ratio:.2f}x",
                ]
            )
    header = ["Workload", "Library", "Steps/s", "Range", "Start-up, s", "Speedup"]
    return format_table(header, rows)


def format_result(result):
    table = format_comparisons(result["comparisons"])
    peak_flops = statistics.median(result["peak_flops"])
    achieved_flops = (
        get_median(result["comparisons"]["SAC 256 wide, Pendulum on Gymnasium"]["plywise"], "speed")
        * SAC_UPDATE_FLOPS
    )
    return (
        f"{table}\n\nSAC at width 256 achieves {achieved_flops / 1e9:.0f} of "
        f"the {peak_flops / 1e9:.0f} GFLOP/s that large float32 matrix multiplications reach here: "
        f"{achieved_flops / peak_flops:.0%}."
    )
