"""The replay buffer of the training loop, composed of a storage, a sampler and transforms.

Each observation is stored once, and only the newest frame of a frame stack is stored. The final
observation of a truncated episode, which is needed for bootstrapping, gets a row without an action.
So does that of a terminated episode if goals are relabelled, as it has the last achieved goal.
Demonstrations occupy reserved slots of the same storage.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree
from numpy.typing import NDArray

from plywise.core import pytree
from plywise.core.agent import Sampling
from plywise.core.goal_codec import GoalCodec
from plywise.core.sharding import replicate_tree, scatter_rows, shard_batch, shard_table
from plywise.core.timestep import Transition
from plywise.replay.episode_index import EpisodeIndex
from plywise.replay.goal_termination import RewardMaxima
from plywise.replay.hindsight import relabel_goals
from plywise.replay.ring_storage import RingStorage
from plywise.replay.samplers import (
    ReplayState,
    Sampler,
    sample_prioritised_windows,
    sample_recent_windows,
    sample_uniform_windows,
)
from plywise.replay.sum_tree import SumTree
from plywise.replay.transforms import Transform, stack_frames
from plywise.replay.windows import PackedRecords, ReplayRecord, Windows

PRIORITY_EPSILON = 1e-3
"""Added to each error, in scaled reward units, so that every row keeps a nonzero priority."""


class ReplayBuffer:
    """Pure functions on a `ReplayState`, for trajectories shaped like `trajectory_spec`."""

    def __init__(
        self,
        trajectory_spec: Transition,
        sampling: Sampling,
        frame_count: int = 1,
        goal_codec: GoalCodec | None = None,
    ):
        """A nonzero `sampling.hindsight_fraction` requires `goal_codec`."""
        self._sampling, self._num_envs = sampling, trajectory_spec.reward.shape[1]
        self._frame_width = trajectory_spec.observation.shape[-1] // frame_count
        self._frame_dtype = trajectory_spec.observation.dtype
        records = _to_records(trajectory_spec, final=trajectory_spec.terminated)
        self.layout = pytree.PackedLayout(records._replace(observation=None), batch_ndim=2)
        self.row_bytes = self._frame_width * self._frame_dtype.itemsize + 4 * self.layout.width
        self._sampler: Sampler = sample_uniform_windows
        if sampling.priority_exponent:
            self._sampler = sample_prioritised_windows
        elif sampling.recency_rows:
            self._sampler = sample_recent_windows
        self._transforms: list[Transform] = []
        if frame_count > 1:
            self._transforms.append(partial(stack_frames, frame_count))
            sampling = sampling._replace(history=sampling.history + frame_count - 1)
        if sampling.hindsight_fraction:
            assert goal_codec is not None
            self._transforms.append(partial(relabel_goals, goal_codec, sampling.hindsight_fraction))
        self.demonstration_count = 0
        """The number of windows per batch that come from the reserved slots."""
        if fraction := sampling.demonstration_fraction:
            batch_size = sampling.batch_size
            self.demonstration_count = min(max(1, round(fraction * batch_size)), batch_size - 1)
        self._sampler_config, span = sampling, sampling.history + sampling.window
        self.min_size = self._num_envs * max(2 * len(trajectory_spec.reward), span)
        """The capacity that holds one rollout with its final rows, and one complete sample."""

    def init(self) -> ReplayState:
        slot_count = -(-self._sampling.replay_size // self._num_envs) * self._num_envs
        rows = PackedRecords(
            jnp.zeros((slot_count, self._frame_width), self._frame_dtype),
            jnp.zeros((slot_count, self.layout.width), jnp.float32),
        )
        zero_counts = jnp.zeros(self._num_envs, jnp.int32)
        priorities = SumTree.init(slot_count) if self._sampling.priority_exponent else None
        reserved_count = jnp.int32(0) if self.demonstration_count else None
        storage = RingStorage(rows, zero_counts, zero_counts, reserved_count)
        if not self._sampling.hindsight_fraction:
            return shard_replay(ReplayState(storage, priorities))
        episodes = EpisodeIndex.init(slot_count, self._num_envs)
        return shard_replay(ReplayState(storage, priorities, episodes, RewardMaxima.init()))

    def count_rows(self, replay: ReplayState) -> int:
        return int(np.asarray(replay.storage.size).sum() + (replay.storage.reserved_count or 0))

    def to_arrays(self, replay: ReplayState) -> pytree.Arrays:
        """Returns `replay` as named arrays for a checkpoint, omitting the unfilled slots."""
        replay = jax.device_get(replay)
        filled_count = replay.storage.filled_slot_count
        fields = _get_named_fields(_map_slot_arrays(lambda x: x[:filled_count], replay))
        return pytree.flatten_to_arrays("replay", fields | {"layout": self.layout})

    def from_arrays(self, arrays: pytree.Arrays) -> ReplayState:
        """Inverts `to_arrays`, padding the stored rows with zeros to the full capacity.

        Raises `UsageError` if the stored rows were packed with a different layout.
        """
        pytree.unflatten_from_arrays("replay/layout", arrays, self.layout)
        template, filled_count = jax.eval_shape(self.init), len(arrays["replay/observations"])
        unfilled_count = template.storage.slot_count - filled_count
        template = _map_slot_arrays(
            lambda x: x.update(shape=(filled_count, *x.shape[1:])), template
        )
        fields = pytree.unflatten_from_arrays("replay", arrays, _get_named_fields(template))
        rows = PackedRecords(*(fields[name] for name in PackedRecords._fields))
        storage = RingStorage(rows, fields["head"], fields["size"], fields["reserved_count"])

        def pad_slots(x: Array) -> Array:
            return jnp.pad(x, [(0, unfilled_count)] + [(0, 0)] * (x.ndim - 1))

        return jax.jit(lambda replay: shard_replay(_map_slot_arrays(pad_slots, replay)))(
            ReplayState(storage, *(fields[name] for name in ReplayState._fields[1:]))
        )

    def _pack_records(self, records: ReplayRecord) -> tuple[PackedRecords, Array]:
        newest_frame = records.observation[..., -self._frame_width :]
        packed_fields = self.layout.pack_tree(records._replace(observation=None))
        return PackedRecords(newest_frame, packed_fields), records.final

    def _pack_final_records(self, observation: Array, mask: Array) -> tuple[PackedRecords, Array]:
        zero_records = self.layout.unpack_tree(
            jnp.zeros((*observation.shape[:2], self.layout.width))
        )
        return self._pack_records(
            zero_records._replace(
                observation=observation, action_mask=mask, final=~zero_records.final
            )
        )

    def _append_rows(
        self, replay: ReplayState, rows: PackedRecords, is_final: Array, write_mask: Array
    ) -> ReplayState:
        """Appends `rows` where `write_mask` is true, with the maximum priority, or 0 if final."""
        storage, slots = replay.storage.append_rows(rows, write_mask)
        if (priorities := replay.priorities) is not None:
            initial_priorities = jnp.where(is_final, 0.0, priorities.max_priority)
            priorities = priorities.write_priorities(
                jnp.where(write_mask, slots, -1).ravel(), initial_priorities.ravel()
            )
        episodes = replay.episodes and replay.episodes.add_rows(storage, slots, is_final)
        return replay._replace(storage=storage, priorities=priorities, episodes=episodes)

    def has_final_row[Mask: (NDArray, Array)](self, trajectory: Transition[Mask]) -> Mask:
        """Returns the mask of the transitions whose next observation gets its own row."""
        if self._sampling.hindsight_fraction:
            return trajectory.truncated | trajectory.terminated
        return trajectory.truncated

    def add(
        self, replay: ReplayState, trajectory: Transition, valid_mask: Array | None = None
    ) -> ReplayState:
        """Appends the transitions of `trajectory` where `valid_mask` is true, or all if it is None.

        The transitions, together with their final rows, must fit in the buffer.
        """

        def interleave_rows(even_rows: Array, odd_rows: Array) -> Array:
            return jnp.stack([even_rows, odd_rows], axis=1).reshape(-1, *even_rows.shape[1:])

        rows, is_final = jax.tree.map(
            interleave_rows,
            self._pack_records(_to_records(trajectory, jnp.zeros_like(trajectory.terminated))),
            self._pack_final_records(trajectory.next_observation, trajectory.next_action_mask),
        )
        valid_mask = jnp.ones_like(trajectory.truncated) if valid_mask is None else valid_mask
        write_mask = interleave_rows(valid_mask, valid_mask & self.has_final_row(trajectory))
        if maxima := replay.reward_maxima:
            replay = replay._replace(reward_maxima=maxima.add_steps(trajectory, valid_mask))
        return self._append_rows(replay, rows, is_final, write_mask)

    def add_demonstrations(self, replay: ReplayState, trajectory: Transition) -> ReplayState:
        """Reserves the first slots of the empty `replay` for `trajectory`, [time, 1, ...]."""
        storage, priorities, episodes, maxima = replay
        ring_episodes = episodes and episodes._replace(current_numbers=jnp.zeros(1, jnp.int32))
        ring = ReplayState(storage.get_reserved_ring(), None, ring_episodes, maxima)
        ring = self.add(ring, trajectory)
        storage = storage._replace(rows=ring.storage.rows, reserved_count=ring.storage.size[0])
        if episodes and ring.episodes:
            episodes = ring.episodes._replace(current_numbers=episodes.current_numbers)
        return ReplayState(storage, priorities, episodes, ring.reward_maxima)

    def truncate(
        self,
        replay: ReplayState,
        env_mask: Bool[Array, " envs"],
        observation: Array,
        action_mask: Array,
    ) -> ReplayState:
        """Truncates the episodes of the instances in `env_mask` at their current `observation`."""
        rows, is_final = self._pack_final_records(observation[None], action_mask[None])
        return self._append_rows(replay, rows, is_final, env_mask[None])

    def sample(
        self, replay: ReplayState, key: PRNGKeyArray
    ) -> tuple[Windows, Int[Array, " batch"]]:
        """Returns a batch of windows, and the slot at which each starts.

        The last `demonstration_count` windows are uniform samples of the demonstrations. Their
        slots are -1, as nothing is written back to them.
        """
        online_count = self._sampling.batch_size - self.demonstration_count
        windows, slots = self._sample_windows(self._sampler, replay, key, online_count)
        if self.demonstration_count:
            demonstrations, _ = self._sample_windows(
                sample_uniform_windows,
                replay._replace(storage=replay.storage.get_reserved_ring()),
                jax.random.fold_in(key, 2),
                self.demonstration_count,
            )
            windows = jax.tree.map(lambda *x: jnp.concatenate(x), windows, demonstrations)
            slots = jnp.pad(slots, (0, self.demonstration_count), constant_values=-1)
        return shard_batch(windows), slots

    def _sample_windows(
        self, sampler: Sampler, replay: ReplayState, key: PRNGKeyArray, count: int
    ) -> tuple[Windows, Int[Array, " count"]]:
        sampling = self._sampler_config._replace(batch_size=count)
        windows, starts = sampler(replay, key, self.layout, sampling)
        for transform in self._transforms:
            windows = transform(windows, replay, starts, key)
        return windows, replay.storage.get_slots(*starts)

    def write_back(
        self,
        replay: ReplayState,
        slots: Int[Array, " batch"],
        windows: Windows,
        errors: Array | None,
        extras: PyTree[Array] = None,
    ) -> ReplayState:
        """Updates the priorities and the stored extras of the `windows` that start at `slots`.

        `errors` and `extras` are the fields of `Learned`.
        """
        storage, priorities, episodes, _ = replay
        if extras is not None:
            assert not (episodes or self.demonstration_count), "these windows are not stored rows"
            window_count, start_index = len(jax.tree.leaves(extras)[0]), self._sampling.history
            records = jax.tree.map(
                lambda x: x[:window_count, start_index], windows.rows._replace(observation=None)
            )
            packed_fields = self.layout.pack_tree(records._replace(extras=extras))
            # Only the last write to a slot is kept, since a device may interleave duplicates.
            is_duplicate = jnp.triu(
                slots[:window_count, None] == slots[None, :window_count], 1
            ).any(1)
            is_skipped = is_duplicate | (windows.steps[:window_count] == 0)
            write_slots = jnp.where(is_skipped, storage.slot_count, slots[:window_count])
            packed_fields = scatter_rows(storage.rows.packed_fields, write_slots, packed_fields)
            storage = storage._replace(rows=storage.rows._replace(packed_fields=packed_fields))
        if priorities is not None:
            assert errors is not None, "priority_exponent > 0 requires Learned.errors"
            new_priorities = (errors + PRIORITY_EPSILON) ** self._sampling.priority_exponent
            # A row without a complete transition was not trained on, so it keeps its priority.
            slots = jnp.where(windows.steps > 0, slots, -1)
            priorities = priorities.write_priorities(slots, new_priorities)
        return replay._replace(storage=storage, priorities=priorities)


def shard_replay(replay: ReplayState) -> ReplayState:
    """Gives each device an equal block of the slots, if possible, and copies the small arrays.

    To sample, each device reads the rows that it holds, and an all-reduce combines the minibatch.
    Samples and checkpoints are therefore independent of the number of devices.
    """
    rows = jax.tree.map(shard_table, replay.storage.rows)
    replay = replicate_tree(replay._replace(storage=replay.storage._replace(rows=None)))  # type: ignore[arg-type]
    return replay._replace(storage=replay.storage._replace(rows=rows))


def _map_slot_arrays(function: Callable[[PyTree], PyTree], replay: ReplayState) -> ReplayState:
    """Applies `function` to each array of `replay` that has one entry per slot."""
    storage, episodes = replay.storage, replay.episodes
    if episodes:
        entries, last_slots = function(episodes.entries), function(episodes.last_slots)
        episodes = episodes._replace(entries=entries, last_slots=last_slots)
    rows = jax.tree.map(function, storage.rows)
    return replay._replace(storage=storage._replace(rows=rows), episodes=episodes)


def _get_named_fields(replay: ReplayState) -> dict[str, PyTree]:
    """Returns the parts of `replay` by their names in a checkpoint."""
    fields = replay._asdict() | replay.storage._asdict() | replay.storage.rows._asdict()
    return {name: x for name, x in fields.items() if name not in ("storage", "rows")}


def _to_records(trajectory: Transition, final: Array) -> ReplayRecord:
    fields = {name: getattr(trajectory, name) for name in ReplayRecord._fields if name != "final"}
    return ReplayRecord(**fields, final=final)
