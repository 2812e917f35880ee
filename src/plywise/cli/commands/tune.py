"""`plywise tune`."""

import collections
import shlex
from collections.abc import Sequence

import plywise
from plywise.agents import registry
from plywise.cli.command import ENV_HELP, CommandResult, make_parser, parse_arguments
from plywise.cli.commands.report import format_score
from plywise.cli.commands.train import find_algorithm_name
from plywise.config.run_options import USER_CODE_OPTIONS, RunOptions
from plywise.core.errors import UsageError
from plywise.core.options import to_flag
from plywise.tools.tuning.options import TuneOptions


def run_tune_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser(
        "tune",
        "Repeating the command resumes the study. Any run or algorithm option that you pass is "
        "fixed in every trial; `plywise tune ALGORITHM --help` lists the algorithm's options.",
    )
    parser.usage = "plywise tune ALGORITHM ENV --out DIRECTORY [options]"
    algorithms = ", ".join(registry.ALGORITHMS)
    parser.add_argument("algorithm", nargs="?", default=None, help=f"one of: {algorithms}")
    parser.add_argument("env", nargs="?", default=None, help=ENV_HELP)
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file of options; flags override it"
    )
    parser.add_argument("--out", metavar="DIRECTORY", help="the study directory")
    parser.add_argument(
        "--space", help="a search space that replaces the algorithm's default", metavar="FILE|JSON"
    )
    parser.add_argument(
        "--extra-space",
        help="entries that extend or override the search space",
        metavar="FILE|JSON",
    )
    parser.add_options("study options", TuneOptions)
    name = find_algorithm_name(arguments)
    if name and ".py:" in name:
        raise UsageError(f"tune supports only built-in algorithms, got {name!r}")
    algorithm_class = registry.resolve_algorithm_class(name) if name else None
    defaults = (algorithm_class.run_defaults if algorithm_class else {}) | {
        "eval_every": "a tenth of the steps"
    }
    parser.add_options("run options", RunOptions, defaults=defaults)
    if algorithm_class:
        parser.add_options(f"{name} options", algorithm_class)
    # Parse first: accessing `plywise.tune` imports JAX, which would delay `--help`.
    options = parse_arguments(parser, arguments)
    result = plywise.tune(progress=True, **options)

    state_counts = collections.Counter(trial.state for trial in result.trials)
    counts = ", ".join(f"{count} {state}" for state, count in state_counts.items())
    lines = [f"Trials: {counts}. Trial {result.winner.number} won the search."]
    lines += [f"  {name} = {value}" for name, value in result.winner.options.items()]
    # The winner's search score has selection bias, so only confirmation scores are printed.
    if not result.confirmation:
        lines.append("It has no unbiased score; --confirm-seeds measures one on new seeds.")
    for name, score in result.confirmation.items():
        text = format_score(score._asdict(), len(score.values)) if score else "failed"
        lines.append(f"The {name} on new seeds: {text}")
    # A configuration file cannot name user code, so the command needs these flags.
    flags = [to_flag(name) for name in USER_CODE_OPTIONS if callable(options.get(name))]
    code_arguments = [argument for flag in flags for argument in (flag, "FILE.py:NAME")]
    command = shlex.join(["plywise", "train", "--config", str(result.config), *code_arguments])
    lines += [result.verdict_message, f"To train: {command}"]
    return CommandResult(result.to_json(), "\n".join(lines))
