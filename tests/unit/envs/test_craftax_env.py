"""The Craftax adapter, on a stand-in with Craftax's interface."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from collection_helpers import collect_transitions
from gymnasium import spaces

from plywise.core.errors import UsageError
from plywise.envs.factory import EnvFactory


class Parameters(NamedTuple):
    max_timesteps: int = 3
    terminal_step: int = 99

    def replace(self, **values):
        return self._replace(**values)


class Counter:
    """Observes and rewards its step count. Its `done` includes the time limit."""

    default_params = Parameters()

    def observation_space(self, parameters):
        return spaces.Box(0, 9, (1,))

    def action_space(self, parameters):
        return spaces.Discrete(2)

    def step(self, key, state, action, parameters):
        raise AssertionError("the auto-reset would replace the final observation")

    def reset_env(self, key, parameters):
        return jnp.zeros(1), 0

    def step_env(self, key, state, action, parameters):
        state += 1
        return jnp.float32([state]), state, state, self.is_terminal(state, parameters), {}

    def is_terminal(self, state, parameters):
        return (state >= parameters.max_timesteps) | (state == parameters.terminal_step)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_time_limit_is_a_truncation_unless_the_state_is_also_terminal(is_terminal):
    transitions = collect_transitions(
        (lambda: (Counter(), Parameters(terminal_step=3))) if is_terminal else Counter, 4
    )
    assert np.ravel(transitions.next_observation).tolist() == [1, 2, 3, 1]
    assert np.ravel(transitions.terminated).tolist() == [False, False, is_terminal, False]
    assert np.ravel(transitions.truncated).tolist() == [False, False, not is_terminal, False]


def test_wrapper_and_overridden_step_are_rejected_instead_of_bypassed():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(Counter(), name)

    class Subclass(Counter):
        def step(self, *arguments): ...

    for env_class in Wrapper, Subclass:
        with pytest.raises(UsageError, match=f"{env_class.__name__} wraps or overrides"):
            EnvFactory(env_class, {})
