"""A replay buffer in its own Ray actor, and the client that requests minibatches from it."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import cloudpickle
import jax
import numpy as np
import ray
from jaxtyping import PyTree
from numpy.typing import NDArray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from plywise.collectors.base import TruncatedEpisodes
from plywise.core import pytree
from plywise.core.errors import ReplayLostError
from plywise.core.prng import KeyData
from plywise.core.timestep import Transition
from plywise.distributed.actor_base import unwrap_response
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.samplers import ReplayState
from plywise.replay.stateful_buffer import StatefulReplayBuffer
from plywise.replay.windows import Windows

MAX_QUEUED_CALLS = 64
"""Calls without a result are queued until a call returns a result, or the queue has this length."""


class ReplayServer(StatefulReplayBuffer):
    """The actor's service."""

    def __init__(
        self, buffer: ReplayBuffer, batch_count: int, stack: contextlib.ExitStack, root: Path
    ):
        super().__init__(buffer, batch_count)
        self._buffer, self._truncate = buffer, jax.jit(buffer.truncate, donate_argnums=0)

    def run_calls(self, calls: list[tuple[str, *tuple[object, ...]]]) -> object:
        """Runs each `(method, *arguments)` of `calls` in order, and returns the last result."""
        return [getattr(self, method)(*arguments) for method, *arguments in calls][-1]

    def init_state(self, state_dict: pytree.Arrays | None) -> None:
        self.state = (
            self._buffer.from_arrays(state_dict) if state_dict else jax.jit(self._buffer.init)()
        )

    def add_demonstrations(self, trajectory: Transition) -> None:
        add_demonstrations = jax.jit(self._buffer.add_demonstrations, donate_argnums=0)
        self.state = add_demonstrations(self.state, trajectory)

    def truncate_episodes(self, *arguments: PyTree) -> None:
        self.state = self._truncate(self.state, *arguments)

    def sample(self, key: KeyData) -> Windows:
        return jax.tree.map(np.asarray, super().sample(key))

    def count_transitions(self) -> int:
        assert self.state
        return self._buffer.count_rows(self.state)

    def to_arrays(self) -> pytree.Arrays:
        assert self.state
        return self._buffer.to_arrays(self.state)


class RemoteReplayBuffer:
    """The client of a `ReplayServer`. It samples the same minibatches as a local `buffer`."""

    state: ReplayState | None = None
    """The part of the replay buffer that is in the `TrainState`: nothing."""

    def __init__(
        self, actor: ActorHandle, code_bundle: ray.ObjectRef, buffer: ReplayBuffer, batch_count: int
    ):
        self._actor, self.batch_count = actor, batch_count
        self._queued_calls: list[tuple[object, ...]] = []
        service_factory = cloudpickle.dumps(functools.partial(ReplayServer, buffer, batch_count))
        self._get_result(actor.load_service.remote(code_bundle, service_factory))

    def _get_result(self, future: ray.ObjectRef) -> Any:
        try:
            return unwrap_response(ray.get(future))
        except RayError as error:
            raise ReplayLostError(f"the replay actor was lost: {error}") from error

    def _queue_call(self, *call: object) -> None:
        self._queued_calls.append(call)
        if len(self._queued_calls) >= MAX_QUEUED_CALLS:
            self._call_actor("count_transitions")

    def _call_actor(self, *call: object) -> Any:
        calls, self._queued_calls = [*self._queued_calls, call], []
        return self._get_result(self._actor.call_service.remote("run_calls", calls))

    def init(self) -> None:
        self._queue_call("init_state", None)

    def add_trajectory(self, trajectory: Transition, valid_mask: NDArray | None = None) -> None:
        self._queue_call("add_trajectory", trajectory, valid_mask)

    def add_demonstrations(self, trajectory: Transition) -> None:
        self._queue_call("add_demonstrations", trajectory)

    def truncate_episodes(self, episodes: TruncatedEpisodes) -> None:
        self._queue_call(
            "truncate_episodes", episodes.env_mask, episodes.observation, episodes.action_mask
        )

    def sample(self, key: KeyData) -> Windows:
        """Returns `batch_count` stacked minibatches, for consecutive update keys from `key`."""
        return self._call_actor("sample", key)

    def write_back(self, feedback: PyTree, used_batch_count: np.int32) -> None:
        """Sends any stacked `(errors, extras)` of the first `used_batch_count` minibatches."""
        if jax.tree.leaves(feedback):
            self._queue_call("write_back", jax.device_get(feedback), used_batch_count)

    def count_rows(self) -> int:
        return self._call_actor("count_transitions")

    def to_arrays(self) -> pytree.Arrays:
        return self._call_actor("to_arrays")

    def load_arrays(self, arrays: pytree.Arrays) -> None:
        self._call_actor(
            "init_state", {name: x for name, x in arrays.items() if name.startswith("replay/")}
        )
