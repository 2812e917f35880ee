"""The buffer of complete transitions that the model-based agents use."""

import gymnasium
import jax
import jax.numpy as jnp

from plywise.core.spec import Spec
from plywise.replay.transition_buffer import StepBatch, TransitionBuffer


def test_sampled_transitions_become_one_step_windows():
    space = gymnasium.spaces.Box(-9, 9, (1,))
    buffer = TransitionBuffer(Spec(observation_space=space, action_space=space), capacity=8)
    values, flags, mask = jnp.float32([[1], [2]]), jnp.array([False, True]), jnp.ones((2, 0), bool)
    steps = StepBatch(values, -values, values[:, 0], flags, values + 5, flags, flags, mask, mask)

    @jax.jit
    def sample_windows():
        storage = buffer.add_steps(buffer.init(), steps)
        return buffer.sample(storage, jax.random.key(0), 20).to_windows(jnp.ones(20))

    windows = jax.device_get(sample_windows())
    assert {tuple(pair) for pair in windows.rows.observation[..., 0]} == {(1, 6), (2, 7)}
    assert (windows.steps == 1).all()
    assert (windows.terminal == (windows.rows.reward[:, 0] == 2)).all()
