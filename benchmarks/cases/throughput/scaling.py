"""Throughput with several seeds and with workers, and the size of an Atari replay buffer."""

import tempfile
import time
from pathlib import Path

import gymnasium

import plywise
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_cli,
)


class DelayedCartPole(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


def measure_case(quick):
    measurements = {}
    with tempfile.TemporaryDirectory() as directory:
        run_directories = (Path(directory, str(index)) for index in range(99))

        def train_ppo(env, **options):
            defaults = {"seed": SEEDS[0], "eval_episodes": 0, "out": next(run_directories)}
            return plywise.train(plywise.PPO(epochs=4), env, **defaults | options)

        for seeds in (1, 8):
            runs = train_ppo(
                "gymnax/Acrobot-v1", seeds=seeds, steps=400_000 // seeds, log_every=5120
            )
            measurements[f"PPO on gymnax's Acrobot, `--seeds {seeds}`, total steps/s"] = (
                seeds * compute_throughput(runs[0].history)
            )
        for workers in (0, "auto"):
            run = train_ppo(
                DelayedCartPole, simulator=True, workers=workers, steps=3072, log_every=1024
            )
            measurements[
                f"PPO, 8 environments at 2 ms per step, `--workers {workers}`, steps/s"
            ] = compute_throughput(run.history)

        steps, output_directory = 10_000 if quick else 100_000, next(run_directories)
        options = {"steps": steps, "warmup_steps": steps - 8, "replay_size": steps, "num_envs": 8}
        options |= {"batch_size": 32, "eval_episodes": 0, "seed": SEEDS[0], "out": output_directory}
        summary = run_cli("train", "sac", "ALE/Pong-v5", *format_flags(options), cache=directory)
        checkpoint_bytes = max(output_directory.glob("checkpoints/*.safetensors")).stat().st_size
        measurements[f"SAC with {steps:,} steps of Pong in the replay buffer: checkpoint, MB"] = (
            checkpoint_bytes / 1e6
        )
        measurements["The same: peak process memory, MB"] = summary["megabytes"]
    return {"measurements": measurements}


def format_result(result):
    return format_table(
        ["Measurement", "Value"],
        [[name, f"{x:,.0f}"] for name, x in result["measurements"].items()],
    )
