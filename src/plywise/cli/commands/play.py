"""`plywise play`."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence

import plywise
from plywise.cli.command import (
    CommandResult,
    add_policy_arguments,
    make_parser,
    parse_policy_arguments,
)
from plywise.tools.interactive.options import PlayOptions


def run_play_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser("play", "Moves are read from standard input, one per line.")
    add_policy_arguments(parser, opponent=False)
    options = parse_policy_arguments(parser, "game options", PlayOptions, arguments)
    if sys.stdin.isatty():
        # Importing readline enables line editing in `input`. Windows has line editing built in, and
        # lacks the module.
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    game = plywise.play(**options)
    text = f"Moves: {', '.join(game.moves) or 'none'}"
    text += ". The game is unfinished." * (game.result == "unfinished")
    return CommandResult(dataclasses.asdict(game), text)
