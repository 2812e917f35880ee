"""`plywise check`."""

import shutil
import textwrap
from collections.abc import Sequence

import plywise
from plywise.cli.command import ENV_HELP, CommandResult, make_parser, parse_arguments
from plywise.core.errors import UsageError
from plywise.tools.validation.options import CheckOptions, CheckResult

MAX_LINE_WIDTH = 100
SAFETY_NOTE = (
    "It takes random actions, so do not run it on a physical system that they could damage. It "
    "replays actions or clones the environment only with --simulator, or on a known suite."
)


def _wrap_text(prefix: str, text: str) -> str:
    """Wraps `text` to the terminal width, after `prefix` and with a hanging indent."""
    width = max(60, min(MAX_LINE_WIDTH, shutil.get_terminal_size((MAX_LINE_WIDTH, 0)).columns))
    indents = {"initial_indent": prefix, "subsequent_indent": " " * len(prefix)}
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _format_report(report: CheckResult) -> str:
    lines = [report.env, ""]
    for topic, level, text, fix in report.findings:
        prefix = f"  {level.upper() if level in ('fault', 'warning') else level:9}{topic:14}"
        lines.append(_wrap_text(prefix, text))
        lines += [_wrap_text("-> ".rjust(len(prefix) + 3), fix)] if fix else []
    if report.fits:
        lines += ["", _wrap_text("Compatible: ", ", ".join(report.fits))]
    lines += ["", "Incompatible:"] * bool(report.unfit)
    for reason in dict.fromkeys(report.unfit.values()):
        names = [
            name for name, algorithm_reason in report.unfit.items() if algorithm_reason == reason
        ]
        lines += [_wrap_text("  ", ", ".join(names)), _wrap_text(" " * 6, reason)]
    if report.recommended_algorithm:
        text = f"{report.recommended_algorithm}. {report.recommendation_reason}."
        lines += ["", _wrap_text("Recommended: ", text)]
    levels = [finding.level for finding in report.findings]
    counts = ((levels.count(level), level) for level in ("fault", "warning"))
    summary = " and ".join(
        f"{count or 'no'} {level}{'s' * (count != 1)}" for count, level in counts
    )
    lines += ["", f"{summary.capitalize()}."]
    if report.command:
        lines[-1] += " To train:" if report.ok else " After fixing them, train with:"
        lines.append(f"  {report.command}")
    return "\n".join(lines)


def run_check_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser("check", SAFETY_NOTE)
    parser.add_argument("env", help=ENV_HELP)
    parser.add_argument("--env-kwargs", metavar="JSON", help="keyword arguments of the environment")
    parser.add_options("check options", CheckOptions)
    options = parse_arguments(parser, arguments)
    report = plywise.check(**options)
    return CommandResult(
        report.to_json(), _format_report(report), 0 if report.ok else UsageError.exit_code
    )
