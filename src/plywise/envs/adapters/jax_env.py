"""Custom environments written in JAX, which are compiled into the training step."""

import abc
import copy
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.errors import UsageError
from plywise.core.options import validate_option
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.jax_common import apply_time_limit, decode_action, make_time_step
from plywise.envs.adapters.jax_dynamics import (
    JaxDynamics,
    convert_to_raw_key,
    convert_to_threefry_key,
)


class JaxEnv(abc.ABC):
    """One environment instance as two pure functions. A state is any pytree of arrays."""

    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int | None = None
    """The number of steps after which an episode is truncated."""

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """Returns an initial state and its observation."""

    @abc.abstractmethod
    def step(self, state: PyTree, action: PyTree, key: PRNGKeyArray) -> tuple:
        """Returns (next state, observation, reward, terminated), and optionally an info dict."""

    def randomise_attributes(self, key: PRNGKeyArray) -> Mapping[str, PyTree]:
        """Returns one episode's values of some numeric attributes, by name (domain randomisation).

        It is called before each reset. `reset` and `step` then read these values from `self`.
        """
        return {}


type Attributes = dict[str, PyTree]


class JaxEnvAdapter:
    """Adds truncation to a `JaxEnv`. Its state is (environment state, step count)."""

    def __init__(self, env: JaxEnv, info_keys: Sequence[str]):
        self._env, self._info_keys, self._name = env, info_keys, type(env).__name__
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), spaces.Space):
                raise UsageError(f"{self._name}.{name} must be a Gymnasium space")
        self.time_limit = validate_option(
            f"{self._name}.time_limit", env.time_limit, int | None, low=1
        )
        self.spec = Spec(observation_space=env.observation_space, action_space=env.action_space)
        key_converters = convert_to_threefry_key, convert_to_raw_key
        self.parameters = self._get_default_attributes()
        """The default values of the attributes that the environment randomises."""
        self._dynamics = JaxDynamics(
            self._name,
            self.spec,
            self.parameters,
            self._reset,
            self._step,
            key_converters,
            sample_parameters=self._sample_attributes if self.parameters else None,
            fixed_parameters=["time_limit"],
        )

    def _get_default_attributes(self) -> Attributes:
        samples = jax.eval_shape(self._env.randomise_attributes, jax.eval_shape(jax.random.key, 0))
        if not isinstance(samples, Mapping):
            raise UsageError(
                f"{self._name}.randomise_attributes must return a dict from attribute names to "
                f"values, got {type(samples).__name__}"
            )
        defaults = {name: getattr(self._env, name, None) for name in samples}
        for name, value in defaults.items():
            leaves = jax.tree.leaves(value)
            if not (leaves and all(isinstance(leaf, ArrayLike) for leaf in leaves)):
                raise UsageError(
                    f"{self._name}.randomise_attributes returns {name!r}, so the attribute of "
                    f"that name must be a number, an array or a pytree of those; got {value!r}"
                )
        return jax.device_put(defaults)

    def _sample_attributes(self, key: PRNGKeyArray, defaults: Attributes) -> Attributes:
        return dict(self._env.randomise_attributes(key))

    def _apply_attributes(self, attributes: Attributes) -> JaxEnv:
        """Returns the environment, or a shallow copy of it with `attributes` replaced."""
        env = copy.copy(self._env) if attributes else self._env
        for name, value in attributes.items():
            # Unlike `setattr`, this also works on a frozen dataclass.
            object.__setattr__(env, name, value)
        return env

    def reset(self, parameters: Attributes, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, time_step = self._dynamics.reset(parameters, key)
        return (state, jnp.int32(0)), time_step

    def step(
        self, parameters: Attributes, state: PyTree, action: Array, key: PRNGKeyArray
    ) -> tuple[PyTree, TimeStep]:
        next_state, time_step = self._dynamics.step(parameters, state[0], action, key)
        step_count = state[1] + 1
        return (next_state, step_count), apply_time_limit(time_step, step_count, self.time_limit)

    def _reset(self, parameters: Attributes, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        result = self._apply_attributes(parameters).reset(key)
        if not (type(result) is tuple and len(result) == 2):
            raise UsageError(f"{self._name}.reset must return (state, observation)")
        state, observation = result
        return state, make_time_step(self.spec, self._info_keys, observation, 0.0, False, False, {})

    def _step(
        self, parameters: Attributes, state: PyTree, action: Array, key: PRNGKeyArray
    ) -> tuple[PyTree, TimeStep]:
        raw_action = decode_action(self.spec.actions, action)
        result = self._apply_attributes(parameters).step(state, raw_action, key)
        if type(result) is tuple and len(result) == 4:
            result = *result, {}
        if not (type(result) is tuple and len(result) == 5 and isinstance(result[4], dict)):
            raise UsageError(
                f"{self._name}.step must return (state, observation, reward, terminated), and "
                "optionally an info dict; truncation is set by time_limit"
            )
        next_state, observation, reward, terminated, info = result
        if jnp.issubdtype(jnp.result_type(terminated), jnp.floating):
            raise UsageError(
                f"{self._name}.step must return terminated as a bool, after the reward"
            )
        step_result = observation, reward, terminated, False, info
        return next_state, make_time_step(self.spec, self._info_keys, *step_result)
