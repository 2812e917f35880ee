"""`plywise list`."""

import textwrap
from collections.abc import Sequence

from plywise.agents import registry
from plywise.cli.command import CommandResult, make_parser, parse_arguments


def run_list_command(arguments: Sequence[str]) -> CommandResult:
    parse_arguments(make_parser("list"), arguments)
    from plywise.envs.registry import list_env_names

    algorithms = {
        name: {
            "about": registry.resolve_algorithm_class(name).__doc__,
            "presets": [*registry.load_presets(name)],
        }
        for name in registry.ALGORITHMS
    }
    lines, environments = ["Algorithms"], sorted(list_env_names(), key=str.lower)
    for name, metadata in algorithms.items():
        lines += [
            f"  {name}: {metadata['about']}",
            f"    presets: {', '.join(metadata['presets']) or 'none'}",
        ]
    wrapped_lines = textwrap.wrap(", ".join(environments), 96, break_on_hyphens=False)
    lines += ["", "Environments (each algorithm rejects those that it does not support)"]
    lines += [
        f"  {line}" for line in [*wrapped_lines, "or a custom one: module:Id-v0, file.py:function"]
    ]
    return CommandResult({"algorithms": algorithms, "environments": environments}, "\n".join(lines))
