"""Files written by commit d249036 load, give the same outputs and resume.

Only the public API is used, so renaming a private name never requires a change here.
"""

import contextlib
import importlib.util
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from local_cluster import start_local_cluster
from stored_cases import (
    CASES,
    CUSTOM_CASES,
    EXPORTED_CASE,
    FIXTURE_DIRECTORY,
    STUDY,
    get_custom_code,
    read_expected,
    select_actions,
)

import plywise


def copy_fixture(name):
    return Path(shutil.copytree(FIXTURE_DIRECTORY / name, name))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def require_module(name):
    if name and not importlib.util.find_spec(name):
        pytest.skip(f"requires {name}")


def list_metric_keys(rows):
    """Omits the keys that need a cluster, or an episode that ends within `rows`."""
    conditional = ("train/", "network_versions", "cluster/", "workers")
    return {key for row in rows for key in row if not key.startswith(conditional)}


def assert_close(actual, expected):
    """The tolerance covers rounding on other hardware and JAX versions."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    np.testing.assert_allclose(jax.tree.leaves(actual), jax.tree.leaves(expected), 1e-4, 2e-5)


@pytest.mark.parametrize("name", CASES | CUSTOM_CASES)
def test_stored_run_selects_recorded_actions(name):
    directory, expected = copy_fixture(name), read_expected(name)
    case, original_files = (CASES | CUSTOM_CASES)[name], read_files(directory)
    for which in ("best", "latest"):
        policy = plywise.load(directory, which, **get_custom_code(case))
        actions = select_actions(policy, expected["observations"], expected["action_masks"])
        assert policy.steps == expected[which]["steps"]
        assert_close(actions, expected[which]["actions"])

    run = plywise.Run(directory)
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    assert run.history == [json.loads(line) for line in lines]
    assert run.summary["steps"] == expected["latest"]["steps"]
    assert run.config["algorithm"] == (
        case.algorithm if isinstance(case.algorithm, str) else "<algorithm Reinforce>"
    )
    assert read_files(directory) == original_files


def test_report_reads_every_stored_run():
    directories = [copy_fixture(name) for name in CASES]
    original_files = [read_files(directory) for directory in directories]
    report = plywise.report(directories, out="report.html")
    assert report.skipped == [] and len(report.runs) == len(CASES)
    assert [read_files(directory) for directory in directories] == original_files


@pytest.mark.parametrize("name", CASES | CUSTOM_CASES)
def test_stored_run_resumes(name):
    case = (CASES | CUSTOM_CASES)[name]
    require_module(case.required_module)
    stored = plywise.Run(copy_fixture(name))
    summary, history, config = stored.summary, stored.history, stored.config
    options = {"steps": summary["steps"] + config["log_every"]}
    options |= get_custom_code(case, for_training=True)
    if "cluster" in config:
        options["cluster"] = "none"

    # JaxMARL's own code relies on implicit rank promotion.
    is_jaxmarl = case.required_module == "jaxmarl"
    with jax.numpy_rank_promotion("allow") if is_jaxmarl else contextlib.nullcontext():
        run = plywise.resume(stored, env=None if isinstance(case.env, str) else case.env, **options)

    assert run.summary["finished"] and run.summary["steps"] >= options["steps"]
    assert run.summary["updates"] > summary["updates"]
    assert run.history[: len(history)] == history and len(run.history) > len(history)
    assert list_metric_keys(history) <= list_metric_keys(run.history[len(history) :])
    # A default that has changed since must not replace the run's value.
    unchanged = config.keys() - {"steps", "cluster", "workers"}
    assert {key: run.config[key] for key in unchanged} == {key: config[key] for key in unchanged}
    assert plywise.load(run, "latest", **get_custom_code(case)).steps == run.summary["steps"]


class CustomPETS(plywise.PETS):
    pass


@pytest.mark.parametrize("operation", ["resume", "train", "start_from"])
def test_subclass_keeps_the_previous_default_of_a_new_option(operation):
    case, directory = CASES["pets"], copy_fixture("pets")
    config_path = directory / "config.toml"
    config_path.write_text(config_path.read_text().replace('"pets"', '"<algorithm CustomPETS>"'))
    # Without policy files, the algorithm's name is stored only in config.toml.
    shutil.rmtree(directory / "policies")
    options = case.options | {"steps": plywise.Run(directory).summary["steps"] + 8}
    if operation == "resume":
        run = plywise.resume(directory, algorithm=CustomPETS, steps=options["steps"])
    elif operation == "train":
        run = plywise.train(CustomPETS, case.env, out=directory, resume=True, **options)
    else:
        run = plywise.train(CustomPETS, case.env, start_from=directory, **options | {"steps": 8})
        # A model-based agent repeats its warm-up, so its step counter starts at 0.
        assert plywise.load(run, "latest", algorithm=CustomPETS).weights.steps == 8
    assert run.config["termination_cutoff"] == 0.5 != CustomPETS().termination_cutoff


@pytest.mark.parametrize(
    "crash_before", ["checkpoints", "policies/latest", "policies/best", "summary"]
)
def test_directory_with_files_of_both_formats_loads_and_resumes(crash_before):
    """Reverts the files that a resumed run writes from `crash_before` on, as a crash would."""
    directory = copy_fixture("ppo")
    steps = plywise.Run(directory).summary["steps"]
    plywise.resume(directory, steps=steps + 16)
    assert json.loads((directory / "run.json").read_text())["format"] == 2
    expected_run = plywise.resume(shutil.copytree(directory, "uninterrupted"), steps=steps + 32)
    write_order = ["checkpoints", "policies/latest", "policies/best", "summary"]
    if crash_before == "checkpoints":
        max((directory / "checkpoints").iterdir()).unlink()
    for stem in write_order[write_order.index(crash_before) :]:
        for path in (FIXTURE_DIRECTORY / "ppo").glob(f"{stem}.*"):
            shutil.copy(path, (directory / stem).parent)

    original_files = read_files(directory)
    assert plywise.load(directory, "latest").steps == steps + 16 * (crash_before != "checkpoints")
    assert plywise.load(directory, "best").steps > 0
    assert read_files(directory) == original_files
    run = plywise.resume(directory, steps=steps + 32)
    actual, expected = (plywise.load(x, "latest").weights for x in (run, expected_run))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    ("name", "curiosity"), [("curiosity", False), ("curiosity", True), ("sac", True)]
)
def test_stored_run_warm_starts_a_new_run(name, curiosity, caplog):
    case, directory = CASES[name], copy_fixture(name)
    original_files = read_files(directory)
    options = {"curiosity": curiosity, "num_envs": 2, "steps": 16, "eval_episodes": 0}
    run = plywise.train(
        case.algorithm, case.env, start_from=directory, learning_rate=1e-12, **options
    )
    # The first leaf is the actor's parameter vector, and it starts with the first layer.
    actual, expected = (
        jax.tree.leaves(plywise.load(x, "latest").weights)[0] for x in (run, directory)
    )
    np.testing.assert_allclose(actual[:16], expected[:16], atol=1e-6)
    assert "critics" not in caplog.text and "reward_statistics" not in caplog.text
    assert read_files(directory) == original_files


def test_stored_cluster_run_resumes_with_its_workers():
    require_module("ray")
    directory = copy_fixture("cluster")
    steps = plywise.Run(directory).summary["steps"]
    with start_local_cluster(cpus=2) as (address, _):
        run = plywise.resume(directory, cluster=address, steps=steps + 16)
    assert run.summary["steps"] >= steps + 16 and run.config["workers"] == 1


def test_stored_model_gives_recorded_predictions_and_fits():
    expected = read_expected("model")
    data = {name: np.array(values) for name, values in expected["data"].items()}
    model = plywise.Model.load(shutil.copy(FIXTURE_DIRECTORY / "model.safetensors", "."))
    prediction = model.predict(data["observations"], data["actions"])
    for field, values in expected["prediction"].items():
        assert_close(np.asarray(getattr(prediction, field)).tolist(), values)

    model.fit(data, "transition")
    refitted = model.predict(data["observations"], data["actions"])
    assert not np.array_equal(refitted.next_observation, prediction.next_observation)


def test_stored_study_continues():
    require_module("optuna")
    directory = copy_fixture("study")
    stored_trials = json.loads((directory / "study.json").read_text())["trials"]
    result = plywise.tune("ppo", "CartPole-v1", out=directory, trials=3, **STUDY)
    assert [trial.state for trial in result.trials] == ["complete"] * 3
    assert [(trial.options, trial.score) for trial in result.trials[:2]] == [
        (trial["options"], trial["score"]) for trial in stored_trials
    ]


def load_stablehlo(path):
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    return jax.jit(exported.call), exported.in_tree.unflatten(exported.in_avals)[0][0]["state"]


def load_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]

    def run_session(inputs):
        return dict(zip(names, session.run(names, inputs), strict=True))

    return run_session, next(port for port in session.get_inputs() if port.name == "state")


def assert_export_selects_recorded_actions(path):
    """Runs the export of the recurrent `EXPORTED_CASE` as the manual describes."""
    expected = read_expected(EXPORTED_CASE)
    call, state_input = (load_onnx if path.suffix == ".onnx" else load_stablehlo)(path)
    state, actions = np.zeros((1, state_input.shape[1]), np.float32), []
    for observation in expected["observations"]:
        outputs = call({"observation": np.float32([observation]), "state": state})
        assert outputs["valid"][0]
        state = outputs["next_state"]
        actions.append(outputs["action"][0].tolist())
    assert_close(actions, expected["best"]["actions"])


@pytest.fixture(params=["stablehlo", "onnx"])
def export_name(request, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    require_module("onnxruntime" if request.param == "onnx" else None)
    return f"policy.{request.param}"


def test_stored_run_exports_recorded_actions(export_name):
    exported = plywise.export(copy_fixture(EXPORTED_CASE), export_name)
    assert_export_selects_recorded_actions(exported.path)


def test_stored_export_selects_recorded_actions_and_is_replaceable(export_name):
    path = Path(shutil.copy(FIXTURE_DIRECTORY / export_name, export_name))
    if path.suffix == ".stablehlo" and jax.__version__ != read_expected("exports")["jax_version"]:
        try:
            call, state_input = load_stablehlo(path)
            state = np.zeros((1, state_input.shape[1]), np.float32)
            call({"observation": np.zeros((1, 3), np.float32), "state": state})
        except Exception as error:
            pytest.skip(f"jax.export only guarantees six months of compatibility: {error}")
    assert_export_selects_recorded_actions(path)
    assert plywise.export(copy_fixture(EXPORTED_CASE), path).path.samefile(path)
