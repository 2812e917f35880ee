"""Describes the public API of the installed plywise, for `test_public_api.py`.

`public_api.json` is this description of commit d249036. To pin a later release, check it out and:

    PYTHONPATH=../released/src python tests/compatibility/public_api.py
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from stored_cases import FIXTURE_DIRECTORY

import plywise
from plywise.cli.main import main

SNAPSHOT_PATH = Path(__file__).with_name("public_api.json")
MODULES = ["plywise", "plywise.extend", "plywise.information", "plywise.search"]
FUNCTIONS = {
    "plywise": "train resume load evaluate report watch play check tune export serve "
    "mutual_information Run Model Maze",
    "plywise:Policy": "act reset plan with_simulations activations",
    "plywise:Model": "fit predict environment save load",
    "plywise:Game": "start legal_moves play outcome observe board_text move_name",
    "plywise:JaxEnv": "reset step",
    "plywise.extend": "option",
    "plywise.information": "bound false_pairs",
    "plywise.information:Buffer": "holding added",
    "plywise.search": "puct gumbel plan_together IW RolloutIW CountIW HierarchicalIW",
    "plywise.search:IW": "start plan action_values subtree_sizes best_actions advance",
}
TUPLES = {
    "plywise.extend": "AgentState Decision Learned Schedule Sampling Transition Windows",
    "plywise.information": "Bound",
    "plywise.search": "Root Step Found Reached",
}
RESULTS = {
    "plywise": "evaluate report watch play check tune export mutual_information",
    "plywise:Model": "predict",
}
COMMANDS = [
    "train",
    "resume",
    "eval",
    "report",
    "watch",
    "play",
    "check",
    "tune",
    "export",
    "serve",
    "list",
]
ALGORITHMS = [
    "a2c",
    "ppo",
    "trpo",
    "merlin",
    "ddpg",
    "td3",
    "sac",
    "rpc",
    "pets",
    "mbpo",
    "me-ppo",
    "me-trpo",
    "muzero",
    "alphazero",
    "pi-iw",
    "pi-hiw",
    "maddpg",
    "matd3",
    "masac",
    "mad3pg",
]
PPO_FLAGS = (
    "--hidden-sizes 8 --num-envs 2 --rollout-steps 8 --batch-size 16 --eval-episodes 2 --steps 32 "
    '--log-every 16 --eval-every 16 --env-kwargs {"max_episode_steps":13}'
)
DATA_KEYS = ("unfit", "options", "point")
"""The keys within these objects are data, and not API."""
JSON_COMMANDS = {
    "list": "list",
    "train": f"train ppo CartPole-v1 --out new {PPO_FLAGS}",
    "resume": "resume a2c",
    "eval": "eval ppo --episodes 2",
    "eval of a board game": "eval alphazero --episodes 2",
    "eval of several agents": "eval maddpg --episodes 1",
    "report": "report a2c",
    "watch": "watch ppo --out video.gif --view observation",
    "play": "play alphazero --simulations 4",
    "check": "check CartPole-v1 --steps 50",
    "tune": f"tune ppo CartPole-v1 --out study --trials 1 --confirm-seeds 0 {PPO_FLAGS}",
    "export": "export ppo",
}


def resolve_members(members_by_parent):
    """Returns `{dotted name: object}` for each space-separated name in `members_by_parent`."""
    return {
        f"{parent.replace(':', '.')}.{name}": getattr(pkgutil.resolve_name(parent), name)
        for parent, names in members_by_parent.items()
        for name in names.split()
    }


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    named_parameters = [
        x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
    ]
    return {
        "positional": [x.name for x in named_parameters if x.kind == x.POSITIONAL_OR_KEYWORD],
        "names": [x.name for x in named_parameters],
        "required": [x.name for x in named_parameters if x.default is x.empty],
        "variadic": [x.kind.name for x in parameters if x not in named_parameters],
    }


def describe_signatures():
    """Returns each member's parameters. Named tuple constructors record their field order."""
    members = resolve_members(FUNCTIONS) | resolve_members(TUPLES)
    for name, function in resolve_members(RESULTS).items():
        if issubclass(result_class := inspect.signature(function).return_annotation, tuple):
            members[f"result of {name}"] = result_class
    return {name: describe_parameters(member) for name, member in members.items()}


def describe_names():
    """Returns the exports of each module, each algorithm's options and each result's fields."""
    names = {module: list(importlib.import_module(module).__all__) for module in MODULES}
    classes = {f"plywise.{name}": getattr(plywise, name) for name in plywise.__all__}
    for name, function in resolve_members(RESULTS).items():
        classes[f"result of {name}"] = inspect.signature(function).return_annotation
    for name, member in classes.items():
        if dataclasses.is_dataclass(member):
            names[name] = [field.name for field in dataclasses.fields(member)]
    return names


def run_command(command):
    """Returns the exit code and standard output. Standard input is empty."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), mock.patch("sys.stdin", io.StringIO()):
        try:
            exit_code = main(command.split())
        except SystemExit as error:
            exit_code = error.code
    return exit_code, output.getvalue()


def describe_flags():
    """Returns the flags in each command's help, with `--flag=choice` for each choice."""
    flags = {}
    for command in [*COMMANDS, *(f"train {name}" for name in ALGORITHMS)]:
        exit_code, text = run_command(f"{command} --help")
        assert exit_code == 0
        entries = []
        for usage in re.findall(r"^  (--\S+(?: \S+)?)", re.sub(r"\x1b\[[\d;]*m", "", text), re.M):
            flag, _, value = usage.replace(",", "").partition(" ")
            choices = value.split("|") if value.islower() else []
            entries += [flag, *(x if x.startswith("--") else f"{flag}={x}" for x in choices)]
        flags[command] = entries
    return flags


def list_key_paths(data, depth=3):
    if isinstance(data, list):
        return {path for item in data for path in list_key_paths(item, depth)}
    if not (isinstance(data, dict) and depth):
        return set()
    api_items = {key: value for key, value in data.items() if key not in DATA_KEYS}
    paths = (
        f"{key}.{subpath}"
        for key in api_items
        for subpath in list_key_paths(api_items[key], depth - 1)
    )
    return {*data, *paths}


def describe_json_keys(name):
    """Runs `JSON_COMMANDS[name]` in the current directory, on a copy of any stored run it names."""
    command = JSON_COMMANDS[name]
    if name not in ("list", "train", "tune", "check"):
        run_name = command.split()[1]
        shutil.copytree(FIXTURE_DIRECTORY / run_name, run_name)
    exit_code, text = run_command(f"{command} --json")
    assert exit_code == 0
    return sorted(list_key_paths(json.loads(text)))


def write_snapshot():
    json_keys = {}
    for name in JSON_COMMANDS:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            json_keys[name] = describe_json_keys(name)
    sections = {
        "names": describe_names(),
        "signatures": describe_signatures(),
        "flags": describe_flags(),
        "json_keys": json_keys,
    }
    # The run's options are listed once, and not again for each algorithm.
    flags = sections["flags"]
    for command in (f"train {name}" for name in ALGORITHMS):
        flags[command] = [flag for flag in flags[command] if flag not in flags["train"]]
    blocks = []
    for title, section in sections.items():
        lines = ",\n".join(f'    "{key}": {json.dumps(value)}' for key, value in section.items())
        blocks.append(f'  "{title}": {{\n{lines}\n  }}')
    SNAPSHOT_PATH.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    write_snapshot()
