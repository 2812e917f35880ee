"""Reads an environment's declaration of the observation entries that only a critic may read."""

import dataclasses

import gymnasium

from plywise.core.errors import UsageError
from plywise.core.options import validate_option
from plywise.core.spec import Spec
from plywise.envs.adapters.gymnasium_env import MASK_KEY
from plywise.envs.adapters.gymnasium_vector_inspection import find_vector_attribute, is_vector_env

ATTRIBUTE_NAME = "privileged_keys"


def _get_declaration(raw_env: object) -> object:
    env = raw_env[0] if isinstance(raw_env, tuple) else raw_env
    if is_vector_env(env):
        return find_vector_attribute(env, ATTRIBUTE_NAME)
    if isinstance(env, gymnasium.Env):
        return (
            env.get_wrapper_attr(ATTRIBUTE_NAME) if env.has_wrapper_attr(ATTRIBUTE_NAME) else None
        )
    return getattr(env, ATTRIBUTE_NAME, None)


def add_privileged_keys(spec: Spec, raw_env: object) -> Spec:
    """Returns `spec` with the attribute `privileged_keys` of `raw_env`, unless that is None."""
    if (declaration := _get_declaration(raw_env)) is None:
        return spec
    keys = validate_option(ATTRIBUTE_NAME, declaration, tuple[str, ...])
    if MASK_KEY in keys:
        raise UsageError(f"privileged_keys must not contain {MASK_KEY!r}, which the actor requires")
    return dataclasses.replace(spec, privileged_keys=tuple(sorted(set(keys))))
