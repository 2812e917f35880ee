"""The command table, and the arguments and result type that commands share.

Each command converts its flags into one API call, and formats the result. Commands import JAX only
after parsing, so that `--help` is fast.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from plywise.cli.parser import CommandParser, LoadFunctionAction
from plywise.config.run_options import USER_CODE_OPTIONS
from plywise.core.options import Options, to_flag

COMMANDS = {
    "train": ("train:run_train_command", "Train an algorithm on an environment."),
    "resume": ("train:run_resume_command", "Resume a run from its latest checkpoint."),
    "eval": ("eval:run_eval_command", "Evaluate a run's policy on new episodes."),
    "report": (
        "report:run_report_command",
        "Compare runs in an HTML report, with tables and figures.",
    ),
    "watch": ("watch:run_watch_command", "Record a video of a run's policy."),
    "record": ("record:run_record_command", "Record a policy's episodes as an offline dataset."),
    "play": ("play:run_play_command", "Play a board game against a run's policy."),
    "check": (
        "check:run_check_command",
        "Validate an environment, and list the compatible algorithms.",
    ),
    "tune": ("tune:run_tune_command", "Search for an algorithm's best hyperparameters."),
    "export": (
        "export:run_export_command",
        "Export a run's policy to a file that runs without plywise.",
    ),
    "serve": ("serve:run_serve_command", "Serve a run's policy over HTTP."),
    "list": ("list:run_list_command", "List the algorithms, their presets and the environments."),
}
"""Each command's entry point, as `module:function` in `cli.commands`, and its description."""

ENV_HELP = "a name from `plywise list`, module:Id-v0, or file.py:function"


class CommandResult(NamedTuple):
    data: Mapping[str, object]
    """The object that `--json` prints."""
    text: str
    exit_code: int = 0


def make_parser(name: str, note: str = "") -> CommandParser:
    """Returns the parser of the command `name`, with `note` appended to its description."""
    parser = CommandParser(name, f"{COMMANDS[name][1]} {note}")
    parser.add_argument(
        "--json", action="store_true", help="print only the result, as one JSON object"
    )
    return parser


def add_policy_arguments(parser: CommandParser, *, opponent: bool) -> None:
    """Adds the arguments that select a policy, an environment and, optionally, an `opponent`."""
    parser.add_argument("run", help="the run directory")
    parser.add_argument("--latest", action="store_true", help="use the latest policy, not the best")
    parser.add_argument("--env", help=f"overrides the run's environment: {ENV_HELP}")
    parser.add_argument(
        "--env-kwargs", metavar="JSON", help="overrides the run's environment keyword arguments"
    )
    if opponent:
        parser.add_argument(
            "--opponent",
            help="the opponent: random, a run directory or, in a board game, rollouts or perfect",
        )


def add_function_arguments(parser: CommandParser) -> None:
    """Adds a flag for each option that takes user code."""
    group = parser.add_argument_group("custom code, if the run was trained with any")
    for name in USER_CODE_OPTIONS:
        group.add_argument(to_flag(name), action=LoadFunctionAction, metavar="FILE.py:NAME")


def parse_arguments(parser: CommandParser, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the parsed `arguments` as keyword arguments for the API, without `--json`."""
    return {
        name: value for name, value in parser.parse_arguments(arguments).items() if name != "json"
    }


def parse_policy_arguments(
    parser: CommandParser, title: str, options_class: type[Options], arguments: Sequence[str]
) -> dict[str, Any]:
    """Adds the flags of `options_class` and of a run's custom code, and parses `arguments`."""
    parser.add_options(title, options_class)
    add_function_arguments(parser)
    return parse_arguments(parser, arguments)
