"""The pure training step, as one program and in stages."""

import contextlib
import functools

import jax
import numpy as np
import pytest

from plywise.collectors.base import StepCounters
from plywise.config.run_config import RunConfig
from plywise.replay.stateful_buffer import StatefulReplayBuffer
from plywise.training.builder import TrainingComponents
from plywise.training.staged_train_step import make_staged_train_step
from plywise.training.train_step import train_step

OPTIONS = {"hidden_sizes": (4,), "batch_size": 4, "replay_size": 37, "warmup_steps": 4}
OPTIONS |= {"num_envs": 1, "rollout_steps": 7, "eval_episodes": 0}


def build_components(stack):
    config = RunConfig.from_options("ddpg", "Pendulum-v1", OPTIONS, use_preset=False)
    return TrainingComponents(config, "Pendulum-v1", stack)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.fixture(scope="module")
def components():
    with contextlib.ExitStack() as stack:
        yield build_components(stack)


@pytest.fixture(scope="module")
def trajectory(components):
    components.collector.start_collection(0)
    policy = components.init_train_state(0).agent.policy
    return components.collector.collect_trajectory(policy, StepCounters(0, 0, 0))


@pytest.fixture(scope="module")
def run_step(components, trajectory):
    step = jax.jit(functools.partial(train_step, components.learner))
    return lambda state, first_update, update_count: step(
        state, trajectory, np.uint32(first_update), np.int32(update_count)
    )


class CountingReplay(StatefulReplayBuffer):
    request_count = 0

    def sample(self, key):
        self.request_count += 1
        return super().sample(key)


@pytest.mark.slow
def test_result_depends_only_on_the_arguments(components, run_step):
    state = components.init_train_state(0)
    expected = run_step(state, 5, 3)
    run_step(components.init_train_state(1), 0, 2)
    assert_trees_equal(run_step(state, 5, 3), expected)
    assert not np.array_equal(run_step(state, 6, 3)[1], expected[1])


def test_zero_updates_only_add_the_trajectory(components, run_step):
    state, metric_sums = run_step(components.init_train_state(0), 0, 0)
    assert components.learner.replay_buffer.count_rows(state.replay) == 7
    assert metric_sums.tolist() == [0] * components.learner.metric_layout.width


def test_update_loop_does_not_carry_unmodified_replay_arrays(components, trajectory):
    step = functools.partial(train_step, components.learner)
    jaxpr = jax.make_jaxpr(step)(components.state_shapes, trajectory, np.uint32(0), np.int32(1))
    (loop,) = (equation for equation in jaxpr.eqns if equation.primitive.name == "while")
    assert any(x.aval.shape[:1] == (37,) for x in loop.invars)
    assert not any(x.aval.shape[:1] == (37,) for x in loop.outvars)


@pytest.mark.slow
def test_staged_step_equals_fused_step_with_one_request_per_chunk(components, trajectory, run_step):
    expected_state, expected_sums = run_step(components.init_train_state(0), 5, 3)
    replay = CountingReplay(components.learner.replay_buffer, batch_count=2)
    staged_step = make_staged_train_step(
        components.learner, replay, components._traced_learner, components.collector.trajectory_spec
    )
    state = components.init_train_state(0)
    state, metric_sums = staged_step(state, trajectory, np.uint32(5), np.int32(3))
    assert replay.request_count == 2
    assert_trees_equal(state.replay, expected_state.replay)
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(assert_close, (state.agent, metric_sums), (expected_state.agent, expected_sums))


def test_start_up_traces_learn_once(components, monkeypatch):
    agent_class, calls = type(components.learner.agent), []
    learn = agent_class.learn
    monkeypatch.setattr(agent_class, "learn", lambda *args: calls.append(1) or learn(*args))
    with contextlib.ExitStack() as stack:
        new_components = build_components(stack)
        step = jax.jit(functools.partial(train_step, new_components.learner))
        step.trace(
            new_components.state_shapes,
            new_components.collector.trajectory_spec,
            np.uint32(0),
            np.int32(0),
        )
    assert len(calls) == 1


def test_new_host_collector_restores_a_prefetched_action(components, trajectory):
    expected = components.collector.get_state_dict()
    assert "collector/prefetched/packed" in expected
    with contextlib.ExitStack() as stack:
        collector = build_components(stack).collector
        assert collector.load_state_dict(0, expected) is None
        assert_trees_equal(collector.get_state_dict(), expected)
