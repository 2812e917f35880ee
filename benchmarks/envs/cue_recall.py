"""A delayed-recall task as a gymnax environment."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    cue: jax.Array


class Cue(environment.Environment):
    """Shows one of four cues, and rewards the matching action `delay` steps later with 1.

    A random policy scores 0.25.
    """

    CUE_COUNT = 4

    def __init__(self, delay=10):
        super().__init__()
        self.delay = delay

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=self.delay + 1)

    def get_obs(self, state, params=None, key=None):
        cue_one_hot = jax.nn.one_hot(state.cue, self.CUE_COUNT) * (state.time == 0)
        return jnp.append(cue_one_hot, state.time == self.delay)

    def reset_env(self, key, params):
        state = State(time=jnp.int32(0), cue=jax.random.randint(key, (), 0, self.CUE_COUNT))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        is_query, next_state = state.time == self.delay, state.replace(time=state.time + 1)
        return (
            self.get_obs(next_state),
            next_state,
            1.0 * (is_query & (action == state.cue)),
            is_query,
            {},
        )

    def action_space(self, params=None):
        return spaces.Discrete(self.CUE_COUNT)

    def observation_space(self, params):
        return spaces.Box(0, 1, (self.CUE_COUNT + 1,))
