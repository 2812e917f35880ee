"""Builds the OpenAPI document for a served policy."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from plywise.core.spaces import LeafSpace
from plywise.core.types import JsonValue
from plywise.envs.adapters.gymnasium_env import MASK_KEY
from plywise.exporters import signature
from plywise.inference.stateless_policy import StatelessPolicy

Schema = dict[str, Any]
MAX_EXAMPLE_SIZE = 2000
ERROR_RESPONSES = {
    400: "The body is not valid JSON.",
    401: "The token is missing or invalid.",
    403: "The Host header is not a loopback address, and the server has no token.",
    413: "The body exceeds the limit.",
    415: "The Content-Type is not application/json.",
    422: "The observation, the mask or the state does not match the policy.",
    431: "The request line and headers exceed the limit.",
    503: "Too many requests are queued.",
}


def _make_array_schema(items: Schema, shape: Sequence[int]) -> Schema:
    for size in reversed(shape):
        items = {"type": "array", "items": items, "minItems": int(size), "maxItems": int(size)}
    return items


def _make_object_schema[Key](
    properties: Mapping[Key, Schema], required: Sequence[Key] | None = None
) -> Schema:
    return {
        "type": "object",
        "properties": {str(key): subschema for key, subschema in properties.items()},
        "required": list(map(str, properties if required is None else required)),
        "additionalProperties": False,
    }


def _make_nullable_schema(schema: Schema, description: str) -> Schema:
    return {"anyOf": [schema, {"type": "null"}], "description": description}


def _make_space_schema(
    space: spaces.Space, make_leaf_schema: Callable[[spaces.Space], Schema]
) -> Schema:
    """Returns the schema of a nested `space`, using `make_leaf_schema` for each leaf space."""
    if isinstance(space, spaces.Dict):
        properties = {
            key: _make_space_schema(subspace, make_leaf_schema) for key, subspace in space.items()
        }
        return _make_object_schema(
            properties,
            [key for key, subschema in properties.items() if subschema != {"type": "null"}],
        )
    if isinstance(space, spaces.Tuple):
        items = [_make_space_schema(subspace, make_leaf_schema) for subspace in space]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    return make_leaf_schema(space)


def _make_value_schema(space: Any, *, include_bounds: bool) -> Schema:
    """Returns the schema of the leaf `space`.

    `include_bounds` is false for observations, whose Box bounds a policy does not store.
    """
    if space.dtype == bool:
        return _make_array_schema({"type": "boolean"}, space.shape)
    item: Schema = {"type": "number" if space.dtype.kind == "f" else "integer"}
    if isinstance(space, spaces.Box):
        low, high = (
            (space.low, space.high) if include_bounds else (np.array(-np.inf), np.array(np.inf))
        )
    else:
        sizes, low = LeafSpace("", (), space).discrete_ranges
        high = low + sizes - 1
    limits = {"minimum": low.min().item(), "maximum": high.max().item()} if low.size else {}
    schema = _make_array_schema(
        item | {name: x for name, x in limits.items() if math.isfinite(x)}, space.shape
    )
    if isinstance(space, spaces.MultiDiscrete):
        schema["description"] = f"From {low.tolist()} to {high.tolist()}."
        schema["examples"] = [space.start.tolist()]
    return schema


def _make_mask_schema(space: spaces.Space) -> Schema:
    size = LeafSpace("", (), space).discrete_ranges[0].sum()
    return _make_array_schema({"enum": [True, False, 1, 0]}, [size]) if size else {"type": "null"}


def _make_example(schema: Schema) -> JsonValue:
    """Returns a value that is valid for `schema`."""
    if "examples" in schema:
        return schema["examples"][0]
    if "properties" in schema:
        return {key: _make_example(subschema) for key, subschema in schema["properties"].items()}
    if "prefixItems" in schema:
        return list(map(_make_example, schema["prefixItems"]))
    if "items" in schema:
        return [_make_example(schema["items"])] * schema["minItems"]
    if "enum" in schema or schema["type"] == "boolean":
        return True
    # Use the maximum, so that an action mask inside the observation has legal actions.
    return None if schema["type"] == "null" else schema.get("maximum", 1)


def make_openapi_document(
    policy: StatelessPolicy, masked_actions: Sequence[int], max_bytes: int, *, requires_token: bool
) -> Schema:
    spec, signatures = policy.spec, signature.make_agent_signatures(policy.spec, masked_actions)

    def make_agent_schema(make_schema: Callable[[signature.AgentSignature], Schema]) -> Schema:
        properties = {
            agent_signature.agent: make_schema(agent_signature) for agent_signature in signatures
        }
        return _make_object_schema(properties, ()) if spec.agents else properties[None]

    observation_schema = make_agent_schema(
        lambda agent_signature: _make_space_schema(
            agent_signature.observations.space,
            lambda x: _make_value_schema(x, include_bounds=False),
        )
    )
    action_schema = make_agent_schema(
        lambda agent_signature: _make_space_schema(
            agent_signature.actions.space, lambda x: _make_value_schema(x, include_bounds=True)
        )
    )
    mask_schema = make_agent_schema(
        lambda agent_signature: _make_space_schema(agent_signature.actions.space, _make_mask_schema)
    )
    required_fields = {"observation": observation_schema} | (
        {MASK_KEY: mask_schema}
        if any(agent_signature.mask_shapes for agent_signature in signatures)
        else {}
    )
    state_schema = (
        _make_array_schema({"type": "number"}, [policy.state_size])
        if policy.state_size
        else {"type": "null"}
    )
    request_fields = {
        "observation": _make_nullable_schema(
            observation_schema, "Null if the observation is missing."
        )
        if policy.accepts_missing_observations
        else observation_schema,
        **(
            {MASK_KEY: _make_nullable_schema(mask_schema, "True for each legal action.")}
            if spec.actions.sizes
            else {}
        ),
        "state": _make_nullable_schema(
            state_schema, "The state from the episode's previous response. Null starts an episode."
        ),
    }
    response_fields = {
        "action": action_schema,
        "state": state_schema
        | {"description": "The recurrent state to send with the episode's next observation."},
        "version": {"type": "integer", "description": "The policy's update count."},
        "steps": {"type": "integer", "description": "The policy's training step count."},
    }
    includes_example = spec.observations.size <= MAX_EXAMPLE_SIZE
    example = (
        {"example": _make_example(_make_object_schema(required_fields))} if includes_example else {}
    )

    def make_content(name: str, **extra_fields: JsonValue) -> Schema:
        schema = {"$ref": f"#/components/schemas/{name}"}
        return {"content": {"application/json": {"schema": schema} | extra_fields}}

    error_responses = {
        str(code): {"description": x} | make_content("Refusal")
        for code, x in ERROR_RESPONSES.items()
    }
    mode = "greedy" if policy.deterministic else "sampled"
    act_operation = {
        "summary": f"The {mode} action for one observation",
        "description": f"A request may have up to {max_bytes:,} bytes.",
        "requestBody": {"required": True} | make_content("Request", **example),
        "responses": {"200": {"description": "The action."} | make_content("Answer")}
        | error_responses,
    }
    policy_operation = {
        "summary": "The served version, its spaces, and counts of requests and batches",
        "responses": {"200": {"description": "The server is ready."}},
    }
    schemas = {
        "Request": _make_object_schema(
            request_fields, ["observation"] if spec.agents else list(required_fields)
        ),
        "Answer": _make_object_schema(response_fields),
        "Refusal": _make_object_schema({"detail": {"type": "string"}}),
    }
    schemes = {"token": {"type": "http", "scheme": "bearer"}} if requires_token else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"A policy of {policy.algorithm}", "version": "1"},
        "paths": {"/act": {"post": act_operation}, "/policy": {"get": policy_operation}},
        "components": {"schemas": schemas}
        | ({"securitySchemes": schemes} if requires_token else {}),
        "security": [{name: []} for name in schemes],
    }
