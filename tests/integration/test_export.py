"""Exported files reproduce the policy's actions, and are not written if verification fails."""

import builtins
import importlib.util
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export_helpers import compute_network_outputs, run_exports_in_subprocess
from gymnasium import spaces
from policy_factories import (
    MULTI_AGENT_SPEC_FIELDS,
    NESTED_ACTION_SPACE,
    NESTED_OBSERVATION_SPACE,
    VECTOR_SPACE,
    make_random_policy,
    make_random_weights,
    write_policy_run,
)

import plywise
from plywise.cli.main import main
from plywise.core.prng import wrap_key
from plywise.exporters import signature
from plywise.exporters.api import Exporter
from plywise.exporters.programs import Program
from plywise.storage.output_paths import reserve_default_path

HAS_ONNX = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
needs_onnx = pytest.mark.skipif(not HAS_ONNX, reason="needs the onnx extra")
FORMATS = ["stablehlo", *["onnx"] * HAS_ONNX]
SMALL_OPTIONS = {"hidden_sizes": (8,)}
GENERATOR = np.random.default_rng(0)


def export_policy(policy, format, masked_indices=()):
    return Exporter(policy, format, masked_indices).write_files(
        policy.weights, 1, 1, masked_indices, f"policy.{format}"
    )


def run_exported_file(path, inputs):
    if Path(path).suffix == ".stablehlo":
        exported_function = jax.export.deserialize(bytearray(Path(path).read_bytes()))
        return jax.device_get(exported_function.call(inputs))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def sample_vectors(*batch_shape):
    return GENERATOR.normal(size=(*batch_shape, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def ppo_policy():
    return make_random_policy(plywise.PPO(**SMALL_OPTIONS), VECTOR_SPACE, spaces.Discrete(3))


def test_nested_spaces_masks_and_recurrent_state_work_in_a_process_without_plywise():
    algorithm, masked_indices = plywise.PPO(recurrent=True, memory_size=4, **SMALL_OPTIONS), [0]
    policy, batch_shape = (
        make_random_policy(
            algorithm, NESTED_OBSERVATION_SPACE, NESTED_ACTION_SPACE, masked_indices
        ),
        (3, 5),
    )
    inputs = {
        "observation.arm": sample_vectors(*batch_shape),
        "observation.eye": GENERATOR.integers(0, 4, (*batch_shape, 8, 8, 3), np.uint8),
        "observation.mode.0": GENERATOR.integers(-1, 2, batch_shape),
        "observation.mode.1": GENERATOR.integers(0, 2, (*batch_shape, 2)),
        "action_mask.gear": np.arange(3) != GENERATOR.integers(3, size=(*batch_shape, 1)),
        "action_mask.grid": np.arange(6) != GENERATOR.integers(6, size=(*batch_shape, 1)),
    }
    exports = [export_policy(policy, format, masked_indices) for format in FORMATS]
    (metadata,) = exports[0].files.values()
    # The actor's recurrent state and previous action. The critic's state is excluded.
    assert metadata["inputs"]["state"]["shape"] == ["batch", 4 + 3 + 6 + 2]
    assert str(Path(plywise.__file__).parent).encode() not in exports[0].path.read_bytes()
    outputs_by_path = run_exports_in_subprocess({export.path: inputs for export in exports})
    for episode in range(5):
        policy.reset()
        for step_index in range(3):
            arm, eye, *mode, gear, grid = (x[step_index, episode] for x in inputs.values())
            observation = {"arm": arm, "eye": eye, "mode": mode}
            action = policy.act(observation, {"gear": gear, "grid": grid})
            for outputs in outputs_by_path.values():
                exported_action = {
                    key: outputs[f"action.{key}"][step_index, episode] for key in action
                }
                assert (
                    NESTED_ACTION_SPACE.contains(exported_action)
                    and outputs["valid"][step_index, episode]
                )
                assert exported_action["gear"] == action["gear"]
                assert (exported_action["grid"] == action["grid"]).all()
                np.testing.assert_allclose(exported_action["push"], action["push"], atol=0.6e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_absent_agents_are_supported_and_only_invalid_rows_are_flagged(format):
    policy = make_random_policy(plywise.MADDPG(**SMALL_OPTIONS), **MULTI_AGENT_SPEC_FIELDS)
    inputs = {
        "observation.pilot": sample_vectors(4),
        "observation.gunner.action_mask": np.int8([[1, 0, 0], [0, 0, 1], [0, 0, 0], [1, 1, 1]]),
        "present.pilot": np.array([True, False, True, True]),
        "present.gunner": np.ones(4, bool),
    }
    inputs["observation.pilot"][[1, 3], 0] = np.nan
    outputs = run_exported_file(export_policy(policy, format).path, inputs)
    assert outputs["valid"].tolist() == [True, True, True, False]
    assert outputs["action.gunner"][:2].tolist() == [0, 2]
    single_agent_action = policy.act({"pilot": inputs["observation.pilot"][2]})
    np.testing.assert_allclose(outputs["action.pilot"][2], single_agent_action["pilot"], atol=4e-5)


@needs_onnx
def test_telemetry_is_disabled_before_onnxruntime_is_imported(ppo_policy, monkeypatch):
    original_import, telemetry_values = builtins.__import__, []

    def record_import(name, *arguments, **keywords):
        if name == "onnxruntime":
            telemetry_values.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        return original_import(name, *arguments, **keywords)

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.delitem(sys.modules, "plywise.exporters.onnx.converter", raising=False)
    monkeypatch.setattr(builtins, "__import__", record_import)
    export_policy(ppo_policy, "onnx")
    assert set(telemetry_values) == {"1"}


@pytest.mark.parametrize("format", FORMATS)
def test_stochastic_export_samples_from_the_policy_with_the_given_keys(ppo_policy, format):
    run = write_policy_run(ppo_policy, "run")
    assert main(["export", str(run), "--no-deterministic", "--format", format]) == 0
    observations = np.tile(np.float32([0.1, 0, -0.1]), (500, 1))
    masks = np.ones((500, 3), bool)
    keys = np.random.default_rng(1).integers(2**32, size=(500, 2), dtype=np.uint32)
    outputs = run_exported_file(
        f"policy.{format}", {"observation": observations, "random_key": keys}
    )

    def sample_action(observation, mask, key):
        arguments = ppo_policy.agent.init_carry(1), observation[None], mask[None], wrap_key(key)
        return ppo_policy.agent.act(ppo_policy.weights, *arguments, explore=True).action[0]

    assert set(outputs["action"]) == {0, 1, 2} and outputs["valid"].all()
    assert (outputs["action"] == jax.jit(jax.vmap(sample_action))(observations, masks, keys)).all()


@needs_onnx
def test_stochastic_onnx_export_keeps_correlated_noise_in_its_state():
    policy = make_random_policy(
        plywise.DDPG(warmup_steps=0, **SMALL_OPTIONS), VECTOR_SPACE, VECTOR_SPACE
    )
    (metadata,) = plywise.export(
        write_policy_run(policy, "run"), "x.onnx", deterministic=False
    ).files.values()
    assert list(metadata["inputs"]) == ["observation", "state", "random_key"]
    assert metadata["deterministic"] is False


@needs_onnx
def test_onnx_reproduces_jax_random_samples_including_the_tails():
    from plywise.exporters.onnx.converter import OnnxWriter

    def sample_values(_, inputs):
        bits_key, normal_key = jax.random.split(jax.random.fold_in(wrap_key(inputs["key"]), 3))
        return {
            "bits": jax.random.bits(bits_key, (5,)),
            "normal": jax.random.normal(normal_key, (500,)),
        }

    inputs = {"key": np.random.default_rng(2).integers(2**32, size=(200, 2), dtype=np.uint32)}
    writer = OnnxWriter(
        Program("draw", {"key": jax.ShapeDtypeStruct((2,), np.uint32)}, sample_values), {}, False
    )
    actual = writer.make_runner(writer.serialise_program({}, {"version": 1}), {})(inputs)
    expected = jax.jit(jax.vmap(sample_values, (None, 0)))({}, inputs)
    assert (actual["bits"] == expected["bits"]).all() and abs(actual["normal"]).max() > 4
    np.testing.assert_allclose(actual["normal"], expected["normal"], atol=1e-4)


def test_concurrent_exports_get_distinct_default_paths_and_record_their_compatibility(ppo_policy):
    with reserve_default_path(Path("policy.stablehlo")):
        result = plywise.export(write_policy_run(ppo_policy, "run"))
    assert sorted(path.name for path in Path().iterdir()) == ["policy-2.stablehlo", "run"]
    exported_function = jax.export.deserialize(bytearray(result.path.read_bytes()))
    compatibility = json.loads(exported_function.fun_name)["compatibility"]
    assert jax.__version__ in compatibility and "6 months newer" in compatibility


@pytest.mark.parametrize("format", FORMATS)
def test_export_is_unchanged_by_jax_enable_x64(ppo_policy, format):
    run = write_policy_run(ppo_policy, "run")
    with jax.enable_x64():
        path = plywise.export(run, format=format).path
    observations = sample_vectors(4)
    actions = run_exported_file(path, {"observation": observations})["action"]
    assert actions.dtype == np.int32 and actions.tolist() == list(map(ppo_policy.act, observations))


def test_rpc_export_acts_from_its_prior_when_an_observation_is_dropped():
    policy, observations = (
        make_random_policy(plywise.RPC(latent_size=2, **SMALL_OPTIONS), VECTOR_SPACE, VECTOR_SPACE),
        sample_vectors(2),
    )
    path, state = export_policy(policy, FORMATS[-1]).path, np.zeros((2, 2), np.float32)
    first_outputs = run_exported_file(
        path, {"observation": observations, "state": state, "lost": np.zeros(2, bool)}
    )
    inputs = {
        "observation": observations,
        "state": first_outputs["next_state"],
        "lost": np.array([True, False]),
    }
    for row, second_observation in enumerate([None, observations[1]]):
        policy.reset()
        policy.act(observations[row])
        np.testing.assert_allclose(
            run_exported_file(path, inputs)["action"][row],
            policy.act(second_observation),
            atol=4e-5,
        )


def test_muzero_export_includes_search_and_batch_rows_are_independent():
    algorithm = plywise.MuZero(simulations=4, samples=3, latent_size=4, **SMALL_OPTIONS)
    policy, observations = (
        make_random_policy(algorithm, VECTOR_SPACE, VECTOR_SPACE),
        sample_vectors(6),
    )
    outputs = run_exported_file(
        export_policy(policy, "stablehlo").path, {"observation": observations[[*range(6), 0]]}
    )
    assert set(outputs) == {"action", "valid"}
    np.testing.assert_allclose(
        outputs["action"][:6], list(map(policy.act, observations)), atol=4e-5
    )
    assert (outputs["action"][6] == outputs["action"][0]).all()


def compute_upright_reward(observation, action, next_observation):
    return -(jnp.arctan2(next_observation[1], next_observation[0]) ** 2) - jnp.sum(action % 2)


@needs_onnx
@pytest.mark.parametrize("name", ["muzero", "pets"])
def test_planner_onnx_export_contains_its_networks(name):
    if name == "muzero":
        policy = make_random_policy(
            plywise.MuZero(latent_size=4, **SMALL_OPTIONS), VECTOR_SPACE, spaces.Discrete(3)
        )
        names, actions = ["a.onnx", "a.recurrent.onnx"], np.int32([0, 2, 1, 1])
        result = plywise.export(write_policy_run(policy, "run"), "a.onnx")
    else:
        sizes = {"model_hidden_sizes": (8,), "reward_hidden_sizes": (8,), "members": 2}
        policy = make_random_policy(
            plywise.PETS(reward_function=compute_upright_reward, **sizes),
            VECTOR_SPACE,
            VECTOR_SPACE,
        )
        names, actions = ["a.onnx"], sample_vectors(4).clip(-2, 2)
        with pytest.raises(plywise.UsageError, match="the custom reward_function is required"):
            plywise.export(write_policy_run(policy, "run"), "a.onnx")
        result = plywise.export("run", "a.onnx", reward_function=compute_upright_reward)
    assert list(map(str, result.files)) == names
    for path, (inputs, expected) in zip(
        names, compute_network_outputs(policy, sample_vectors(4), actions), strict=True
    ):
        outputs = run_exported_file(path, jax.device_get(inputs))
        for key, x in expected.items():
            np.testing.assert_allclose(outputs[key], x, rtol=1e-4, atol=1e-5)


@needs_onnx
def test_width_planner_export_includes_logits_and_value():
    import onnx

    algorithm = plywise.PiIW(value_head="scalar", **SMALL_OPTIONS)
    policy = make_random_policy(algorithm, NESTED_OBSERVATION_SPACE["eye"], spaces.Discrete(4))
    observations, path = (
        GENERATOR.integers(0, 4, (2, 8, 8, 3), np.uint8),
        export_policy(policy, "onnx").path,
    )
    onnx.checker.check_model(path, full_check=True)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Conv") == 2
    outputs, layers = (
        run_exported_file(path, {"observation": observations}),
        policy.activations(observations[1]),
    )
    for name in ("logits", "value"):
        np.testing.assert_allclose(outputs[name][1], layers[name], rtol=1e-4, atol=1e-5)


@needs_onnx
def test_onnx_converts_supported_primitives_and_rejects_others_by_name():
    from plywise.exporters.onnx.converter import OnnxWriter

    def convert_function(function):
        inputs = {"x": jax.ShapeDtypeStruct((2, 3), np.float32)}
        return OnnxWriter(
            Program("sums", inputs, lambda w, arguments: function(w, arguments["x"])), weight, False
        )

    def apply_primitives(w, x):
        return {
            "products": jnp.einsum("ab,cb->ca", w, x) + jnp.einsum("ab,ab->a", x, x)[None],
            "rearranged": jnp.pad(x.T[::-1], 1).at[1, 2].set(x[0, 0])[np.array([3, 1]), 1:],
            "elementwise": jnp.clip(x, -1, 0.5) ** 3
            + jnp.log1p(abs(x)) * jnp.round(3 * x)
            + x % 0.7,
            "angle": jnp.arctan2(x[0], x[1]),
            "selected": jnp.where(x[0] > 0, x[1] > 0, x[1] < 0),
            "argmin": x.argmin(1),
            "gathered": w[x.argmin(0)],
            "constant": w.sum(),
        }

    weight, x = sample_vectors(2), sample_vectors(9, 2)
    writer = convert_function(apply_primitives)
    outputs = writer.make_runner(writer.serialise_program(weight, {"version": 1}), weight)({"x": x})
    for name, expected in jax.jit(jax.vmap(apply_primitives, (None, 0)))(weight, x).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(plywise.UsageError, match=r"uses JAX's sort.*use the format stablehlo"):
        convert_function(lambda w, x: {"y": jnp.sort(x)})


@pytest.mark.parametrize("format", FORMATS)
def test_later_versions_export_their_own_weights_without_recompiling(ppo_policy, format):
    exporter, observations, compile_events = Exporter(ppo_policy, format), sample_vectors(40), []

    def record_event(event, *_, **__):
        compile_events.append(event.endswith("backend_compile_duration"))

    for version in range(2):
        exporter.write_files(ppo_policy.weights, 0, version, (), f"{version}.{format}")
    other_policy = plywise.Policy(
        ppo_policy.agent, ppo_policy.spec, make_random_weights(ppo_policy.agent, 1)
    )
    jax.monitoring.register_event_duration_secs_listener(record_event)
    path = exporter.write_files(other_policy.weights, 0, 2, (), f"2.{format}").path
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert not any(compile_events)
    expected = list(map(other_policy.act, observations))
    assert run_exported_file(path, {"observation": observations})["action"].tolist() == expected
    assert expected != list(map(ppo_policy.act, observations))


def test_command_exports_the_best_or_latest_policy(ppo_policy, capsys):
    write_policy_run(ppo_policy, write_policy_run(ppo_policy, "run", "best", version=3), version=9)
    assert main(["export", "run", "--json"]) == 0
    (file_metadata,) = json.loads(capsys.readouterr().out)["files"]
    assert (file_metadata.pop("path"), file_metadata["version"], file_metadata["steps"]) == (
        "policy.stablehlo",
        3,
        30,
    )
    exported_function = jax.export.deserialize(bytearray(Path("policy.stablehlo").read_bytes()))
    assert (
        json.loads(exported_function.fun_name) == file_metadata
        and "cuda" in exported_function.platforms
    )
    assert main(["export", "run", "--latest", "--masks"]) == 0
    text = capsys.readouterr().out
    assert "(version 9)" in text and "action_mask: bool[batch, 3]" in text
    inputs = {"observation": sample_vectors(4), "action_mask": np.eye(4, 3, dtype=bool)}
    outputs = run_exported_file("policy.stablehlo", inputs)
    assert outputs["action"][:3].tolist() == [0, 1, 2]
    assert outputs["valid"].tolist() == [True, True, True, False]


def test_export_that_fails_verification_keeps_the_existing_file(ppo_policy, monkeypatch):
    path = export_policy(ppo_policy, FORMATS[-1]).path
    original_bytes = path.read_bytes()
    monkeypatch.setattr(
        signature, "to_named_action", lambda _, root, action: {root: (action + 1) % 3}
    )
    with pytest.raises(plywise.RunError, match="differs from the policy on 16 of 16"):
        export_policy(ppo_policy, FORMATS[-1])
    assert list(Path().iterdir()) == [path] and path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --out run/run.json", "exists and is not a plywise export"),
        ("run --out run", "exists and is not a plywise export"),
        ("run --out a.onnx --format stablehlo", "a.onnx implies onnx"),
        ("run --format tflite", "must be 'stablehlo' or 'onnx'"),
        ("run --masks", "masks has no effect"),
        ("elsewhere", "is not a run directory"),
    ],
)
def test_invalid_export_arguments_are_rejected(arguments, message, capsys):
    write_policy_run(
        make_random_policy(plywise.PPO(**SMALL_OPTIONS), VECTOR_SPACE, VECTOR_SPACE), "run"
    )
    assert main(["export", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_each_checkpoint_is_exported_under_its_version():
    options = {"steps": 120, "checkpoint_every": 40, "eval_episodes": 0, "num_envs": 2}
    options |= {"rollout_steps": 10, "hidden_sizes": [4], "export_format": "stablehlo"}
    run = plywise.train("a2c", "CartPole-v1", curiosity=True, **options)
    paths = sorted((run.path / "exports").iterdir())
    assert [path.name for path in paths] == [f"{n:012d}.stablehlo" for n in (2, 4, 6)]
    observations = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
    outputs = jax.export.deserialize(bytearray(paths[-1].read_bytes())).call(
        {"observation": observations}
    )
    assert outputs["action"].tolist() == list(map(run.policy.act, observations))
