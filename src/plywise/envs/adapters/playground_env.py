"""The adapter for MuJoCo Playground environments."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray, PyTree
from mujoco import mjx
from mujoco_playground import MjxEnv, State, wrapper

from plywise.core.errors import UsageError
from plywise.core.options import validate_option
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.jax_common import (
    apply_time_limit,
    decode_action,
    make_time_step,
    override_attributes,
)
from plywise.envs.adapters.jax_dynamics import JaxDynamics, convert_to_raw_key
from plywise.envs.adapters.state_pruning import StatePruner

type ModelRandomiser = Callable[[mjx.Model, PRNGKeyArray], tuple[mjx.Model, mjx.Model]]
"""Playground's convention: maps a model and a batch of keys to a model and its `vmap` axes."""

PRIVILEGED_KEY = "privileged_state"
RENDERED_FIELDS = "qpos", "qvel", "mocap_pos", "mocap_quat"
"""The fields of `mjx.Data` that determine an image."""
BATCHED_WRAPPERS = wrapper.BraxAutoResetWrapper, wrapper.BraxDomainRandomizationVmapWrapper
WARP_MESSAGE = (
    "plywise supports only impl='jax', because MuJoCo Warp shares its contact buffers across the "
    "batch, so that instances cannot be reset or stored independently"
)


class PlaygroundState(NamedTuple):
    inner: PyTree
    """The task's `State`, with None for each leaf that no later step reads."""
    steps: Int[Array, ""]
    """The number of actions in this episode, each of which is applied `action_repeat` times."""


def _reject_unsupported_env(env: MjxEnv) -> None:
    layer = env
    while isinstance(layer, wrapper.Wrapper):
        if isinstance(layer, BATCHED_WRAPPERS):
            raise UsageError(
                f"{type(layer).__name__} steps a batch, but plywise vectorises, limits and resets "
                "the environment itself; return it without wrap_for_brax_training"
            )
        layer = layer.env
    if (impl := env.mjx_model.impl.value) != "jax":
        raise UsageError(
            f"{type(layer).__name__} has impl={impl!r}, but {WARP_MESSAGE}; load it with "
            "config_overrides={'impl': 'jax'}"
        )


def _to_space(observation: PyTree) -> spaces.Space:
    """Returns the space of an abstract `observation`, which is an array or a mapping."""
    if isinstance(observation, jax.ShapeDtypeStruct):
        return spaces.Box(-np.inf, np.inf, observation.shape, np.float32)
    return spaces.Dict({key: _to_space(value) for key, value in observation.items()})


def _sample_model(randomise: ModelRandomiser, key: PRNGKeyArray, model: mjx.Model) -> mjx.Model:
    """Returns the model of one episode, as a batch of one from `randomise` without its axis."""
    # Some randomisers construct an environment, which requires concrete arrays.
    with jax.ensure_compile_time_eval():
        models, axes = randomise(model, key[None])
    return jax.tree.map(
        lambda axis, leaf: leaf if axis is None else jnp.squeeze(leaf, axis),
        axes,
        models,
        is_leaf=lambda axis: axis is None,
    )


class PlaygroundEnvironment:
    """Adds the time limit and the action repeat of the configuration, which `MjxEnv` omits."""

    def __init__(
        self, env: MjxEnv, info_keys: Sequence[str], randomise: ModelRandomiser | None = None
    ):
        _reject_unsupported_env(env)
        self.inner, self._info_keys = env, info_keys
        config = getattr(env, "_config", {})
        self.action_repeat = validate_option(
            "action_repeat", config.get("action_repeat", 1), int, low=1
        )
        episode_length = validate_option(
            "episode_length", config.get("episode_length"), int | None, low=1
        )
        self.time_limit = episode_length and -(-episode_length // self.action_repeat)
        # A model that is not randomised stays a constant, which XLA can fold.
        self.parameters: mjx.Model | None = env.mjx_model if randomise else None
        # Tracing MJX takes seconds, so the trace that gives the observation's shape is reused.
        self._reset_inner = jax.jit(
            lambda model, key: self._call_with_model(model, env.reset, key), inline=True
        )
        key = jax.eval_shape(jax.random.PRNGKey, 0)
        observation = jax.eval_shape(self._reset_inner, self.parameters, key).obs
        has_privileged_key = isinstance(observation, Mapping) and PRIVILEGED_KEY in observation
        self.spec = Spec(
            observation_space=_to_space(observation),
            privileged_keys=(PRIVILEGED_KEY,) if has_privileged_key else (),
            action_space=spaces.Box(-1, 1, (env.action_size,), np.float32),
        )
        self._dynamics = JaxDynamics(
            type(env.unwrapped).__name__,
            self.spec,
            self.parameters,
            self._reset,
            self._step,
            (convert_to_raw_key,),
            sample_parameters=randomise and functools.partial(_sample_model, randomise),
        )

    @functools.cached_property
    def _pruner(self) -> StatePruner:
        key = jax.eval_shape(wrap_key, DUMMY_KEY)
        return StatePruner(
            lambda state, model, *arguments: self._dynamics.step(model, state, *arguments),
            jax.eval_shape(self._dynamics.reset, self.parameters, key)[0],
            self.parameters,
            jax.ShapeDtypeStruct((self.spec.actions.dimensions,), np.float32),
            key,
            is_kept=lambda path: jax.tree_util.keystr(path[-1:], simple=True) in RENDERED_FIELDS,
        )

    def reset(self, model: mjx.Model | None, key: PRNGKeyArray) -> tuple[PlaygroundState, TimeStep]:
        state, time_step = self._dynamics.reset(model, key)
        return PlaygroundState(self._pruner.prune_state(state), jnp.int32(0)), time_step

    def step(
        self, model: mjx.Model | None, state: PlaygroundState, action: Array, key: PRNGKeyArray
    ) -> tuple[PlaygroundState, TimeStep]:
        def step_once(inner: PyTree) -> tuple[PyTree, TimeStep]:
            inner = self._pruner.restore_state(inner)
            inner, time_step = self._dynamics.step(model, inner, action, key)
            return self._pruner.prune_state(inner), time_step

        next_state, time_step = _repeat_step(step_once, state.inner, self.action_repeat)
        step_count = state.steps + 1
        time_step = apply_time_limit(time_step, step_count, self.time_limit)
        return PlaygroundState(next_state, step_count), time_step

    def _call_with_model(
        self, model: mjx.Model | None, method: Callable[..., State], *arguments: PyTree
    ) -> State:
        """Calls `method` of the environment, with `model` if given, in full float32 precision.

        A GPU otherwise rounds matrix products to TF32, which makes the physics unstable.
        """
        attributes = {} if model is None else {"_mjx_model": model}
        with (
            override_attributes(self.inner.unwrapped, **attributes),
            jax.default_matmul_precision("highest"),
            warnings.catch_warnings(),
        ):
            # MJX uses a deprecated behaviour of NumPy, which its users cannot avoid.
            warnings.filterwarnings("ignore", category=FutureWarning, module=r"mujoco\.mjx\.")
            return method(*arguments)

    def _reset(self, model: mjx.Model | None, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        state = self._reset_inner(model, key)
        return state, make_time_step(self.spec, self._info_keys, state.obs, 0.0, False, False, {})

    def _step(
        self, model: mjx.Model | None, state: State, action: Array, key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        raw_action = decode_action(self.spec.actions, action)
        state = self._call_with_model(model, self.inner.step, state, raw_action)
        step_result = state.obs, state.reward, state.done, False, state.info | state.metrics
        return state, make_time_step(self.spec, self._info_keys, *step_result)


def _repeat_step(
    step: Callable[[PyTree], tuple[PyTree, TimeStep]], state: PyTree, repeat_count: int
) -> tuple[PyTree, TimeStep]:
    """Applies `step` `repeat_count` times or until termination, and sums the rewards."""
    if repeat_count == 1:
        return step(state)

    def step_unless_terminated(_: int, output: tuple[PyTree, TimeStep]) -> tuple[PyTree, TimeStep]:
        state, time_step = output
        next_state, next_time_step = step(state)
        next_time_step = next_time_step._replace(rewards=time_step.rewards + next_time_step.rewards)
        select_leaf = functools.partial(jnp.where, time_step.terminated)
        return jax.tree.map(select_leaf, output, (next_state, next_time_step))

    zero_time_step = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state)[1])
    return jax.lax.fori_loop(0, repeat_count, step_unless_terminated, (state, zero_time_step))
