"""A replay buffer of complete transitions in a single ring, which fits in an agent's own state.

Each row includes its next observation, so rows need not be consecutive steps, and the storage can
be read as a supervised dataset.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.core.pytree import PackedLayout
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.replay.ring_storage import RingStorage
from plywise.replay.samplers import sample_slots
from plywise.replay.windows import ReplayRecord, Windows

type TransitionStorage = RingStorage[Array]


class StepBatch(NamedTuple):
    observation: Array
    action: Array
    reward: Array
    terminated: Array
    next_observation: Array
    is_first: Array
    """Whether this is the first step of an episode."""
    stride: Array
    """The row offset to the next step of the same environment instance."""
    action_mask: Array
    next_action_mask: Array
    """All false if the mask is unknown."""

    @classmethod
    def from_trajectory(cls, trajectory: Transition, is_first: Array) -> Self:
        """Flattens `trajectory` and `is_first` from [time, num_envs] to [time * num_envs]."""
        stride = jnp.full(is_first.shape, is_first.shape[1])
        fields = trajectory._asdict() | {"is_first": is_first, "stride": stride}
        return cls(
            *(fields[name].reshape(is_first.size, *fields[name].shape[2:]) for name in cls._fields)
        )

    def to_windows(self, weight: Float[Array, " batch"]) -> Windows:
        """Returns each transition as a window of one step, with the loss weight `weight`."""
        records = ReplayRecord(
            observation=jnp.stack([self.observation, self.next_observation], axis=1),
            action=self.action[:, None],
            extras=None,
            reward=self.reward[:, None],
            terminated=self.terminated[:, None],
            final=jnp.zeros((len(weight), 1), bool),
            action_mask=jnp.stack([self.action_mask, self.next_action_mask], axis=1),
        )
        return Windows(records, jnp.ones(len(weight), jnp.int32), self.terminated, None, weight)


class TransitionBuffer:
    """Pure functions on a `TransitionStorage` of `capacity` packed transitions."""

    def __init__(self, spec: Spec, capacity: int):
        self._capacity, codec = capacity, spec.actions
        observation = jax.ShapeDtypeStruct((spec.observations.size,), jnp.float32)
        action = jax.ShapeDtypeStruct((len(codec.sizes) + codec.dimensions,), jnp.float32)
        reward, flag, index = (jax.ShapeDtypeStruct((), x) for x in (jnp.float32, bool, jnp.int32))
        action = index if codec.is_index else action
        mask = jax.ShapeDtypeStruct((sum(codec.sizes),), bool)
        fields = observation, action, reward, flag, observation, flag, index, mask, mask
        self.layout = PackedLayout(StepBatch._make(fields), batch_ndim=0)

    def init(self) -> TransitionStorage:
        rows = jnp.zeros((self._capacity, self.layout.width), jnp.float32)
        return RingStorage(rows, jnp.int32(0), jnp.int32(0))

    def add_steps(self, storage: TransitionStorage, steps: StepBatch) -> TransitionStorage:
        return storage.append_rows(self.layout.pack_tree(steps))[0]

    def get_steps(
        self, storage: TransitionStorage, slots: Array | slice = slice(None)
    ) -> StepBatch:
        return self.layout.unpack_tree(storage.rows[slots])

    def sample(self, storage: TransitionStorage, key: PRNGKeyArray, batch_size: int) -> StepBatch:
        return self.get_steps(storage, sample_slots(storage, key, batch_size))
