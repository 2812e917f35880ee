"""Formats the command-line flags that must be passed again to use a stored run."""

import shlex
from typing import Any

from plywise.config.run_options import CLUSTER_UPLOAD_OPTIONS, USER_CODE_OPTIONS
from plywise.core.options import to_flag
from plywise.core.types import OptionValues
from plywise.envs.registry import needs_user_code


def format_code_flags(config: dict[str, Any]) -> str:
    """Returns the flags for the user code in `config`, each with a leading space.

    A run directory stores function names but not their files, so each path is written as FILE.py.
    """
    placeholders = {
        name: str(config[name])
        for name in USER_CODE_OPTIONS
        if str(config.get(name)).startswith("<")
    }
    locations = {
        name: "FILE.py:" + placeholder.split()[-1].strip("<>")
        for name, placeholder in placeholders.items()
    }
    flags = (f" {to_flag(name)} {shlex.quote(location)}" for name, location in locations.items())
    env_flag = f" --env {shlex.quote(config['env'])}" * needs_user_code(config["env"])
    return env_flag + "".join(flags)


def format_cluster_flags(config: OptionValues) -> str:
    """Returns the cluster address and upload flags in `config`, each with a leading space."""
    values_by_option = {name: config.get(name) for name in CLUSTER_UPLOAD_OPTIONS} | {
        "cluster": [config.get("cluster")]
    }
    nonempty_options = {
        name: values
        for name, values in sorted(values_by_option.items())
        if isinstance(values, list) and any(values)
    }
    return "".join(
        f" {to_flag(name)} {shlex.join(map(str, values))}"
        for name, values in nonempty_options.items()
    )
