"""`plywise export`."""

from collections.abc import Sequence
from typing import Any

from plywise.cli.command import (
    CommandResult,
    make_parser,
    parse_policy_arguments,
)
from plywise.exporters.options import ExportOptions


def run_export_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser("export", "The file is verified against the policy before it is saved.")
    parser.add_argument("run", help="the run directory")
    options = parse_policy_arguments(parser, "export options", ExportOptions, arguments)

    from plywise.exporters import api

    result = api.export(**options)
    files = [{"path": str(path)} | metadata for path, metadata in result.files.items()]
    return CommandResult(
        {"path": str(result.path), "files": files}, "\n".join(map(_format_exported_file, files))
    )


def _format_exported_file(file: dict[str, Any]) -> str:
    contents = (
        "policy" if file["program"] == "policy" else f"{file['program']} networks, without search,"
    )
    lines = [
        f"wrote {file['path']}: {file['algorithm']}'s {contents} from step {file['steps']:,} "
        f"(version {file['version']}), as {file['format']}"
    ]
    for direction, label in (("inputs", "in "), ("outputs", "out")):
        for name, tensor in file[direction].items():
            lines.append(
                f"  {label} {name}: {tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"
            )
    return "\n".join(lines)
