"""Dispatches to a command, and converts exceptions into messages and exit codes."""

import contextlib
import gc
import json
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import NoReturn

import plywise
from plywise.cli.command import COMMANDS, CommandResult
from plywise.core.errors import PlywiseError, Stopped, make_unknown_name_error
from plywise.core.jax_settings import limit_gpu_memory

USAGE = """usage: plywise COMMAND [options]

Reinforcement learning on JAX.

commands:
{commands}

examples:
  plywise train ppo CartPole-v1 --until 475 --out runs/pole
  plywise eval runs/pole --episodes 100

`plywise COMMAND --help` lists a command's options, and `plywise --version` the version."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Look up `sys.stderr` on each call, because the progress display replaces it.
        print(f"plywise: {record.getMessage()}", file=sys.stderr)


def _run_command(name: str, arguments: Sequence[str]) -> CommandResult:
    return pkgutil.resolve_name(f"plywise.cli.commands.{COMMANDS[name][0]}")(arguments)


def _dispatch_command(arguments: Sequence[str]) -> int:
    result = None
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help", "help"):
        lines = [f"  {name:8}{description}" for name, (_, description) in COMMANDS.items()]
        print(USAGE.format(commands="\n".join(lines)))
    elif name == "--version":
        print(plywise.__version__)
    elif name not in COMMANDS:
        raise make_unknown_name_error("command", name, COMMANDS)
    elif "--json" in arguments and not {"-h", "--help"} & {*arguments}:
        # Output from the user's environment must not corrupt the JSON on stdout.
        with contextlib.redirect_stdout(sys.stderr):
            result = _run_command(name, arguments[1:])
        print(json.dumps(result.data))
    else:
        result = _run_command(name, arguments[1:])
        print(result.text)
    return result.exit_code if result else 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments` (by default `sys.argv[1:]`), and returns its exit code."""
    logger, handler = logging.getLogger("plywise"), _StderrHandler()
    logger.addHandler(handler)
    try:
        return _dispatch_command(sys.argv[1:] if arguments is None else arguments)
    except Stopped as stop:
        print(f"plywise: {stop}", file=sys.stderr)
        return stop.exit_code
    except PlywiseError as error:
        print(f"plywise: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("plywise: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)


def _may_train_on_gpu(arguments: Sequence[str]) -> bool:
    """Returns whether `arguments` are a training command without `--device cpu`."""
    requests_cpu = "--device=cpu" in arguments or ("--device", "cpu") in pairwise(arguments)
    return bool(arguments) and arguments[0] in ("train", "resume", "tune") and not requests_cpu


def run_as_process() -> NoReturn:
    """Runs `main` as the console script, and sets up its garbage collector, JAX and streams."""
    # Imports and JAX tracing allocate many long-lived objects. Scanning them repeatedly, and once
    # more on exit, is a significant part of a short run.
    gc.set_threshold(100_000)
    limit_gpu_memory(allow_gpu=_may_train_on_gpu(sys.argv[1:]))
    if "--json" in sys.argv:
        # Native code bypasses `sys.stdout` and writes directly to file descriptor 1.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    exit_code = main()
    # The ALE bindings print a long leak warning for any emulator that was not garbage-collected.
    if "ale_py" not in sys.modules:
        gc.freeze()
    sys.exit(exit_code)
