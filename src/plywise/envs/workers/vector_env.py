"""The `VectorEnv` whose instances are divided among processes."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plywise.core.environment import HostEnvironment
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.host_vector_env import HostVectorEnv
from plywise.envs.workers.batch_slice import BatchSlice, make_batch_template
from plywise.envs.workers.pool import Worker, WorkerPool
from plywise.envs.workers.server import Request


class _RemoteSlice(NamedTuple):
    worker: Worker
    slice_index: int
    """Identifies the `BatchSlice` in the worker, which may serve several vector environments."""
    rows: slice


class _Call(NamedTuple):
    """The arguments of a method of `BatchSlice`."""

    arguments: tuple[object, ...]
    env_count: int
    """The number of instances that the method calls."""


def split_rows(num_envs: int, process_count: int) -> list[slice]:
    """Returns at most `process_count` consecutive, non-empty slices, the longest first."""
    quotient, remainder = divmod(num_envs, process_count)
    bounds = [
        index * quotient + min(index, remainder)
        for index in range(min(process_count, num_envs) + 1)
    ]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class WorkerVectorEnv:
    """Gives each process a slice of the instances, and exchanges batches through shared memory.

    A `step` or `reset` costs one request and one empty reply for each worker that it involves.
    """

    def __init__(
        self,
        pool: WorkerPool,
        spec: Spec,
        info_count: int,
        num_envs: int,
        make_local_envs: Callable[[int], Sequence[HostEnvironment]] | None = None,
    ):
        """With `make_local_envs`, this process steps the first slice while workers step theirs."""
        region, arrays = pool.allocate_arrays(make_batch_template(spec, info_count, num_envs))
        self._actions, self._active_mask = arrays["action"], arrays["active_mask"]
        self._outputs = [arrays.get(name) for name in TimeStep._fields]
        row_slices = split_rows(num_envs, len(pool.workers) + bool(make_local_envs))
        self._local_rows = row_slices.pop(0) if make_local_envs else slice(0, 0)
        self._remote_slices = [
            _RemoteSlice(worker, worker.open_slice(spec, region, rows), rows)
            for worker, rows in zip(pool.workers, row_slices, strict=False)
        ]
        self._local_slice = make_local_envs and BatchSlice(
            HostVectorEnv(make_local_envs(self._local_rows.stop)), arrays, self._local_rows
        )

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        def make_call(rows: slice) -> _Call:
            if indices is None:
                return _Call((seeds[rows], None), rows.stop - rows.start)
            positions = [i for i, index in enumerate(indices) if rows.start <= index < rows.stop]
            slice_indices = [indices[i] - rows.start for i in positions]
            return _Call(([seeds[i] for i in positions], slice_indices), len(positions))

        return self._call_slices("reset", make_call)

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep:
        def make_call(rows: slice) -> _Call:
            arguments = active_mask is not None, raw_actions and raw_actions[rows]
            if active_mask is None:
                return _Call(arguments, rows.stop - rows.start)
            return _Call(arguments, int(np.count_nonzero(active_mask[rows])))

        self._actions[...] = actions
        if active_mask is not None:
            self._active_mask[...] = active_mask
        return self._call_slices("step", make_call)

    def _call_slices(self, method_name: str, make_call: Callable[[slice], _Call]) -> TimeStep:
        """Calls a method of the slices concurrently, and returns a copy of the time steps."""
        busy_workers = []
        for worker, slice_index, rows in self._remote_slices:
            arguments, env_count = make_call(rows)
            if env_count:
                worker.send_request(Request(slice_index, method_name, arguments), env_count)
                busy_workers.append(worker)
        if self._local_slice and (call := make_call(self._local_rows)).env_count:
            getattr(self._local_slice, method_name)(*call.arguments)
        for worker in busy_workers:
            worker.receive_result()
        return TimeStep(*[None if array is None else array.copy() for array in self._outputs])

    def get_states(self) -> list[object]:
        return []

    def get_raw_observation(self) -> object:
        if self._local_slice:
            return self._local_slice.get_raw_observation()
        worker, slice_index, _ = self._remote_slices[0]
        worker.send_request(Request(slice_index, "get_raw_observation", ()))
        return worker.receive_result()
