"""Collects the user's code that an environment factory can reach, in a normalised form.

Code in a file is analysed through its syntax tree, name by name. Unrelated statements, and values
that change at run time, are therefore excluded. Code without a file, such as a notebook's, is
analysed through its bytecode.
"""

import ast
import contextlib
import dis
import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Hashable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from plywise.storage import source_index
from plywise.storage.source_index import Import, Scope, is_library_path, parse_module

type Definition = types.FunctionType | type

_parsed_modules: dict[str, tuple[dict[str, object], Scope | None]] = {}
"""Maps a file name to the module's definitions at parse time and its parsed scope."""


class Module(NamedTuple):
    scope: Scope
    package: str


def _parse_loaded_module(namespace: dict[str, Any]) -> Module | None:
    """Parses a module once per execution, because later edits do not change the running code."""
    if not isinstance(filename := namespace.get("__file__"), str):
        return None
    definitions, scope = _parsed_modules.get(filename, ({}, None))
    if not definitions or any(namespace.get(name) is not x for name, x in definitions.items()):
        definitions = {
            name: x for name, x in namespace.items() if callable(x) or name == "__spec__"
        }
        scope = parse_module(Path(filename))
        _parsed_modules[filename] = definitions, scope
    return Module(scope, namespace.get("__package__") or "") if scope else None


def _get_namespace(definition: Definition) -> dict[str, object]:
    for member in vars(definition).values() if isinstance(definition, type) else [definition]:
        if inspect.isfunction(member) and (
            member is definition or member.__globals__.get("__name__") == definition.__module__
        ):
            return member.__globals__
    return getattr(sys.modules.get(definition.__module__), "__dict__", {"__spec__": True})


def _is_library(namespace: dict[str, object]) -> bool:
    if isinstance(filename := namespace.get("__file__"), str):
        return is_library_path(Path(filename))
    return namespace.get("__spec__") is not None


def _contains_code(node: Any, code: types.CodeType) -> bool:
    """Returns whether every instruction of a lambda's `code` lies within the body of `node`."""
    start_position = node.body.lineno, node.body.col_offset
    end_position = node.body.end_lineno, node.body.end_col_offset
    spans = [x for x in code.co_positions() if None not in x and x[3]]
    return all(start_position <= (x[0], x[2]) and (x[1], x[3]) <= end_position for x in spans)


def _list_operands(code: types.CodeType | types.FunctionType, opcode_name: str) -> set[str]:
    return {x.argval for x in dis.get_instructions(code) if x.opname == opcode_name}


class ReachableCode:
    """Accumulates normalised `fragments` of the user code reachable from the added roots."""

    def __init__(self, search_path: list[str]):
        """`search_path` locates modules that the code imports and that are not loaded yet."""
        self.fragments: set[str] = set()
        self.has_user_code = False
        self._search_path = search_path
        self._modules: dict[str, Module | None] = {}
        self._visited: dict[tuple[int, Hashable], object] = {}

    def _mark_visited(self, item: object, qualifier: Hashable = None) -> bool:
        """Marks the pair (`item`, `qualifier`) as visited. Returns whether it was unvisited."""
        is_first_visit = (id(item), qualifier) not in self._visited
        # The reference to `item` prevents the reuse of its id.
        self._visited[id(item), qualifier] = item
        return is_first_visit

    def add_file(self, path: Path, name: str) -> None:
        if scope := parse_module(path):
            self.fragments.add(name)
            self._add_name(Module(scope, ""), scope, (name,))

    def add_registered_id(self, env_id: str) -> None:
        """Adds the entry points and arguments of a Gymnasium id, if the user's code defines it."""
        module_name, _, env_id = env_id.rpartition(":")
        if not (spec := gymnasium.registry.get(env_id)) or not self._mark_visited(spec):
            return
        if module_name and self._find_module(module_name):
            self.has_user_code = True
        entry_specs: list[EnvSpec | WrapperSpec] = [spec, *spec.additional_wrappers]
        for entry_spec in entry_specs:
            if isinstance(entry_spec.entry_point, str):
                module_name, _, name = entry_spec.entry_point.partition(":")
                self.add_module_attribute(module_name, (name,))
            else:
                self.add_value("entry_point", entry_spec.entry_point)
            self.add_value("kwargs", entry_spec.kwargs, is_constant=True)
        self.add_value("max_episode_steps", spec.max_episode_steps)

    def add_value(self, label: str, value: object, *, is_constant: bool = False) -> None:
        """Adds code and immutable data. Mutable containers are added only if `is_constant`."""
        if isinstance(value, int | float | str | bytes | np.generic | None):
            self.fragments.add(f"{label}={value!r}")
            if isinstance(value, str):
                self.add_registered_id(value)
        elif isinstance(value, tuple) or (is_constant and isinstance(value, list | dict)):
            if isinstance(value, tuple) or self._mark_visited(value, label.partition("[")[0]):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    self.add_value(f"{label}[{key}]", item, is_constant=is_constant)
        elif isinstance(value, np.ndarray):
            if is_constant and not value.dtype.hasobject:
                self.fragments.add(f"{label}={value.shape}{value.tobytes().hex()}")
        elif inspect.isfunction(value) or isinstance(value, type):
            self.fragments.add(value.__name__ if not label else f"{label}={value.__name__}")
            if self._mark_visited(value):
                self._add_definition(value)
        elif self._mark_visited(value):
            self._add_object(label, value)

    def _add_object(self, label: str, value: object) -> None:
        if isinstance(value, functools.partial):
            self.add_value(label, value.func)
            self.add_value(f"{label}()", (value.args, value.keywords), is_constant=True)
        elif inspect.ismethod(value):
            self.add_value(label, (value.__func__, value.__self__))
        elif isinstance(value, property):
            self.add_value(label, (value.fget, value.fset))
        elif callable(value) and hasattr(value, "__wrapped__"):
            self.add_value(label, value.__wrapped__)
        else:
            self.add_value(label, type(value))

    def _add_definition(self, definition: Definition) -> None:
        """Adds a function or a class."""
        if inspect.isfunction(definition) and hasattr(definition, "__wrapped__"):
            self.add_value("", definition.__wrapped__)
        if _is_library(namespace := _get_namespace(definition)):
            return
        self.has_user_code = True
        has_source = (module := _parse_loaded_module(namespace)) and self._add_source(
            module, definition
        )
        members: list[object] = [definition]
        if isinstance(definition, type):
            members = list(vars(definition).values())
            if not has_source:
                self.add_value(definition.__name__, definition.__bases__)
                methods = list(filter(inspect.isfunction, members))
                assigned_attributes = {
                    x for method in methods for x in _list_operands(method, "STORE_ATTR")
                }
                for name, member in vars(definition).items():
                    if inspect.isfunction(member) or not (
                        name.startswith("_") or name in assigned_attributes
                    ):
                        self.add_value(f"{definition.__name__}.{name}", member)
        elif not has_source:
            self._add_bytecode(definition.__qualname__, definition.__code__, namespace)
        if "<" in definition.__qualname__ or not has_source:
            for function in filter(inspect.isfunction, members):
                self._add_captured_values(function)

    def _add_captured_values(self, function: types.FunctionType) -> None:
        code = function.__code__
        assigned_names = _list_operands(function, "STORE_DEREF")
        self.add_value(f"{function.__name__} defaults", function.__defaults__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # A cell is empty until its variable is assigned.
            with contextlib.suppress(ValueError):
                if name not in assigned_names:
                    self.add_value(name, cell.cell_contents)

    def _add_source(self, module: Module, definition: Definition) -> bool:
        """Returns whether the source of `module` contains `definition`."""
        code = getattr(definition, "__code__", None)
        qualified_name = code.co_qualname if code else definition.__qualname__
        matches = [x[1:] for x in module.scope.list_definitions() if x[0] == qualified_name]
        if code and code.co_name == "<lambda>" and len(matches) > 1:
            matches = [(node, scope) for node, scope in matches if _contains_code(node, code)]
        for node, scope in matches:
            self._add_node(module, scope, node)
            if "." not in qualified_name:
                self._add_name(module, scope, (qualified_name,))
        return bool(matches)

    def _add_bytecode(self, label: str, code: types.CodeType, namespace: dict[str, object]) -> None:
        instructions = [x for x in dis.get_instructions(code) if x.opname != "NOP"]
        assigned_globals = _list_operands(code, "STORE_GLOBAL")
        operations = []
        for instruction in instructions:
            value = None if instruction.jump_target is not None else instruction.argval
            if isinstance(value, types.CodeType):
                self._add_bytecode(value.co_qualname, value, namespace)
                continue
            operand = sorted(map(repr, value)) if isinstance(value, frozenset) else value
            operations.append((instruction.opname, operand))
            if instruction.opname == "LOAD_CONST" and isinstance(value, str):
                self.add_registered_id(value)
            if instruction.opname == "LOAD_GLOBAL" and value not in assigned_globals:
                target: Any = namespace.get(str(value))
                self.add_value(str(value), target)
                for name in code.co_names if inspect.ismodule(target) else ():
                    self.add_module_attribute(target.__name__, (name,))
        self.fragments.add(f"{label}{operations}")

    def _add_node(self, module: Module, scope: Scope, node: ast.AST) -> None:
        if not self._mark_visited(node):
            return
        self.has_user_code = True
        self.fragments.add(ast.unparse(node))
        imports = source_index.list_nested_imports(node)
        for reference in set(source_index.list_references(node)):
            self._add_name(module, scope, reference)
            for name, target in imports:
                if name == reference[0]:
                    self._add_import(module, target, reference[1:])
        for child in ast.walk(node):
            if isinstance(child, ast.Constant) and isinstance(child.value, str):
                self.add_registered_id(child.value)

    def _add_name(self, module: Module, scope: Scope, reference: tuple[str, ...]) -> None:
        name, scope = reference[0], scope.find_owner(reference[0])
        if not self._mark_visited(scope, reference):
            return
        for binding in scope.bindings.get(name, ()):
            if isinstance(binding, Import):
                if not self._add_import(module, binding, reference[1:]):
                    self.fragments.add(f"{name}={'.'.join([binding.module, *binding.attributes])}")
            else:
                self._add_node(module, scope, binding)
        for binding in scope.bindings.get("*", ()):
            if isinstance(binding, Import):
                self._add_import(module, Import(binding.module, ()), reference)

    def _add_import(self, module: Module, target: Import, attributes: tuple[str, ...]) -> bool:
        try:
            name = importlib.util.resolve_name(target.module, module.package)
        except ImportError:
            return False
        return self.add_module_attribute(name, target.attributes + attributes)

    def add_module_attribute(self, module_name: str, attributes: tuple[str, ...]) -> bool:
        """Adds a dotted name of a module, or all names. Returns False for a library module."""
        is_submodule = (
            bool(attributes)
            and bool(self._find_locations(module_name)[1])
            and (self.add_module_attribute(f"{module_name}.{attributes[0]}", attributes[1:]))
        )
        if module := self._find_module(module_name):
            for reference in [attributes] if attributes else [(x,) for x in module.scope.bindings]:
                self._add_name(module, module.scope, reference)
        elif module_name == "__main__" and attributes:
            self.add_value("", getattr(sys.modules[module_name], attributes[0], None))
        return is_submodule or bool(module)

    def _find_locations(self, name: str) -> tuple[str | None, list[str]]:
        """Returns the file and package directories of a user's module, without importing it."""
        parent_name = name.rpartition(".")[0]
        filename, directories = None, []
        if loaded_module := sys.modules.get(name):
            filename, directories = (
                vars(loaded_module).get("__file__"),
                vars(loaded_module).get("__path__", []),
            )
        elif name not in sys.stdlib_module_names:
            search_path = self._find_locations(parent_name)[1] if parent_name else self._search_path
            if spec := PathFinder.find_spec(name.rpartition(".")[2], search_path):
                filename, directories = spec.origin, spec.submodule_search_locations or []
        if filename and is_library_path(Path(filename)):
            return None, []
        return filename, list(directories)

    def _find_module(self, name: str) -> Module | None:
        if name not in self._modules:
            filename, directories = self._find_locations(name)
            module = None
            if filename and name in sys.modules:
                module = _parse_loaded_module(vars(sys.modules[name]))
            elif filename and (scope := parse_module(Path(filename))):
                module = Module(scope, name if directories else name.rpartition(".")[0])
            self._modules[name] = module
        return self._modules[name]
