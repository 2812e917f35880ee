"""Static analysis of Python source: the statements that bind a name, and the names they read."""

import ast
import collections
import functools
import site
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
FUNCTION_NODES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
DEFINITION_NODES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
COMPREHENSION_NODES = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
MUTATING_METHODS = {"add", "append", "extend", "fill", "insert", "pop", "remove", "update"}


@functools.cache
def _get_library_directories() -> list[Path]:
    directories = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return [PACKAGE_DIRECTORY, *(Path(directory).resolve() for directory in directories)]


def is_library_path(path: Path) -> bool:
    """Returns whether `path` belongs to Python, to an installed package or to plywise."""
    return any(map(path.resolve().is_relative_to, _get_library_directories()))


@functools.cache
def is_user_file(filename: str) -> bool:
    """Returns whether a code object's `filename` is a file outside the installed libraries."""
    return Path(filename).is_absolute() and not is_library_path(Path(filename))


class Import(NamedTuple):
    module: str
    """The module name, with leading dots if the import is relative."""
    attributes: tuple[str, ...]


def _list_imports(node: ast.AST) -> Iterator[tuple[str, Import]]:
    """Yields the names that `node` binds, if it is an import statement."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, Import(module, ())
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            yield alias.asname or alias.name, Import(module, (alias.name,))


def _list_root_names(node: ast.AST) -> Iterator[str]:
    """Yields `x` for `x`, `x.a` and `x[i]`, and each name of an unpacking target."""
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        yield from _list_root_names(node.value)
    elif isinstance(node, ast.Tuple | ast.List):
        for element in node.elts:
            yield from _list_root_names(element)


def _list_bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST | Import]]:
    """Yields each name that `node` assigns or mutates, with the node that defines its value."""
    targets: Sequence[ast.AST] = ()
    value = node
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name, node
            return
        case ast.Import() | ast.ImportFrom():
            yield from _list_imports(node)
        case ast.Assign():
            targets = node.targets
        case ast.AnnAssign() | ast.AugAssign():
            targets = [node.target]
        case ast.For():
            targets, value = [node.target], node.iter
        case ast.withitem(optional_vars=ast.expr() as target):
            targets, value = [target], node.context_expr
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in MUTATING_METHODS:
            targets = [target]
    yield from ((name, value) for target in targets for name in _list_root_names(target))
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            for name, binding in _list_bindings(child):
                yield name, binding
                if isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test):
                    yield name, node.test


class Scope:
    """The name bindings of a module or a function."""

    def __init__(self, node: ast.AST, parent: Scope | None = None):
        self.node, self.parent = node, parent
        self.bindings: dict[str, list[ast.AST | Import]] = collections.defaultdict(list)
        for child in ast.iter_child_nodes(node):
            for name, binding in _list_bindings(child):
                self.bindings[name].append(binding)
        for name in _list_parameters(node):
            self.bindings.setdefault(name, [])

    def find_owner(self, name: str) -> Scope:
        """Returns the innermost scope that binds `name`, or else the module's."""
        return self if name in self.bindings or not self.parent else self.parent.find_owner(name)

    def list_definitions(self, prefix: str = "") -> Iterator[tuple[str, ast.AST, Scope]]:
        """Yields each nested function and class with its `__qualname__` and enclosing scope."""
        pending_nodes = [(self.node, prefix)]
        while pending_nodes:
            parent, prefix = pending_nodes.pop()
            for node in ast.iter_child_nodes(parent):
                name = (
                    prefix + getattr(node, "name", "<lambda>")
                    if _has_qualified_name(node)
                    else None
                )
                if name:
                    yield name, node, self
                if isinstance(node, FUNCTION_NODES):
                    yield from Scope(node, self).list_definitions(f"{name}.<locals>.")
                else:
                    pending_nodes.append((node, f"{name}." if name else prefix))


def _has_qualified_name(node: ast.AST) -> bool:
    return isinstance(node, DEFINITION_NODES | ast.Lambda)


def _list_parameters(node: ast.AST) -> list[str]:
    children = ast.iter_child_nodes(node.args) if isinstance(node, FUNCTION_NODES) else ()
    return [child.arg for child in children if isinstance(child, ast.arg)]


def _list_local_names(node: ast.AST) -> set[str]:
    names, outer_names = set(_list_parameters(node)), set()
    pending_nodes = list(ast.iter_child_nodes(node))
    while pending_nodes:
        child = pending_nodes.pop()
        if isinstance(child, ast.Name) and not isinstance(child.ctx, ast.Load):
            names.add(child.id)
        elif isinstance(child, ast.Global | ast.Nonlocal):
            outer_names.update(child.names)
        elif isinstance(child, DEFINITION_NODES):
            names.add(child.name)
        elif not isinstance(child, ast.Lambda | COMPREHENSION_NODES):
            pending_nodes += ast.iter_child_nodes(child)
    return names - outer_names


def list_references(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Yields the dotted names that `node` reads from enclosing scopes, such as ("np", "pi")."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Load):
            yield node.id, *attributes
        return
    local_names = (
        _list_local_names(node) if isinstance(node, FUNCTION_NODES | COMPREHENSION_NODES) else ()
    )
    for child in ast.iter_child_nodes(node):
        # Parameter defaults are evaluated outside the function.
        is_in_outer_scope = isinstance(child, ast.arguments)
        yield from (
            x for x in list_references(child) if is_in_outer_scope or x[0] not in local_names
        )


def list_nested_imports(node: ast.AST) -> list[tuple[str, Import]]:
    return [binding for child in ast.walk(node) for binding in _list_imports(child)]


def parse_module(path: Path) -> Scope | None:
    """Returns the scope of the file without its docstrings, or None unless it is valid Python."""
    try:
        tree = ast.parse(path.read_bytes())
    except OSError, SyntaxError, ValueError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, DEFINITION_NODES):
            node.body = [x for x in node.body if not _is_docstring(x)] or [ast.Pass()]
    return Scope(tree)


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
