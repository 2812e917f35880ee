"""Maps environment steps to update counts."""

from typing import NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from plywise.core.agent import Schedule


class IterationRange(NamedTuple):
    """The iterations to run from `start_step` until the step count reaches `stop_step`."""

    first_iteration: int
    start_step: int
    stop_step: int
    schedule: Schedule

    @overload
    def count_updates(self, steps: int) -> np.int64: ...
    @overload
    def count_updates(self, steps: NDArray[np.int64]) -> NDArray[np.int64]: ...
    def count_updates(self, steps: int | NDArray[np.int64]) -> np.int64 | NDArray[np.int64]:
        """Returns the total number of updates that are due after `steps` environment steps.

        The total is computed from step 0, so that fractional updates accumulate.
        """
        eligible_steps, phase_steps = steps - self.schedule.warmup_steps, self.schedule.bout_steps
        if phase_steps:
            eligible_steps = (eligible_steps // phase_steps + 1) * phase_steps * (steps > 0)
        return np.int64(np.maximum(0, eligible_steps) * self.schedule.updates_per_step + 1e-6)
