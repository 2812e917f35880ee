"""The environment fingerprint depends on the user's environment code only."""

import functools
import itertools
import runpy
import sys
from pathlib import Path

import gymnasium
import pytest

import plywise
from plywise.storage.fingerprints import compute_environment_fingerprint

TASK_SOURCE = '''
import functools
import gymnasium
import task_rewards
from task_package import GOAL

PENALTY = 0.5
COSTS = {"left": 1}
COSTS["right"] = 2
instances = []
seed = 3

class Task(gymnasium.Env):
    """A docstring."""
    def __init__(self, size=1):
        instances.append(self)
    def reset(self, *, seed=None):
        return seed, [GOAL for _ in COSTS]
    def step(self, action):
        from task_lazy import BONUS
        return task_rewards.compute_reward(action) - PENALTY + BONUS  # A comment.

def make():
    return Task(size=4)

def make_by_id():
    return gymnasium.make("FingerprintTask-v0")

def make_closure(size):
    return lambda: Task(size)

gymnasium.register("FingerprintTask-v0", Task, max_episode_steps=50)
other, anonymous = (lambda: seed), (lambda: Task())
partial, closure = functools.partial(Task, size=(1, 2)), make_closure(7)

if __name__ == "__main__":
    print("train", make, seed, 1000)
'''
FILES = {
    "task.py": TASK_SOURCE,
    "task_rewards.py": "def compute_reward(x):\n    return 10 * x\ndef plot():\n    return 'red'\n",
    "task_lazy.py": "BONUS = 20\n",
    "task_package/__init__.py": "from .constants import *\n",
    "task_package/constants.py": "GOAL = 30\n",
}
ENV_REFERENCES = [
    "task.py:make",
    "task:FingerprintTask-v0",
    "Task",
    "make",
    "make_by_id",
    "anonymous",
]
ENV_REFERENCES += ["partial", "closure"]


@pytest.fixture
def compute_fingerprint(tmp_path, monkeypatch):
    """Returns a function that writes the edited files and fingerprints `env_reference`."""
    indices = itertools.count()

    def compute_edited_fingerprint(env_reference, old_text="", new_text=""):
        directory = tmp_path / str(next(indices))
        (directory / "task_package").mkdir(parents=True)
        assert any(old_text in text for text in FILES.values())
        for name, text in FILES.items():
            (directory / name).write_text(text.replace(old_text, new_text))
        monkeypatch.chdir(directory)
        monkeypatch.syspath_prepend(directory)
        try:
            task = __import__("task")
            return compute_environment_fingerprint(getattr(task, env_reference, env_reference))
        finally:
            del gymnasium.registry["FingerprintTask-v0"]
            for name in [x for x in sys.modules if x.partition("_")[0] == "task"]:
                del sys.modules[name]

    return compute_edited_fingerprint


@pytest.mark.parametrize("env_reference", ENV_REFERENCES)
@pytest.mark.slow
def test_fingerprint_changes_with_reachable_code(compute_fingerprint, env_reference):
    edits = [("", ""), ("- PENALTY", "+ PENALTY"), ("0.5", "0.6"), ('"] = 2', '"] = 3')]
    edits += [("10 * x", "11 * x"), ("20", "21"), ("30", "31")]
    fingerprints = {compute_fingerprint(env_reference, *edit) for edit in edits}
    assert None not in fingerprints and len(fingerprints) == len(edits)


@pytest.mark.parametrize("env_reference", ENV_REFERENCES)
@pytest.mark.slow
def test_fingerprint_ignores_comments_location_and_unrelated_statements(
    compute_fingerprint, env_reference
):
    edits = [("", ""), ("A comment", "Edited"), ("A docstring", "Edited"), ("seed = 3", "seed = 4")]
    edits += [("1000", "2000"), ("red", "blue"), ("(action) - P", "(\naction,\n)-P")]
    assert len({compute_fingerprint(env_reference, *edit) for edit in edits}) == 1


@pytest.mark.parametrize(
    ("env_reference", "old_text", "new_text"),
    [("partial", "(1, 2)", "(1, 3)"), ("closure", "(7)", "(8)"), ("make_by_id", "50", "60")],
)
def test_fingerprint_changes_with_bound_arguments(
    compute_fingerprint, env_reference, old_text, new_text
):
    assert compute_fingerprint(env_reference) != compute_fingerprint(
        env_reference, old_text, new_text
    )


def test_file_and_imported_function_have_the_same_fingerprint(compute_fingerprint):
    assert compute_fingerprint("task.py:make") == compute_fingerprint("make")


def test_fingerprint_describes_the_running_code_after_state_changes_and_edits():
    source = "calls = []\ndef make():\n    calls.append(1)\n"
    Path("script.py").write_text(source)
    make = runpy.run_path("script.py")["make"]
    expected = compute_environment_fingerprint(make)
    make()
    Path("script.py").write_text(source.replace("1", "2"))
    assert compute_environment_fingerprint(make) == expected
    assert compute_environment_fingerprint(runpy.run_path("script.py")["make"]) != expected


def test_code_without_a_file_is_fingerprinted():
    source = "SCALE, SEED = 2, 5\nclass Task:\n    def step(self):\n        return 3 * SCALE\n"

    def compute_edited_fingerprint(old_text, new_text):
        namespace = {"__name__": "notebook"}
        exec(source.replace(old_text, new_text), namespace)
        return compute_environment_fingerprint(namespace["Task"])

    assert (
        compute_edited_fingerprint("", "")
        == compute_edited_fingerprint("5", "6")
        == compute_edited_fingerprint("class", "\n\nclass")
    )
    assert (
        len(
            {
                compute_edited_fingerprint("", ""),
                compute_edited_fingerprint("2", "4"),
                compute_edited_fingerprint("3", "4"),
            }
        )
        == 3
    )


def test_library_environments_have_no_fingerprint():
    names = ["CartPole-v1", "pgx/tic_tac_toe", "maze/open", "gymnasium:CartPole-v1"]
    for env in [*names, plywise.Maze, functools.partial(gymnasium.make, "CartPole-v1")]:
        assert compute_environment_fingerprint(env) is None
