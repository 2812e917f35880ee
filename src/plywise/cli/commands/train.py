"""`plywise train` and `plywise resume`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import plywise
from plywise.agents import registry
from plywise.cli.command import (
    ENV_HELP,
    CommandResult,
    add_function_arguments,
    make_parser,
    parse_arguments,
)
from plywise.cli.parser import CommandParser, load_object_from_file
from plywise.config.run_options import NO_ENV, RESUME_MUTABLE_OPTIONS, USER_CODE_OPTIONS, RunOptions
from plywise.core.errors import UsageError

if TYPE_CHECKING:
    from plywise import Run


def _summarise_run(run: "Run") -> CommandResult:
    from plywise.config.resume_command import format_code_flags

    summary, config = run.summary, run.config
    text = "" if "updates" in config else f"{summary['steps']:,} steps and "
    text += f"{summary['updates']:,} updates in {summary['seconds']:.1f} s"
    last_row = run.history[-1] if "updates" in config else {}
    if (estimate := last_row.get("fqe/discounted_return")) is not None:
        text += f"; estimated discounted return {estimate:.5g}"
        if (logged_return := last_row.get("data/discounted_return")) is not None:
            text += f", logged {logged_return:.5g}"
    if summary["eval_return"] is not None:
        text += f"; last evaluation {summary['eval_return']:.5g}"
    if summary["best_return"] is not None:
        text += f", best {summary['best_return']:.5g}"
    if summary["until"] is not None:
        text += f"; {'reached' if summary['reached'] else 'did not reach'} {summary['until']:g}"
    flags = " --env ENV" * (config["env"] == NO_ENV) + format_code_flags(config)
    text += f"\nTo evaluate: plywise eval {shlex.quote(str(run.path))}{flags}"
    return CommandResult(summary | {"out": str(run.path)}, text)


def _summarise_runs(runs: Sequence["Run"]) -> CommandResult:
    results = [_summarise_run(run) for run in runs]
    lines = [f"{result.data['out']}: {result.text.splitlines()[0]}" for result in results]
    json_data = {"out": str(runs[0].path.parent), "runs": [result.data for result in results]}
    return CommandResult(json_data, "\n".join([*lines, results[0].text.splitlines()[1]]))


def find_algorithm_name(arguments: Sequence[str]) -> str | None:
    """Returns the algorithm named in `arguments` or in their `--config` file, if any.

    The algorithm determines which other flags exist, so this runs before they are parsed.
    """
    if arguments and not arguments[0].startswith("-"):
        return arguments[0]
    if algorithm_names := [argument for argument in arguments if argument in registry.ALGORITHMS]:
        return algorithm_names[0]
    parser = CommandParser("train", "")
    parser.add_argument("--config", type=Path)
    namespace, _ = parser.parse_known_args(
        [argument for argument in arguments if argument not in ("-h", "--help")]
    )
    if "config" not in namespace:
        return None
    from plywise.config.run_config import read_config

    name = read_config(namespace.config).get("algorithm")
    return None if name is None else str(name)


def run_train_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser("train", "`plywise train ALGORITHM --help` adds that algorithm's options.")
    parser.usage = "plywise train ALGORITHM [ENV] [options]"
    algorithms = ", ".join(registry.ALGORITHMS)
    parser.add_argument(
        "algorithm", nargs="?", default=None, help=f"one of: {algorithms}; or file.py:Class"
    )
    parser.add_argument("positional_env", nargs="?", default=None, metavar="env", help=ENV_HELP)
    parser.add_argument("--env", help="the environment, when --config names the algorithm")
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file of options; flags override it"
    )
    parser.add_argument(
        "--out", metavar="DIRECTORY", help="the run directory (default: a new one in runs/)"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="resume the run in --out, start it if absent, or report it if finished",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        metavar="N",
        help="train N consecutive seeds starting at --seed, in subdirectories of --out",
    )
    name = find_algorithm_name(arguments)
    # Only the command line may name code to execute, never a configuration file.
    is_custom = bool(name and ".py:" in name and name in arguments)
    algorithm = load_object_from_file(str(name), "the algorithm") if is_custom else name
    algorithm_class = registry.resolve_algorithm_class(algorithm) if algorithm else None
    parser.add_options(
        "run options", RunOptions, defaults=algorithm_class and algorithm_class.run_defaults
    )
    if algorithm_class:
        parser.add_options(f"{name} options", algorithm_class)
    options = parse_arguments(parser, arguments)
    options |= {"algorithm": algorithm_class} if is_custom else {}
    env = options.pop("positional_env")
    if env is not None and options.setdefault("env", env) != env:
        raise UsageError(f"two environments were given: env={env} and --env={options['env']}")
    runs = plywise.train(progress=True, **options)
    return _summarise_runs(runs) if isinstance(runs, list) else _summarise_run(runs)


def _reject_immutable_option(flag: str) -> None:
    """Raises `UsageError` if `flag` names an option that cannot change when resuming."""
    options_classes = [RunOptions, *map(registry.resolve_algorithm_class, registry.ALGORITHMS)]
    name = flag.removeprefix("--").replace("-", "_")
    if name not in (*RESUME_MUTABLE_OPTIONS, *USER_CODE_OPTIONS) and any(
        name in options_class.get_names() for options_class in options_classes
    ):
        raise UsageError(
            f"{name} cannot change when resuming; only {', '.join(RESUME_MUTABLE_OPTIONS)} can"
        )


def run_resume_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser("resume", "--steps, or offline --updates, is the new total.")
    parser.add_argument("run", help="the run directory")
    parser.add_argument(
        "--env", help="the custom environment; code named in a run directory is never executed"
    )
    parser.add_options("options that may change", RunOptions, field_names=RESUME_MUTABLE_OPTIONS)
    parser.add_options("the dataset of an offline run, if it has moved", RunOptions, ["data"])
    add_function_arguments(parser)
    parser.on_unknown_flag = _reject_immutable_option
    options = parse_arguments(parser, arguments)
    return _summarise_run(plywise.resume(progress=True, **options))
