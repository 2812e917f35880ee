"""The text format of a key-and-door maze, and its transition rules."""

import dataclasses
from importlib import resources
from pathlib import Path
from typing import NamedTuple, Self

from plywise.core.errors import UsageError, make_unknown_name_error

CELL_DESCRIPTIONS = {
    "#": "deadly wall",
    "=": "wall that only blocks",
    ".": "floor",
    "A": "agent",
    "K": "key",
    "D": "door",
}
ACTION_OFFSETS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))
"""The (row, column) offsets of the actions no-op, up, down, left and right."""
MAX_SIDE_CELLS = 84
"""The maximum number of cells per side, because each cell needs at least one pixel."""
MAX_FILE_BYTES = 2**20
BUILTIN_MAPS_DIRECTORY = resources.files("plywise.envs.mazes") / "maps"


class MazeState(NamedTuple):
    row: int
    column: int
    has_key: bool


def list_builtin_maps() -> list[str]:
    return sorted(file.name.removesuffix(".txt") for file in BUILTIN_MAPS_DIRECTORY.iterdir())


@dataclasses.dataclass(frozen=True)
class MazeMap:
    rows: tuple[str, ...]

    @classmethod
    def load_map(cls, name: str) -> Self:
        """Loads the built-in map `name`, or else the text file at that path."""
        if name in list_builtin_maps():
            return cls.from_text((BUILTIN_MAPS_DIRECTORY / f"{name}.txt").read_text("utf-8"), name)
        path = Path(name).expanduser()
        if not (path.exists() or path.suffix or len(path.parts) > 1):
            raise make_unknown_name_error("maze or map file", name, list_builtin_maps())
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise UsageError(
                    f"{path} is over 1 MB; a map has at most {MAX_SIDE_CELLS} cells per side"
                )
            return cls.from_text(path.read_text("utf-8-sig"), str(path))
        except OSError as error:
            raise UsageError(f"could not read the map {path}: {error.strerror}") from error
        except UnicodeError as error:
            raise UsageError(f"could not read the map {path} as UTF-8 text: {error}") from error

    @classmethod
    def from_text(cls, text: str, name: str) -> Self:
        """Parses `text`, and verifies that the maze is solvable. Errors refer to it as `name`."""
        numbered_lines = enumerate(map(str.rstrip, text.split("\n")), 1)
        lines = {line_number: line for line_number, line in numbered_lines if line}
        width = len(next(iter(lines.values()), ""))
        locations: dict[str, str] = {}
        for line_number, line in lines.items():
            for column, character in enumerate(line, 1):
                location = f"line {line_number}, column {column}"
                if character not in CELL_DESCRIPTIONS:
                    legend = ", ".join(
                        f"{key} {description}" for key, description in CELL_DESCRIPTIONS.items()
                    )
                    raise UsageError(
                        f"{name}, {location}: unknown character {character!r}; use {legend}"
                    )
                if character in "AKD" and locations.setdefault(character, location) != location:
                    raise UsageError(
                        f"{name}, {location}: a second {CELL_DESCRIPTIONS[character]}, after the "
                        f"one at {locations[character]}; a map must have exactly one"
                    )
            if len(line) != width:
                raise UsageError(
                    f"{name}, line {line_number}, column {min(width, len(line)) + 1}: this row has "
                    f"{len(line)} cells, but the first has {width}"
                )
        if missing_cells := [
            f"{CELL_DESCRIPTIONS[key]} ({key})" for key in "AKD" if key not in locations
        ]:
            raise UsageError(f"{name} has no {' and no '.join(missing_cells)}")
        if max(width, len(lines)) > MAX_SIDE_CELLS:
            raise UsageError(
                f"{name} has {len(lines)} rows of {width} cells; the limit is {MAX_SIDE_CELLS} per "
                "side"
            )
        maze = cls(tuple(lines.values()))
        if maze.find_solution() is None:
            unreachable_cell = (
                "D" if any(state.has_key for state in maze.find_shortest_paths()) else "K"
            )
            raise UsageError(
                f"{name} has no solution: no path leads to the "
                f"{CELL_DESCRIPTIONS[unreachable_cell]} at {locations[unreachable_cell]}"
            )
        return maze

    def find_cell(self, character: str) -> tuple[int, int]:
        return divmod("".join(self.rows).index(character), len(self.rows[0]))

    @property
    def initial_state(self) -> MazeState:
        return MazeState(*self.find_cell("A"), False)

    def step(self, state: MazeState, action: int) -> tuple[MazeState, int]:
        """Returns the next state and the outcome: -1 in a deadly wall, 1 on success, else 0."""
        row, column = (
            state.row + ACTION_OFFSETS[action][0],
            state.column + ACTION_OFFSETS[action][1],
        )
        is_on_map = 0 <= row < len(self.rows) and 0 <= column < len(self.rows[0])
        cell = self.rows[row][column] if is_on_map else "="
        if cell == "=":
            return state, 0
        outcome = -1 if cell == "#" else int(cell == "D" and state.has_key)
        return MazeState(row, column, state.has_key or cell == "K"), outcome

    def find_shortest_paths(self) -> dict[MazeState, list[int]]:
        """Returns the shortest action sequence to each reachable state, by breadth-first search."""
        paths: dict[MazeState, list[int]] = {self.initial_state: []}
        queue = [self.initial_state]
        for state in queue:
            for action in range(len(ACTION_OFFSETS)):
                next_state, outcome = self.step(state, action)
                if outcome >= 0 and next_state not in paths:
                    paths[next_state] = [*paths[state], action]
                    queue += [next_state] * (not outcome)
        return paths

    def find_solution(self) -> list[int] | None:
        return self.find_shortest_paths().get(MazeState(*self.find_cell("D"), True))
