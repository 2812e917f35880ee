"""The key-and-door mazes and their map parser."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import plywise
from plywise.cli.main import main

STAY, UP, DOWN, LEFT, RIGHT = range(5)
MAP = "#####\n#D.K#\n#.=.#\n#A..#\n#####\n"


def find_shortest_path_length(maze):
    """Runs breadth-first search over image observations, using the environment's `step`."""
    visited_images, frontier = {maze.reset()[0].tobytes()}, [maze.clone_state()]
    for depth in range(1, 200):
        states, frontier = frontier, []
        for state in states:
            for action in range(5):
                maze.restore_state(state)
                image, reward, terminated, *_ = maze.step(action)
                if reward == 1:
                    return depth
                if not terminated and image.tobytes() not in visited_images:
                    visited_images.add(image.tobytes())
                    frontier.append(maze.clone_state())
    return None


@pytest.mark.parametrize(
    ("name", "width", "path_length", "max_steps"),
    [
        ("corridor", 10, 13, 200),
        ("open", 10, 21, 200),
        ("one-wall", 10, 21, 200),
        ("two-walls", 10, 21, 200),
        ("three-walls", 10, 27, 200),
        ("four-rooms", 20, 36, 500),
        ("many-rooms", 32, 81, 1500),
    ],
)
def test_each_maze_has_the_expected_size_and_shortest_path(name, width, path_length, max_steps):
    maze = plywise.Maze(name)
    assert (len(maze.map.rows[0]), find_shortest_path_length(maze), maze.max_steps) == (
        width,
        path_length,
        max_steps,
    )
    assert maze.reset()[0].shape == (84, 84, 3)
    if width == 10 and name != "corridor":
        assert [maze.map.find_cell(symbol) for symbol in "AKD"] == [(8, 1), (1, 8), (1, 1)]


def test_maze_rewards_termination_and_truncation():
    Path("map.txt").write_text(MAP)
    maze = plywise.Maze("map.txt", key_reward=0.5, max_steps=9)
    check_env(maze, skip_render_check=True, skip_close_check=True)

    def run_actions(*actions):
        maze.reset()
        return [maze.step(action)[1:4] for action in actions]

    no_event = (0, False, False)
    assert run_actions(LEFT) == [(-1, True, False)]
    # The actions hit a wall, reach the door without the key, collect the key, and return.
    outcomes = run_actions(UP, RIGHT, UP, RIGHT, RIGHT, STAY, LEFT, LEFT)
    assert outcomes == [*[no_event] * 4, (0.5, False, False), no_event, no_event, (1, True, False)]
    assert run_actions(*[STAY] * 9)[-2:] == [no_event, (0, False, True)]


@pytest.mark.parametrize(
    "content",
    [
        MAP.replace("\n", "\r\n").encode(),
        MAP.encode("utf-8-sig"),
        MAP.replace("\n", " \t \n").encode(),
        ("\n\n" + MAP.replace("\n", "\n \n")).encode(),
        MAP.rstrip().encode(),
    ],
)
def test_map_parser_ignores_bom_line_endings_and_whitespace(content):
    Path("clean.txt").write_text(MAP)
    Path("my map: 2.txt").write_bytes(content)
    assert np.array_equal(*(plywise.Maze(n).reset()[0] for n in ("clean.txt", "my map: 2.txt")))
    actions = iter([UP, UP, RIGHT, RIGHT, LEFT, LEFT])
    assert plywise.evaluate(lambda _: next(actions), "maze/my map: 2.txt", episodes=1).mean == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MAP.replace("A", "."), "has no agent (A)"),
        (MAP.replace("K", ".").replace("D", "."), "has no key (K) and no door (D)"),
        ("", "has no agent"),
        ("\n" + MAP.replace("#.=.#", "#.=."), "line 4, column 5: this row has 4 cells"),
        (MAP.replace("=", "x"), "line 3, column 3: unknown character 'x'"),
        (
            MAP.replace("=", "A"),
            "line 4, column 2: a second agent, after the one at line 3, column 3",
        ),
        ("A.#K\n.D#.", "no path leads to the key at line 1, column 4"),
        ("AK=D", "no path leads to the door at line 1, column 4"),
        ("AKD" + "." * 82, "the limit is 84"),
        ("." * 2**21, "over 1 MB"),
        (MAP.encode("utf-16"), "as UTF-8 text"),
    ],
    ids=range(11),
)
def test_invalid_map_is_rejected_with_its_line_and_column(content, message, capsys):
    Path("map.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert main(["train", "pi-iw", "maze/map.txt", "--out", "run"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_unknown_maze_name_suggests_the_closest_match():
    with pytest.raises(plywise.UsageError, match="did you mean 'two-walls'"):
        plywise.train("ppo", "maze/two_walls")
    with pytest.raises(plywise.UsageError, match=r"could not read the map absent\.txt"):
        plywise.train("ppo", "maze/absent.txt")


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("ppo", {"rollout_steps": 8, "epochs": 1}),
        ("sac", {"warmup_steps": 12, "batch_size": 4, "replay_size": 100}),
        (
            "muzero",
            {"warmup_steps": 12, "batch_size": 4, "replay_size": 100, "updates_per_step": 1},
        ),
    ],
)
@pytest.mark.slow
def test_ppo_sac_and_muzero_train_on_a_maze(algorithm, options):
    base_options = {"steps": 16, "num_envs": 2, "hidden_sizes": [8], "eval_episodes": 0}
    assert plywise.train(algorithm, "maze/open", **base_options | options).summary["updates"] > 0
