"""Options as frozen dataclasses: one declaration defines the field, the TOML key and the flag."""

import annotationlib
import copy
import dataclasses
import json
import math
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, Self

from plywise.core.errors import OptionError, UnusedOptionError, UsageError, make_unknown_name_error
from plywise.core.option_conditions import Condition

if TYPE_CHECKING:
    from plywise.core.spec import Spec

UNSET = "none"
"""Represents None in a flag, and in TOML, which has no null value."""
USER_OBJECT_PREFIX = "<object"
"""The prefix of the placeholder that is stored for a value that only user code can supply."""
_TYPE_DESCRIPTIONS: dict[object, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict: "a mapping",
    Callable: "a function (as a flag, file.py:function)",
}


def to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class MissingFunction:
    """A placeholder for a custom function in loaded options, since files store no code."""

    name: str

    def __call__(self, *_: object) -> NoReturn:
        raise UsageError(
            f"the custom {self.name} is required, but code is not stored; pass it again as "
            f"{self.name}=... or {to_flag(self.name)} file.py:function"
        )


def option[Value](
    default: Value,
    help: str,
    *,
    active_when: Condition | list[Condition] | None = None,
    previous_default: Value | None = None,
    **limits: float,
) -> Value:
    """Declares a field. `limits` are passed to `check_range` for each number in its value.

    A value other than `default` is rejected unless every condition in `active_when` is met.
    `previous_default` is the value that describes runs stored before the option existed, if
    `default` does not.
    """
    conditions = [active_when] if isinstance(active_when, Condition) else active_when or []
    metadata: dict[str, object] = {"help": help, "limits": limits, "conditions": conditions}
    metadata["previous_default"] = previous_default
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return dataclasses.field(default=default, metadata=metadata)


def override_default[Value](
    options_class: type[Options], name: str, default: Value, active_when: Condition | None = None
) -> Value:
    """Declares a field with the help and limits of `name` in `options_class`, and a new `default`.

    `active_when` adds to the conditions that a base class or a group declares for `name`.
    """
    metadata = options_class.__dataclass_fields__[name].metadata
    conditions = [active_when] if active_when else []
    return dataclasses.field(default=default, metadata=metadata | {"conditions": conditions})


def check_range(
    name: str,
    value: float,
    *,
    low: float = -math.inf,
    above: float = -math.inf,
    high: float = math.inf,
) -> None:
    """Raises `OptionError` unless `value` is finite, in [low, high] and greater than `above`."""
    if not -math.inf < value < math.inf:
        raise OptionError(name, f"{name} must be finite, got {value}")
    if value < low:
        raise OptionError(name, f"{name} must be at least {low}, got {value}")
    if value <= above:
        raise OptionError(name, f"{name} must be above {above}, got {value}")
    if value > high:
        raise OptionError(name, f"{name} must be at most {high}, got {value}")


def get_union_members(annotation: object) -> tuple[Any, ...]:
    """Returns the members of a union `annotation`, or `(annotation,)` for any other type."""
    return annotation.__args__ if isinstance(annotation, types.UnionType) else (annotation,)


def _convert_value(value: Any, value_type: Any) -> Any:
    """Returns `value` as `value_type`. Raises `TypeError` if the conversion would be lossy."""
    origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
    if origin is Literal:
        if isinstance(value, str) and value in arguments:
            return value
    elif origin is tuple:
        is_sequence = isinstance(value, Iterable) and not isinstance(value, str | dict)
        return tuple(
            _convert_value(item, arguments[0]) for item in (value if is_sequence else [value])
        )
    elif value_type in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and (value_type is float or value % 1 == 0):
            return value_type(value)
    elif value_type is types.NoneType and isinstance(value, str) and value.lower() == UNSET:
        return None
    elif isinstance(value, origin or value_type):
        return value
    raise TypeError


def _describe_type(value_type: object) -> list[str]:
    origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
    if origin is Literal:
        return [repr(choice) for choice in arguments]
    if origin is tuple:
        return [f"a list, each item {_TYPE_DESCRIPTIONS[arguments[0]]} (space-separated as a flag)"]
    return (
        [_TYPE_DESCRIPTIONS[origin or value_type]]
        if (origin or value_type) in _TYPE_DESCRIPTIONS
        else []
    )


def validate_option(name: str, value: object, annotation: object, **limits: float) -> Any:
    """Returns `value` converted to the type `annotation` and checked against `limits`."""
    member_types = get_union_members(annotation)
    for value_type in member_types:
        try:
            converted_value = _convert_value(value, value_type)
        except TypeError:
            continue
        for item in converted_value if type(converted_value) is tuple else (converted_value,):
            if isinstance(item, int | float):
                check_range(name, item, **limits)
        return converted_value
    expected = " or ".join(
        text for value_type in member_types for text in _describe_type(value_type)
    )
    raise OptionError(name, f"{name} must be {expected}, got {value!r}")


def parse_mapping(value: object, name: str, example: str) -> dict[str, Any]:
    """Returns a mapping or JSON string as a dict, normalised by a JSON round trip.

    The result equals what a stored run loads. `name` and `example` appear in error messages.
    """
    try:
        parsed_value = json.loads(value if isinstance(value, str) else json.dumps(value))
    except RecursionError:
        raise OptionError(name, f"{name} is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise OptionError(
            name, f"{name} must be JSON such as {example}, got {value!r} ({error})"
        ) from error
    if not isinstance(parsed_value, dict):
        raise OptionError(name, f"{name} must map names to values, got {value!r}")
    return parsed_value


class OptionGroup[Group: Options]:
    """A class attribute that embeds the options of `options_class` in another `Options` class.

    Each option becomes a flat field of the owner, unless it is in `exclude` or the owner already
    has a field of that name. Reading the attribute returns an `options_class` instance with the
    owner's values. Unless `active_when` is met, the options that no active group has are inactive.
    """

    def __init__(
        self,
        options_class: type[Group],
        *,
        exclude: Iterable[str] = (),
        active_when: Condition | None = None,
    ):
        self._options_class, self.active_when = options_class, active_when
        self.fields = {field.name: field for field in dataclasses.fields(options_class)}
        for name in exclude:
            del self.fields[name]

    def __get__(self, owner: Options | None, owner_class: type) -> Group:
        source = owner or owner_class
        # If the owner's default is None, that value selects the group's default.
        values = {
            name: value
            for name in self.fields
            if (value := getattr(source, name, None)) is not None
            or getattr(owner_class, name, None) is not None
        }
        return self._options_class._make_unvalidated(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Options that convert and validate their values on construction."""

    # Naming `Options` here would store a forward reference, which cloudpickle cannot serialise.
    _groups: ClassVar[dict[str, OptionGroup[Any]]] = {}
    _conditions: ClassVar[list[tuple[str, Condition]]] = []

    def __init_subclass__(cls, fixed: Mapping[str, object] | None = None) -> None:
        """Flattens the groups of `cls` into fields, before the dataclass decorator reads them.

        `fixed` maps inherited options to constants. They stay readable, but are no longer options.
        """
        attributes = dict(vars(cls))
        bases = [base for base in reversed(cls.__bases__) if issubclass(base, Options)]
        groups = {name: x for name, x in attributes.items() if isinstance(x, OptionGroup)}
        cls._groups = {name: x for base in bases for name, x in base._groups.items()} | groups
        cls._conditions = [pair for base in bases for pair in base._conditions] + [
            (name, condition)
            for name, field in attributes.items()
            if isinstance(field, dataclasses.Field)
            for condition in field.metadata.get("conditions", ())
        ]
        if not (groups or fixed):
            return
        declared_annotations, annotations = annotationlib.get_annotations(cls), dict[str, object]()
        for name in attributes:
            if name in declared_annotations:
                annotations[name] = declared_annotations[name]
            for field in groups[name].fields.values() if name in groups else ():
                if field.name not in {
                    *declared_annotations,
                    *annotations,
                    *cls.__dataclass_fields__,
                }:
                    annotations[field.name] = field.type
                    setattr(cls, field.name, copy.copy(field))
        for name, value in (fixed or {}).items():
            annotations[name] = ClassVar
            setattr(cls, name, value)
        cls.__annotations__ = annotations | declared_annotations

    def __new__(cls, *_: object, **overrides: object) -> Self:
        for name in overrides:
            if name not in cls.get_names():
                raise make_unknown_name_error("option", name, cls.get_names())
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._convert_values()
        for error in self.find_inactive_options():
            raise error
        self._validate_groups()

    def _validate_groups(self) -> None:
        for name in self._get_active_groups():
            getattr(self, name)._validate_groups()
        self.validate_combination()

    def validate_combination(self) -> None:
        """Raises `OptionError` if values that are valid separately are invalid together."""

    def _convert_values(self) -> None:
        """Converts each value to the type of its field, and checks its limits."""
        for field in dataclasses.fields(self):
            if isinstance(field.type, annotationlib.ForwardRef):
                raise UsageError(f"the type of {field.name} uses a name that is not defined")
            limits = field.metadata.get("limits", {})
            value = validate_option(field.name, getattr(self, field.name), field.type, **limits)
            object.__setattr__(self, field.name, value)

    @classmethod
    def _make_unvalidated(cls, values: Mapping[str, object]) -> Self:
        options = object.__new__(cls)
        vars(options).update(cls._get_defaults(), **values)
        return options

    @classmethod
    def _get_defaults(cls) -> dict[str, object]:
        return {
            x.name: x.default_factory() if callable(x.default_factory) else x.default
            for x in dataclasses.fields(cls)
        }

    @classmethod
    def resolve_values(
        cls,
        overrides: Mapping[str, object],
        candidates: Mapping[str, object],
        spec: Spec | None = None,
    ) -> tuple[Self, dict[str, UnusedOptionError]]:
        """Returns the options with `overrides` and the active `candidates`, and the dropped ones.

        `candidates` are values that the user did not set, such as presets, so an inactive one is
        dropped instead of rejected. `spec` enables the conditions that depend on the environment.
        """
        values = {name: x for name, x in candidates.items() if name not in overrides}
        errors_by_name: dict[str, UnusedOptionError] = {}
        # Dropping one value can deactivate another.
        while values:
            candidate_options = cls._make_unvalidated({**values, **overrides})
            candidate_options._convert_values()
            errors = (
                x for x in candidate_options.find_inactive_options(spec) if x.option_name in values
            )
            if not (error := next(errors, None)):
                break
            errors_by_name[error.option_name] = error
            del values[error.option_name]
        return cls(**values, **overrides), errors_by_name

    @classmethod
    def get_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def get_previous_defaults(cls) -> dict[str, object]:
        """Returns the `previous_default` of each option that declares one."""
        values = {x.name: x.metadata.get("previous_default") for x in dataclasses.fields(cls)}
        return {name: value for name, value in values.items() if value is not None}

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_names()}

    def _get_active_groups(self) -> dict[str, OptionGroup[Options]]:
        groups = self._groups.items()
        return {name: x for name, x in groups if not x.active_when or x.active_when.is_met(self)}

    def _get_conditions(self) -> Iterator[tuple[str, Condition, Options]]:
        """Yields each option name with a condition and the options to evaluate it on."""
        active_groups = self._get_active_groups()
        active_names = {name for group in active_groups.values() for name in group.fields}
        for group_name, group in self._groups.items():
            if group_name in active_groups:
                conditions = getattr(self, group_name)._get_conditions()
                yield from (entry for entry in conditions if entry[0] in group.fields)
            elif condition := group.active_when:
                yield from ((x, condition, self) for x in group.fields if x not in active_names)
        yield from ((name, condition, self) for name, condition in self._conditions)

    def find_inactive_options(self, spec: Spec | None = None) -> Iterator[UnusedOptionError]:
        """Yields an error for each option that has an unmet condition and is not its default."""
        defaults = self._get_defaults()
        for name, condition, options in self._get_conditions():
            is_changed = name in defaults and getattr(self, name) != defaults[name]
            if is_changed and not condition.is_met(options, spec):
                yield UnusedOptionError(name, condition.reason.format(options))

    def reject_inactive_options(self, names: Iterable[str], reason: str) -> None:
        """Raises `UnusedOptionError` with `reason` if any option in `names` is not its default.

        Use when `reason` depends on neither the options nor the spec, as with a loaded policy.
        """
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise UnusedOptionError(name, reason)
