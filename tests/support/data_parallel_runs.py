"""A script that trains on several CPU devices, and describes the compiled programs in JSON."""

import json
import re
import shutil
from pathlib import Path

from jax.extend.backend import get_backend

import plywise
from plywise.cli.main import main

# These sizes, and their quotients by `DEVICE_COUNT`, equal no other axis of a product.
DEVICE_COUNT, NUM_ENVS, BATCH_SIZE, REPLAY_SIZE = 4, 28, 140, 2800
SHARED_OPTIONS = {"hidden_sizes": [6], "batch_size": BATCH_SIZE, "eval_episodes": 0}
PPO_OPTIONS = {"num_envs": NUM_ENVS, "rollout_steps": 10, "epochs": 2, "steps": 560}
TD3_OPTIONS = {"num_envs": 2, "warmup_steps": 20, "steps": 40, "replay_size": REPLAY_SIZE}
ALPHAZERO_OPTIONS = {
    "num_envs": NUM_ENVS,
    "simulations": 3,
    "latent_size": 6,
    "warmup_steps": 336,
    "steps": 560,
    "replay_size": REPLAY_SIZE,
}
CASES = {
    "ppo": ("ppo", "gymnax/CartPole-v1", SHARED_OPTIONS | PPO_OPTIONS),
    "host_td3": ("td3", "Pendulum-v1", SHARED_OPTIONS | TD3_OPTIONS | {"eval_episodes": 1}),
    "alphazero": ("alphazero", "pgx/tic_tac_toe", SHARED_OPTIONS | ALPHAZERO_OPTIONS),
}
INVALID_CASES = {
    "num_envs": ("ppo", "gymnax/CartPole-v1", {"num_envs": 6}),
    "batch_size": ("td3", "Pendulum-v1", {"batch_size": 10}),
    "minibatch": ("ppo", "gymnax/CartPole-v1", CASES["ppo"][2] | {"batch_size": 70}),
    "algorithm": ("pets", "Pendulum-v1", {}),
}
COLLECTIVE_PATTERN = r" (all-\w+|all-to-all|collective-permute|reduce-scatter)\(.*op_name=\"[^\"]*"


def describe_program(text):
    product_shapes = re.findall(r"= \w+\[([\d,]+)\]\S* dot\(", text)
    return {
        "products": [list(map(int, shape.split(","))) for shape in product_shapes],
        "leading_sizes": sorted(set(map(int, re.findall(r"\w\[(\d+),", text)))),
        "update_collectives": sorted(
            set(re.findall(COLLECTIVE_PATTERN + r"jit\(learn\)/[^\"]*while[^\"]*/body", text))
        ),
        "search_collectives": re.findall(COLLECTIVE_PATTERN + r"shard_map/[^\"]*while", text),
    }


def train_case(name, out, **options):
    """Trains `CASES[name]`, and returns the text of the largest program that the run compiled."""

    def list_programs():
        executables = get_backend().live_executables()
        return {x.hlo_modules()[0].to_string() for x in executables if len(x.local_devices()) > 1}

    algorithm, env, case_options = CASES[name]
    previous_programs, programs = list_programs(), set()
    plywise.train(
        algorithm,
        env,
        out=out,
        device="cpu",
        num_devices=DEVICE_COUNT,
        callbacks=lambda *_: programs.update(list_programs()),
        **case_options | options,
    )
    return max(programs - previous_programs, key=len)


def write_results():
    # The first run starts JAX, and must itself request the devices.
    flags = {"device": "cpu", "num_devices": DEVICE_COUNT, "out": "halfway"}
    flags |= CASES["host_td3"][2] | {"hidden_sizes": 6, "steps": 30}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    assert main(["train", "td3", "Pendulum-v1", *arguments]) == 0
    plywise.resume(shutil.copytree("halfway", "resumed"), steps=TD3_OPTIONS["steps"])
    for name in CASES:
        Path(f"{name}.json").write_text(json.dumps(describe_program(train_case(name, name))))
    errors, device_options = {}, {"device": "cpu", "num_devices": DEVICE_COUNT}
    for name, (algorithm, env, options) in INVALID_CASES.items():
        try:
            plywise.train(algorithm, env, out="rejected", **device_options, **options)
        except plywise.UsageError as error:
            errors[name] = str(error)
    Path("errors.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    write_results()
