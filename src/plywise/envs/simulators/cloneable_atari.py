"""Atari games whose state can be cloned, unlike that of ale-py's vector environment.

The preprocessing and its arguments are the same as that environment's.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.options import validate_option

if TYPE_CHECKING:
    from ale_py import Action, ALEState


class _AreaResizer:
    """Resizes axis 0 by area averaging. A matrix product would wake NumPy's threads every step."""

    def __init__(self, input_size: int, output_size: int):
        edges = np.linspace(0, input_size, output_size + 1)[:, None]
        pixels = edges[:-1].astype(int) + np.arange(input_size // output_size + 2)[None]
        overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
        self._weights = (overlap.clip(0) * output_size / input_size).astype(np.float32)
        self._pixel_indices = pixels.clip(max=input_size - 1)

    def __call__(self, image: NDArray) -> NDArray:
        return np.einsum("op,opw->ow", self._weights, image[self._pixel_indices].astype(np.float32))


class RestorableAtari(gymnasium.Env):
    def __init__(
        self,
        game: str,
        *,
        full_action_space: bool,
        max_num_frames_per_episode: int,
        repeat_action_probability: float,
        frameskip: int,
        stack_num: int = 4,
        img_height: int = 84,
        img_width: int = 84,
        maxpool: bool = True,
        noop_max: int = 30,
        use_fire_reset: bool = True,
    ):
        import ale_py
        from ale_py import roms

        for name, flag in {"maxpool": maxpool, "use_fire_reset": use_fire_reset}.items():
            validate_option(name, flag, bool)
        sizes = {"stack_num": stack_num, "img_height": img_height, "img_width": img_width}
        for name, size in sizes.items():
            validate_option(name, size, int, low=1)
        self._ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", repeat_action_probability)
        ale.setInt("max_num_frames_per_episode", max_num_frames_per_episode)
        ale.setInt("random_seed", 0)
        ale.loadROM(roms.get_rom_path(game))
        self._actions = ale.getLegalActionSet() if full_action_space else ale.getMinimalActionSet()
        self._fires_on_reset = use_fire_reset and ale_py.Action.FIRE in self._actions
        self._initial_state = ale.cloneState()
        self._frameskip = validate_option("frameskip", frameskip, int, low=1)
        self._noop_max = validate_option("noop_max", noop_max, int, low=0)
        self._screens = np.zeros(
            (2 if maxpool and frameskip > 1 else 1, *ale.getScreenDims()), np.uint8
        )
        self._resize_height = _AreaResizer(self._screens.shape[1], img_height)
        self._resize_width = _AreaResizer(self._screens.shape[2], img_width)
        self.observation_space = spaces.Box(0, 255, (stack_num, img_height, img_width), np.uint8)
        self.action_space = spaces.Discrete(len(self._actions))
        max_steps = -(-max_num_frames_per_episode // frameskip)
        self.spec = gymnasium.envs.registration.EnvSpec("Atari", max_episode_steps=max_steps)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / frameskip}
        self._blank_frames = (np.zeros((img_height, img_width), np.uint8),) * stack_num
        self._frames = self._blank_frames

    def emulate_frames(self, action: Action, frame_count: int) -> float:
        """Repeats `action` for `frame_count` frames, and returns the sum of the rewards.

        The last screens are kept for max-pooling.
        """
        screens, act = self._screens[-frame_count:], self._ale.act
        reward = sum(act(action) for _ in range(frame_count - len(screens)))
        for screen in screens:
            reward += act(action)
            self._ale.getScreenGrayscale(screen)
        return float(reward)

    def _push_frame(self, screen: NDArray) -> NDArray:
        """Resizes `screen`, appends it to the frame stack, and returns the stack."""
        frame = (self._resize_width(self._resize_height(screen).T).T + 0.5).astype(np.uint8)
        self._frames = (*self._frames[1:], frame)
        return np.array(self._frames)

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, object] | None = None
    ) -> tuple[NDArray, dict[str, int]]:
        import ale_py

        super().reset(seed=seed)
        # Every reset starts from the same emulator state, so `seed` alone determines the episode.
        self._ale.restoreState(self._initial_state)
        self._ale.reset_game()
        for _ in range(self.np_random.integers(self._noop_max + 1)):
            self._ale.act(ale_py.Action.NOOP)
        if self._fires_on_reset:
            self._ale.act(ale_py.Action.FIRE)
        self._frames = self._blank_frames
        return self._push_frame(self._ale.getScreenGrayscale()), {"lives": self._ale.lives()}

    def step(self, action: int) -> tuple[NDArray, float, bool, bool, dict[str, int]]:
        reward, ale = self.emulate_frames(self._actions[action], self._frameskip), self._ale
        observation = self._push_frame(self._screens.max(0))
        done_flags = ale.game_over(with_truncation=False), ale.game_truncated()
        return observation, reward, *done_flags, {"lives": ale.lives()}

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]

    def render(self) -> NDArray:
        return self._ale.getScreenRGB()

    def clone_state(self) -> tuple[ALEState, tuple[NDArray, ...]]:
        # The oldest frame is not stored, because the next step drops it from the stack.
        return self._ale.cloneState(), (self._blank_frames[0], *self._frames[1:])

    def restore_state(self, state: tuple[ALEState, tuple[NDArray, ...]]) -> None:
        self._ale.restoreState(state[0])
        self._frames = state[1]
