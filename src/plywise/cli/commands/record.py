"""`plywise record`."""

import dataclasses
import statistics
from collections.abc import Sequence

import plywise
from plywise.cli.command import (
    CommandResult,
    add_policy_arguments,
    make_parser,
    parse_policy_arguments,
)
from plywise.cli.parser import load_object_from_file
from plywise.tools.recording.options import RecordOptions


def run_record_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser(
        "record",
        "Instead of a run directory, pass random or file.py:function, together with --env.",
    )
    add_policy_arguments(parser, opponent=False)
    parser.add_argument("--out", required=True, help="the dataset: FILE.npz or minari/NAME-v0")
    options = parse_policy_arguments(parser, "recording options", RecordOptions, arguments)
    policy = options.pop("run")
    if ".py:" in policy:
        policy = load_object_from_file(policy, "the policy")
    recording = plywise.record(policy, progress=True, **options)

    step_count, mean_return = sum(recording.lengths), statistics.fmean(recording.returns)
    text = (
        f"{recording.out}: {step_count:,} steps in {len(recording.lengths):,} episodes, with mean "
        f"return {mean_return:.5g}"
    )
    totals = {"path": str(recording.path), "steps": step_count, "mean": mean_return}
    return CommandResult(dataclasses.asdict(recording) | totals, text)
