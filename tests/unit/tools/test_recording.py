"""`plywise.record`: the recorded transitions, their formats, and the protection of the output."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from jax_tasks import Task, make_jax_env
from policy_factories import make_untrained_run
from probe_envs import CounterEnv, NestedSpacesEnv
from probe_games import Nim

import plywise
from plywise import UsageError
from plywise.cli.main import main
from plywise.datasets.dataset import Dataset
from plywise.datasets.episodes import find_episode_offsets


@pytest.fixture(params=["logs.npz", "minari/plant/logs-v0"])
def out(request, monkeypatch):
    if request.param.startswith("minari"):
        pytest.importorskip("minari")
        monkeypatch.setenv("MINARI_DATASETS_PATH", "minari-root")
    return request.param


def read_recording(out):
    dataset = Dataset(out)
    return dataset.read_transitions(dataset.spec)


class NoiseImageEnv(gymnasium.Env):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8), speed=spaces.Box(-1, 1, (2,))
    )
    action_space = spaces.Box(2, 10, (1,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


@pytest.mark.parametrize("end_type", ["terminated", "truncated"])
def test_recording_has_final_observations_and_exactly_the_requested_steps(out, end_type):
    env_kwargs = {"length": 3, "end_type": end_type, "reward": 0.5}
    recording = plywise.record(
        lambda x: int(x[0] == 1), CounterEnv, env_kwargs=env_kwargs, steps=7, out=out
    )
    assert (recording.lengths, recording.returns) == ([3, 3, 1], [1.5, 1.5, 0.5])
    transitions = read_recording(recording.out)
    assert transitions.observation[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert transitions.next_observation[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert transitions.action.tolist() == [0, 1, 0, 0, 1, 0, 0]
    assert transitions.terminated.nonzero()[0].tolist() == [2, 5] * (end_type == "terminated")
    assert transitions.extras.nonzero()[0].tolist() == [0, 3, 6]
    assert find_episode_offsets(transitions).tolist() == [0, 3, 6, 7]
    assert Dataset(out).spec.observation_space == CounterEnv.observation_space


def test_parallel_episodes_replay_in_gymnasium():
    recording = plywise.record("random", "CartPole-v1", steps=150, num_envs=4, out="logs.npz")
    assert sum(recording.lengths) == 150 and len(set(recording.lengths)) > 2
    arrays, env = np.load("logs.npz"), gymnasium.make("CartPole-v1").unwrapped
    names = "observations", "actions", "next_observations", "terminations"
    for observation, action, expected, terminated in zip(*map(arrays.get, names), strict=True):
        env.reset()
        env.state = observation.astype(np.float64)
        next_observation, _, is_terminal, *_ = env.step(action)
        np.testing.assert_allclose(next_observation, expected, atol=1e-6)
        assert is_terminal == terminated
    recording = plywise.record("random", "CartPole-v1", episodes=5, num_envs=2, out="whole.npz")
    assert len(recording.lengths) == np.load("whole.npz")["terminations"].sum() == 5


def test_nested_spaces_and_masks_are_recorded(out):
    plywise.record("random", NestedSpacesEnv, episodes=4, out=out)
    spec, transitions = Dataset(out).spec, read_recording(out)
    assert spec.action_space == NestedSpacesEnv().action_space
    for rows, masks in (
        (transitions.observation, transitions.action_mask),
        (transitions.next_observation, transitions.next_action_mask),
    ):
        cues = [spec.observations.decode_row(row)["cue"] for row in rows]
        assert masks.tolist() == [[True, x >= 0, x >= 1] + [True] * 13 + [False] for x in cues]


def test_images_are_recorded_losslessly(out):
    observations = []

    def select_action(observation):
        observations.append(observation)
        return np.float32([4])

    plywise.record(select_action, NoiseImageEnv, steps=5, max_steps=3, out=out)
    codec, transitions = Dataset(out).spec.observations, read_recording(out)
    np.testing.assert_equal(list(map(codec.decode_row, transitions.observation)), observations)
    assert transitions.action.ravel().tolist() == [-0.5] * 5
    assert transitions.truncated.tolist() == [False, False, True, False, True]


def test_jax_environment_is_recorded():
    task = Task(
        lambda key: 0, lambda state, key: (state + 1, state + 1.0), lambda state: state == 2
    )
    plywise.record("random", lambda: make_jax_env(task), steps=5, num_envs=2, out="logs.npz")
    transitions = read_recording("logs.npz")
    assert transitions.next_observation[:, 0].tolist() == [1, 2, 1, 2, 1]
    assert transitions.terminated.tolist() == [False, True, False, True, False]


@pytest.mark.slow
def test_command_records_greedy_or_sampled_actions_of_a_run(capsys):
    run = make_untrained_run(Path("run"), "ppo", "CartPole-v1", hidden_sizes=(8,))
    policy = plywise.load(run)
    for name, flags in (("greedy.npz", []), ("sampled.npz", ["--no-deterministic"])):
        assert main(["record", "run", "--steps", "40", "--out", name, "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["steps"] == 40
        arrays = np.load(name)
        is_greedy = arrays["actions"] == list(map(policy.act, arrays["observations"]))
        assert is_greedy.all() == (not flags)
    assert len(read_recording(["greedy.npz", "sampled.npz"]).reward) == 80


def test_command_records_a_function_from_a_file():
    Path("rule.py").write_text("def act(observation):\n    return 1\n")
    assert (
        main(["record", "rule.py:act", "--env", "CartPole-v1", "--episodes", "1", "--out", "a.npz"])
        == 0
    )
    assert np.load("a.npz")["actions"].all()


def test_existing_dataset_is_replaced_only_on_request_and_on_success(out):
    path = plywise.record("random", CounterEnv, steps=3, out=out).path
    with pytest.raises(UsageError, match="exists; choose another out, or set overwrite"):
        plywise.record("random", CounterEnv, steps=4, out=out)
    fault = {"fault": "observation", "fault_step": 2}
    with pytest.raises(plywise.RunError, match="observation"):
        plywise.record("random", CounterEnv, env_kwargs=fault, steps=4, out=out, overwrite=True)
    assert len(read_recording(out).reward) == 3
    plywise.record("random", CounterEnv, steps=4, out=out, overwrite=True)
    assert len(read_recording(out).reward) == 4
    assert not list(path.parent.glob(".partial*"))


def test_file_created_during_the_recording_is_kept():
    def create_file(observation):
        Path("logs.npz").write_text("other")
        return 0

    with pytest.raises(UsageError, match="exists"):
        plywise.record(create_file, CounterEnv, steps=1, out="logs.npz")
    assert Path("logs.npz").read_text() == "other"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": None}, "requires either steps or episodes"),
        ({"episodes": 2}, "steps=3 and episodes=2"),
        ({"out": "logs.csv"}, "out must be FILE.npz or minari/NAME-v0"),
        ({"out": "minari/logs"}, "named minari/NAMESPACE/NAME-vN"),
        ({"out": "file/logs.npz"}, "cannot write"),
        ({"out": "directory.npz", "overwrite": True}, "exists and is not a dataset"),
        ({"env": None}, "requires env"),
        ({"env": Nim}, "episodes of one agent, but .* has 2"),
        ({"latest": True}, "latest has no effect without a run directory"),
        ({"deterministic": False}, "deterministic has no effect on random actions"),
        ({"policy": lambda _: 0, "num_envs": 2}, "num_envs has no effect on a function"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    Path("file").touch()
    Path("directory.npz").mkdir()
    defaults = {"policy": "random", "env": CounterEnv, "steps": 3, "out": "logs.npz"}
    with pytest.raises(UsageError, match=message):
        plywise.record(**defaults | arguments)
    assert not Path("logs.npz").exists()
