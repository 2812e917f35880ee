"""Custom callbacks, networks, algorithms and environments, and warm starts."""

import functools
import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collection_helpers import collect_transitions
from gymnasium import spaces
from probe_envs import SMALL_MUZERO, CounterEnv, RandomWalkEnv

import plywise
from plywise import UsageError
from plywise.cli.main import main
from plywise.core import pytree
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.spec import Spec
from plywise.envs.factory import EnvFactory
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.parameter_layout import ParameterLayout
from plywise.storage.fingerprints import compute_factory_fingerprint, compute_network_fingerprint
from plywise.storage.run_directory import RunDirectory

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"## ([^\n]+)\n\n```python\n(.*?)```", PAGE, re.S))
SAC_OPTIONS = {"hidden_sizes": (8,), "batch_size": 8, "replay_size": 200, "warmup_steps": 20}
SAC_OPTIONS |= {"steps": 60, "eval_episodes": 0, "num_envs": 1, "log_every": 20}


def run_example(title):
    exec(EXAMPLES[title], namespace := {"__name__": __name__})
    return namespace


def make_linear_network(key, example_observation):
    weights = jax.random.normal(key, (3, example_observation.size))
    return jax.tree_util.Partial(
        lambda weights, observation: jnp.tanh(weights @ observation), weights
    )


def load_checkpoint(run):
    return RunDirectory(run).load_latest_checkpoint()[0]


def test_callback_example_receives_every_record_and_stops_the_run():
    namespace = run_example("Callbacks")
    *previous_records, last_record = history = namespace["run"].history
    assert namespace["losses"] == [record["loss/value"] for record in history]
    assert (
        max(record["train/mean_return"] for record in previous_records)
        <= 60
        < last_record["train/mean_return"]
    )
    assert plywise.load(namespace["run"], "latest").steps == last_record["steps"]


def test_callback_may_retain_its_policy_and_its_exception_saves_the_run():
    policies = []

    def retain_policy(record, policy):
        policies.append(policy)
        return 1 / (record["steps"] - 40)

    with pytest.raises(ZeroDivisionError):
        plywise.train("sac", RandomWalkEnv, out="run", callbacks=retain_policy, **SAC_OPTIONS)
    assert [policy.steps for policy in policies] == [20, 40]
    assert not np.array_equal(policies[0].weights.actor.vector, policies[1].weights.actor.vector)
    assert np.array_equal(
        policies[1].weights.actor.vector, plywise.load("run").weights.actor.vector
    )


def test_network_example_learns_and_is_required_for_loading():
    namespace = run_example("Custom network")
    assert plywise.evaluate(namespace["policy"], "CartPole-v1").mean > 60
    with pytest.raises(UsageError, match="the custom network is required"):
        plywise.load(namespace["run"])


def test_factories_with_the_same_name_have_distinct_fingerprints():
    def make_network_factory(activation):
        return lambda key, observation: jax.tree_util.Partial(
            lambda weights, x: activation(weights @ x),
            jax.random.normal(key, (3, observation.size)),
        )

    options = {"steps": 4, "num_envs": 1, "rollout_steps": 4, "eval_episodes": 1}
    for name, activation, length in [("a", jnp.tanh, 3), ("b", jnp.sin, 3), ("c", jnp.sin, 4)]:
        env = functools.partial(CounterEnv, length)
        plywise.train(
            "a2c", env, network=make_network_factory(activation), out=f"runs/{name}", **options
        )
    scores = plywise.report("runs").scores
    assert [x["iqm"] for x in scores] == [3, 3, 4] and len({x["environment"] for x in scores}) == 2
    assert plywise.load("runs/a", network=make_network_factory(jnp.tanh)).steps == 4
    with pytest.raises(UsageError, match="trained with a different network"):
        plywise.load("runs/a", network=make_network_factory(jnp.sin))
    with pytest.raises(UsageError, match="trained with a different network"):
        plywise.resume("runs/a", env=env, network=make_network_factory(jnp.sin), steps=8)
    assert compute_factory_fingerprint(lambda: CounterEnv(3)) != compute_factory_fingerprint(
        lambda: CounterEnv(30)
    )
    factories = (
        lambda: CounterEnv(3, 4, 1.5),
        lambda: CounterEnv(3, 5, 1.5),
        lambda: CounterEnv(3, 1.5, 4),
    )
    assert len(set(map(compute_factory_fingerprint, factories))) == 3


def test_custom_network_receives_each_subspace_as_documented():
    subspaces = {
        "box": spaces.Box(-9, 9, (1, 2)),
        "choice": spaces.Discrete(3, start=1),
        "picture": spaces.Box(0, 255, (1, 2), np.uint8),
    }
    spec = Spec(observation_space=spaces.Dict(subspaces), action_space=spaces.Discrete(2))

    def apply_gain(gain, observation):
        return gain * jnp.concatenate(
            [observation["box"][0], observation["choice"], observation["picture"][0]]
        )

    def make_network(key, example_observation):
        return jax.tree_util.Partial(apply_gain, jnp.float32(2))

    encoder = ObservationEncoder(
        spec, "auto", normalise=True, memory_size=0, make_network=make_network
    )
    observations = jnp.array(
        [
            spec.observations.encode_observation(
                {"box": [box], "choice": 2, "picture": [[51, 255]]}
            )
            for box in ([0, 1], [4, -1])
        ]
    )
    statistics, layout = (
        encoder.update_statistics(encoder.init_statistics(), observations[None]),
        ParameterLayout(encoder),
    )
    features = layout.unflatten_parameters(layout.init(wrap_key(DUMMY_KEY))).step(
        statistics, observations, None
    )
    np.testing.assert_allclose(features[1], [2, -2, 0, 2, 0, 0.4, 2], rtol=1e-6)
    assert all(compute_network_fingerprint(plywise.PPO(network=make_network), spec))


@pytest.mark.parametrize(
    ("algorithm", "options", "field_name"),
    [
        ("sac", SAC_OPTIONS | {"recurrent": True, "memory_size": 4, "sequence_length": 2}, "actor"),
        ("muzero", SMALL_MUZERO | {"steps": 60, "eval_episodes": 0}, "parameters"),
    ],
)
def test_custom_network_is_trained_by_sac_and_muzero(algorithm, options, field_name):
    policies = []
    run = plywise.train(
        algorithm,
        RandomWalkEnv,
        network=make_linear_network,
        callbacks=lambda _, policy: policies.append(policy),
        **options,
    )
    initial_weights, final_weights = (
        getattr(policy.weights, field_name).vector[:3] for policy in (policies[0], run.policy)
    )
    assert (initial_weights != final_weights).all()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda key, example: lambda observation: observation, "no trainable weights"),
        (lambda key: None, r"network\(key, example\) .* shape \(4,\).* TypeError"),
        (lambda key, x: jax.tree_util.Partial(jnp.dot, x), "a 1-D feature vector"),
    ],
)
def test_invalid_network_is_rejected_with_the_cause(network, message):
    with pytest.raises(UsageError, match=message):
        plywise.train("ppo", "CartPole-v1", network=network)


def test_algorithm_example_learns_and_runs_from_the_cli(capsys):
    assert run_example("Custom algorithm")["run"].summary["reached"]
    Path("custom.py").write_text(EXAMPLES["Custom algorithm"].partition("run = ")[0])
    flags = ["--out", "run", "--steps", "80", "--rollout-steps", "10", "--eval-episodes", "0"]
    assert main(["train", "custom.py:Reinforce", "CartPole-v1", *flags]) == 0
    assert "plywise eval run --algorithm FILE.py:Reinforce" in capsys.readouterr().out
    assert main(["resume", "run", "--steps", "160"]) == 2
    assert "the custom algorithm Reinforce is required" in capsys.readouterr().err
    assert main(["resume", "run", "--steps", "160", "--algorithm", "custom.py:Reinforce"]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--algorithm", "custom.py:Reinforce", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["policy_steps"] == 160
    Path("untrusted.toml").write_text('algorithm = "custom.py:Reinforce"\nenv = "CartPole-v1"')
    assert main(["train", "--config", "untrusted.toml"]) == 2


def test_environment_example_is_learned_and_truncated():
    namespace = run_example("Custom JAX environment")
    zero_action_result = plywise.evaluate(
        lambda observation: np.zeros(2, np.float32), namespace["Homing"], episodes=4
    )
    assert zero_action_result.lengths == [20] * 4
    assert (
        plywise.evaluate(namespace["run"].policy, namespace["Homing"], episodes=4).mean
        > zero_action_result.mean / 2
    )
    transitions = collect_transitions(namespace["Homing"], 21)
    assert transitions.truncated[:, 0].tolist() == [False] * 19 + [True, False]
    np.testing.assert_allclose(
        transitions.next_observation[0] - transitions.observation[0], 0.1, atol=1e-6
    )


def test_jax_environment_may_store_a_key_and_sample_any_distribution():
    class PoissonEnv(plywise.JaxEnv):
        observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

        def reset(self, key):
            return key, jnp.zeros(1)

        def step(self, state, action, key):
            state, sample_key = jax.random.split(state)
            return state, jax.random.poisson(sample_key, 3.0, (1,)), 0.0, False

    with EnvFactory(PoissonEnv, {}) as env_factory:
        env = env_factory.first_env
        state, _ = env.reset(env.parameters, wrap_key(DUMMY_KEY))
    assert pytree.flatten_to_arrays("state", state)["state/0"].dtype == np.uint32
    samples = collect_transitions(PoissonEnv, 200).next_observation
    assert abs(samples.mean() - 3) < 0.4 and abs(samples.var() - 3) < 1


@pytest.mark.parametrize(
    ("original_code", "replacement_code", "message"),
    [
        (
            "@dataclass(frozen=True, kw_only=True)",
            "",
            "requires a type annotation, and its class requires the decorator",
        ),
        (
            "    def build",
            "    learning_rate = 0.5\n    def build",
            "learning_rate requires a type",
        ),
        ("    def build", "    steps: int = 5\n    def build", "reserved as a run option"),
        ("extend.Decision(action, carry, extras=None)", "action", "must return Decision"),
        ("Decision(action,", "Decision(action[0],", r"must return an action of type int32\[8\]"),
        ("num_envs))", "num_envs), warmup_steps=9)", "warmup_steps must be 0"),
        ("extend.Learned(", "(", "must return Learned"),
        ('"loss/total": value', '"steps": value', "named group/name"),
        ('"loss/total": value', '"loss/total": returns', "reduce it to a scalar, such as its mean"),
    ],
)
def test_invalid_algorithm_is_rejected_with_the_cause(original_code, replacement_code, message):
    source = EXAMPLES["Custom algorithm"].partition("run = ")[0]
    exec(source.replace(original_code, replacement_code), namespace := {"__name__": __name__})
    with pytest.raises(UsageError, match=message):
        plywise.train(namespace["Reinforce"], "CartPole-v1")


def test_warm_start_example_continues_from_the_source_run():
    namespace = run_example("Warm start")
    assert namespace["run"].config["hidden_sizes"] == [32]
    assert plywise.evaluate(namespace["run"].policy, "CartPole-v1").mean > 60


def test_warm_start_copies_critics_but_not_optimiser_state_or_replay():
    plywise.train("sac", RandomWalkEnv, out="first", **SAC_OPTIONS)
    options = {"steps": 10, "eval_episodes": 0, "num_envs": 1, "start_from": "first"}
    plywise.train("sac", RandomWalkEnv, out="second", curiosity=True, **options)
    source_checkpoint, warm_start_checkpoint = load_checkpoint("first"), load_checkpoint("second")
    for name in (
        "policy/actor/actor/layers/0",
        "learner/critics/critic/layers/0/0",
        "learner/target_critics/critic/layers/0/0",
    ):
        # The critics' last layer is rescaled with the reward scale.
        assert np.array_equal(
            source_checkpoint[f"agent/{name}/weight"],
            warm_start_checkpoint[f"agent/{name}/weight".replace("learner", "learner/inner")],
        )
    has_optimizer_state = [
        any(x.any() for path, x in checkpoint.items() if "optimizer" in path)
        for checkpoint in (source_checkpoint, warm_start_checkpoint)
    ]
    assert (
        has_optimizer_state == [True, False]
        and warm_start_checkpoint["agent/policy/steps"] == 20 + 10
    )
    assert warm_start_checkpoint["replay/size"].sum() <= 11
    for algorithm, env, overrides, message in [
        ("sac", RandomWalkEnv, {"hidden_sizes": [9]}, "incompatible with these options"),
        ("td3", RandomWalkEnv, {}, "requires a run of td3"),
        ("sac", CounterEnv, {}, "the start_from run first has"),
    ]:
        with pytest.raises(UsageError, match=message):
            plywise.train(algorithm, env, out="third", **options | overrides)
    assert not Path("third").exists()
    shutil.rmtree("first")
    assert plywise.resume("second", env=RandomWalkEnv, steps=30).summary["updates"] == 10
