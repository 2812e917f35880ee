"""State dtypes and PRNG keys in every JAX adapter, and JaxMARL's irregular environments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_same_run
from jax_tasks import PPO, RUN, Task, make_gymnax_env, make_jax_env, make_jaxmarl_env, make_pgx_env

import plywise
from plywise import UsageError
from plywise.envs.adapters.jax_dynamics import promote_dtype
from plywise.envs.factory import EnvFactory
from plywise.envs.jax_vector_env import JaxVectorEnv
from plywise.envs.simulators.implementations import JaxSimulator

ENV_FACTORIES = [make_jax_env, make_gymnax_env, make_jaxmarl_env, make_pgx_env]


def collect_rewards(make_env, task, step_count=4):
    """Returns the rewards of two episodes with different seeds, as [episode, step]."""
    with EnvFactory(lambda: make_env(task), {}) as envs:
        vector_env = JaxVectorEnv(envs.first_env)
        vector_env.reset([0, 1])
        actions = np.zeros((2, 1), np.float32) if envs.spec.agents else np.zeros(2, np.int32)
        time_steps = [vector_env.step(actions, np.ones(2, bool)) for _ in range(step_count)]
    return np.array([time_step.rewards[:, 0] for time_step in time_steps]).T


def step_with_delay(state, key):
    """`previous` becomes a float only in the second step, after `position` has become a float."""
    next_state = {"position": state["position"] + 0.25, "previous": state["position"]}
    return next_state, state["previous"]


INTEGER_STATE_TASK = Task(lambda key: {"position": 0, "previous": 0}, step_with_delay)


@pytest.mark.parametrize("make_env", ENV_FACTORIES[:3])
@pytest.mark.slow
def test_integer_state_is_promoted_to_the_dtype_of_step(make_env):
    assert collect_rewards(make_env, INTEGER_STATE_TASK)[0].tolist() == [0, 0, 0.25, 0.5]


def test_pgx_game_that_changes_a_dtype_is_rejected_with_the_field():
    with pytest.raises(UsageError, match=r"(?s)inner\['position'\].*int32"):
        collect_rewards(make_pgx_env, INTEGER_STATE_TASK)


@pytest.mark.parametrize(
    ("reset_dtype", "step_dtype", "expected"),
    [
        ("int8", "int32", "int32"),
        ("int32", "int8", "int32"),
        ("uint8", "int8", "int16"),
        ("int32", "uint32", "uint32"),
        ("bool", "int32", "int32"),
        ("int32", "float16", "float32"),
        ("float32", "int32", "float32"),
        ("float16", "float32", "float32"),
    ],
)
def test_promoted_dtype_holds_the_values_of_step(reset_dtype, step_dtype, expected):
    assert promote_dtype(np.dtype(reset_dtype), np.dtype(step_dtype)) == expected


@pytest.mark.parametrize("make_env", ENV_FACTORIES[:3])
def test_state_that_changes_shape_is_rejected_with_the_field(make_env):
    task = Task(lambda key: {"stock": 0.0}, lambda state, key: ({"stock": jnp.ones(2)}, 0.0))
    with pytest.raises(UsageError, match=r"\['stock'\] is float32\[\] after reset and float32\[2"):
        collect_rewards(make_env, task)


def sample_poisson_from_state(state, key):
    state, sample_key = jax.random.split(state)
    return state, jax.random.poisson(sample_key, 20.0)


def sample_uniform_from_state(state, key):
    return jax.random.split(state)[0], jax.random.uniform(state)


KEY_TASKS = {
    "key in state": Task(lambda key: key, sample_uniform_from_state),
    "poisson from state": Task(lambda key: key, sample_poisson_from_state),
    "constant typed key": Task(
        lambda key: jax.random.key(0), lambda state, key: (key, jax.random.uniform(state))
    ),
    "raw key": Task(
        lambda key: jax.random.PRNGKey(0), lambda state, key: (key, jax.random.uniform(state))
    ),
}


@pytest.mark.parametrize("make_env", ENV_FACTORIES[:3])
@pytest.mark.parametrize("task_name", ["key in state", "constant typed key", "raw key"])
@pytest.mark.slow
def test_every_key_type_gives_distinct_samples(make_env, task_name):
    rewards = collect_rewards(make_env, KEY_TASKS[task_name])[:, 1:]
    assert len(np.unique(rewards)) == rewards.size


@pytest.mark.parametrize("make_env", [make_jaxmarl_env, make_pgx_env])
def test_threefry_only_sampler_follows_its_distribution(make_env):
    rewards = collect_rewards(make_env, KEY_TASKS["poisson from state"])
    # The mean of 8 samples from Poisson(20) has a standard deviation of 1.6.
    assert abs(rewards.mean() - 20) < 5 and (rewards[0] != rewards[1]).any()


@pytest.mark.slow
def test_gymnax_state_with_a_key_and_a_promoted_field_resumes_exactly():
    def step(state, key):
        state_key, demand = sample_poisson_from_state(state["key"], key)
        return {"key": state_key, "stock": state["stock"] + demand / 8}, state["stock"]

    def make_env():
        return make_gymnax_env(Task(lambda key: {"key": key, "stock": 0}, step))

    uninterrupted_run = plywise.train("ppo", make_env, steps=16, **PPO | RUN)
    stopped_run = plywise.train("ppo", make_env, steps=16, callbacks=lambda *_: True, **PPO | RUN)
    assert stopped_run.summary["steps"] == 8
    assert_same_run(plywise.resume(stopped_run, env=make_env), uninterrupted_run)


def test_planner_simulator_restores_a_state_with_a_key():
    with EnvFactory(lambda: make_gymnax_env(KEY_TASKS["key in state"]), {}) as envs:
        simulator = JaxSimulator(envs.first_env, 1)
        state, _ = simulator.start_episode(0)
        (next_state, first_time_step), (_, repeated_time_step) = (
            simulator.simulate_steps([state], [0])[0] for _ in range(2)
        )
        ((_, second_time_step),) = simulator.simulate_steps([next_state], [0])
    assert first_time_step.rewards == repeated_time_step.rewards != second_time_step.rewards


@pytest.mark.parametrize("name", ["storm", "storm_2p", "storm_np"])
@pytest.mark.filterwarnings("ignore:scatter inputs")
@pytest.mark.slow
def test_storm_environments_are_split_by_agent(name):
    pytest.importorskip("jaxmarl")
    with jax.numpy_rank_promotion("allow"), EnvFactory(f"jaxmarl/{name}", {}) as envs:
        _, time_step = jax.eval_shape(
            envs.first_env.reset, (), jax.random.key(0, impl="philox4x32")
        )
    # Each agent has a grid of 5 x 5 cells, an inventory in some variants, and a status.
    width = {"storm": 25 * 16 + 5, "storm_2p": 25 * 10 + 6, "storm_np": 25 * 14}[name] + 1
    assert (time_step.observation.shape, time_step.shares.shape) == ((2 * width,), (2,))


def test_storm_2p_receives_the_agents_actions():
    pytest.importorskip("jaxmarl")
    key, kwargs = jax.random.key(0, impl="philox4x32"), {"num_inner_steps": 2}
    with jax.numpy_rank_promotion("allow"), EnvFactory("jaxmarl/storm_2p", kwargs) as envs:
        first_state, _ = jax.jit(envs.first_env.reset)((), key)
        step = jax.jit(envs.first_env.step)
        # Action 1 turns right, and 3 stays. The agents' names, 0 and 1, would turn both.
        state, time_step = step((), first_state, jnp.float32([1, 3]), key)
        _, last_time_step = step((), state, jnp.float32([3, 3]), key)
    assert state.inner.red_pos[2] == (first_state.inner.red_pos[2] - 1) % 4
    assert state.inner.blue_pos[2] == first_state.inner.blue_pos[2]
    assert not time_step.truncated and last_time_step.truncated
