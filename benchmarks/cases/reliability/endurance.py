"""Memory use and compilation count over 20 minutes, for one agent per family, run concurrently."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_harness_module

MINUTES, INTERVAL_COUNT = 20, 4
SMALL_OPTIONS = {"hidden_sizes": [64, 64], "replay_size": 20_000}
RUNS = [
    ("ppo", "MountainCar-v0", {"log_every": 2048}),
    ("sac", "MountainCarContinuous-v0", SMALL_OPTIONS | {"log_every": 200}),
    ("muzero", "pgx/tic_tac_toe", {"log_every": 2000, "eval_episodes": 32}),
    ("pi-iw", "maze/two-walls", {"log_every": 500}),
    ("mbpo", "Pendulum-v1", {"log_every": 40}),
    ("masac", "pettingzoo/mpe2.simple_spread_v4", SMALL_OPTIONS | {"log_every": 200}),
]


def monitor_run(algorithm, env, options, seconds):
    intervals = {"eval_every": 10 * options["log_every"], "checkpoint_every": "30s"}
    options = options | intervals | {"steps": 10**9, "seed": SEEDS[0]}
    job = {"algorithm": algorithm, "env": env, "options": options, "seconds": seconds}
    samples, _ = run_harness_module("memory_monitor", job)
    prefixes = [
        [sample for sample in samples if sample["seconds"] <= seconds * end / INTERVAL_COUNT]
        or samples[:1]
        for end in range(1, INTERVAL_COUNT + 1)
    ]
    return {
        "name": f"{algorithm} {env}",
        "steps": samples[-1]["steps"],
        "megabytes": [prefix[-1]["megabytes"] for prefix in prefixes],
        "programs": [prefix[-1]["programs"] for prefix in prefixes],
    }


def measure_case(quick):
    runs, seconds = (RUNS[:2], 40) if quick else (RUNS, 60 * MINUTES)
    with ThreadPoolExecutor(len(runs)) as pool:
        return {"runs": list(pool.map(lambda run: monitor_run(*run, seconds), runs))}


def format_result(result):
    rows = [
        [
            f"`{run['name']}`",
            f"{run['steps']:,}",
            ", ".join(f"{x:,.0f}" for x in run["megabytes"]),
            ", ".join(map(str, run["programs"])),
        ]
        for run in result["runs"]
    ]
    return format_table(["", "Steps", "MB after each quarter", "Cumulative compilations"], rows)
