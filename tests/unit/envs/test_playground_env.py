"""The MuJoCo Playground adapter, on a counter with Playground's interface and on a real task."""

import contextlib
import ctypes.util
from collections import namedtuple
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_same_run
from jax_tasks import PPO, RUN

import plywise
from plywise.core.errors import UsageError
from plywise.envs.factory import EnvFactory
from plywise.tools.video.env_renderers import PlaygroundRenderer, use_headless_drivers

playground = pytest.importorskip("mujoco_playground")
mujoco, mjx = map(pytest.importorskip, ("mujoco", "mujoco.mjx"))
adapter = pytest.importorskip("plywise.envs.adapters.playground_env")
ConfigDict = pytest.importorskip("ml_collections").ConfigDict

MODEL_XML = '<mujoco><worldbody><body><geom size="1" mass="2"/></body></worldbody></mujoco>'


class Counter(playground.MjxEnv):
    """Observes its step count, rewards it, and is done at `terminal_step`."""

    xml_path, action_size, mj_model = "", 1, mujoco.MjModel.from_xml_string(MODEL_XML)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, terminal_step=-1, **config):
        super().__init__(ConfigDict({"ctrl_dt": 1, "sim_dt": 1, "episode_length": 5} | config))
        self._terminal_step, self._mjx_model = terminal_step, mjx.put_model(self.mj_model)

    def _observe(self, count):
        return {"state": jnp.float32([count]), "privileged_state": self.mjx_model.body_mass[1:]}

    def reset(self, rng):
        return playground.State(None, self._observe(0), 0.0, 0.0, {"push": 0.0}, {"count": 0})

    def step(self, state, action):
        # Like Playground's own tasks, this modifies its argument.
        state.info["count"] += 1
        state.metrics["push"], count = action[0], state.info["count"]
        done = jnp.float32(count == self._terminal_step)
        return state.replace(obs=self._observe(count), reward=jnp.float32(count), done=done)


def randomise_mass(model, keys):
    factors = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=2, maxval=3))(keys)
    axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
    return model.replace(body_mass=factors * model.body_mass[None]), axes


def step_env(make_env, step_count, info_keys=()):
    """Returns the time steps of two instances under the action 2, which is out of bounds."""
    with EnvFactory(make_env, {}, info_keys=info_keys) as env_factory:
        vector_env = env_factory.make_vector_env(2)
        time_steps = [vector_env.reset([1, 2])]
        time_steps += [vector_env.step(np.full((2, 1), 2, np.float32)) for _ in range(step_count)]
    return env_factory, jax.tree.map(lambda *leaves: np.stack(leaves), *time_steps)


def test_action_repeat_sums_rewards_and_counts_towards_the_episode_length():
    env_factory, time_steps = step_env(lambda: Counter(action_repeat=2), 3, ["push", "count"])
    assert env_factory.first_env.time_limit == 3
    assert env_factory.spec.privileged_keys == ("privileged_state",)
    assert time_steps.rewards[1:, 0, 0].tolist() == [1 + 2, 3 + 4, 5 + 6]
    assert time_steps.truncated[:, 0].tolist() == [False, False, False, True]
    assert not time_steps.terminated.any() and time_steps.observation[-1, 0].tolist() == [2, 6]
    assert time_steps.info[-1, 0].tolist() == [1, 6]


def test_termination_stops_the_repeat_and_takes_precedence_over_the_time_limit():
    _, time_steps = step_env(lambda: Counter(5, action_repeat=3), 2)
    assert time_steps.rewards[1:, 0, 0].tolist() == [1 + 2 + 3, 4 + 5]
    assert time_steps.terminated[:, 0].tolist() == [False, False, True]
    assert not time_steps.truncated.any() and time_steps.observation[-1, 0, 1] == 5


def test_randomiser_gives_each_episode_its_own_model():
    env = Counter()
    _, time_steps = step_env(lambda: (env, randomise_mass), 1)
    masses = time_steps.observation[..., 0]
    assert masses[0].tolist() == masses[1].tolist() and masses[0, 0] != masses[0, 1]
    assert masses.min() >= 4 and env.mjx_model.body_mass[1] == 2


@pytest.mark.slow
def test_randomised_run_resumes_exactly_and_acts_without_the_privileged_state():
    def make_env():
        return Counter(), randomise_mass

    uninterrupted_run = plywise.train("ppo", make_env, steps=16, **PPO | RUN)
    stopped_run = plywise.train("ppo", make_env, steps=16, callbacks=lambda *_: True, **PPO | RUN)
    assert_same_run(plywise.resume(stopped_run, env=make_env), uninterrupted_run)
    assert plywise.load(stopped_run).act({"state": [0.0]}).shape == (1,)


@pytest.mark.slow
def test_named_task_applies_env_kwargs_and_matches_native_mujoco():
    kwargs = {"episode_length": 1, "ctrl_dt": 0.02}
    with jax.numpy_rank_promotion("allow"), EnvFactory("playground/PointMass", kwargs) as envs:
        vector_env, model = envs.make_vector_env(1), envs.first_env.inner.mj_model
        data = mujoco.MjData(model)
        data.qpos, data.qvel = vector_env.reset([0]).observation.reshape(2, 2)
        data.ctrl = 1, -0.5
        time_step = vector_env.step(np.float32([data.ctrl]))
    mujoco.mj_step(model, data, envs.first_env.inner.n_substeps)
    np.testing.assert_allclose(time_step.observation[0], [*data.qpos, *data.qvel], 1e-3)
    assert time_step.truncated[0] and not envs.spec.privileged_keys


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="requires EGL")
def test_state_is_rendered_without_a_display():
    model = mujoco.MjModel.from_xml_string(MODEL_XML.replace("<body>", "<body><freejoint/>"))
    env, data = SimpleNamespace(mj_model=model, dt=0.1), mujoco.MjData(model)
    frames = []
    with use_headless_drivers(), contextlib.ExitStack() as stack:
        renderer = PlaygroundRenderer(env, 2, stack)
        for height in 0, 100:
            data.qpos[2] = height
            fields = {name: getattr(data, name)[None] for name in adapter.RENDERED_FIELDS}
            state = playground.State(namedtuple("Data", fields)(**fields), *[None] * 5)
            snapshot = SimpleNamespace(simulator_states=adapter.PlaygroundState(state, None))
            frames.append(renderer.render_frame(snapshot))
    assert renderer.fps == 5 and frames[0].any() and not frames[1].any()


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("CartpoleBalanse", {}, "did you mean 'playground/CartpoleBalance'"),
        ("CartpoleBalance", {"episode_lenght": 5}, "did you mean 'episode_length'"),
        ("CartpoleBalance", {"episode_length": "long"}, "episode_length"),
        ("CartpoleBalance", {"action_repeat": 0}, "action_repeat must be at least 1"),
        ("CartpoleBalance", {"impl": "warp"}, "impl='warp', but plywise supports only"),
        ("CartpoleBalance", {"vision": True}, "vision, which requires Warp"),
        ("CartpoleBalance", {"domain_randomisation": True}, "no randomiser .* Go1Getup"),
        ("Go1Getup", {"reward_config": {"scales": {"torque": 0}}}, "reward_config.scales.torques"),
        ("Go1Getup", {"domain_randomisation": True}, "run: .*ensure_menagerie_exists"),
        ("PandaPickCube", {}, "requires MuJoCo Menagerie in .*missing"),
    ],
)
def test_invalid_task_is_rejected_without_a_download(name, kwargs, message, monkeypatch, tmp_path):
    mjx_env = playground.registry.mjx_env
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "missing")
    monkeypatch.setattr(mjx_env, "ensure_menagerie_exists", lambda: pytest.fail("download"))
    with pytest.raises(UsageError, match=message):
        EnvFactory(f"playground/{name}", kwargs)


def test_invalid_factory_is_rejected():
    with pytest.raises(UsageError, match="without wrap_for_brax_training"):
        EnvFactory(lambda: playground.wrapper.wrap_for_brax_training(Counter()), {})
    with pytest.raises(UsageError, match="in a pair with a randomiser function"):
        EnvFactory(lambda: (Counter(), {}), {})
    env = Counter()
    env._mjx_model = type("WarpModel", (), {"impl": mjx.Impl.WARP})
    with pytest.raises(UsageError, match=r"Counter has impl='warp'.* config_overrides"):
        EnvFactory(lambda: env, {})
