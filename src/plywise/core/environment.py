"""The common interface that the adapters give to every environment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep

# Worker processes import this module, and must avoid the cost of importing JAX.
if TYPE_CHECKING:
    from jaxtyping import Array, PRNGKeyArray, PyTree


@runtime_checkable
class HostEnvironment(Protocol):
    """One environment instance that runs in Python. It does not reset automatically."""

    spec: Spec
    is_simulator: bool
    """Whether recorded actions may be replayed on this instance."""
    time_limit: int | None

    def reset(self, seed: int) -> TimeStep: ...

    def step(self, action: object) -> TimeStep:
        """Applies `action`, an element of the action space."""


@runtime_checkable
class CompiledEnvironment(Protocol):
    """One environment instance as pure JAX functions. It does not reset automatically."""

    spec: Spec
    parameters: "PyTree"
    """Passed to `reset` and `step` as a traced argument, so a change needs no recompilation."""
    time_limit: int | None

    def reset(self, parameters: "PyTree", key: "PRNGKeyArray") -> tuple["PyTree", TimeStep]: ...

    def step(
        self, parameters: "PyTree", state: "PyTree", action: "Array", key: "PRNGKeyArray"
    ) -> tuple["PyTree", TimeStep]: ...


@runtime_checkable
class BatchedEnvironment(Protocol):
    """A library's own vector environment, whose `num_envs` instances step together.

    Its methods are those of `VectorEnv`, except that an instance outside `active_mask` may take a
    placeholder action, and that a finished instance may start its next episode in `step`.
    """

    spec: Spec
    is_simulator: bool
    time_limit: int | None
    num_envs: int
    can_seed_instances: bool
    """Whether `reset` accepts `indices`, so that each episode can have its own seed."""
    has_reset_steps: bool
    """Whether, in training, the step after an episode's end ignores its action and resets."""

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep: ...

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep: ...

    def get_states(self) -> "PyTree": ...

    def get_raw_observation(self, index: int = 0) -> object: ...


Environment = HostEnvironment | CompiledEnvironment | BatchedEnvironment


class VectorEnv(Protocol):
    """A batch of host or JAX environment instances, stepped from Python.

    No instance resets automatically, so `step` returns each episode's true final observation. Both
    `reset` and `step` return the latest time step of every instance, as NumPy arrays
    [num_envs, ...] that later calls do not modify.
    """

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        """Starts an episode for each of `seeds`, in the instances `indices` or else in all.

        The first call must reset all instances.
        """

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep:
        """Steps the instances in `active_mask`, or else all, and leaves the others unchanged.

        `raw_actions`, if known, are `actions` before encoding, which rounds them.
        """

    def get_states(self) -> "PyTree":
        """Returns the simulator states that a search can start from, if there are any."""

    def get_raw_observation(self) -> object:
        """Returns the first instance's observation, before encoding."""


SimulatorOutput = tuple[Any, TimeStep]
"""A simulator state, which can be stepped from any number of times, and its time step."""


class Simulator(Protocol):
    """An environment that a planner can step from any stored state."""

    spec: Spec

    def start_episode(self, seed: int) -> SimulatorOutput: ...

    def simulate_steps(
        self, states: Sequence[Any], actions: Sequence[int]
    ) -> list[SimulatorOutput]:
        """Steps each of `states` with the corresponding action index in `actions`.

        The time steps contain Python scalars, like those of a `HostEnvironment`.
        """
