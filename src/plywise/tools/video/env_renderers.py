"""Renderers that produce frames from each kind of environment."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium
import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray
from PIL import Image

from plywise.core.optional_types import is_instance_of
from plywise.envs.adapters.atari_env import AtariEnvironment
from plywise.envs.adapters.domain_randomisation import RandomisedState, split_episode_state
from plywise.envs.adapters.gymnasium_vector_env import GymnasiumVectorEnvironment
from plywise.envs.adapters.jax_common import override_attributes
from plywise.envs.host_vector_env import HostVectorEnv
from plywise.envs.instance_subset import InstanceSubset
from plywise.envs.registry import needs_user_code, resolve_env
from plywise.envs.simulators.simulator_env import SimulatorEnv
from plywise.evaluation.evaluator import Evaluator
from plywise.tools.interactive.notation import EnvSnapshot
from plywise.tools.video import observation_renderers

if TYPE_CHECKING:
    import jumanji
    from matplotlib.figure import Figure
    from mujoco_playground import MjxEnv

    from plywise.envs.adapters.gymnax_env import GymnaxEnvironment

DEFAULT_FPS = 10.0
RENDER_MODES = ("rgb_array", "ansi")
FULL_SCREEN_KWARGS = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
CLASSIC_CONTROL_ENVS = {
    "CartPole": ("CartPole-v1", ("x", "x_dot", "theta", "theta_dot")),
    "Pendulum": ("Pendulum-v1", ("theta", "theta_dot")),
    "MountainCar": ("MountainCar-v0", ("position", "velocity")),
    "ContinuousMountainCar": ("MountainCarContinuous-v0", ("position", "velocity")),
    "Acrobot": ("Acrobot-v1", ("joint_angle1", "joint_angle2", "velocity_1", "velocity_2")),
}
"""By gymnax class name: the equivalent Gymnasium environment, and the state fields it renders."""

type Frame = NDArray | Image.Image | str | None


@contextlib.contextmanager
def use_headless_drivers() -> Iterator[None]:
    """Configures pygame and MuJoCo to need no display or audio device.

    Environment variables that are already set are not changed.
    """
    defaults = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    defaults["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        defaults["MUJOCO_GL"] = "egl"
    added_names = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added_names})
    try:
        yield
    finally:
        for name in added_names:
            os.environ.pop(name, None)


class Renderer:
    """The base class, and the fallback for an environment that cannot render."""

    fps = DEFAULT_FPS

    def sync_state(self, seed: int, action: NDArray | None) -> None:
        """Called after each reset with `action=None`, and after each step."""

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        """Returns a pixel array, an image, text, or None if nothing can be rendered."""
        return None


def _render_env_in_mode(env: Any, unwrapped_env: Any, mode: str) -> Frame:
    if (previous_mode := getattr(unwrapped_env, "render_mode", None)) == mode:
        return env.render()
    # Set `render_mode` temporarily: not every factory accepts it, and a clone of the environment
    # must not render.
    unwrapped_env.render_mode = mode
    try:
        return unwrapped_env.render()
    finally:
        unwrapped_env.render_mode = previous_mode


class NativeRenderer(Renderer):
    """Calls the `render` method of a Gymnasium or PettingZoo environment."""

    def __init__(self, adapter: Any, mode: str, *, is_used_by_search: bool):
        self._adapter, self._mode, unwrapped_env = adapter, mode, adapter.env.unwrapped
        self.fps = unwrapped_env.metadata.get("render_fps") or DEFAULT_FPS
        # Rendering stores a display surface in the environment, which the search would then clone,
        # so a proxy object renders instead.
        is_deep_copied = is_used_by_search and not hasattr(unwrapped_env, "clone_state")
        self._proxy_env = object.__new__(type(unwrapped_env)) if is_deep_copied else None

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        env = self._adapter.env
        if self._proxy_env is None:
            return _render_env_in_mode(env, env.unwrapped, self._mode)
        is_game = self._adapter.spec.players > 1
        attributes = (
            snapshot.simulator_states[0].clone_value().value[-1] if is_game else vars(env.unwrapped)
        )
        vars(self._proxy_env).update(attributes)
        return _render_env_in_mode(self._proxy_env, self._proxy_env, self._mode)


class AtariRenderer(Renderer):
    """Steps a second, full-colour emulator, as the policy's frames are small and greyscale."""

    def __init__(self, render_env: AtariEnvironment, frameskip: int):
        self._render_env, self.fps = render_env, 60 / frameskip

    def sync_state(self, seed: int, action: NDArray | None) -> None:
        if action is None:
            self._render_env.reset([seed])
        else:
            self._render_env.step(action[None])

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        return self._render_env.get_raw_observation()[-1]


class VectorEnvRenderer(Renderer):
    """Selects the recorded instance from the frames of a Gymnasium vector environment."""

    def __init__(self, subset: InstanceSubset, raw_env: gymnasium.vector.VectorEnv):
        self._subset, self._raw_env = subset, raw_env
        self.fps = raw_env.metadata.get("render_fps") or DEFAULT_FPS

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        frames: Any = self._raw_env.render()
        return frames[self._subset.indices[0]]


def _get_first_state(states: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], jax.device_get(states))


class ClassicControlRenderer(Renderer):
    """Renders a gymnax state by copying it into the equivalent Gymnasium environment."""

    def __init__(self, render_env: Any, state_fields: tuple[str, ...]):
        self._render_env, self._state_fields, self.fps = (
            render_env,
            state_fields,
            render_env.metadata["render_fps"],
        )

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        state = _get_first_state(snapshot.simulator_states)
        state = state.inner if isinstance(state, RandomisedState) else state
        self._render_env.state = np.array(
            [getattr(state, name) for name in self._state_fields], float
        )
        return self._render_env.render()


def _rasterise_and_close(figure: Figure) -> NDArray:
    from matplotlib import pyplot

    figure.canvas.draw()
    pixels = np.array(figure.canvas.buffer_rgba())  # type: ignore[attr-defined]
    pyplot.close(figure)
    return pixels


class MatplotlibRenderer(Renderer):
    """Calls gymnax's `render`, which returns a Matplotlib figure."""

    def __init__(self, adapter: GymnaxEnvironment):
        self._adapter = adapter

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        parameters, state = split_episode_state(
            self._adapter.parameters, _get_first_state(snapshot.simulator_states)
        )
        figure, _ = self._adapter.inner.render(state, parameters)
        return _rasterise_and_close(figure)


class JumanjiRenderer(Renderer):
    """Calls Jumanji's `render`, and intercepts the figure that its viewer would display."""

    def __init__(self, env: jumanji.Environment):
        self._env = env

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        viewer = getattr(self._env, "_viewer", None) or getattr(self._env, "_env_viewer", None)
        state = jax.device_put(_get_first_state(snapshot.simulator_states))
        if not is_instance_of(viewer, "jumanji.viewer", "MatplotlibViewer"):
            return self._env.render(state)
        figures: list[Figure] = []
        get_hidden_figure = functools.partial(viewer._get_fig_ax, show=False)  # type: ignore[union-attr]
        with override_attributes(viewer, _display=figures.append, _get_fig_ax=get_hidden_figure):
            self._env.render(state)
        return _rasterise_and_close(figures[0])


class PlaygroundRenderer(Renderer):
    """Renders an MJX state with MuJoCo, from the model's first camera if it has one."""

    def __init__(self, env: MjxEnv, action_repeat: int, exit_stack: contextlib.ExitStack):
        self._model, self._exit_stack = env.mj_model, exit_stack
        self.fps = 1 / (env.dt * action_repeat)

    @functools.cached_property
    def _renderer(self) -> Any:
        import mujoco
        from mujoco.rendering.classic import gl_context

        size = self._model.vis.global_
        height, width = min(size.offheight, 480), min(size.offwidth, 640)
        # MuJoCo chose its OpenGL backend on import, before `use_headless_drivers` was entered.
        context_class = gl_context.GLContext
        if os.environ.get("MUJOCO_GL") == "egl":
            context_class = importlib.import_module("mujoco.egl").GLContext
        with override_attributes(gl_context, GLContext=context_class):
            return self._exit_stack.enter_context(mujoco.Renderer(self._model, height, width))

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        import mujoco

        from plywise.envs.adapters.playground_env import RENDERED_FIELDS

        state = _get_first_state(snapshot.simulator_states).inner
        state = state.inner if isinstance(state, RandomisedState) else state
        data = mujoco.MjData(self._model)
        for name in RENDERED_FIELDS:
            setattr(data, name, getattr(state.data, name))
        mujoco.mj_forward(self._model, data)
        self._renderer.update_scene(data, camera=0 if self._model.ncam else -1)
        return self._renderer.render()


class ParticleRenderer(Renderer):
    """Renders JaxMARL's multi-agent particle environments (MPE)."""

    def __init__(self, env: Any):
        self._radii, self._colours = np.asarray(env.rad), env.colour

    def render_frame(self, snapshot: EnvSnapshot) -> Frame:
        return observation_renderers.render_particles(
            _get_first_state(snapshot.simulator_states).inner.p_pos, self._radii, self._colours
        )


def make_renderer(
    evaluator: Evaluator,
    env_kwargs: dict[str, Any],
    *,
    uses_width_search: bool = False,
    modes: tuple[str, ...] = RENDER_MODES,
) -> Renderer:
    """Returns the renderer for the environment of `evaluator`, created with `env_kwargs`.

    `modes` are the acceptable render modes, in order of preference.
    """
    env_factory = evaluator.env_factory
    adapter: Any = env_factory.first_env
    if not uses_width_search and isinstance(evaluator.vector_env, HostVectorEnv):
        adapter = evaluator.vector_env.envs[0]
    # A search's simulator wraps the first environment instance.
    is_used_by_search = uses_width_search or isinstance(adapter, SimulatorEnv)
    adapter = env_factory.first_env if is_used_by_search else adapter
    if isinstance(adapter, AtariEnvironment) and not needs_user_code(env_factory.name):
        vector_env: Any = resolve_env(env_factory.name).factory(
            **env_kwargs | FULL_SCREEN_KWARGS | {"num_envs": 1}
        )
        env_factory.callback(vector_env.close)
        return AtariRenderer(
            AtariEnvironment(vector_env, env_kwargs, ()), env_kwargs.get("frameskip", 4)
        )
    if isinstance(adapter, GymnasiumVectorEnvironment):
        subset = evaluator.vector_env
        assert isinstance(subset, InstanceSubset)
        if getattr(adapter.raw_env, "render_mode", None) in modes:
            return VectorEnvRenderer(subset, adapter.raw_env)
    elif hasattr(adapter, "env"):
        unwrapped_env = adapter.env.unwrapped
        supported_modes = getattr(unwrapped_env, "metadata", {}).get("render_modes") or ()
        supported_modes = [*supported_modes, getattr(unwrapped_env, "render_mode", None)]
        if mode := next((mode for mode in modes if mode in supported_modes), None):
            return NativeRenderer(adapter, mode, is_used_by_search=is_used_by_search)
    # A width-based search stores JAX environment states only as bytes.
    elif hasattr(adapter, "inner") and not uses_width_search:
        env_class = type(adapter.inner)
        if (
            env_class.__module__.startswith("gymnax.")
            and env_class.__name__ in CLASSIC_CONTROL_ENVS
        ):
            name, state_fields = CLASSIC_CONTROL_ENVS[env_class.__name__]
            render_env = env_factory.enter_context(
                gymnasium.make(name, render_mode=RENDER_MODES[0])
            )
            render_env.reset(seed=0)
            return ClassicControlRenderer(render_env.unwrapped, state_fields)
        if env_class.__module__.startswith("jaxmarl.environments.mpe."):
            return ParticleRenderer(adapter.inner)
        if is_instance_of(adapter.inner, "jumanji", "Environment"):
            return JumanjiRenderer(adapter.inner)
        if is_instance_of(adapter.inner, "mujoco_playground", "MjxEnv"):
            return PlaygroundRenderer(adapter.inner, adapter.action_repeat, env_factory)
        if not adapter.spec.agents and hasattr(env_class, "render"):
            return MatplotlibRenderer(adapter)
    return Renderer()


def to_image(frame: Frame) -> Image.Image | None:
    """Converts the result of `render_frame` to an RGB image."""
    if frame is None or isinstance(frame, Image.Image):
        return frame
    if isinstance(frame, str):
        return observation_renderers.render_text(frame)
    pixels = np.asarray(frame)
    if pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = 255 * pixels
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"render returned shape {pixels.shape}, expected [height, width, 3]")
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
