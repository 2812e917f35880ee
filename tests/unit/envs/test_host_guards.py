"""Validation of host environments: time limits, precision, terminal observations and RNGs."""

import contextlib
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from assertions import assert_same_run
from gymnasium import spaces
from gymnasium.wrappers import (
    MaxAndSkipObservation,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeLimit,
)
from probe_envs import SMALL_ON_POLICY, CounterEnv, RandomWalkEnv

import plywise
from plywise import UsageError
from plywise.collectors.action_log import ActionLog
from plywise.core.action_bounds import describe_wide_action_bounds
from plywise.core.observation_codec import ObservationCodec
from plywise.core.spec import Spec
from plywise.core.timestep import compute_checksum
from plywise.datasets.dataset import load_dataset
from plywise.envs.factory import EnvFactory
from plywise.storage.run_directory import RunDirectory

MODULE_GENERATOR = np.random.default_rng()


class FunctionEnv(gymnasium.Env):
    """Observes `get_observation(env)`, and truncates after `length` steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, get_observation, space=None, length=5, **attributes):
        self.get_observation, self.length, self.total_steps = get_observation, length, 0
        self.observation_space = space or spaces.Box(-np.inf, np.inf, (1,), np.float64)
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(self), {}

    def step(self, action):
        self.step_count, self.total_steps = self.step_count + 1, self.total_steps + 1
        return self.get_observation(self), 0.0, False, self.step_count >= self.length, {}


def collect_observations(env, step_count, first_seed=0):
    observations, seed = [env.reset(first_seed).observation], first_seed
    for _ in range(step_count):
        time_step = env.step(0)
        observations.append(time_step.observation)
        if time_step.terminated or time_step.truncated:
            seed += 1
            env.reset(seed)
    return np.array(observations)


def get_problems(report):
    return [finding for finding in report.findings if finding.level in ("fault", "warning")]


@pytest.mark.parametrize(
    ("wrap_env", "expected"),
    [
        (lambda env: TimeLimit(env, 15), 15),
        (lambda env: RecordEpisodeStatistics(TimeLimit(gymnasium.Wrapper(env), 15)), 15),
        (lambda env: MaxAndSkipObservation(TimeLimit(env, 22), 2), 11),
        (lambda env: TimeLimit(MaxAndSkipObservation(env, 2), 11), 11),
    ],
)
def test_evaluation_reaches_the_time_limit_of_an_unregistered_environment(
    wrap_env, expected, monkeypatch
):
    monkeypatch.setattr("plywise.evaluation.evaluator.DEFAULT_MAX_EPISODE_STEPS", 10)
    result = plywise.evaluate(lambda _: 0, lambda: wrap_env(CounterEnv(length=10**9)), episodes=1)
    assert (result.lengths, result.cut) == ([expected], 0)


def test_atari_emulator_declares_its_time_limit():
    pytest.importorskip("ale_py")
    with EnvFactory("ALE/Pong-v5", {"obs_type": "ram"}) as envs:
        assert envs.first_env.time_limit == 108_000


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward])
def test_running_normalisation_is_rejected_unless_frozen(wrapper):
    def make_env(is_updating=True):
        env = wrapper(CounterEnv())
        env.update_running_mean = is_updating
        return TimeLimit(env, 5)

    with pytest.raises(UsageError, match=f"{wrapper.__name__}.*not saved with the policy"):
        plywise.train("ppo", make_env)
    assert wrapper.__name__ in get_problems(plywise.check(make_env))[0].text
    assert plywise.evaluate(lambda _: 0, lambda: make_env(False), episodes=1).lengths == [5]


def sample_cue(env):
    return env.np_random.choice([-1, 1])


def get_episode_cue(env):
    env.cue = env.cue if env.step_count else sample_cue(env)
    return env.cue


@pytest.mark.parametrize(
    ("get_value", "length", "expected"),
    [
        (lambda env: 1.8e9 + sample_cue(env), 5, "error"),
        (lambda env: 1_800_000_000 + sample_cue(env), 1, "error"),
        (lambda env: 1.8e9 + get_episode_cue(env), 50, "error"),
        (lambda env: 1.8e9 + sample_cue(env) if env.total_steps else 0.0, 500, "error"),
        (lambda env: 1.8e9 + 0.01 * env.total_steps, 5, "warning"),
        (lambda env: 1.8e9 + env.step_count, 5, "warning"),
        (lambda env: 1.8e9, 5, None),
        (lambda env: 1.8e9 + 1e4 * sample_cue(env), 5, None),
        (lambda env: 0.42 + 1e-9 * env.np_random.normal(), 5, None),
    ],
)
def test_variation_lost_in_float32_is_reported_by_field(get_value, length, expected, caplog):
    def get_observation(env):
        return {"price": np.array([get_value(env)]), "speed": env.np_random.normal(size=1)}

    box = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    kwargs = {
        "get_observation": get_observation,
        "space": spaces.Dict(price=box, speed=box),
        "length": length,
    }
    message = "observation['price'] at index 0 varies by"
    expectation = pytest.raises(UsageError) if expected == "error" else contextlib.nullcontext()
    with expectation as error_info, EnvFactory(FunctionEnv, kwargs) as envs:
        collect_observations(envs.first_env, 1500)
    assert not error_info or message in str(error_info.value)
    assert caplog.text.count(message) == (expected == "warning")


def test_precision_loss_is_reported_by_check_and_for_offline_datasets():
    def get_observation(env):
        return np.array([1.8e9 + sample_cue(env)])

    report = plywise.check(lambda: FunctionEnv(get_observation), steps=100)
    assert not report.ok and "resolution of 128" in get_problems(report)[0].text
    values = 1.8e9 + np.random.default_rng(0).choice([-1, 1], (50, 1))
    dataset = {"observations": values, "next_observations": values, "terminations": np.ones(50)}
    spec = Spec(
        observation_space=CounterEnv.observation_space, action_space=CounterEnv.action_space
    )
    with pytest.raises(UsageError, match="observations at index 0 varies by 2 "):
        load_dataset(dataset | {"actions": np.zeros(50), "rewards": np.zeros(50)}, spec)


def test_mujoco_observations_pass_the_precision_check(caplog):
    pytest.importorskip("mujoco")
    for name in ("Ant-v5", "Pusher-v5"):
        with EnvFactory(lambda name=name: gymnasium.make(name), {}) as envs:
            env, generator = envs.first_env, np.random.default_rng(0)
            env.reset(0)
            for step_index in range(400):
                action = generator.uniform(-1, 1, env.spec.action_space.shape).astype(np.float32)
                if any(env.step(action)[4:6]):
                    env.reset(step_index)
    assert not caplog.text


class TerminalEnv(CounterEnv):
    """Observes 0, 1 and 2, and terminates with `terminal_observation`."""

    observation_space = spaces.Box(0, 3, (1,), np.float64)

    def __init__(self, terminal_observation):
        super().__init__(length=3, end_type="terminated")
        self.terminal_observation = terminal_observation

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0].copy(), {}

    def step(self, action):
        observation, reward, terminated, *other_values = super().step(action)
        return (
            self.terminal_observation if terminated else observation.copy(),
            reward,
            terminated,
            *other_values,
        )


UNUSABLE_OBSERVATIONS = [
    None,
    [np.nan],
    np.array([-np.inf]),
    np.array([1e300]),
    [-999],
    [1, 2],
    "end",
    {},
]


@pytest.mark.parametrize("terminal_observation", [*UNUSABLE_OBSERVATIONS, [3.0], [3.5]], ids=repr)
def test_only_an_unusable_terminal_observation_is_replaced(terminal_observation):
    is_usable = repr(terminal_observation) in ("[3.0]", "[3.5]")
    with EnvFactory(TerminalEnv, {"terminal_observation": terminal_observation}) as envs:
        observations = collect_observations(envs.make_local_envs(1)[0], 3)
        assert observations[-1] == (terminal_observation[0] if is_usable else 2)
        simulator = envs.make_simulator(1)
        state, _ = simulator.start_episode(0)
        for _ in range(3):
            parent_state, ((state, time_step),) = state, simulator.simulate_steps([state], [0])
        assert time_step.observation == (terminal_observation[0] if is_usable else 0)
        simulator.start_episode(1)
        assert compute_checksum(
            simulator.simulate_steps([parent_state], [0])[0][1]
        ) == compute_checksum(time_step)


def test_terminal_observation_encoding_handles_composite_spaces_and_unenforced_bounds():
    image = spaces.Box(0, 255, (2, 2), np.uint8)
    codec = ObservationCodec(spaces.Dict(cell=spaces.Discrete(3, start=1), image=image))
    replaced_observation = codec.decode_row(
        codec.encode_terminal({"cell": -1, "image": np.ones((2, 2))})
    )
    assert (replaced_observation["cell"], replaced_observation["image"].any()) == (1, False)
    codec = ObservationCodec(spaces.Box(0, 1, (1,)))
    assert codec.encode_terminal([50], np.float32([49])) == 50


@pytest.mark.slow
def test_training_and_check_ignore_an_unusable_terminal_observation(caplog):
    losses = [
        plywise.train("a2c", lambda x=x: TerminalEnv(x), **SMALL_ON_POLICY).history[-1][
            "loss/value"
        ]
        for x in (None, [2.0])
    ]
    assert losses[0] == losses[1]
    for terminal_observation in ([np.nan], [3.5]):
        report = plywise.check(lambda x=terminal_observation: TerminalEnv(x), steps=30)
        assert "observations" not in [finding.topic for finding in get_problems(report)]
    assert "bounds" not in caplog.text


@pytest.mark.parametrize("terminal_observation", [[np.nan], None, [-999]])
def test_unusable_terminal_observations_in_offline_datasets_are_replaced(terminal_observation):
    spec = Spec(
        observation_space=TerminalEnv.observation_space, action_space=CounterEnv.action_space
    )
    dataset = {"observations": [[0], [1]], "next_observations": [[1], terminal_observation]}
    dataset |= {"actions": [0, 0], "rewards": [0, 0]}
    transitions = load_dataset(dataset | {"terminations": [0, 1]}, spec)
    assert transitions.next_observation.tolist() == [[1], [1]]
    if terminal_observation != [-999]:
        with pytest.raises(UsageError, match="contains nan in row 1"):
            load_dataset(dataset | {"terminations": [0, 0]}, spec)


@pytest.mark.parametrize(
    "sample_value", [np.random.normal, random.random, lambda: np.random.default_rng().random()]
)
def test_process_wide_generators_follow_the_episode_seed(sample_value, caplog):
    np.random.seed(0)
    np.random.normal()
    caller_states = np.random.get_state(), random.getstate()
    with EnvFactory(FunctionEnv, {"get_observation": lambda _: np.array([sample_value()])}) as envs:
        first_env, second_env = envs.make_local_envs(2)
        expected = collect_observations(first_env, 600)
        assert len(np.unique(expected)) > 590
        collect_observations(second_env, 3, first_seed=999)
        assert (collect_observations(second_env, 600) == expected).all()
    np.testing.assert_equal((np.random.get_state(), random.getstate()), caller_states)
    assert not caplog.text


def test_late_sampling_from_the_random_module_is_reported(caplog):
    def get_observation(env):
        return np.array([random.random() if env.total_steps > 600 else 0.0])

    with EnvFactory(FunctionEnv, {"get_observation": get_observation}) as envs:
        collect_observations(envs.first_env, 1000)
    assert caplog.text.count("this run cannot be repeated") == 1


class ModuleGeneratorEnv(CounterEnv):
    def step(self, action):
        MODULE_GENERATOR.random()
        return super().step(action)


def make_generator_env(generator, *, is_sampled=True, is_reseeded=False):
    def get_observation(env):
        if is_reseeded and not env.step_count:
            env.source.seed(env.np_random_seed)
        return np.array([env.source.random() if is_sampled and env.step_count else 0.0])

    return FunctionEnv(get_observation, source=generator)


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (lambda: make_generator_env(np.random.default_rng()), "FunctionEnv.source"),
        (lambda: make_generator_env(np.random.RandomState()), "FunctionEnv.source"),
        (lambda: make_generator_env(random.Random()), "FunctionEnv.source"),
        (lambda: RandomWalkEnv(seeded=False), "an np_random"),
        (ModuleGeneratorEnv, "MODULE_GENERATOR"),
        (lambda: CounterEnv(length=np.random.randint(5, 9)), "while it constructs"),
        (lambda: make_generator_env(np.random.default_rng(), is_sampled=False), None),
        (lambda: make_generator_env(np.random.RandomState(), is_reseeded=True), None),
        (lambda: make_generator_env(random.Random(), is_reseeded=True), None),
    ],
)
def test_unseeded_generator_is_reported_by_name(make_env, expected, caplog):
    with EnvFactory(make_env, {}) as envs:
        collect_observations(envs.first_env, 40)
    assert [expected in message for message in caplog.messages] == [True] * bool(expected)


def test_check_reports_a_process_wide_generator_without_replaying():
    def get_observation(env):
        return np.array([random.random() if env.step_count else 0.0])

    state = random.getstate()
    report = plywise.check(lambda: FunctionEnv(get_observation), steps=20)
    (finding,) = get_problems(report)
    assert finding.topic == "seeding" and "samples from random" in finding.text
    assert random.getstate() == state


def test_non_terminating_episode_on_a_non_simulator_adds_no_actions_to_checkpoints(caplog):
    options = SMALL_ON_POLICY | {"eval_episodes": 0, "env_kwargs": {"length": 10**9}}
    plywise.train("a2c", CounterEnv, out="run", **options)
    arrays, _ = RunDirectory("run").load_latest_checkpoint()
    assert (arrays["collector/length"].tolist(), arrays["collector/actions"].size) == ([12, 12], 0)
    plywise.resume("run", env=CounterEnv, steps=32, simulator=True)
    assert "their actions were not recorded" in caplog.text


@pytest.mark.parametrize(("time_limit", "expected"), [(None, [4, 0, 0]), (99, [4, 8, 12])])
def test_simulator_records_a_bounded_number_of_actions(time_limit, expected, monkeypatch):
    monkeypatch.setattr("plywise.collectors.action_log.MAX_RECORDED_VALUES", 5)
    with EnvFactory(CounterEnv, {"length": 10**9}, simulator=True) as envs:
        envs.first_env.time_limit = time_limit
        action_log, snapshots = ActionLog(envs.make_vector_env(1), envs.first_env, 0, 1), []
        action_log.begin_episodes()
        for _ in range(3):
            for _ in range(4):
                action_log.step(np.int32([1]))
            snapshots.append(action_log.get_snapshot())
    stored_snapshots = [action_log.to_arrays(snapshot) for snapshot in snapshots]
    assert [arrays["action_count"].item() for arrays in stored_snapshots] == expected
    assert len(stored_snapshots[-1]["actions"]) == expected[-1]


@pytest.mark.parametrize(
    ("low", "high", "is_wide"),
    [
        (-1e6, 1e6, True),
        (-100, 100, True),
        (0, 1e4, True),
        (0, 255, False),
        (-2, 2, False),
        (-np.inf, np.inf, False),
        (0, np.finfo(np.float32).max, False),
    ],
)
def test_only_wide_finite_action_bounds_are_reported(low, high, is_wide):
    space = spaces.Dict(gear=spaces.Discrete(2), torque=spaces.Box(low, high, (2,)))
    assert ("action['torque'] has bounds" in (describe_wide_action_bounds(space) or "")) == is_wide


def test_check_reports_wide_action_bounds():
    def make_env():
        return FunctionEnv(lambda _: np.zeros(1), action_space=spaces.Box(-1e6, 1e6, (1,)))

    (finding,) = get_problems(plywise.check(make_env, steps=10))
    assert (finding.topic, finding.level) == ("actions", "warning") and "bound" in finding.text


def test_each_instance_gets_copied_containers_and_shared_objects():
    def make_env(queue, goal, weights, module):
        assert (queue, goal, module) == ({"jobs": [1, 2]}, (0, Path("a")), sys)
        assert weights.tolist() == [0, 0]
        queue["jobs"].pop()
        weights += 1
        return CounterEnv()

    kwargs = {"queue": {"jobs": [1, 2]}, "goal": (0, Path("a")), "weights": np.zeros(2)}
    with EnvFactory(make_env, kwargs | {"module": sys}) as envs:
        assert len(envs.make_local_envs(3)) == 3
    assert kwargs["queue"] == {"jobs": [1, 2]}


def test_check_suggests_python_for_arguments_that_json_would_change():
    Path("task.py").write_text(
        "from probe_envs import CounterEnv\ndef make(goal): return CounterEnv()\n"
    )
    command = plywise.check("task.py:make", env_kwargs={"goal": (0, 3)}, steps=10).command
    assert command == "plywise.train('ppo', 'task.py:make', env_kwargs={'goal': (0, 3)})"


class GlobalRngEnv(CounterEnv):
    def __init__(self, goal, path):
        assert (goal, path) == ((0, 3), Path("map"))
        super().__init__()

    def step(self, action):
        observation, _, *other_values = super().step(action)
        return observation + np.random.random(), random.random(), *other_values


@pytest.mark.slow
def test_run_with_process_wide_generators_is_identical_in_a_worker_and_after_resume():
    options = SMALL_ON_POLICY | {
        "simulator": True,
        "env_kwargs": {"goal": (0, 3), "path": Path("map")},
    }
    plywise.train("a2c", GlobalRngEnv, out="uninterrupted", workers=0, **options)
    plywise.train("a2c", GlobalRngEnv, out="resumed", workers=1, **options | {"steps": 8})
    plywise.resume(
        "resumed", env=GlobalRngEnv, env_kwargs=options["env_kwargs"], steps=24, workers=0
    )
    assert_same_run("uninterrupted", "resumed", compare_metrics=False)


def test_inner_time_limit_does_not_truncate_steps_added_by_a_wrapper():
    with EnvFactory(lambda: gymnasium.Wrapper(TimeLimit(CounterEnv(), 5)), {}) as envs:
        assert (envs.get_step_limit(100), envs.get_step_limit(2)) == (100, 5)
