"""Generates flags from option dataclasses. Only explicitly passed flags appear in the result."""

import argparse
import contextlib
import dataclasses
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypedDict

from plywise.core.errors import UsageError, make_unknown_name_error
from plywise.core.options import UNSET, Options, get_union_members, to_flag
from plywise.core.types import OptionValues


class _ArgumentKwargs(TypedDict, total=False):
    action: type[argparse.Action] | str
    metavar: str
    nargs: str
    type: Callable[[str], object]


class CommandParser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str):
        super().__init__(
            prog=f"plywise {command}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self.on_unknown_flag: Callable[[str], None] = lambda flag: None
        """Called with an unknown flag. It may raise a more specific error than the default."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def add_options(
        self,
        title: str,
        options_class: type[Options],
        field_names: Sequence[str] | None = None,
        defaults: OptionValues | None = None,
    ) -> None:
        """Adds an argument group `title` with one flag per field of `options_class`.

        `field_names` restricts the fields. `defaults` overrides the defaults shown in the help. No
        default is appended with `field_names`, or to a help text that contains "unset,".
        """
        group = self.add_argument_group(title)
        for field in dataclasses.fields(options_class):
            if field_names is None or field.name in field_names:
                default = (defaults or {}).get(field.name, field.default)
                field_help = field.metadata.get("help", "")
                help_text = field_help + (
                    "" if field_names or "unset," in field_help else _format_default(default)
                )
                group.add_argument(
                    to_flag(field.name), help=help_text, **_make_argument_kwargs(field.type)
                )

    def parse_arguments(self, arguments: Sequence[str]) -> dict[str, object]:
        """Returns the parsed `arguments`. Raises `UsageError` for unknown or extra ones."""
        namespace, unparsed_arguments = self.parse_known_intermixed_args(arguments)
        for argument in unparsed_arguments:
            if argument.startswith("-"):
                flag = argument.partition("=")[0]
                self.on_unknown_flag(flag)
                raise make_unknown_name_error("option", flag, self._option_string_actions)
        if unparsed_arguments:
            self.error(f"unexpected argument {unparsed_arguments[0]!r}")
        return vars(namespace)


class LoadFunctionAction(argparse.Action):
    """Loads the function named by a flag's value.

    Only flags may name code to execute, because a configuration file may be untrusted.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        flag: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, load_object_from_file(str(values), str(flag)))


def load_object_from_file(reference: str, argument_name: str) -> Any:
    """Returns the object at `reference` (`file.py:name`). `argument_name` is used in errors."""
    from plywise.envs.registry import load_function_from_file

    path, _, name = reference.rpartition(":")
    if not path.endswith(".py"):
        raise UsageError(f"{argument_name} must be file.py:function, got {reference!r}")
    return load_function_from_file(Path(path), name)


def _format_default(default: object) -> str:
    if default in (None, dataclasses.MISSING, ()):
        default = UNSET
    elif isinstance(default, bool):
        default = "on" if default else "off"
    values = default if isinstance(default, tuple) else (default,)
    return f" (default: {' '.join(map(str, values))})"


def _make_argument_kwargs(annotation: object) -> _ArgumentKwargs:
    """Returns the `add_argument` keyword arguments for a field of type `annotation`."""
    member_types = get_union_members(annotation)
    primary_type = member_types[0]
    origin = typing.get_origin(primary_type)
    if primary_type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is Literal:
        return {"metavar": "|".join(typing.get_args(primary_type))}
    if origin is dict:
        return {"metavar": "JSON"}
    if primary_type is Callable:
        return {"action": LoadFunctionAction, "metavar": "FILE.py:NAME"}
    if primary_type is str:
        return {"metavar": "NAME"}
    if primary_type == tuple[str, ...] and str in member_types:
        # Each flag takes one value, so that a positional argument may follow it.
        return {"action": "append", "metavar": "NAME"}
    if primary_type == tuple[str, ...]:
        return {"action": "extend", "metavar": "NAME", "nargs": "*"}
    if origin is tuple:
        return {"type": _parse_number, "metavar": "N", "nargs": "*"}
    return {"type": _parse_number, "metavar": "N"}


def _parse_number(text: str) -> int | float | str:
    """Parses `text` as an int or a float, or returns it unchanged for the option to validate."""
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return text
