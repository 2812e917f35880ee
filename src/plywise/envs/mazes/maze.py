"""Key-and-door mazes with image observations."""

from collections.abc import Mapping

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.options import validate_option
from plywise.envs.mazes.maze_map import ACTION_OFFSETS, MAX_SIDE_CELLS, MazeMap, MazeState

IMAGE_SIZE = MAX_SIDE_CELLS
COLOURS = {
    "#": (160, 40, 40),
    "=": (96, 96, 96),
    ".": (0, 0, 0),
    # The agent and key are bright, so that either changes the mean of a large tile.
    "A": (255, 255, 255),
    "K": (255, 215, 60),
    "D": (40, 170, 70),
}
STEP_LIMITS = ((10, 200), (20, 500), (MAX_SIDE_CELLS, 1500))
"""Pairs of (maximum cells per side, default step limit)."""


class Maze(gymnasium.Env):
    """The agent must collect the key and then reach the door.

    `name` is a built-in maze, or the path of a map file.
    """

    def __init__(
        self,
        name: str = "two-walls",
        *,
        max_steps: int | None = None,
        key_reward: float = 0.0,
        maps: dict[str, list[str]] | None = None,
    ):
        """`maps` contains the rows of map files that were already read, keyed by path."""
        cached_rows = (maps or {}).get(name := str(name))
        self.map = (
            MazeMap.from_text("\n".join(cached_rows), name)
            if cached_rows
            else MazeMap.load_map(name)
        )
        rows = self.map.rows
        side_cells = max(len(rows), len(rows[0]))
        default_max_steps = next(
            limit for max_cells, limit in STEP_LIMITS if side_cells <= max_cells
        )
        max_steps = validate_option("max_steps", max_steps, int | None, low=1)
        self.max_steps = max_steps or max(
            default_max_steps, 4 * len(self.map.find_solution() or ())
        )
        self._key_reward = validate_option("key_reward", key_reward, float)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 8, "cells": side_cells}
        self.render_mode = "rgb_array"
        self.spec = gymnasium.envs.registration.EnvSpec("Maze", max_episode_steps=self.max_steps)
        self.observation_space = spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self.action_space = spaces.Discrete(len(ACTION_OFFSETS))

        self._cell_size = IMAGE_SIZE // side_cells
        margin = (IMAGE_SIZE - self._cell_size * side_cells) // 2
        self._origin = [
            margin + (side_cells - cell_count) // 2 * self._cell_size
            for cell_count in (len(rows), len(rows[0]))
        ]
        self._backgrounds = np.full((2, IMAGE_SIZE, IMAGE_SIZE, 3), COLOURS["="], np.uint8)
        """The images without the agent, before and after the key is collected."""
        for row, column in np.ndindex(len(rows), len(rows[0])):
            for image, hidden_cells in zip(self._backgrounds, ("A", "AK"), strict=True):
                cell = rows[row][column]
                self._draw_cell(image, row, column, "." if cell in hidden_cells else cell)
        self._state = self.map.initial_state, 0

    def _draw_cell(self, image: NDArray, row: int, column: int, character: str) -> NDArray:
        top, left = (
            self._origin[0] + row * self._cell_size,
            self._origin[1] + column * self._cell_size,
        )
        image[top : top + self._cell_size, left : left + self._cell_size] = COLOURS[character]
        return image

    def render(self) -> NDArray:
        row, column, has_key = self._state[0]
        return self._draw_cell(self._backgrounds[int(has_key)].copy(), row, column, "A")

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, object] | None = None
    ) -> tuple[NDArray, dict[str, bool]]:
        super().reset(seed=seed)
        self._state = self.map.initial_state, 0
        return self.render(), {"has_key": False}

    def step(self, action: int) -> tuple[NDArray, float, bool, bool, dict[str, bool]]:
        state, step_count = self._state
        next_state, outcome = self.map.step(state, action)
        self._state = next_state, step_count + 1
        reward = outcome + self._key_reward * (next_state.has_key - state.has_key)
        truncated = not outcome and step_count + 1 >= self.max_steps
        return self.render(), reward, bool(outcome), truncated, {"has_key": next_state.has_key}

    def clone_state(self) -> tuple[MazeState, int]:
        return self._state

    def restore_state(self, state: tuple[MazeState, int]) -> None:
        self._state = state
