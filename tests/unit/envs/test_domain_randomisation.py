"""Parameters that are sampled for each episode of a JAX environment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import plywise
from plywise.core.errors import UsageError
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.envs.factory import EnvFactory


class RandomGain(plywise.JaxEnv):
    """Observes `offset`, and rewards each step with `gain`."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    time_limit, gain, offset = 3, 1, 0.0

    def randomise_attributes(self, key):
        gain, offset = jax.random.uniform(key, (2,), minval=2, maxval=3)
        return {"gain": gain, "offset": offset}

    def reset(self, key):
        position = jnp.full(1, self.offset)
        return position, position

    def step(self, position, action, key):
        return position, position, self.gain, False


def make_cart_pole(sample_parameters):
    return *pytest.importorskip("gymnax").make("CartPole-v1"), sample_parameters


def trace_reset(make_env):
    with EnvFactory(make_env, {}) as env_factory:
        env = env_factory.first_env
        return jax.eval_shape(env.reset, env.parameters, wrap_key(DUMMY_KEY))[0]


def test_attributes_are_sampled_per_episode_from_its_seed(caplog):
    with EnvFactory(RandomGain, {}) as env_factory:
        vector_env = env_factory.make_vector_env(3)
        offsets = vector_env.reset([1, 2, 1]).observation[:, 0]
        gains, next_gains = (vector_env.step(np.zeros(3, np.int32)).rewards[:, 0] for _ in range(2))
    for values in offsets, gains:
        assert values[0] == values[2] != values[1] and values.min() >= 2
    assert gains.tolist() == next_gains.tolist() and RandomGain.gain == 1
    assert not caplog.text


def test_gymnax_step_uses_the_sampled_parameter_and_stores_no_other():
    def sample_parameters(key, parameters):
        return parameters.replace(tau=jax.random.uniform(key, minval=0.5))

    with EnvFactory(lambda: make_cart_pole(sample_parameters), {}) as env_factory:
        vector_env = env_factory.make_vector_env(2)
        position, velocity = vector_env.reset([1, 2]).observation[:, :2].T
        next_position = vector_env.step(np.zeros(2, np.int32)).observation[:, 0]
        ((name, time_deltas),) = vector_env.get_states().parameters.items()
    assert name == "tau" and time_deltas[0] != time_deltas[1]
    np.testing.assert_allclose(next_position, position + time_deltas * velocity, 1e-5)


def test_parameter_that_is_never_read_causes_a_warning(caplog):
    def sample_parameters(key, parameters):
        masscart, gravity = jax.random.uniform(key, (2,))
        return parameters.replace(masscart=masscart, gravity=gravity)

    trace_reset(lambda: make_cart_pole(sample_parameters))
    assert "CartPole has no effect on masscart, which neither" in caplog.text


@pytest.mark.parametrize(
    ("sample_parameters", "message"),
    [
        (3, "third value that .* returns must be a function .* got 3"),
        (lambda key, parameters: {"tau": 1.0}, "pytree structure of the defaults"),
        (lambda key, x: x.replace(tau=jnp.ones(4)), r"tau has shape \(4,\) instead of \(\)"),
        (lambda key, x: x.replace(max_steps_in_episode=9), "not replace max_steps_in_episode"),
    ],
)
def test_invalid_gymnax_sampler_is_rejected(sample_parameters, message):
    with pytest.raises(UsageError, match=message):
        trace_reset(lambda: make_cart_pole(sample_parameters))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ([1.0], "must return a dict from attribute names to values, got list"),
        ({"mass": 1.0}, "returns 'mass', so the attribute of that name must be a number"),
        ({"time_limit": 5}, "must not replace time_limit"),
    ],
)
def test_invalid_attributes_are_rejected(attributes, message):
    class InvalidEnv(RandomGain):
        def randomise_attributes(self, key):
            return attributes

    with pytest.raises(UsageError, match=message):
        trace_reset(InvalidEnv)
