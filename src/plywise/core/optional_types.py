"""Type checks against the classes of optional dependencies."""

import sys


def is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """Returns `isinstance(value, module_name.class_name)`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
