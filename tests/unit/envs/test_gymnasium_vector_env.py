"""Gymnasium vector environments: their spaces and masks, evaluation, and invalid input."""

import functools

import gymnasium
import numpy as np
import pytest
import vector_probes as probes
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from vector_probes import NativeCountingEnvs, make_counting_envs

import plywise
from plywise import RunError, UsageError
from plywise.core.errors import Stopped
from plywise.envs.factory import EnvFactory

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode
TINY_PPO = {"steps": 32, "rollout_steps": 4, "hidden_sizes": [4], "epochs": 1, "eval_episodes": 4}


def select_legal_action(observation, action_mask):
    return 5 + int(action_mask.argmax())


class NestedEnv(gymnasium.Env):
    """Ends after two steps, with a NaN observation if it terminates."""

    observation_space = spaces.Dict(position=spaces.Box(0, 9, (1,)), phase=spaces.Discrete(3))
    action_space = spaces.Dict(gear=spaces.MultiDiscrete([2, 2]), force=spaces.Box(2, 4, (1,)))

    def __init__(self, terminates):
        self._terminates = terminates

    def reset(self, *, seed=None, options=None):
        self._step_index = 0
        return {"position": np.zeros(1, np.float32), "phase": 0}, {}

    def action_masks(self):
        return {"gear": np.array([1, self._step_index == 1, 0, 1])}

    def step(self, action):
        self._step_index += 1
        is_done = self._step_index == 2
        position = np.full(1, np.nan) if is_done and self._terminates else action["force"]
        observation = {"position": position.astype(np.float32), "phase": self._step_index}
        return observation, action["gear"][1], is_done and self._terminates, is_done, {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_spaces_mask_methods_and_invalid_terminal_observations(mode):
    envs = SyncVectorEnv([lambda: NestedEnv(True), lambda: NestedEnv(False)], autoreset_mode=mode)
    with EnvFactory(envs, {}) as env_factory:
        env = env_factory.make_training_env(2)
        assert env.reset([0, 1]).action_mask.tolist() == [[1, 0, 0, 1]] * 2
        first_step = env.step(np.array([[0, 1, -1], [0, 1, 0]], np.float32))
        last_step = env.step(np.array([[0, 1, 0], [0, 1, 1]], np.float32))
    assert first_step.action_mask.tolist() == [[1, 1, 0, 1]] * 2
    assert first_step.observation.tolist() == [[0, 1, 0, 2], [0, 1, 0, 3]]
    assert last_step.observation.tolist() == [[0, 1, 0, 2], [0, 0, 1, 4]]
    assert (last_step.terminated.tolist(), last_step.truncated.tolist()) == ([1, 0], [0, 1])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_evaluation_runs_a_fixed_quota_per_instance_and_does_not_close_it(mode):
    envs = NativeCountingEnvs(mode)
    envs.get_episode_length = lambda instance, episode: 1 + 3 * instance
    result = plywise.evaluate(select_legal_action, envs, episodes=8)
    assert result.lengths == [1, 4, 7, 10] * 2
    assert result.returns[:2] == [1, 11 + 12 + 13 + 14]
    assert not envs.closed


def test_sync_vector_env_is_evaluated_on_the_episodes_of_single_environments():
    envs = gymnasium.make_vec("Pendulum-v1", 3, max_episode_steps=5)
    result, expected = (
        plywise.evaluate(lambda observation: observation[:1] / 3, env, episodes=4, max_steps=5)
        for env in (envs, "Pendulum-v1")
    )
    assert result.returns == expected.returns and result.cut == 0


def test_factory_receives_num_envs_and_its_environments_are_closed():
    created_envs = []

    def make_envs(num_envs=6):
        created_envs.append(NativeCountingEnvs(NEXT_STEP, num_envs))
        return created_envs[-1]

    with EnvFactory(make_envs, {}) as env_factory:
        assert env_factory.batched_envs.default_size == 6
        env_factory.make_training_env(3)
        assert [env.closed for env in created_envs] == [True, False]
        env_factory.make_vector_env(2)
    assert [(env.num_envs, env.closed) for env in created_envs] == [(6, 1), (3, 1), (2, 1)]


def test_global_generators_are_seeded_and_an_exit_is_reported():
    class GlobalStateEnvs(NativeCountingEnvs):
        def reset(self, **kwargs):
            return np.random.rand(4, 3), super().reset(**kwargs)[1]

        def step(self, actions):
            raise SystemExit(3)

    with EnvFactory(GlobalStateEnvs(NEXT_STEP), {}) as env_factory:
        env = env_factory.make_training_env(4)
        first, second, third = (env.reset([seed] * 4).observation for seed in (1, 2, 1))
        with pytest.raises(RunError, match=r"step called sys.exit\(3\)"):
            env.step(np.zeros(4, int))
    assert (first == third).all() and (first != second).all()


@pytest.mark.parametrize(
    ("error", "is_stop_requested", "expected_type"),
    [
        (KeyboardInterrupt(KeyboardInterrupt()), True, Stopped),
        (BrokenPipeError(), True, Stopped),
        (EOFError(), True, Stopped),
        (KeyboardInterrupt(), True, KeyboardInterrupt),
        (BrokenPipeError(), False, BrokenPipeError),
    ],
)
def test_subprocess_error_after_a_stop_request_stops_the_run(
    error, is_stop_requested, expected_type
):
    def raise_error(actions):
        raise error

    with EnvFactory(make_native_envs(step=raise_error), {}) as env_factory:
        env_factory.watch_stop_request(lambda: is_stop_requested)
        (env := env_factory.make_training_env(4)).reset([0] * 4)
        with pytest.raises(expected_type) as error_info:
            env.step(np.zeros(4, int))
    assert error_info.type is expected_type


def make_native_envs(mode=NEXT_STEP, **attributes):
    vars(envs := NativeCountingEnvs(mode)).update(attributes)
    return envs


def declare_mode(declared_mode, actual_mode):
    return make_native_envs(actual_mode, metadata={"autoreset_mode": declared_mode})


def make_pipe_envs():
    """Returns an `AsyncVectorEnv` without shared memory that has not started any process."""
    envs = object.__new__(AsyncVectorEnv)
    vars(envs).update(
        vars(make_native_envs(shared_memory=False, close=lambda **kwargs: None)),
        single_observation_space=probes.OBSERVATION_SPACE,
        single_action_space=probes.ACTION_SPACE,
        call=lambda *arguments: (False,),
    )
    return envs


def normalise_instances():
    wrappers = [gymnasium.wrappers.NormalizeReward]
    return gymnasium.make_vec("Pendulum-v1", 4, wrappers=wrappers)


@pytest.mark.parametrize(
    ("make_envs", "options", "message"),
    [
        (make_native_envs, {"num_envs": 3}, "num_envs is 3, but .* of 4 instances"),
        (make_native_envs, {"eval_every": 10}, "eval_every=10 requires evaluations during"),
        (make_native_envs, {"until": 1.0}, "until requires evaluations during"),
        (make_native_envs, {"env_kwargs": {"size": 1}}, "is already constructed"),
        (make_native_envs, {"workers": 2}, "workers has no effect"),
        (make_native_envs, {"workers": 2, "cluster": "127.0.0.1:1"}, "divide the 4 instances"),
        (lambda: make_native_envs(metadata={}), {}, "autoreset mode of .* 4 instances.* is None"),
        (lambda: declare_mode("later", NEXT_STEP), {}, "autoreset mode .* is 'later'"),
        (lambda: make_native_envs(batch_size=2), {}, "4 instances .* batch_size=2"),
        (lambda: make_native_envs(closed=True), {}, "is closed"),
        (make_pipe_envs, {}, "shared_memory=False"),
        (normalise_instances, {}, "NormalizeReward, whose running statistics"),
        (lambda: vector_wrappers.NormalizeReward(make_native_envs()), {}, "in NormalizeReward"),
        (lambda: vector_wrappers.DictInfoToList(make_native_envs()), {}, "remove the wrapper"),
    ],
)
def test_invalid_instance_is_rejected_before_training(make_envs, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        plywise.train("ppo", make_envs(), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_size_contradictions_of_factories_and_evaluations_are_rejected(tmp_path):
    with pytest.raises(UsageError, match="of 4 instances, but num_envs is 3"):
        plywise.train("ppo", lambda num_envs: make_native_envs(), num_envs=3, out=tmp_path)
    with pytest.raises(UsageError, match=r"num_envs is 3, but .* of 4 .* from env_kwargs"):
        make_envs = functools.partial(NativeCountingEnvs, NEXT_STEP)
        plywise.train("ppo", make_envs, num_envs=3, env_kwargs={"num_envs": 4}, out=tmp_path)
    with pytest.raises(UsageError, match=r"num_envs is 5, but .* of 4 instances"):
        plywise.evaluate(select_legal_action, make_native_envs(), num_envs=5)


@pytest.mark.parametrize(
    ("declared_mode", "actual_mode", "message"),
    [
        (SAME_STEP, NEXT_STEP, r"SAME_STEP, but instance 0 of 4 .* without info\['final_obs'\]"),
        (NEXT_STEP, SAME_STEP, r"NEXT_STEP, but instance 0 of 4 returned info\['final_obs'\]"),
    ],
)
def test_wrongly_declared_mode_is_detected(declared_mode, actual_mode, message):
    with pytest.raises(UsageError, match=message):
        plywise.evaluate(select_legal_action, declare_mode(declared_mode, actual_mode))


def test_planner_rejects_a_vector_env():
    env_factory = EnvFactory(make_native_envs(), {}, restorable=True)
    with env_factory, pytest.raises(UsageError, match="pass a factory of single environments"):
        env_factory.make_simulator(1)


@pytest.mark.slow
def test_check_reports_the_size_and_mode():
    envs = gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point")
    result = plywise.check(envs, steps=200, simulator=True)
    findings = {finding.topic: finding for finding in result.findings}
    assert "3 instances, with the autoreset mode NEXT_STEP" in findings["copies"].text
    assert {finding.level for finding in result.findings} == {"ok", "note"}
    assert "ppo" in result.fits and "pi-iw" in result.unfit and "'ppo', envs" in result.command


@pytest.mark.slow
def test_instance_trains_resumes_and_is_evaluated(tmp_path, caplog):
    envs = NativeCountingEnvs(NEXT_STEP)
    envs.get_episode_length = lambda instance, episode: 1 + instance
    run = plywise.train("ppo", envs, out=tmp_path, log_info=["cost"], **TINY_PPO)
    assert (run.config["num_envs"], run.config["eval_every"], run.summary["steps"]) == (4, 0, 32)
    assert "evaluated only after training" in caplog.text
    assert run.history[-1]["eval/mean_length"] == 2.5
    with pytest.raises(UsageError, match=r"num_envs is 4, but .* of 2 instances"):
        plywise.resume(tmp_path, env=make_counting_envs(NEXT_STEP, 2), steps=64)
    options = TINY_PPO | {"steps": 64, "log_info": ["cost"]}
    run = plywise.train("ppo", envs, out=tmp_path, resume=True, **options)
    assert run.summary["steps"] == 64
    assert plywise.evaluate(run.policy, envs, episodes=6).lengths == [1, 2, 3, 4, 1, 2]
    assert not envs.closed
