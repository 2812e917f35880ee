"""The records that stepping an environment produces: time steps and transitions."""

import struct
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from plywise.core.types import NumpyOrJaxArray

if TYPE_CHECKING:
    from jaxtyping import PyTree

UNKNOWN_CHECKSUM = -1
"""With this stored checksum, a replay is verified by its last observation alone."""


class TimeStep(NamedTuple):
    """The output of a reset or a step. Fields may have leading batch axes.

    At the end of an episode, `observation` is the true final observation. `terminated` takes
    precedence, so it and `truncated` are never both true.
    """

    observation: Any
    action_mask: Any
    player: Any
    """The index of the player who acts next."""
    rewards: Any
    """One reward per player."""
    terminated: Any
    truncated: Any
    info: Any = None
    """The values of the logged entries of the environment's info, if any; NaN where missing."""
    shares: Any = None
    """Per-agent rewards of simultaneous-move agents, which together count as one player."""


def compute_checksum(time_step: TimeStep) -> int:
    """Returns a CRC-32 of `time_step` that is identical in every process."""
    scalars = (*time_step.rewards, time_step.terminated, time_step.truncated)
    scalar_checksum = zlib.crc32(struct.pack(f"{len(scalars)}d", *scalars))
    return zlib.crc32(time_step.observation, zlib.crc32(time_step.action_mask, scalar_checksum))


class Transition[Leaf: NumpyOrJaxArray = Any](NamedTuple):
    """One environment step. With leading axes [time, envs], it is a trajectory."""

    observation: Leaf
    action_mask: Leaf
    action: Leaf
    extras: "PyTree"
    """The `Decision.extras` that the agent's `act` returned."""
    player: Leaf
    reward: Leaf
    """The reward of the acting `player`."""
    terminated: Leaf
    truncated: Leaf
    next_observation: Leaf
    """The true final observation if the episode ended; never the first of a new episode."""
    next_player: Leaf
    next_action_mask: Any = None
    info: Any = None
    shares: Any = None
    """Per-agent rewards, as in `TimeStep.shares`."""

    @classmethod
    def from_time_steps(
        cls, time_step: TimeStep, action: Leaf, extras: "PyTree", next_time_step: TimeStep
    ) -> Self:
        """Returns the transition between two NumPy or JAX time steps, with any leading axes."""
        rewards, array_module = next_time_step.rewards, next_time_step.rewards.__array_namespace__()
        if rewards.shape[-1] > 1:
            rewards = array_module.take_along_axis(rewards, time_step.player[..., None], axis=-1)
        return cls(
            observation=time_step.observation,
            action_mask=time_step.action_mask,
            action=action,
            extras=extras,
            player=time_step.player,
            reward=rewards[..., 0],
            terminated=next_time_step.terminated,
            truncated=next_time_step.truncated,
            next_observation=next_time_step.observation,
            next_player=next_time_step.player,
            next_action_mask=next_time_step.action_mask,
            info=next_time_step.info,
            shares=next_time_step.shares,
        )
