"""The adapter for Jumanji environments."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import jumanji
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree
from jumanji import wrappers

from plywise.core.errors import UsageError
from plywise.core.options import validate_option
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters import jumanji_specs
from plywise.envs.adapters.jax_common import decode_action, make_time_step, override_attributes
from plywise.envs.adapters.jax_dynamics import JaxDynamics

UNSUPPORTED_WRAPPERS = (
    wrappers.AutoResetWrapper,
    wrappers.VmapWrapper,
    wrappers.VmapAutoResetWrapper,
)


def _reject_unsupported_wrappers(env: jumanji.Environment) -> None:
    while isinstance(env, wrappers.Wrapper):
        if isinstance(env, UNSUPPORTED_WRAPPERS):
            raise UsageError(
                f"plywise vectorises and resets the environment itself; remove {type(env).__name__}"
            )
        env = env._env


class JumanjiEnvironment:
    """Presents Jumanji's cooperating agents, if there are several, as one with a summed reward."""

    parameters = ()

    def __init__(self, env: jumanji.Environment, info_keys: Sequence[str]):
        _reject_unsupported_wrappers(env)
        self.inner, self._info_keys, name = env, info_keys, type(env.unwrapped).__name__
        self.time_limit = validate_option(
            f"{name}.time_limit", getattr(env.unwrapped, "time_limit", None), int | None, low=1
        )
        action_space, self._joint_action_shape = jumanji_specs.to_action_space(
            name, env.action_spec, jumanji_specs.get_mask_shape(env.observation_spec)
        )
        self.spec = Spec(
            observation_space=jumanji_specs.to_space(env.observation_spec),
            action_space=action_space,
        )
        dynamics = JaxDynamics(name, self.spec, (), self._reset, self._step)
        self.reset, self.step = dynamics.reset, dynamics.step

    def _reset(self, parameters: tuple[()], key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, output = self.inner.reset(key)
        return state, self._make_time_step(output.observation, 0.0, False, False, {})

    def _step(
        self, parameters: tuple[()], state: PyTree, action: Array, key: PRNGKeyArray
    ) -> tuple[PyTree, TimeStep]:
        raw_action = decode_action(self.spec.actions, action)
        if self._joint_action_shape:
            raw_action = jnp.stack(jnp.unravel_index(raw_action, self._joint_action_shape))
        raw_action = raw_action.astype(self.inner.action_spec.dtype)
        # Evaluated first, because `step` may modify the containers of its argument.
        terminated = self._is_terminal(state, raw_action) if self.time_limit else None
        next_state, output = self.inner.step(state, raw_action)
        terminated = _is_termination(output) if terminated is None else terminated
        return next_state, self._make_time_step(
            output.observation,
            jnp.sum(output.reward),
            terminated,
            output.last(),
            output.extras or {},
        )

    def _is_terminal(self, state: PyTree, raw_action: Array) -> Bool[Array, ""]:
        """Returns whether the step would terminate the episode under a later time limit.

        Most Jumanji environments report their time limit as a termination. XLA merges the
        operations that this step shares with the real one.
        """
        with override_attributes(self.inner.unwrapped, time_limit=self.time_limit + 1):
            _, output = self.inner.step(jax.tree.map(lambda leaf: leaf, state), raw_action)
        return _is_termination(output)

    def _make_time_step(self, *step_result: PyTree) -> TimeStep:
        """Calls `make_time_step`, and allows every value of a component that has no legal one.

        Jumanji ignores such a component, or ends the episode at the next step.
        """
        time_step = make_time_step(self.spec, self._info_keys, *step_result)
        if len(set(sizes := self.spec.actions.sizes)) != 1:
            return time_step
        mask = time_step.action_mask.reshape(len(sizes), -1)
        return time_step._replace(action_mask=(mask | ~mask.any(1, keepdims=True)).ravel())


def _is_termination(output: jumanji.types.TimeStep) -> Bool[Array, ""]:
    """Returns whether `output` is a last step from which no agent's value is bootstrapped."""
    return output.last() & jnp.all(output.discount == 0)
