"""Writes the fixtures in `format_1/`. They are only valid if commit d249036 writes them:

    git worktree add --detach ../released d249036
    export PYTHONPATH=../released/src:tests/support
    python tests/compatibility/generate_format_1.py [NAME ...]

NAME is a key of `CASES` or `CUSTOM_CASES`, or `exports`, `model`, `study` or `structures`; the
default is all of them. Use it to add a case.
Never regenerate a fixture to make a test pass.
"""

import contextlib
import gzip
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import gymnasium
import jax
import numpy as np
from local_cluster import RAY_ENVIRONMENT, start_local_cluster
from stored_cases import (
    CASES,
    CUSTOM_CASES,
    EXPORTED_CASE,
    FIXTURE_DIRECTORY,
    MODEL,
    STUDY,
    convert_to_json,
    get_custom_code,
    select_actions,
)
from structure_cases import STRUCTURE_CASES, make_templates

import plywise

OBSERVATION_COUNT = 24


def write_expected(name, record):
    data = gzip.compress(json.dumps(convert_to_json(record)).encode(), mtime=0)
    (FIXTURE_DIRECTORY / f"{name}.json.gz").write_bytes(data)


def store_directory(name):
    """Copies `name` to the fixtures, without older checkpoints and the host name."""
    for path in list(Path(name).rglob("*")):
        if path.name == ".lock":
            path.unlink()
        elif path.name.startswith("events.out.tfevents."):
            path.rename(path.with_name(".".join([*path.name.split(".")[:4], "host"])))
    for path in sorted(Path(name).glob("checkpoints/*"))[:-1]:
        path.unlink()
    shutil.rmtree(FIXTURE_DIRECTORY / name, ignore_errors=True)
    shutil.copytree(name, FIXTURE_DIRECTORY / name)


def collect_inputs(case, policy):
    """Returns observations and action masks of the case's environment."""
    generator = np.random.default_rng(0)
    if policy.spec.agents:
        agent_spaces = zip(policy.spec.agents, policy.spec.observation_space, strict=True)
        shapes = {agent: space.shape for agent, space in agent_spaces}
        observations = [
            {agent: generator.uniform(-1, 1, shape).round(3) for agent, shape in shapes.items()}
            for _ in range(OBSERVATION_COUNT)
        ]
        return observations, [None] * OBSERVATION_COUNT
    observations, action_masks, action_space = [], [], policy.spec.action_space
    action_space.seed(0)

    def record_input(observation, action_mask=None):
        observations.append(convert_to_json(observation))
        if not isinstance(action_space, gymnasium.spaces.Discrete):
            action_masks.append(None)
            return action_space.sample()
        action_masks.append(convert_to_json(action_mask))
        return generator.choice(np.flatnonzero(action_mask))

    env_kwargs = case.options.get("env_kwargs")
    plywise.evaluate(record_input, case.env, env_kwargs=env_kwargs, episodes=10)
    return observations[:OBSERVATION_COUNT], action_masks[:OBSERVATION_COUNT]


def generate_run(name):
    case = (CASES | CUSTOM_CASES)[name]

    def request_stop(row, policy):
        if row["steps"] >= case.stop_step and "steps" not in case.options:
            os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        options = dict(case.options)
        if name == "cluster":
            options["cluster"], _ = stack.enter_context(start_local_cluster(cpus=2))
        stack.enter_context(contextlib.suppress(plywise.Stopped))
        plywise.train(case.algorithm, case.env, out=name, callbacks=request_stop, **options)
    run = plywise.Run(name)
    policies = {
        which: plywise.load(name, which, **get_custom_code(case)) for which in ("best", "latest")
    }
    assert run.summary["updates"] > 0
    observations, action_masks = collect_inputs(case, policies["best"])
    record = {"observations": observations, "action_masks": action_masks}
    for which, policy in policies.items():
        actions = select_actions(policy, observations, action_masks)
        record[which] = {"steps": policy.steps, "actions": actions}
        print(name, which, policy.steps, "distinct actions:", len({*map(str, actions)}))
    write_expected(name, record)
    store_directory(name)


def generate_exports():
    for export_format in ("stablehlo", "onnx"):
        plywise.export(FIXTURE_DIRECTORY / EXPORTED_CASE, f"policy.{export_format}")
        shutil.copy(f"policy.{export_format}", FIXTURE_DIRECTORY)
    write_expected("exports", {"jax_version": jax.__version__})


def generate_model():
    env, transitions = gymnasium.make("CartPole-v1"), []
    env.action_space.seed(0)
    for seed in range(6):
        observation, _ = env.reset(seed=seed)
        terminated = False
        while not terminated:
            action = env.action_space.sample()
            next_observation, reward, terminated, _, _ = env.step(action)
            transitions.append((observation, action, reward, next_observation, terminated))
            observation = next_observation
    names = "observations", "actions", "rewards", "next_observations", "terminations"
    data = dict(zip(names, map(np.array, zip(*transitions, strict=True)), strict=True))
    model = plywise.Model(env, **MODEL)
    model.fit(data)
    model.save(FIXTURE_DIRECTORY / "model.safetensors")
    prediction = model.predict(data["observations"], data["actions"])
    write_expected("model", {"data": data, "prediction": prediction._asdict()})


def generate_study():
    """Stores a study of two finished trials."""
    plywise.tune("ppo", "CartPole-v1", out="study", trials=2, **STUDY)
    store_directory("study")


def generate_structures():
    """Stores each case's options, and the name and shape of each array in pytree order."""
    # Commit d249036 adds this wrapper in its training loop, and not in `build`.
    from plywise.agents.model_free.curiosity import Curious

    structures = {}
    for name, case in STRUCTURE_CASES.items():
        options, _, templates = make_templates(case, {}, Curious)
        shapes = {
            jax.tree_util.keystr(path, simple=True, separator="/"): x.shape
            for path, x in jax.tree.leaves_with_path(templates)
        }
        defaults = {key: x for key, x in options.values().items() if key not in case.options}
        structures[name] = {"options": defaults, "shapes": shapes}
    write_expected("structures", structures)


def main(names):
    os.environ.update(RAY_ENVIRONMENT, ORT_DISABLE_TELEMETRY="1")
    generators = {
        "exports": generate_exports,
        "model": generate_model,
        "study": generate_study,
        "structures": generate_structures,
    }
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    for name in names or [*CASES, *CUSTOM_CASES, *generators]:
        # Relative output paths keep absolute paths out of the files.
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            generators[name]() if name in generators else generate_run(name)


if __name__ == "__main__":
    main(sys.argv[1:])
