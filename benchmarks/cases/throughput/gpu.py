"""The GPU targets: PPO against rejax, search and self-play against mctx, MinAtar, exact resuming.

With `quick`, every part runs at a tiny size, on a CPU if there is no GPU.
"""

import os
import tempfile
from importlib import metadata
from pathlib import Path

import jax

from benchmarks.cases.throughput import equal_work, search
from benchmarks.harness.self_play_timer import compare_self_play
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
    train_with_history,
)
from plywise.core.jax_settings import PREALLOCATION_VARIABLE
from plywise.storage.run_directory import RunDirectory

SEARCH_SHAPES = [(1, 4, 50), (64, 18, 50), (1024, 9, 32), (256, 82, 200)]
"""(batch size, actions, simulations)."""
PPO_WORKLOADS = {
    "PPO, rollouts of 32, minibatches of 2,048": (2048, 32, 2048, 2**24),
    "PPO, rollouts of 128, minibatches of 65,536": (2048, 128, 65_536, 2**26),
}
"""(num_envs, rollout_steps, batch_size, steps). The first has the scaled defaults."""
SELF_PLAY_WORKLOADS = {
    "Self-play, the preset's network, 8 simulations": ({}, 1024, 32),
    "Self-play, the preset's network, 64 simulations": ({"simulations": 64}, 1024, 16),
    "Self-play, 4 blocks of 64 channels, 32 simulations": (
        *({"simulations": 32, "patterns": 0, "blocks": 4, "channels": 64}, 1024, 8),
    ),
}
"""(options, num_envs, moves per game and rollout)."""
MINATAR, MINATAR_TARGET = "gymnax/Breakout-MinAtar", 50
MINATAR_OPTIONS = {"steps": 100_000_000}
RESUMED_RUNS = [
    ("ppo", MINATAR, {"num_envs": 256, "rollout_steps": 32, "steps": 2**16}),
    ("sac", "gymnax/Pendulum-v1", {"num_envs": 64, "warmup_steps": 1024, "steps": 2**12}),
    ("alphazero", "pgx/connect_four", {"num_envs": 64, "warmup_steps": 9216, "steps": 147_456}),
    ("muzero", MINATAR, {"num_envs": 64, "warmup_steps": 1024, "steps": 2**12}),
]
QUICK_RUN = {"num_envs": 4, "rollout_steps": 16, "steps": 256}


def compare_ppo(device, num_envs, rollout_steps, batch_size, steps):
    """Returns the steps per second on CartPole, with the keys of `compare_self_play`."""
    env, seed = "gymnax/CartPole-v1", SEEDS[0]
    options = {"num_envs": num_envs, "rollout_steps": rollout_steps, "batch_size": batch_size}
    options |= {"steps": steps, "log_every": steps // 8, "eval_episodes": 0, "device": device}

    def measure_throughput(*flags, **kwargs):
        flags = (*format_flags(equal_work.PPO | options), *flags)
        return compute_throughput(train_with_history("ppo", env, seed, *flags, **kwargs)["history"])

    settings = equal_work.REJAX_PPO | {"num_envs": num_envs, "num_steps": rollout_steps}
    settings["num_minibatches"] = num_envs * rollout_steps // batch_size
    job = {"steps": steps, "settings": settings, "discard_first_run": True}
    peer_run = equal_work.measure_peer("rejax", "ppo", env, job, seed)
    if peer_run["device"] != device:
        raise SystemExit(
            f"rejax ran on {peer_run['device']}, not {device}; install jax[cuda13] in "
            "benchmarks/peers/.venv/rejax"
        )
    return {
        "peer_name": f"rejax {peer_run['version']}",
        "peer": peer_run["speed"],
        "plywise": measure_throughput(),
        "relaxed": measure_throughput(
            "--no-deterministic-ops", variables={"JAX_DEFAULT_MATMUL_PRECISION": "tensorfloat32"}
        ),
    }


def measure_minatar(device, options, seed):
    """Trains until evaluation confirms `MINATAR_TARGET`, with an empty compilation cache."""
    flags = format_flags(options | {"until": MINATAR_TARGET, "device": device})
    run = train_with_history("ppo", MINATAR, seed, *flags)
    returns = [row["eval/mean_return"] for row in run.pop("history") if "eval/mean_return" in row]
    return run | {"best_return": max(returns)}


def compare_resumed_run(device, algorithm, env, options):
    """Returns the checkpoint arrays in which a resumed run differs from an uninterrupted one.

    Each of the three processes has its own compilation cache, and so compiles its own kernels.
    """
    options, steps = options | {"eval_episodes": 0, "device": device}, options["steps"]
    with tempfile.TemporaryDirectory() as directory:
        uninterrupted, resumed = Path(directory, "uninterrupted"), Path(directory, "resumed")
        for path, step_limit in ((uninterrupted, steps), (resumed, steps // 2)):
            flags = format_flags(options | {"steps": step_limit})
            run_training(algorithm, env, SEEDS[0], *flags, directory=path)
        summary = run_cli(
            "resume", resumed / "run", "--steps", steps, cache=Path(directory, "cache")
        )
        (expected, _), (actual, _) = (
            RunDirectory(path / "run").load_latest_checkpoint() for path in (uninterrupted, resumed)
        )
    # The resumed run also logged its episodes at its first step limit.
    names = [name for name in expected if not name.startswith("episodes/")]
    differences = [name for name in names if expected[name].tobytes() != actual[name].tobytes()]
    return {
        "algorithm": algorithm,
        "env": env,
        "updates": summary["updates"],
        "array_count": len(names),
        "differences": differences,
    }


def log_result(result):
    print(result, flush=True)
    return result


def measure_case(quick):
    # With preallocation, this process would leave no GPU memory for its subprocesses.
    os.environ[PREALLOCATION_VARIABLE] = "false"
    device, mctx_name = jax.default_backend(), f"mctx {metadata.version('mctx')}"
    if device != "gpu" and not quick:
        return None
    shapes, ppo_workloads, self_play_workloads = SEARCH_SHAPES, PPO_WORKLOADS, SELF_PLAY_WORKLOADS
    minatar_options, seeds, resumed_runs = MINATAR_OPTIONS, SEEDS[:3], RESUMED_RUNS
    if quick:
        shapes, ppo_workloads = [(2, 3, 4)], {"PPO": (4, 16, 32, 2048)}
        self_play_workloads = {"Self-play": ({"simulations": 2}, 2, 2)}
        minatar_options, seeds = QUICK_RUN | {"eval_episodes": 2}, SEEDS[:1]
        resumed_runs = [("ppo", "gymnax/CartPole-v1", QUICK_RUN)]
    comparisons = [
        log_result(search.compare_search(algorithm, *shape, 3))
        for algorithm in ("pUCT", "Gumbel")
        for shape in shapes
    ]
    throughput = {
        title: log_result(compare_self_play("connect_four", *workload) | {"peer_name": mctx_name})
        for title, workload in self_play_workloads.items()
    }
    for title, workload in ppo_workloads.items():
        throughput[title] = log_result(compare_ppo(device, *workload))
    minatar_runs = [log_result(measure_minatar(device, minatar_options, seed)) for seed in seeds]
    return {
        "search": {"peer": mctx_name, "comparisons": comparisons},
        "throughput": throughput,
        "minatar": {"options": minatar_options, "runs": minatar_runs},
        "resuming": run_in_parallel(compare_resumed_run, [(device, *run) for run in resumed_runs]),
    }


def format_throughput(throughput):
    rows = [
        [
            title,
            f"{rates['peer_name']}: {rates['peer'] / 1e3:,.0f}k",
            *(
                f"{rates[name] / 1e3:,.0f}k (**{rates[name] / rates['peer']:.1f}x**)"
                for name in ("plywise", "relaxed")
            ),
        ]
        for title, rates in throughput.items()
    ]
    header = ["Moves/s or steps/s", "Peer", "plywise, defaults", "plywise, the peer's numerics"]
    return format_table(header, rows)


def format_minatar(minatar):
    rows = [
        [
            run["seed"],
            "yes" if run["reached"] else f"no; at most {run['best_return']:.0f}",
            f"{run['steps']:,}",
            *(f"{run[key]:.1f}" for key in ("compile_seconds", "eval_seconds")),
            f"**{run['process_seconds']:.1f}**",
        ]
        for run in minatar["runs"]
    ]
    flags = " ".join(map(str, format_flags(minatar["options"] | {"until": MINATAR_TARGET})))
    header = ["Seed", "Reached", "Steps", "Compilation, s", "Evaluation, s", "Process, s"]
    return f"`plywise train ppo {MINATAR} {flags}`:\n\n{format_table(header, rows)}"


def format_resuming(runs):
    rows = [
        [
            f"`{run['algorithm']} {run['env']}`",
            f"{run['updates']:,}",
            f"{len(run['differences'])} of {run['array_count']}",
        ]
        for run in runs
    ]
    return format_table(["Resumed halfway", "Updates", "Checkpoint arrays that differ"], rows)


def format_result(result):
    tables = (
        search.format_result(result["search"]),
        format_throughput(result["throughput"]),
        format_minatar(result["minatar"]),
        format_resuming(result["resuming"]),
    )
    return "\n\n".join(tables)
