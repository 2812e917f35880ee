"""Encodes simultaneous-move agents as one joint observation, action and action mask.

A joint observation is a float32 row: the agents' observation vectors, followed by one status per
agent. A joint action is an element of the Tuple of their action spaces.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.action_codec import ActionCodec
from plywise.core.errors import UsageError, make_unknown_name_error
from plywise.core.observation_codec import ObservationCodec

if TYPE_CHECKING:
    from jaxtyping import Array

ABSENT, ACTING, TRUNCATED = 0, 1, 2
"""Agent statuses. A `TRUNCATED` agent no longer acts, but its final observation is valid."""


def _make_column_indices(sizes: Sequence[int], start: int = 0) -> list[NDArray]:
    """Returns consecutive index ranges of lengths `sizes`, beginning at `start`."""
    return np.split(start + np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


@contextlib.contextmanager
def add_error_context(agent_name: str) -> Iterator[None]:
    """Prefixes the message of any `UsageError` raised in the block with `agent_name`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{agent_name}: {error}") from error


class MultiAgentCodec:
    """The codecs of the individual agents, and their columns in the joint arrays."""

    def __init__(self, names: Sequence[str], observation_spaces: Any, action_spaces: Any):
        self.names = list(names)
        self.observations: list[ObservationCodec] = []
        self.actions: list[ActionCodec] = []
        self.teams: dict[str, list[int]] = {}
        """Agent indices by team. Names that differ only in a numeric suffix form a team."""
        for index, name in enumerate(names):
            with add_error_context(name):
                self.observations.append(ObservationCodec(observation_spaces[index]))
                self.actions.append(ActionCodec(action_spaces[index]))
            self.teams.setdefault(re.sub(r"[_ -]?\d+$", "", name) or "agent", []).append(index)
        self._indices = {name: index for index, name in enumerate(names)}
        self.observation_columns = _make_column_indices([codec.size for codec in self.observations])
        self.mask_columns = _make_column_indices([sum(codec.sizes) for codec in self.actions])
        component_counts = [len(codec.sizes) for codec in self.actions]
        continuous_columns = _make_column_indices(
            [codec.dimensions for codec in self.actions], sum(component_counts)
        )
        self.action_columns = list(
            map(np.append, _make_column_indices(component_counts), continuous_columns, strict=True)
        )
        """For each agent, the columns of its discrete indices, then of its continuous values."""
        self._zero_observations = [np.zeros(codec.size, np.float32) for codec in self.observations]
        width = sum(map(len, self._zero_observations)) + len(names)
        self.space = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        """The space of the joint observation."""

    def get_index(self, agent: object) -> int:
        if str(agent) not in self._indices:
            raise make_unknown_name_error("agent", str(agent), self.names)
        return self._indices[str(agent)]

    def get_member_indices(self, name: str) -> list[int]:
        """Returns the agent indices for `name`, which is a team or a single agent."""
        indices_by_name = {agent: [index] for agent, index in self._indices.items()} | self.teams
        if name not in indices_by_name:
            raise make_unknown_name_error("team or agent", name, [*self.teams, *self.names])
        return indices_by_name[name]

    def encode_observations(
        self, observations: Mapping[int, object], status: Sequence[int]
    ) -> NDArray:
        """Returns the joint row for `observations`, keyed by agent index. Missing agents are 0."""
        parts = [*self._zero_observations, np.array(status, np.float32)]
        try:
            for index, observation in observations.items():
                codec = self.observations[index]
                parts[index] = codec.as_vector(codec.encode_observation(observation))
        except UsageError:
            with add_error_context(self.names[index]):
                raise
        return np.concatenate(parts)

    def encode_masks(self, masks: Mapping[int, object], status: Sequence[int]) -> NDArray[np.bool_]:
        """Returns the joint action mask. All actions are legal for agents not in `masks`."""
        parts = [codec.all_legal_mask for codec in self.actions]
        for index, mask in masks.items():
            with add_error_context(self.names[index]):
                parts[index] = self.actions[index].encode_mask(
                    mask, is_final=status[index] != ACTING
                )
        return np.concatenate(parts)

    def get_status[Values: (NDArray, Array)](self, rows: Values) -> Values:
        return rows[..., -len(self.names) :]

    def get_acting_indices(self, row: NDArray) -> list[int]:
        return np.flatnonzero(self.get_status(row) == ACTING).tolist()

    def decode_row(self, row: NDArray) -> dict[str, object]:
        """Returns the observations of the acting agents in `row`, keyed by agent name."""
        return {
            self.names[index]: self.observations[index].decode_vector(
                row[self.observation_columns[index]]
            )
            for index in self.get_acting_indices(row)
        }
