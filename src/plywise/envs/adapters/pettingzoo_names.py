"""Resolves the part of a name after `pettingzoo/`: an id in PettingZoo's registry, or a module."""

import functools
import importlib
import re
from collections.abc import Callable

from plywise.core.errors import UsageError, make_unknown_name_error

PREFIX = "pettingzoo/"
FAMILIES = ("atari", "butterfly", "classic", "sisl")
"""PettingZoo's own namespaces. In a module's name, `pettingzoo.` may be omitted before them."""
MPE_NAMESPACE = "mpe/"
"""Registered by importing `mpe2`."""
_VERSIONED_MODULE = re.compile(rf"(?:pettingzoo\.)?({'|'.join(FAMILIES)})\.(\w+_v\d+)")


def is_packaged(name: str) -> bool:
    """Returns whether resolving `name` imports only PettingZoo and mpe2."""
    package = re.split(r"[./]", name)[0]
    is_known = package in ("mpe2", "pettingzoo", *FAMILIES) or name.startswith(MPE_NAMESPACE)
    return is_known and ":" not in name


def list_registered_names() -> list[str]:
    import pettingzoo

    ids = dict.fromkeys([*pettingzoo.aec_registry, *pettingzoo.parallel_registry])
    return [PREFIX + env_id for env_id in ids]


def resolve_factory(name: str) -> Callable[..., object]:
    """Returns the factory of the parallel environment if there is one, else that of the AEC one."""
    if match := _VERSIONED_MODULE.fullmatch(name):
        # Importing these modules is deprecated. The registry has the same entry points.
        return _find_registered_factory(f"{match[1]}/{match[2]}")
    if re.search(r"[/:-]", name):
        return _find_registered_factory(name)
    module_name = f"pettingzoo.{name}" if name.partition(".")[0] in FAMILIES else name
    module = importlib.import_module(module_name)
    if not (factory := getattr(module, "parallel_env", None) or getattr(module, "env", None)):
        raise UsageError(f"{module_name} has neither parallel_env nor env")
    return factory


def _find_registered_factory(name: str) -> Callable[..., object]:
    """Returns the factory for `name`: an id, or `module:id` if that module registers the id."""
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    module_name, _, env_id = name.rpartition(":")
    if module_name or env_id.startswith(MPE_NAMESPACE):
        importlib.import_module(module_name or "mpe2")
    for api in ("parallel", "aec"):
        try:
            return functools.partial(pettingzoo.make, api, pettingzoo.spec(api, env_id))
        except PettingZooRegistryError:
            continue
    raise make_unknown_name_error("environment", PREFIX + env_id, list_registered_names())
