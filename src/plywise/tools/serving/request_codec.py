"""Parses and validates JSON requests, and serialises responses."""

import json
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.finite_checks import is_all_finite
from plywise.core.multi_agent_codec import add_error_context
from plywise.core.spaces import LEAF_SPACE_TYPES
from plywise.envs.adapters.gymnasium_env import MASK_KEY
from plywise.inference.policy import encode_for_agents, encode_mask
from plywise.inference.stateless_policy import StatelessPolicy

REQUEST_FIELDS = ("observation", MASK_KEY, "state")
MAX_FLOAT32 = float(np.finfo(np.float32).max)


class RequestError(Exception):
    """An error that is returned to the client with the HTTP code `status`."""

    def __init__(self, status: int, message: str):
        super().__init__(message)
        self.status = status


class ActionRequest(NamedTuple):
    observation: NDArray
    action_mask: NDArray
    state: NDArray
    is_observation_missing: bool
    agent_indices: dict[Hashable, int] | None
    """The index of each acting agent by name, or None for a single agent."""


def compute_default_max_bytes(policy: StatelessPolicy) -> int:
    """Returns a request size limit that allows full-precision values and indentation."""
    spec = policy.spec
    return 2**16 + 64 * (spec.observations.size + sum(spec.actions.sizes) + policy.state_size)


def parse_request(
    body: bytes, policy: StatelessPolicy, masked_actions: Sequence[int]
) -> ActionRequest:
    """Parses and encodes `body`. Raises `RequestError` with status 400 or 422 if it is invalid."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"the request is not valid JSON: {error}") from None
    try:
        return _encode_request(fields, policy, masked_actions)
    except UsageError as error:
        raise RequestError(422, f"{error!s:.500}") from None
    except ValueError, TypeError, LookupError, RecursionError:
        # `_parse_array` has already validated the observation and state, so the mask is the cause.
        message = "action_mask must be true or false for each value of each discrete action"
        raise RequestError(422, message) from None


def _encode_request(
    fields: object, policy: StatelessPolicy, masked_actions: Sequence[int]
) -> ActionRequest:
    spec = policy.spec
    if not isinstance(fields, dict) or "observation" not in fields:
        raise UsageError('the request must be an object with an "observation"')
    _reject_unknown_keys(fields, REQUEST_FIELDS, "the request")
    raw_observation, mask = fields["observation"], fields.get(MASK_KEY)
    state = _parse_state(fields.get("state"), policy.state_size)
    if spec.agents:
        if not (isinstance(raw_observation, dict) and isinstance(mask, dict | None)):
            raise UsageError(
                f"observation and {MASK_KEY} must be objects keyed by agent, one of {spec.agents}"
            )
        _reject_unknown_keys(raw_observation, spec.agents, "observation")
        _reject_unknown_keys(mask or {}, spec.agents, MASK_KEY)
        agent_observations = {}
        for agent, value in raw_observation.items():
            with add_error_context(agent):
                space = spec.multi_agent_codec.observations[
                    spec.multi_agent_codec.get_index(agent)
                ].space
                agent_observations[agent] = _parse_space_value(space, value, "observation")
        encoded_observation, mask, agent_indices = encode_for_agents(
            spec, masked_actions, agent_observations, mask or {}
        )
        return ActionRequest(encoded_observation, mask, state, False, agent_indices)
    if raw_observation is None:
        if not policy.accepts_missing_observations:
            raise UsageError(
                "observation is null; if an observation is missing, resend the previous one"
            )
        if fields.get("state") is None:
            raise UsageError("an episode's first observation cannot be null")
        placeholder = np.zeros(spec.observations.width, spec.observations.dtype)
        return ActionRequest(
            placeholder, encode_mask(spec, masked_actions, None, mask), state, True, None
        )
    if spec.privileged_keys and isinstance(raw_observation, dict):
        raw_observation = {
            key: value for key, value in raw_observation.items() if key not in spec.privileged_keys
        }
    observation = _parse_space_value(spec.actor_observations.space, raw_observation, "observation")
    encoded_observation = spec.actor_observations.encode_observation(observation)
    return ActionRequest(
        encoded_observation,
        encode_mask(spec, masked_actions, observation, mask),
        state,
        False,
        None,
    )


def _reject_unknown_keys(keys: Iterable[str], known_keys: Sequence[str], name: str) -> None:
    for key in keys:
        if key not in known_keys:
            raise UsageError(
                f"{name} has an unknown key {key!r:.50}; valid keys are {', '.join(known_keys)}"
            )


def _parse_state(value: object, size: int) -> NDArray:
    if value is None:
        return np.zeros(size, np.float32)
    if not size:
        raise UsageError("this policy has no recurrent state, so state must be null or omitted")
    return _parse_array(value, (size,), "state")


def _parse_space_value(space: spaces.Space, value: object, name: str) -> object:
    """Converts the JSON `value` to an element of `space`. `name` is used in errors.

    It is stricter than `Policy.act`, which accepts numeric strings and ignores extra entries.
    """
    if isinstance(space, LEAF_SPACE_TYPES):
        return _parse_array(value, space.shape or (), name)[()]
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, list) or len(value) != len(space):
            raise UsageError(f"{name} must be a list of {len(space)} elements")
        return tuple(
            _parse_space_value(subspace, value[index], f"{name}[{index}]")
            for index, subspace in enumerate(space)
        )
    assert isinstance(space, spaces.Dict)
    keys = [str(key) for key in space.spaces]
    if not isinstance(value, dict) or not value.keys() >= set(keys):
        raise UsageError(f"{name} must be an object with the keys {', '.join(keys)}")
    _reject_unknown_keys(value, keys, name)
    return {
        key: _parse_space_value(subspace, value[str(key)], f"{name}[{key!r}]")
        for key, subspace in space.items()
    }


def _parse_array(value: object, shape: tuple[int, ...], name: str) -> NDArray:
    try:
        array = np.array(value)
    except ValueError:
        raise UsageError(f"{name} is ragged, but must have shape {shape}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} must contain only numbers, of at most 64 bits")
    if array.shape != shape:
        raise UsageError(f"{name} has shape {array.shape}, but must have shape {shape}")
    if array.dtype.kind == "f" and not (
        is_all_finite(array) and abs(array).max(initial=0) <= MAX_FLOAT32
    ):
        invalid_value = array[~(abs(array) <= MAX_FLOAT32)].flat[0]
        raise UsageError(f"{name} contains {invalid_value}, which is not finite as a float32")
    return array


def encode_json(data: object) -> bytes:
    return _ENCODER.encode(data).encode()


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=lambda array: array.tolist())
