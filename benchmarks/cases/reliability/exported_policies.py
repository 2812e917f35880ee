"""Compares exported policies with `policy.act`, on observations from the policy's own rollouts."""

import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from export_helpers import compute_network_outputs, run_exports_in_subprocess

import plywise
from benchmarks.harness.subprocess_runner import format_table

STEPS, EPISODES = 20, 50
SPREAD = "pettingzoo/mpe2.simple_spread_v4"
CONTINUOUS = {"env_kwargs": {"continuous_actions": True}}
CASES = {
    "a2c": ("CartPole-v1", 10_000, {}),
    "ppo": ("Acrobot-v1", 10_000, {}),
    "ppo, recurrent": ("Pendulum-v1", 10_000, {"recurrent": True}),
    "trpo": ("Pendulum-v1", 10_000, {}),
    "merlin": ("CartPole-v1", 4000, {}),
    "ddpg": ("Pendulum-v1", 2000, {}),
    "td3": ("Pendulum-v1", 2000, {}),
    "sac": ("Pendulum-v1", 2000, {}),
    "sac, discrete": ("CartPole-v1", 2000, {}),
    "dqn": ("CartPole-v1", 5000, {}),
    "pqn": ("CartPole-v1", 20_000, {}),
    "rpc": ("Pendulum-v1", 2000, {}),
    "muzero": ("CartPole-v1", 2000, {}),
    "muzero, continuous": ("Pendulum-v1", 1500, {}),
    "alphazero": ("CartPole-v1", 30_000, {}),
    "pi-iw": ("maze/two-walls", 5000, {}),
    "pi-hiw": ("maze/two-walls", 5000, {}),
    "pets": ("Pendulum-v1", 600, {}),
    "mbpo": ("Pendulum-v1", 600, {}),
    "me-ppo": ("Pendulum-v1", 600, {}),
    "me-trpo": ("Pendulum-v1", 600, {}),
    "maddpg": (SPREAD, 3000, CONTINUOUS),
    "matd3": (SPREAD, 3000, {}),
    "masac": (SPREAD, 3000, CONTINUOUS),
    "mad3pg": (SPREAD, 3000, {}),
}


def make_env(name, options):
    if name == SPREAD:
        from mpe2 import simple_spread_v4

        return simple_spread_v4.parallel_env(**options.get("env_kwargs", {}))
    return plywise.Maze(name.removeprefix("maze/")) if "/" in name else gymnasium.make(name)


def collect_rollouts(policy, env):
    """Returns named arrays with leading axes [time, episode].

    For a single agent, 25% of the actions are random, to diversify the observations.
    """
    generator, rows, is_done = np.random.default_rng(0), [], True
    for index in range(STEPS * EPISODES):
        if index % STEPS == 0:
            policy.reset()
        if is_done:
            observation = env.reset(seed=index)[0]
        action = policy.act(observation)
        if policy.spec.agents:
            values_by_prefix = {
                "observation": observation,
                "action": action,
                "present": dict.fromkeys(observation, True),
            }
            rows.append(
                {
                    f"{prefix}.{agent}": x[agent]
                    for prefix, x in values_by_prefix.items()
                    for agent in observation
                }
            )
            observation, is_done = env.step(action)[0], not env.agents
        else:
            rows.append({"observation": observation, "action": action})
            env.action_space.seed(index)
            env_action = env.action_space.sample() if generator.random() < 0.25 else action
            observation, _, *done_flags, _ = env.step(env_action)
            is_done = any(done_flags)
    stacked_arrays = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return {
        name: x.reshape(EPISODES, STEPS, *x.shape[1:]).swapaxes(0, 1)
        for name, x in stacked_arrays.items()
    }


def compare_outputs(actual, expected, get_scale):
    """Returns the count of discrete action mismatches, and the largest normalised error.

    Each absolute error is divided by `get_scale(name, expected[name])`.
    """
    mismatches, errors = [], []
    for name, x in expected.items():
        if x.dtype.kind == "f":
            errors.append(float(np.max(abs(actual[name] - x) / get_scale(name, x))))
        else:
            mismatches.append(actual[name] != x)
    return {
        "mismatch_count": int(np.any(mismatches, 0).sum()) if mismatches else None,
        "error": max(errors, default=None),
    }


def measure_export(name, directory):
    env, steps, options = CASES[name]
    algorithm = name.partition(",")[0]
    run = plywise.train(
        algorithm, env, steps=steps, eval_episodes=0, out=directory / "run", **options
    )
    rollouts = collect_rollouts(run.policy, make_env(env, options))
    actions = {key: x for key, x in rollouts.items() if key.startswith("action")}
    space = run.policy.spec.action_space
    space = space[0] if run.policy.spec.agents else space
    result = {"env": env, "updates": run.summary["updates"]}
    for format in ("stablehlo", "onnx"):
        start_time = time.perf_counter()
        files = plywise.export(run, directory / f"policy.{format}").files
        seconds, (first_path, description) = (
            time.perf_counter() - start_time,
            next(iter(files.items())),
        )
        if description["program"] == "policy":
            actual = run_exports_in_subprocess({first_path: rollouts})[first_path]
            assert actual["valid"].all()
            measurements = compare_outputs(actual, actions, lambda *_: space.high - space.low)
            measurements["row_seconds"] = float(np.median(actual["seconds"])) / EPISODES
        else:
            flat_arrays = (
                rollouts[key].reshape(-1, *rollouts[key].shape[2:])
                for key in ("observation", "action")
            )
            pairs = dict(zip(files, compute_network_outputs(run.policy, *flat_arrays), strict=True))
            actual = run_exports_in_subprocess(
                {file: {key: x[None] for key, x in pair[0].items()} for file, pair in pairs.items()}
            )
            comparisons = [
                compare_outputs(
                    actual[file],
                    {key: np.asarray(x)[None] for key, x in outputs.items() if x is not None},
                    lambda _, x: max(1, abs(x).max()),
                )
                for file, (_, outputs) in pairs.items()
            ]
            measurements = {
                "mismatch_count": None,
                "error": max(x["error"] for x in comparisons),
                "networks": True,
            }
        result[format] = measurements | {"seconds": seconds}
    print(name, result, flush=True)
    return result


def measure_case(quick):
    cases = {}
    for name in ["ppo, recurrent", "muzero"] if quick else CASES:
        with tempfile.TemporaryDirectory() as directory:
            cases[name] = measure_export(name, Path(directory))
    return {"cases": cases}


def format_result(result):
    def format_cells(export):
        error = f"{export['error'] or 0:.1e}" + " (networks)" * export.get("networks", False)
        speed = f"{1e6 * export['row_seconds']:,.1f}" if "row_seconds" in export else ""
        return (
            error if export["mismatch_count"] is None else f"{export['mismatch_count']} differ",
            f"{export['seconds']:.1f}",
            speed,
        )

    columns = ["Export, s", "Per observation, µs"]
    return format_table(
        ["Algorithm", "Environment", "StableHLO", *columns, "ONNX", *columns],
        [
            [
                name,
                x["env"].rpartition(".")[2],
                *format_cells(x["stablehlo"]),
                *format_cells(x["onnx"]),
            ]
            for name, x in result["cases"].items()
        ],
    )
