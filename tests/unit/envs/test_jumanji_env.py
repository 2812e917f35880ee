"""The Jumanji adapter: its specs, masks, time limits and assets."""

import jax
import numpy as np
import pytest
from assertions import assert_same_run
from gymnasium import spaces
from jax_tasks import PPO, RUN

import plywise
from plywise.core.errors import UsageError
from plywise.envs.factory import EnvFactory

jumanji = pytest.importorskip("jumanji")
specs, wrappers = map(pytest.importorskip, ("jumanji.specs", "jumanji.wrappers"))
jumanji_specs = pytest.importorskip("plywise.envs.adapters.jumanji_specs")

SMALL_SNAKE = {"num_rows": 2, "num_cols": 3}


@pytest.fixture(autouse=True)
def _allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize(
    ("spec", "mask_shape", "expected_space", "expected_joint_shape"),
    [
        (specs.DiscreteArray(4), (4,), spaces.Discrete(4), None),
        (specs.BoundedArray((), int, -1, 1), None, spaces.Discrete(3, start=-1), None),
        (specs.MultiDiscreteArray(np.array([6, 3])), None, spaces.MultiDiscrete([6, 3]), None),
        (specs.MultiDiscreteArray(np.array([4, 4])), (2, 4), spaces.MultiDiscrete([4, 4]), None),
        (specs.MultiDiscreteArray(np.array([4, 4])), (4, 4), spaces.Discrete(16), (4, 4)),
        (specs.BoundedArray((2,), int, 0, 5), (2, 5), spaces.MultiDiscrete([5, 5]), None),
        (specs.BoundedArray((2, 2), float, -1, 1), None, spaces.Box(-1, 1, (2, 2)), None),
    ],
)
def test_action_spec_is_converted(spec, mask_shape, expected_space, expected_joint_shape):
    actual = jumanji_specs.to_action_space("Env", spec, mask_shape)
    assert actual == (expected_space, expected_joint_shape)


@pytest.mark.parametrize(
    ("spec", "mask_shape", "message"),
    [
        (specs.Spec(dict, arm=specs.DiscreteArray(2)), None, "nested, with the fields arm"),
        (specs.Array((2,), int), None, "unbounded array of int32"),
        (specs.Array((2,), float), (2,), "its action is continuous"),
        (specs.DiscreteArray(4), (5,), r"shape \(5,\), and its action has 4 .* neither"),
        (specs.MultiDiscreteArray(np.array([2, 2])), (2, 2), "matches both"),
    ],
)
def test_unsupported_action_spec_is_rejected(spec, mask_shape, message):
    with pytest.raises(UsageError, match=message):
        jumanji_specs.to_action_space("Env", spec, mask_shape)


def test_time_limit_is_a_truncation_unless_the_step_also_terminates():
    with EnvFactory("jumanji/Snake-v1", SMALL_SNAKE | {"time_limit": 1}) as envs:
        vector_env = envs.make_vector_env(4)
        is_legal = vector_env.reset([0] * 4).action_mask[0]
        time_step = vector_env.step(np.arange(4, dtype=np.int32))
    assert 0 < is_legal.sum() < 4 and envs.first_env.inner.time_limit == 1
    assert time_step.truncated.tolist() == is_legal.tolist() == (~time_step.terminated).tolist()
    observation = envs.spec.observations.decode_row(time_step.observation[is_legal.argmax()])
    assert observation["step_count"] == 1 == envs.spec.observation_space["step_count"].high


def test_state_without_a_legal_action_allows_all_actions():
    with EnvFactory("jumanji/Snake-v1", {"num_rows": 1, "num_cols": 1}) as envs:
        time_step = envs.make_vector_env(1).reset([0])
    observation = envs.spec.observations.decode_row(time_step.observation[0])
    assert time_step.action_mask.all() and not observation["action_mask"].any()


def test_joint_action_is_a_row_major_index_into_the_mask():
    generators = pytest.importorskip("jumanji.environments.logic.minesweeper.generator")
    kwargs = {"generator": generators.UniformSamplingGenerator(2, 3, num_mines=0)}
    with EnvFactory("jumanji/Minesweeper-v0", kwargs) as envs:
        vector_env = envs.make_vector_env(1)
        vector_env.reset([0])
        time_step = vector_env.step(np.int32([3]))
    board = envs.spec.observations.decode_row(time_step.observation[0])["board"]
    assert board.tolist() == [[-1, -1, -1], [0, -1, -1]]
    assert time_step.action_mask[0].tolist() == [True, True, True, False, True, True]


def test_reward_vector_is_summed_and_extras_are_logged():
    class IndexedRewards(wrappers.Wrapper):
        def step(self, state, action):
            state, output = self._env.step(state, action)
            return state, output.replace(reward=np.float32([1, 2]), extras={"score": 7})

    def make_env():
        return IndexedRewards(jumanji.make("Knapsack-v1"))

    with EnvFactory(make_env, {}, info_keys=["score"]) as envs:
        vector_env = envs.make_vector_env(1)
        vector_env.reset([0])
        time_step = vector_env.step(np.int32([0]))
    assert (time_step.rewards.item(), time_step.info.item()) == (3, 7)


@pytest.mark.slow
def test_run_resumes_exactly_acts_on_native_observations_and_renders():
    options = PPO | RUN | {"steps": 16, "env_kwargs": SMALL_SNAKE | {"time_limit": 2}}
    uninterrupted_run = plywise.train("ppo", "jumanji/Snake-v1", **options)
    stopped_run = plywise.train("ppo", "jumanji/Snake-v1", callbacks=lambda *_: True, **options)
    assert_same_run(plywise.resume(stopped_run), uninterrupted_run)
    observation = jumanji.make("Snake-v1", **SMALL_SNAKE).observation_spec.generate_value()
    observation = observation._replace(action_mask=np.arange(4) == 2)
    assert plywise.load(stopped_run).act(observation) == 2
    assert plywise.watch(stopped_run, out="snake.gif").view == "environment"


def test_auto_reset_wrapper_is_rejected():
    with pytest.raises(UsageError, match="remove AutoResetWrapper"):
        EnvFactory(lambda: wrappers.AutoResetWrapper(jumanji.make("Snake-v1")), {})


def test_sokoban_reads_only_the_local_cache(monkeypatch, tmp_path):
    generators = pytest.importorskip("jumanji.environments.routing.sokoban.generator")
    monkeypatch.setattr(generators, "hf_hub_download", lambda **_: pytest.fail("download"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    command = "hf download InstaDeepAI/boxoban-levels unfiltered-train.npy"
    with pytest.raises(UsageError, match=f"run: {command}"):
        EnvFactory("jumanji/Sokoban-v0", {})
    repository = tmp_path / "models--InstaDeepAI--boxoban-levels"
    (repository / "snapshots/main").mkdir(parents=True)
    np.save(repository / "snapshots/main/unfiltered-train.npy", np.zeros((1, 10, 10, 2)))
    with EnvFactory("jumanji/Sokoban-v0", {}) as envs:
        assert envs.spec.action_space == spaces.Discrete(4)
