"""The instances of a vector environment that one process steps, and their shared arrays."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.core.environment import VectorEnv
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.host_vector_env import make_time_step_template


def make_batch_template(spec: Spec, info_count: int, num_envs: int) -> dict[str, NDArray]:
    """Returns arrays [num_envs, ...] like the inputs and outputs of one step, by name."""
    codec, time_step = spec.actions, make_time_step_template(spec, info_count, num_envs)
    action = codec.join_components(
        np.zeros((num_envs, len(codec.sizes)), np.int32),
        np.zeros((num_envs, codec.dimensions), np.float32),
    )
    outputs = {name: array for name, array in time_step._asdict().items() if array is not None}
    return {"action": action, "active_mask": np.zeros(num_envs, bool)} | outputs


class BatchSlice:
    """Runs `vector_env` on the rows `rows` of `arrays`, which match `make_batch_template`."""

    def __init__(self, vector_env: VectorEnv, arrays: Mapping[str, NDArray], rows: slice):
        self._vector_env = vector_env
        self._actions, self._active_mask = arrays["action"][rows], arrays["active_mask"][rows]
        self._outputs = [
            (field_index, arrays[name][rows])
            for field_index, name in enumerate(TimeStep._fields)
            if name in arrays
        ]

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None) -> None:
        self._write_time_step(self._vector_env.reset(seeds, indices))

    def step(self, has_active_mask: bool, raw_actions: Sequence[object] | None) -> None:
        active_mask = self._active_mask if has_active_mask else None
        # A copy, because an environment may keep its action.
        self._write_time_step(self._vector_env.step(self._actions.copy(), active_mask, raw_actions))

    def get_raw_observation(self) -> object:
        return self._vector_env.get_raw_observation()

    def _write_time_step(self, time_step: TimeStep) -> None:
        for field_index, output in self._outputs:
            output[...] = time_step[field_index]
