"""Resolves an environment's name to its factory function."""

import contextlib
import functools
import importlib
import importlib.util
import io
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from plywise.core.errors import UsageError, make_unknown_name_error, require_extra
from plywise.envs.adapters.atari_env import make_atari
from plywise.envs.adapters.gymnasium_vector_inspection import is_vector_env
from plywise.envs.adapters.pettingzoo_names import PREFIX as PETTINGZOO
from plywise.envs.adapters.pettingzoo_names import (
    is_packaged,
    list_registered_names,
    resolve_factory,
)
from plywise.envs.mazes.maze import Maze
from plywise.envs.mazes.maze_map import MazeMap, list_builtin_maps

EnvSource = str | Callable[..., object] | gymnasium.vector.VectorEnv

MAZE_PREFIX = "maze/"
PLANNING_FRAMESKIP = 15
SIMULATOR_PACKAGES = ("gymnasium.envs.", "ale_py.", "gymnasium_robotics.")
ROBOTICS_PREFIXES = (
    "AdroitHand",
    "AntMaze_",
    "Fetch",
    "FrankaKitchen",
    "HandManipulate",
    "HandReach",
    "PointMaze_",
)
"""The ids that importing Gymnasium-Robotics registers."""
EXTRAS = {
    "gymnax/": ("compiled", "gymnax"),
    "jaxmarl/": ("compiled", "jaxmarl"),
    "jumanji/": ("jumanji", "jumanji"),
    "playground/": ("playground", "mujoco_playground"),
    "pettingzoo/mpe2.": ("multiagent", "mpe2"),
    "pettingzoo/mpe/": ("multiagent", "mpe2"),
    "pettingzoo/": ("multiagent", "pettingzoo"),
    "ALE/": ("atari", "ale_py"),
    "gymnasium.envs.box2d": ("box2d", "Box2D"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
}
"""Maps a prefix of a name or entry point to the extra that it needs, and that extra's module."""


def get_env_name(source: EnvSource) -> str:
    if isinstance(source, str):
        return source
    if is_vector_env(source):
        return f"<instance {type(source).__name__}>"
    if not callable(source):
        raise UsageError(
            "env must be a name, a Gymnasium VectorEnv, or a function that creates a new "
            f"environment on each call, such as `lambda: MyEnv()`; got {source!r}"
        )
    return f"<factory {getattr(source, '__qualname__', type(source).__name__)}>"


def needs_user_code(name: str) -> bool:
    if name.startswith(PETTINGZOO):
        return not is_packaged(name.removeprefix(PETTINGZOO))
    return (":" in name and not name.startswith(MAZE_PREFIX)) or name.startswith("<")


def is_same_env_source(saved_name: str, current_name: str) -> bool:
    """Returns whether `saved_name` and `current_name` may denote the same environment.

    User code may have been moved or renamed, so only its spaces can be compared.
    """
    return saved_name == current_name or (
        needs_user_code(saved_name) and needs_user_code(current_name)
    )


def add_map_to_kwargs(name: str, kwargs: dict[str, Any]) -> dict[str, object]:
    """Returns `kwargs` with a custom maze's map, so that editing the file cannot affect a run."""
    path = name.removeprefix(MAZE_PREFIX)
    if path == name or path in list_builtin_maps() or path in kwargs.get("maps", ()):
        return kwargs
    return kwargs | {"maps": {path: list(MazeMap.load_map(path).rows)}}


def _register_robotics_envs(env_id: str = "") -> None:
    """Imports Gymnasium-Robotics, and shows the notice that it prints only if it names `env_id`."""
    with contextlib.redirect_stderr(io.StringIO()) as notice:
        importlib.import_module("gymnasium_robotics")
    if env_id and env_id in notice.getvalue():
        print(notice.getvalue(), end="", file=sys.stderr)


def list_env_names() -> list[str]:
    import pgx

    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    if importlib.util.find_spec("gymnasium_robotics"):
        _register_robotics_envs()
    names = [*gymnasium.registry, *(f"pgx/{game}" for game in pgx.available_envs())]
    names += [MAZE_PREFIX + name for name in list_builtin_maps()]
    if importlib.util.find_spec("gymnax"):
        names += [f"gymnax/{name}" for name in importlib.import_module("gymnax").registered_envs]
    if importlib.util.find_spec("jaxmarl"):
        from plywise.envs.adapters.jaxmarl_env import registered_envs

        names += [f"jaxmarl/{name}" for name in registered_envs]
    if importlib.util.find_spec("jumanji"):
        from plywise.envs.adapters import jumanji_names

        names += [f"jumanji/{name}" for name in jumanji_names.registered_envs]
    if importlib.util.find_spec("mujoco_playground"):
        from plywise.envs.adapters import playground_names

        names += [f"playground/{name}" for name in playground_names.registered_envs]
    if importlib.util.find_spec("mpe2"):
        importlib.import_module("mpe2")
    if importlib.util.find_spec("pettingzoo"):
        names += list_registered_names()
    return names + _list_mpe2_names()


def _list_mpe2_names() -> list[str]:
    mpe2 = importlib.util.find_spec("mpe2")
    modules = pkgutil.iter_modules((mpe2 and mpe2.submodule_search_locations) or [])
    return [
        f"{PETTINGZOO}mpe2.{module.name}" for module in modules if re.search(r"_v\d+$", module.name)
    ]


def get_import_directory(source: EnvSource) -> Path | None:
    """Returns the directory for `sys.path`, so that user code imports as it would as a script."""
    if not (isinstance(source, str) and needs_user_code(source)):
        return None
    module_path = source.rpartition(":")[0]
    return Path(module_path).resolve().parent if module_path.endswith(".py") else Path.cwd()


def load_function_from_file(path: Path, function_name: str) -> Callable[..., object]:
    if not path.is_file():
        raise UsageError(f"the file {path} does not exist")
    spec = importlib.util.spec_from_file_location(f"plywise_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # Pickled by value, because another process cannot import `module` by `spec.name`.
    cloudpickle.register_pickle_by_value(module)
    callables = [name for name, value in vars(module).items() if callable(value)]
    if function_name not in callables:
        if hasattr(module, function_name):
            raise UsageError(f"{path}:{function_name} must be a function or a class")
        raise make_unknown_name_error(f"function in {path}:", function_name, callables)
    return getattr(module, function_name)


def _require_extra(name: str, origin: str) -> None:
    for prefix, (extra, module) in EXTRAS.items():
        if origin.startswith(prefix):
            require_extra(name, extra, module)


def _find_jax_factory(name: str) -> Callable[..., object] | None:
    suite, _, env_id = name.partition("/")
    if suite == "gymnax":
        from plywise.envs.adapters.gymnax_env import gymnax, make_gymnax

        return functools.partial(make_gymnax, env_id) if env_id in gymnax.registered_envs else None
    if suite == "jaxmarl":
        from plywise.envs.adapters.jaxmarl_env import make, registered_envs

        return functools.partial(make, env_id) if env_id in registered_envs else None
    if suite == "jumanji":
        from plywise.envs.adapters import jumanji_names

        if env_id in jumanji_names.registered_envs:
            return functools.partial(jumanji_names.make_jumanji, env_id)
    if suite == "playground":
        from plywise.envs.adapters import playground_names

        if env_id in playground_names.registered_envs:
            return functools.partial(playground_names.make_playground, env_id)
    if suite == "pgx":
        import pgx

        if env_id in pgx.available_envs():
            game = pgx.make(env_id)
            # `pgx.make` accepts no arguments, and supplies `size` itself.
            default_kwargs = {"size": 9} if game.id == "go_9x9" else {}
            return lambda **kwargs: type(game)(**default_kwargs | kwargs)
    return None


class ResolvedEnv(NamedTuple):
    factory: Callable[..., object]
    is_simulator: bool = False
    """Whether `factory` is known to create a simulator."""
    is_atari: bool = False


def resolve_env(name: EnvSource, *, restorable: bool = False) -> ResolvedEnv:
    """Returns the factory for `name`. `restorable` selects the cloneable form of an Atari id."""
    if is_vector_env(name):
        return ResolvedEnv(lambda: name)
    if not isinstance(name, str):
        return ResolvedEnv(name)
    if name.startswith(MAZE_PREFIX):
        return ResolvedEnv(functools.partial(Maze, name.removeprefix(MAZE_PREFIX)), True)
    module_path, _, env_id = name.rpartition(":")
    if module_path.endswith(".py"):
        return ResolvedEnv(load_function_from_file(Path(module_path), env_id))
    if name.endswith(".py"):
        raise UsageError(
            f"env must also name the function that creates the environment, as in {name}:make"
        )
    _require_extra(name, name)
    if factory := _find_jax_factory(name):
        return ResolvedEnv(factory, True)
    if name.startswith(PETTINGZOO):
        module = name.removeprefix(PETTINGZOO)
        if module.startswith("mpe2.") and not importlib.util.find_spec(module):
            raise make_unknown_name_error("environment", name, _list_mpe2_names())
        return ResolvedEnv(resolve_factory(module), is_packaged(module))
    if module_path:
        importlib.import_module(module_path)
    if env_id not in gymnasium.registry and env_id.startswith(ROBOTICS_PREFIXES):
        require_extra(name, "robotics", "gymnasium_robotics")
        _register_robotics_envs(env_id)
    if env_id not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    if env_id not in gymnasium.registry:
        raise make_unknown_name_error("environment", env_id, list_env_names())
    env_spec = gymnasium.registry[env_id]
    entry_point = str(env_spec.entry_point)
    _require_extra(name, entry_point)
    is_atari = entry_point.startswith("ale_py.")

    def make_env(**kwargs: Any) -> object:
        if is_atari:
            if restorable:
                kwargs.setdefault("frameskip", PLANNING_FRAMESKIP)
                if kwargs.setdefault("repeat_action_probability", 0.0):
                    raise UsageError(
                        "a planner does not support sticky actions; omit repeat_action_probability"
                    )
            if "obs_type" not in kwargs:
                return make_atari(env_spec, restorable, **kwargs)
        with warnings.catch_warnings():
            # The user chose this version, and the adapter performs the env checker's validation.
            warnings.filterwarnings("ignore", ".*is out of date")
            return gymnasium.make(env_id, **{"disable_env_checker": True} | kwargs)

    return ResolvedEnv(make_env, entry_point.startswith(SIMULATOR_PACKAGES), is_atari)
