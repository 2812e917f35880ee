"""Self-play moves and updates per second on tic-tac-toe, at equal work, against LightZero."""

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_peer,
    train_with_history,
)

WORKLOAD = {
    "search": "puct",
    "simulations": 25,
    "num_envs": 8,
    "batch_size": 256,
    "unroll_steps": 3,
}
WORKLOAD |= {"td_steps": 9, "bootstrap": "network", "replay_size": 10_000, "eval_episodes": 0}
WORKLOAD |= {"image_layout": "channels_last", "channels": 16, "blocks": 1, "latent_size": 144}
WORKLOAD |= {"hidden_sizes": [256], "value_loss": "categorical", "reward_loss": "categorical"}
WORKLOAD |= {
    "value_limit": 1,
    "value_bins": 21,
    "reward_bins": 21,
    "observation_weight": 0,
    "warmup_steps": 400,
}
WORKLOAD |= {"reanalyse": 0, "consistency_weight": 0}
ENVS = {"pgx's game": "pgx/tic_tac_toe", "PettingZoo's game": "pettingzoo/classic.tictactoe_v3"}


def measure_throughput(env, steps, updates_per_step):
    options = WORKLOAD | {
        "steps": steps,
        "log_every": steps // 10,
        "updates_per_step": updates_per_step,
    }
    history = train_with_history("muzero", env, SEEDS[0], *format_flags(options))["history"]
    return compute_throughput([row for row in history if row["steps"] > WORKLOAD["warmup_steps"]])


def measure_case(quick):
    runs = [
        run_peer("LightZero", {"threads": threads, "steps": 600 if quick else 1200})
        | {"name": f"LightZero 0.2.0, threads: {threads}"}
        for threads in (1, 2)
    ]
    # plywise's update rate includes the time of the moves between the updates.
    updates = measure_throughput("pgx/tic_tac_toe", 800, 1)
    for name, env in ENVS.items():
        runs.append(
            {
                "name": f"plywise, {name}",
                "moves": measure_throughput(env, 12_000, 1e-6),
                "updates": updates,
            }
        )
    return {"runs": runs}


def format_result(result):
    def format_cell(run, key):
        ratio = run[key] / max(peer_run[key] for peer_run in result["runs"][:2])
        return f"{run[key]:,.0f}" + f" (**{ratio:.1f}x**)" * run["name"].startswith("plywise")

    rows = [
        [run["name"], format_cell(run, "moves"), format_cell(run, "updates")]
        for run in result["runs"]
    ]
    return format_table(["", "Moves/s", "Updates/s"], rows)
