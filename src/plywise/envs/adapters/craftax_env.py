"""The adapter for Craftax environments."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.domain_randomisation import ParameterSampler
from plywise.envs.adapters.jax_common import decode_action, make_time_step, to_gymnasium_space
from plywise.envs.adapters.jax_dynamics import JaxDynamics


class CraftaxEnv(Protocol):
    """The methods that Craftax's environments share, with and without auto-reset."""

    def reset_env(self, key: PRNGKeyArray, parameters: PyTree) -> tuple[PyTree, PyTree]: ...

    def step_env(
        self, key: PRNGKeyArray, state: PyTree, action: Array, parameters: PyTree
    ) -> tuple[PyTree, PyTree, Array, Array, Mapping[str, Array]]:
        """Returns (observation, state, reward, done, info). `done` includes the time limit."""

    def is_terminal(self, state: PyTree, parameters: PyTree) -> Array: ...

    def observation_space(self, parameters: PyTree) -> object: ...

    def action_space(self, parameters: PyTree) -> object: ...


def _reject_wrapper(env: CraftaxEnv) -> None:
    for name in ("reset", "step"):
        is_delegated = getattr(getattr(env, f"{name}_env"), "__self__", env) is not env
        if is_delegated or sum(name in vars(base) for base in type(env).__mro__) > 1:
            raise UsageError(
                f"{type(env).__name__} wraps or overrides {name}, but plywise calls only "
                f"{name}_env; remove any wrapper, and move the change into {name}_env"
            )


class CraftaxEnvironment:
    def __init__(
        self,
        env: CraftaxEnv,
        parameters: PyTree,
        info_keys: Sequence[str],
        sample_parameters: ParameterSampler | None = None,
    ):
        _reject_wrapper(env)
        self.inner, self._info_keys = env, info_keys
        self.parameters = jax.device_put(parameters)
        self.time_limit: int | None = int(parameters.max_timesteps)
        self.spec = Spec(
            observation_space=to_gymnasium_space(env.observation_space(parameters)),
            action_space=to_gymnasium_space(env.action_space(parameters)),
        )
        dynamics = JaxDynamics(
            type(env).__name__,
            self.spec,
            self.parameters,
            self._reset,
            self._step,
            sample_parameters=sample_parameters,
            fixed_parameters=["max_timesteps"],
        )
        self.reset, self.step = dynamics.reset, dynamics.step

    def _reset(self, parameters: PyTree, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        observation, state = self.inner.reset_env(key, parameters)
        return state, make_time_step(self.spec, self._info_keys, observation, 0.0, False, False, {})

    def _step(
        self, parameters: PyTree, state: PyTree, action: Array, key: PRNGKeyArray
    ) -> tuple[PyTree, TimeStep]:
        raw_action = decode_action(self.spec.actions, action)
        observation, state, reward, done, info = self.inner.step_env(
            key, state, raw_action, parameters
        )
        # A state is terminal if the episode would also end there under a later time limit.
        later_limit = parameters.replace(max_timesteps=parameters.max_timesteps + 1)
        terminated = done & self.inner.is_terminal(state, later_limit)
        step_result = observation, reward, terminated, done, info
        return state, make_time_step(self.spec, self._info_keys, *step_result)
