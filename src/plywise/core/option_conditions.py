"""Conditions under which an option has an effect, for `option(..., active_when=...)`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True)
class Condition:
    predicate: Callable[..., object]
    """Takes the options, and also the environment's `Spec` if `needs_spec`."""
    reason: str
    """Completes "NAME has no effect ...". It is formatted with the options as argument 0."""
    needs_spec: bool = False

    def is_met(self, options: object, spec: Spec | None = None) -> bool:
        """Evaluates the predicate. One that needs `spec` counts as met until `spec` is known."""
        if self.needs_spec:
            return spec is None or bool(self.predicate(options, spec))
        return bool(self.predicate(options))


def is_set(name: str, reason: str = "") -> Condition:
    """Returns the condition that the option `name` is truthy."""
    return Condition(lambda x: getattr(x, name), reason or f"unless {name} is set")


def has_value(name: str, value: str, reason: str = "") -> Condition:
    return Condition(lambda x: getattr(x, name) == value, reason or f"unless {name} is {value}")


def differs_from(name: str, value: str | int, reason: str = "") -> Condition:
    return Condition(lambda x: getattr(x, name) != value, reason or f"when {name} is {value}")


HAS_CONTINUOUS_ACTIONS = Condition(
    lambda _, spec: spec.actions.dimensions, "without continuous actions", needs_spec=True
)
HAS_DISCRETE_ACTIONS = Condition(
    lambda _, spec: spec.actions.sizes, "without discrete actions", needs_spec=True
)
