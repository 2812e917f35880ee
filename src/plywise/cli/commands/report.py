"""`plywise report`."""

from collections.abc import Mapping, Sequence

import plywise
from plywise.cli.command import CommandResult, make_parser, parse_arguments
from plywise.tools.reporting.options import ReportOptions


def format_score(score: Mapping[str, object], run_count: object) -> str:
    """Formats the IQM in `score`, with its 95% confidence interval if it has one."""
    text = f"{score['iqm']:.5g} over {run_count} run{'s' * (run_count != 1)}"
    if score["low"] is not None:
        text += f" (95% interval {score['low']:.5g} to {score['high']:.5g})"
    return text


def run_report_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser("report")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run directory, or a parent of several"
    )
    parser.add_options("report options", ReportOptions)
    options = parse_arguments(parser, arguments)
    result = plywise.report(options.pop("runs"), **options)

    lines = []
    for environment in dict.fromkeys(run["environment"] for run in result.runs):
        scores = [score for score in result.scores if score["environment"] == environment]
        lines.append(f"{environment}" + ": no finished run has a score" * (not scores))
        for score in scores:
            line = f"  {score['group']}: {score['metric']} {format_score(score, score['runs'])}"
            line += f", at step {score['at_step']:,}" if score["at_step"] else ""
            early_stop_note = (
                f"; {score['reached']} stopped at the `until` target, so compare their steps"
            )
            lines.append(line + early_stop_note * bool(score["reached"]))
    for run in result.runs:
        status_text = {"training": "is still training", "unfinished": "is unfinished"}.get(
            str(run["status"])
        )
        if status_text:
            lines.append(f"{run['run']} {status_text}, at step {run['steps']:,}, and is not scored")
        if run["notes"]:
            lines.append(f"{run['run']}: {run['notes']}")
    directories = dict.fromkeys(str(file.parent) for file in result.files)
    files_note = (
        f", and {len(result.files)} files in {' and '.join(directories)}" if directories else ""
    )
    return CommandResult(result.to_json(), "\n".join([*lines, f"Wrote {result.path}{files_note}"]))
