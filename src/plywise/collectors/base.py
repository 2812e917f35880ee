"""The `Collector` protocol, which makes the learner independent of the kind of environment."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.pytree import Arrays
from plywise.core.timestep import Transition


class TruncatedEpisodes(NamedTuple):
    """Episodes that could not be continued after a restart, in the instances of `env_mask`."""

    env_mask: NDArray[np.bool_]
    observation: NDArray
    action_mask: NDArray
    reason: str


def get_current_observations(checkpoint: Arrays) -> tuple[NDArray, NDArray]:
    """Returns the observations and action masks in `checkpoint`, each [num_envs, ...].

    It accepts the state dict of any collector.
    """
    prefix = "collector/" if "collector/observation" in checkpoint else "collector/time_step/"
    return checkpoint[f"{prefix}observation"], checkpoint[f"{prefix}action_mask"]


class StepCounters(NamedTuple):
    """The counters of a run at the start of an iteration."""

    iterations: int
    steps: int
    updates: int


class CollectionInterrupted(Exception):
    """Signals that `collect_trajectory` has no trajectory to return. It is not an error.

    The training loop ends any `truncated_episodes`, and calls `collect_trajectory` again.
    """

    def __init__(self, truncated_episodes: TruncatedEpisodes | None = None):
        self.truncated_episodes = truncated_episodes


class Collector(Protocol):
    """Produces one trajectory per iteration: `rollout_steps` steps in each environment instance."""

    steps_per_iteration: int
    """The increment of the step count per iteration.

    For a planner it varies: it is the upper bound before the first iteration, and then the last
    iteration's value.
    """
    trajectory_spec: Transition
    """The shapes and dtypes of a trajectory."""

    def start_collection(self, seed: int) -> None: ...

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        """Returns one iteration's trajectory, as finite NumPy arrays [time, num_envs, ...]."""

    def get_state_dict(self) -> Arrays:
        """Returns the state after the last complete trajectory, even if a later one failed."""

    def load_state_dict(self, seed: int, checkpoint: Arrays) -> TruncatedEpisodes | None:
        """Restores the state in `checkpoint`. It is called instead of `start_collection`.

        Returns the episodes that cannot be continued, if any.
        """
