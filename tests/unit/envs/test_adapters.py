"""Adapters for Gymnasium, Gymnax, Pgx and Atari environments."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collection_helpers import collect_transitions
from probe_envs import CounterEnv

import plywise
from plywise import UsageError
from plywise.core.agent import Sampling
from plywise.envs.factory import EnvFactory
from plywise.replay.buffer import ReplayBuffer


def test_only_known_suites_are_treated_as_simulators():
    gymnasium.register("Custom-v0", entry_point="probe_envs:CounterEnv")
    for source, is_simulator in [("CartPole-v1", True), ("Custom-v0", False), (CounterEnv, False)]:
        with EnvFactory(source, {}) as envs:
            assert envs.first_env.is_simulator == is_simulator


@pytest.mark.slow
@pytest.mark.usefixtures("_optimize_run_time")
def test_env_kwargs_do_not_change_the_selected_pgx_game():
    with jax.numpy_rank_promotion("allow"), EnvFactory("pgx/go_9x9", {"komi": 6.5}) as envs:
        assert envs.spec.action_space.n == 82
        assert envs.spec.perfect_information


def test_missing_optional_dependency_names_its_extra(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    required_extras = {
        "ALE/Pong-v5": "atari",
        "gymnax/Catch-bsuite": "compiled",
        "Hopper-v5": "mujoco",
        "jumanji/Snake-v1": "jumanji",
        "playground/CartpoleBalance": "playground",
    }
    for name, extra in (required_extras | {"LunarLander-v3": "box2d"}).items():
        with pytest.raises(UsageError, match=rf"plywise\[{extra}\]"):
            EnvFactory(name, {})


@pytest.mark.parametrize(("module", "name"), [("Box2D", "LunarLander-v3"), ("mujoco", "Hopper-v5")])
def test_physics_environments_are_deterministic_given_a_seed(module, name):
    pytest.importorskip(module)
    with EnvFactory(name, {}) as envs:
        env, action = envs.first_env, envs.spec.action_space.sample()
        observations = []
        for _ in range(2):
            env.reset(3)
            observations.append(env.step(action).observation)
        assert (
            env.is_simulator
            and observations[0].any()
            and (observations[0] == observations[1]).all()
        )


def test_gymnax_adapter_matches_native_step_and_keeps_final_observations():
    gymnax = pytest.importorskip("gymnax")
    transitions = collect_transitions("gymnax/Pendulum-v1", 5, num_envs=2, max_steps_in_episode=3)
    assert (
        transitions.truncated[:, 0].tolist() == [0, 0, 1, 0, 0] and not transitions.terminated.any()
    )
    env, parameters = gymnax.make("Pendulum-v1")
    _, state = env.reset(jax.random.key(0), parameters)
    for step_index in range(5):
        cosine, sine, speed = transitions.observation[step_index, 0]
        state = state.replace(theta=np.arctan2(sine, cosine), theta_dot=speed)
        # The normalised action 1 is the environment's maximum torque.
        observation, _, reward, *_ = env.step(
            jax.random.key(0), state, jnp.float32([2]), parameters
        )
        np.testing.assert_allclose(
            transitions.next_observation[step_index, 0], observation, atol=1e-5
        )
        assert transitions.reward[step_index, 0] == pytest.approx(float(reward), abs=1e-4)
    assert (transitions.observation[3] != transitions.next_observation[2]).all()


def test_atari_is_preprocessed_and_replay_rebuilds_frame_stacks():
    pytest.importorskip("ale_py")
    kwargs = {"max_num_frames_per_episode": 60}
    transitions = collect_transitions("ALE/Pong-v5", 30, **kwargs)
    with EnvFactory("ALE/Pong-v5", kwargs) as envs:
        spec = envs.spec
    assert (spec.observation_space.shape, transitions.observation.dtype) == ((4, 84, 84), np.uint8)
    assert transitions.truncated.sum() > 1 and not transitions.terminated.any()
    assert (
        100_000
        * ReplayBuffer(transitions, plywise.SAC().make_sampling(spec), spec.frames).row_bytes
        < 1e9
    )

    buffer = ReplayBuffer(
        transitions, Sampling(replay_size=60, batch_size=200, window=2), spec.frames
    )
    transitions = transitions._replace(extras=np.arange(30)[:, None])
    batch, _ = jax.jit(
        lambda: buffer.sample(buffer.add(buffer.init(), transitions), jax.random.key(0))
    )()
    records, valid_mask = jax.device_get(batch.rows), np.asarray(batch.steps > 0)
    step_indices = records.extras[valid_mask, 0]
    assert len(set(step_indices)) > 25
    np.testing.assert_array_equal(
        records.observation[valid_mask, 0], transitions.observation[step_indices, 0]
    )
    np.testing.assert_array_equal(
        records.observation[valid_mask, 1], transitions.next_observation[step_indices, 0]
    )


def test_shared_atari_emulator_is_rejected_for_two_instances():
    emulator = pytest.importorskip("ale_py").AtariVectorEnv("pong", 1)
    with EnvFactory(lambda: emulator, {}) as envs, pytest.raises(UsageError, match="twice"):
        envs.make_training_env(2)


def test_gymnax_wrapper_is_rejected_instead_of_bypassed():
    gymnax, wrappers = map(pytest.importorskip, ("gymnax", "gymnax.wrappers"))
    env, parameters = gymnax.make("CartPole-v1")
    with pytest.raises(UsageError, match="LogWrapper overrides reset"):
        EnvFactory(lambda: (wrappers.LogWrapper(env), parameters), {})
    with EnvFactory("gymnax/DeepSea-bsuite", {"size": 5, "deterministic": False}) as envs:
        assert envs.spec.observation_space.shape == (5, 5)
        assert not envs.first_env.parameters.deterministic


def test_annotations_may_use_names_imported_only_for_type_checking():
    class AnnotatedEnv(CounterEnv):
        def reset(self, *, seed=None, options=None) -> tuple[NotImported, dict]:
            return super().reset(seed=seed)

    def select_action(observation: NotImported):
        return 0

    assert plywise.evaluate(select_action, AnnotatedEnv, episodes=1).mean == 8
    with pytest.raises(UsageError, match="in an annotation name 'NotImported'"):
        plywise.train("a2c", AnnotatedEnv, workers=1)
