"""Stores the spaces of a recorded dataset as JSON, so that training needs no environment."""

import json

from plywise.core.errors import UsageError
from plywise.core.spaces import serialise_space
from plywise.core.spec import Spec


def serialise_spec(spec: Spec) -> str:
    """Unlike a policy file, includes the observation bounds, which validation uses."""
    observation_space = serialise_space(spec.observation_space, include_bounds=True)
    return json.dumps(spec.to_json() | {"observation_space": observation_space})


def deserialise_spec(text: str, source_name: str) -> Spec:
    try:
        return Spec.from_json(json.loads(text))
    except (AssertionError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"the spec in {source_name} is not one that `plywise record` wrote: {error!r:.200}"
        ) from error
