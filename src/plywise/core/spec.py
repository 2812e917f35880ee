"""The spaces and game properties of an environment, as an agent and a policy file need them."""

import dataclasses
import functools
from typing import Any, Self

from gymnasium import spaces

from plywise.core.action_codec import ActionCodec
from plywise.core.actor_observation_codec import ActorObservationCodec
from plywise.core.errors import UsageError
from plywise.core.multi_agent_codec import MultiAgentCodec
from plywise.core.observation_codec import ObservationCodec
from plywise.core.spaces import deserialise_space, serialise_space
from plywise.core.types import JsonObject


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The properties of an environment that an agent depends on. A policy file stores them."""

    observation_space: spaces.Space
    action_space: spaces.Space
    players: int = 1
    alternating: bool = True
    """Whether every move passes the turn to the other player."""
    zero_sum: bool = True
    perfect_information: bool = True
    """Whether the acting player's observation and action determine the next state."""
    frames: int = 1
    """The number of stacked frames, oldest first. Frames from before the episode are zero."""
    cells: int = 0
    """The number of cells per side if the image shows a square grid, and otherwise 0."""
    agents: tuple[str, ...] = ()
    """The names of simultaneous-move agents, if any. Both spaces are then Tuples over them."""
    privileged_keys: tuple[str, ...] = ()
    """The keys of a Dict observation that only a critic reads, so that acting needs none."""

    def __post_init__(self) -> None:
        if not (keys := list(self.privileged_keys)):
            return
        if not isinstance(space := self.observation_space, spaces.Dict):
            raise UsageError(
                f"privileged_keys {keys} requires a single agent with a Dict observation space, "
                f"got {type(space).__name__}"
            )
        if not set(keys) < set(space):
            raise UsageError(
                f"privileged_keys {keys} must be some of the observation's keys {list(space)}, and "
                "leave at least one for the actor"
            )

    @functools.cached_property
    def multi_agent_codec(self) -> MultiAgentCodec:
        return MultiAgentCodec(self.agents, self.observation_space, self.action_space)

    @functools.cached_property
    def observations(self) -> ObservationCodec:
        return ObservationCodec(
            self.multi_agent_codec.space if self.agents else self.observation_space
        )

    @functools.cached_property
    def actor_observations(self) -> ObservationCodec:
        """`observations` without the entries in `privileged_keys`, but with the same rows."""
        if not self.privileged_keys:
            return self.observations
        return ActorObservationCodec(self.observations, self.privileged_keys)

    @functools.cached_property
    def actions(self) -> ActionCodec:
        return ActionCodec(self.action_space)

    def to_json(self) -> JsonObject:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | {
            # Observations are normalised by running statistics, so their bounds are irrelevant.
            "observation_space": serialise_space(self.observation_space, include_bounds=False),
            "action_space": serialise_space(self.action_space, include_bounds=True),
            "agents": list(self.agents),
            "privileged_keys": list(self.privileged_keys),
        }

    def drop_privileged_keys(self) -> Self:
        """Returns the spec that the client of a deployed policy sees."""
        if not self.privileged_keys:
            return self
        space = self.actor_observations.space
        return dataclasses.replace(self, observation_space=space, privileged_keys=())

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        fields: dict[str, Any] = data | {"agents": tuple(data["agents"])}
        fields["privileged_keys"] = tuple(data.get("privileged_keys", ()))
        for name in ("observation_space", "action_space"):
            fields[name] = deserialise_space(data[name])
        return cls(**fields)


def check_spec_compatibility(expected_spec: Spec, actual_spec: Spec, subject_name: str) -> None:
    """Raises `UsageError` unless both specs have the same spaces, agents and privileged keys.

    `subject_name` names the object that `expected_spec` belongs to, such as a policy.
    """
    expected, actual = expected_spec.to_json(), actual_spec.to_json()
    for name in ("observation_space", "action_space", "players", "agents", "privileged_keys"):
        # Spaces that differ only in dtype are compatible.
        if _strip_dtypes(expected[name]) != _strip_dtypes(actual[name]):
            raise UsageError(
                f"{subject_name} has {name} {expected[name]}, "
                f"but this environment has {actual[name]}"
            )


def _strip_dtypes(description: object) -> object:
    if isinstance(description, list):
        return list(map(_strip_dtypes, description))
    if not isinstance(description, dict):
        return description
    return description | {"dtype": None, "parts": _strip_dtypes(description.get("parts"))}
