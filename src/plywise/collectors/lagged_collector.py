"""Collects with the previous iteration's policy, so that collection overlaps the update phase."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from plywise.collectors.base import Collector, StepCounters, TruncatedEpisodes
from plywise.core import pytree
from plywise.core.devices import get_device, list_devices, use_devices
from plywise.core.timestep import Transition

BEHAVIOUR_POLICY_PATH = "collector/behaviour_policy"


def get_actor_device() -> jax.Device:
    return (list_devices("cpu") or [get_device()])[-1]


class LaggedCollector:
    """Gives a collector a policy lag of exactly one iteration, whichever phase is faster.

    A device runs one program at a time, so the collector acts on a CPU device of its own.
    """

    def __init__(self, create_collector: Callable[[], Collector], policy_shapes: PyTree):
        self._device = get_actor_device()
        with use_devices([self._device]):
            self._collector, self._policy_shapes = create_collector(), policy_shapes
        self.steps_per_iteration = self._collector.steps_per_iteration
        self.trajectory_spec = self._collector.trajectory_spec
        self._behaviour_policy: PyTree | None = None
        """The policy of the next rollout, or None before the first."""

    def _copy_policy(self, policy: PyTree) -> PyTree:
        """Returns a copy on the actor's device, as the next update phase overwrites `policy`."""
        return jax.block_until_ready(jax.device_put(policy, self._device, may_alias=False))

    def start_collection(self, seed: int) -> None:
        self._collector.start_collection(seed)
        self._behaviour_policy = None

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        """Reads `policy`, which an update phase may still be computing, only after the rollout."""
        behaviour_policy = self._behaviour_policy
        if behaviour_policy is None:
            behaviour_policy = self._copy_policy(policy)
        trajectory = self._collector.collect_trajectory(behaviour_policy, counters)
        self._behaviour_policy = self._copy_policy(policy)
        return trajectory

    def get_state_dict(self) -> pytree.Arrays:
        policy_arrays = pytree.flatten_to_arrays(BEHAVIOUR_POLICY_PATH, self._behaviour_policy)
        return self._collector.get_state_dict() | policy_arrays

    def load_state_dict(self, seed: int, checkpoint: pytree.Arrays) -> TruncatedEpisodes | None:
        self._behaviour_policy = None
        if pytree.select_by_prefix(BEHAVIOUR_POLICY_PATH, checkpoint):
            self._behaviour_policy = self._copy_policy(
                pytree.unflatten_from_arrays(BEHAVIOUR_POLICY_PATH, checkpoint, self._policy_shapes)
            )
        return self._collector.load_state_dict(seed, checkpoint)
