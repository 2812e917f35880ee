"""Step-time overhead of curiosity, MERLIN and RPC relative to their base agents."""

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_table,
    train_with_history,
)

CARTPOLE = "gymnax/CartPole-v1", "--steps", 102_400, "--epochs", 4
PENDULUM = "gymnax/Pendulum-v1", "--steps", 5000, "--hidden-sizes", 64, 64
CURIOSITY_FLAGS = "--curiosity", "--curiosity-hidden-sizes", 64, 64
FAMILIES = {
    "PPO": (CARTPOLE, {"with curiosity": ("ppo", *CURIOSITY_FLAGS), "MERLIN": ("merlin",)}),
    "SAC": (PENDULUM, {"with curiosity": ("sac", *CURIOSITY_FLAGS), "RPC": ("rpc",)}),
}


def measure_step_microseconds(algorithm, env, *options):
    history = train_with_history(algorithm, env, SEEDS[0], "--eval-episodes", 0, *options)[
        "history"
    ]
    return 1e6 / compute_throughput(history[1:])


def measure_case(quick):
    rows = []
    for base_algorithm, (task, variants) in FAMILIES.items():
        rows.append(
            [base_algorithm, "baseline", measure_step_microseconds(base_algorithm.lower(), *task)]
        )
        rows += [
            [base_algorithm, name, measure_step_microseconds(algorithm, *task, *options)]
            for name, (algorithm, *options) in variants.items()
        ]
    return {"rows": rows}


def format_result(result):
    base_times = {
        base_algorithm: microseconds
        for base_algorithm, name, microseconds in result["rows"]
        if name == "baseline"
    }
    rows = [
        [
            base_algorithm,
            name,
            f"{microseconds:,.1f}",
            f"{microseconds / base_times[base_algorithm]:.2f}x",
        ]
        for base_algorithm, name, microseconds in result["rows"]
    ]
    return format_table(["Base", "", "Microseconds per step", "Relative cost"], rows)
