"""The adapter for pgx games."""

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.jax_dynamics import JaxDynamics


class PgxEnvironment:
    parameters = ()
    time_limit: int | None = None

    def __init__(self, game: pgx.Env):
        self.game = game
        state = jax.eval_shape(game.init, jax.eval_shape(jax.random.key, 0))
        self.spec = Spec(
            observation_space=spaces.Box(0, 1, state.observation.shape, np.float32),
            action_space=spaces.Discrete(state.legal_action_mask.shape[0]),
            players=game.num_players,
        )
        self._dynamics = JaxDynamics(type(game).__name__, self.spec, (), self._reset, self._step)
        self._dynamics.trace_functions()
        self.reset, self.step = self._dynamics.reset, self._dynamics.step

    def make_output(self, state: pgx.State) -> tuple[pgx.State, TimeStep]:
        """Returns the encoded state and the time step of a pgx `state`."""
        state, time_step = _attach_time_step(state)
        return self._dynamics.encode_state(state), time_step

    def _reset(self, parameters: tuple[()], key: PRNGKeyArray) -> tuple[pgx.State, TimeStep]:
        return _attach_time_step(self.game.init(key))

    def _step(
        self, parameters: tuple[()], state: pgx.State, action: Array, key: PRNGKeyArray
    ) -> tuple[pgx.State, TimeStep]:
        return _attach_time_step(self.game.step(state, action, key))


def _attach_time_step(state: pgx.State) -> tuple[pgx.State, TimeStep]:
    return state, TimeStep(
        observation=state.observation.astype(jnp.float32).reshape(-1),
        action_mask=state.legal_action_mask,
        player=state.current_player.astype(jnp.int32),
        rewards=state.rewards.astype(jnp.float32),
        terminated=state.terminated,
        truncated=state.truncated & ~state.terminated,
    )
