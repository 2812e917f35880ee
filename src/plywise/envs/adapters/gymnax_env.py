"""The adapter for gymnax environments."""

import dataclasses
from collections.abc import Sequence

import gymnax
import jax
from gymnax.environments.environment import Environment, EnvParams, EnvState
from jaxtyping import Array, PRNGKeyArray

from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.domain_randomisation import ParameterSampler
from plywise.envs.adapters.jax_common import decode_action, make_time_step, to_gymnasium_space
from plywise.envs.adapters.jax_dynamics import JaxDynamics


def make_gymnax(name: str, **kwargs: object) -> tuple[Environment, EnvParams]:
    """Returns the environment `name` and its parameters.

    Each of `kwargs` sets the parameter of that name if there is one, and otherwise goes to the
    constructor.
    """
    parameter_names = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
    env, parameters = gymnax.make(
        name, **{key: value for key, value in kwargs.items() if key not in parameter_names}
    )
    return env, parameters.replace(
        **{key: value for key, value in kwargs.items() if key in parameter_names}
    )


class GymnaxEnvironment:
    def __init__(
        self,
        env: Environment,
        parameters: EnvParams,
        info_keys: Sequence[str],
        sample_parameters: ParameterSampler | None = None,
    ):
        for name in ("reset", "step"):
            # In gymnax's built-in environments these methods only add the auto-reset.
            if not getattr(env, name).__module__.startswith("gymnax.environments."):
                raise UsageError(
                    f"{type(env).__name__} overrides {name}, but plywise calls only {name}_env; "
                    f"remove any gymnax wrapper, and move the change into {name}_env"
                )
        self.inner, self._info_keys = env, info_keys
        self.parameters = jax.device_put(parameters)
        self.time_limit: int | None = int(parameters.max_steps_in_episode)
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
            fixed_parameters=["max_steps_in_episode"],
        )
        self.reset, self.step = dynamics.reset, dynamics.step

    def _reset(self, parameters: EnvParams, key: PRNGKeyArray) -> tuple[EnvState, TimeStep]:
        observation, state = self.inner.reset_env(key, parameters)
        time_step = make_time_step(self.spec, self._info_keys, observation, 0.0, False, False, {})
        return state, time_step

    def _step(
        self, parameters: EnvParams, state: EnvState, action: Array, key: PRNGKeyArray
    ) -> tuple[EnvState, TimeStep]:
        raw_action = decode_action(self.spec.actions, action)
        # `step` would auto-reset. `step_env` leaves the reset and the time limit to the caller.
        observation, next_state, reward, terminated, info = self.inner.step_env(
            key, state, raw_action, parameters
        )
        truncated = self.inner.is_truncated(next_state, parameters)
        step_result = observation, reward, terminated, truncated, info
        return next_state, make_time_step(self.spec, self._info_keys, *step_result)
