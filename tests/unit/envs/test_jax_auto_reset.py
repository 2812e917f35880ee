"""Auto-reset in a compiled rollout: fresh initial states, at a bounded cost."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerator import simulate_accelerator
from gymnasium import spaces

import plywise
from plywise.core.agent import Decision
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.envs import jax_auto_reset
from plywise.envs.adapters.jax_env import JaxEnvAdapter
from plywise.envs.jax_vector_env import JaxVectorEnv
from plywise.training.memory_check import find_largest_intermediate

NUM_ENVS, STEP_COUNT = 40, 12


class RandomWorld(plywise.JaxEnv):
    """Observes (a sample from the reset, the step count). Half of the episodes last one step."""

    observation_space = spaces.Box(0, 3, (2,))
    action_space = spaces.Discrete(2)
    time_limit = 3

    def __init__(self, world_size):
        self.world_size = world_size

    def reset(self, key):
        world = jax.random.uniform(key, (self.world_size,))
        return (world, 0.0), jnp.stack([world[0], 0.0])

    def step(self, state, action, key):
        world, step_count = state[0], state[1] + 1
        return (world, step_count), jnp.stack([world[0], step_count]), 1.0, world[0] < 0.5


def make_rollout_function(world_size):
    vector_env = JaxVectorEnv(JaxEnvAdapter(RandomWorld(world_size), ()))

    def act(state, key):
        return Decision(jnp.zeros(NUM_ENVS, jnp.int32), state.carry + 1, state.carry)

    @jax.jit
    def collect_trajectory(key):
        carry, (init_key, key) = jnp.zeros(NUM_ENVS), jax.random.split(wrap_key(key))
        state = vector_env.init_rollout({}, carry, init_key, NUM_ENVS)
        return vector_env.collect_rollout({}, state, act, carry, key, STEP_COUNT)[1]

    return collect_trajectory


def test_both_strategies_start_each_episode_from_the_same_fresh_sample(monkeypatch):
    trajectory = jax.device_get(make_rollout_function(1)(DUMMY_KEY))
    monkeypatch.setattr(jax_auto_reset, "MAX_CHEAP_RESET_COST", 0)
    on_demand_trajectory = make_rollout_function(1)(DUMMY_KEY)
    jax.tree.map(np.testing.assert_array_equal, on_demand_trajectory, trajectory)

    samples, step_counts = np.moveaxis(trajectory.observation, -1, 0)
    done = trajectory.terminated | trajectory.truncated
    # Several on-demand batches are needed in one step.
    assert done.sum(1).max() > 3 * NUM_ENVS / jax_auto_reset.ENVS_PER_RESET
    np.testing.assert_array_equal(step_counts[1:] == 0, done[:-1])
    np.testing.assert_array_equal(trajectory.extras, step_counts)
    np.testing.assert_array_equal(trajectory.next_observation[..., 1], step_counts + 1)
    assert len(np.unique(samples)) == (step_counts == 0).sum()


@pytest.mark.parametrize(
    ("world_size", "num_envs", "is_on_demand_on_cpu", "is_on_demand_on_gpu"),
    [(1, 40, False, False), (4, 2, False, False), (4, 40, True, False), (20_000, 2, True, True)],
)
def test_strategy_depends_on_the_cost_and_the_device(
    world_size, num_envs, is_on_demand_on_cpu, is_on_demand_on_gpu
):
    env = JaxEnvAdapter(RandomWorld(world_size), ())
    cpu_strategy = jax_auto_reset.choose_reset_strategy(env, num_envs)
    with simulate_accelerator():
        gpu_strategy = jax_auto_reset.choose_reset_strategy(env, num_envs)
    assert (cpu_strategy is jax_auto_reset.reset_on_demand) == is_on_demand_on_cpu
    assert (gpu_strategy is jax_auto_reset.reset_on_demand) == is_on_demand_on_gpu


@pytest.mark.parametrize("context", [contextlib.nullcontext, simulate_accelerator])
def test_rollout_holds_one_state_per_instance(context):
    world_size = 256
    with context():
        jaxpr = make_rollout_function(world_size).trace(DUMMY_KEY).jaxpr.jaxpr
    assert find_largest_intermediate(jaxpr) == 4 * NUM_ENVS * world_size
