"""The policy that each rollout receives with `overlap_learning`."""

import jax
import jax.numpy as jnp

from plywise.collectors.lagged_collector import LaggedCollector

POLICY_SHAPES = {"version": jax.ShapeDtypeStruct((), jnp.int32)}


class VersionCollector:
    """Returns the version of its policy in place of a trajectory."""

    steps_per_iteration, trajectory_spec = 1, None

    def collect_trajectory(self, policy, counters):
        return int(policy["version"])

    def get_state_dict(self):
        return {}

    def load_state_dict(self, seed, checkpoint):
        return None


def collect_with_version(collector, version):
    policy = {"version": jnp.int32(version)}
    used_version = collector.collect_trajectory(policy, None)
    # An update phase donates the policy's buffers.
    policy["version"].delete()
    return used_version


def test_the_lag_is_one_iteration_also_after_resuming():
    collector = LaggedCollector(VersionCollector, POLICY_SHAPES)
    initial_state = collector.get_state_dict()
    assert [collect_with_version(collector, version) for version in range(4)] == [0, 0, 1, 2]
    resumed_collector = LaggedCollector(VersionCollector, POLICY_SHAPES)
    resumed_collector.load_state_dict(0, collector.get_state_dict())
    assert collect_with_version(resumed_collector, 4) == 3
    resumed_collector.load_state_dict(0, initial_state)
    assert collect_with_version(resumed_collector, 0) == 0
