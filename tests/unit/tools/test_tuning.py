"""Tuning studies. Most use a stub trainer whose score is a known function of the options."""

import json
import math
import signal
import tomllib
import types
from pathlib import Path

import gymnasium
import pytest

import plywise
from plywise.agents import registry
from plywise.cli.main import main
from plywise.config.run_config import RunConfig

pytest.importorskip("optuna")

from plywise.core import devices
from plywise.envs.factory import EnvFactory
from plywise.tools.reporting.statistics import Score
from plywise.tools.tuning import search_space as spaces
from plywise.tools.tuning import trial_runner as tune_trials
from plywise.tools.tuning import tuner
from plywise.tools.tuning.options import TuneOptions
from plywise.tools.tuning.study_store import Trial

LEARNING_RATE_SPACE = {"learning_rate": {"low": 1e-5, "high": 1e-1, "log": True}}


@pytest.fixture
def trainer(monkeypatch):
    """Replaces `train_runs` with a stub whose score is maximal at learning_rate=0.01."""
    trainer = types.SimpleNamespace(calls=[], before_train=lambda options: None)
    trainer.score = lambda options, seed: -abs(math.log10(options["learning_rate"]) + 2)

    def simulate_training(config, env, out, seeds, hooks, *, resume):
        options = {"learning_rate": 1e-3, "out": out, "config": config} | config.overrides
        seed, steps, eval_every = (options[name] for name in ("seed", "steps", "eval_every"))
        trainer.before_train(options)
        trainer.calls.append((options["out"].parent.name, steps, range(seed, seed + seeds)))
        scores = [trainer.score(options, run_seed) for run_seed in range(seed, seed + seeds)]
        eval_steps = range(eval_every, steps + 1, eval_every)
        rows = (
            [{"steps": eval_step, "eval/mean_return": x} for eval_step in eval_steps]
            for x in scores
        )
        return [types.SimpleNamespace(history=history) for history in rows]

    monkeypatch.setattr(tune_trials, "train_runs", simulate_training)
    return trainer


def run_study(out="study", **options):
    return plywise.tune(
        "a2c", "CartPole-v1", out=out, **{"space": LEARNING_RATE_SPACE, "steps": 100} | options
    )


@pytest.mark.parametrize("name", registry.ALGORITHMS)
@pytest.mark.slow
def test_default_search_space_contains_only_valid_values(name):
    space = spaces.validate_space(name, spaces.load_default_space(name))
    assert len(space) >= 4
    is_offline = registry.resolve_algorithm_class(name).requirements.is_offline
    for option, entry in space.items():
        for value in entry if isinstance(entry, list) else (entry["low"], entry["high"]):
            overrides = {option: value} | ({"data": "logs.npz"} if is_offline else {})
            config = RunConfig.from_options(name, "Task-v0", overrides, use_preset=True)
            assert config.to_record()[option] == value


def test_a_paused_trial_has_the_scaled_defaults_of_its_complete_run(trainer):
    with EnvFactory("CartPole-v1", {}) as env_factory:
        configs, spec = [], env_factory.spec
    trainer.before_train = lambda options: configs.append(options["config"])
    run_study(trials=1, confirm_seeds=0, num_envs=128, steps=2560)
    records = [config.apply_spec_presets(spec).to_record() for config in configs]
    assert [record.pop("steps") for record in records] == [256, 2560]
    assert records[0] == records[1]


def test_cpu_devices_are_requested_before_jax_starts(monkeypatch):
    calls = []
    monkeypatch.setattr(devices, "request_cpu_devices", calls.append)
    monkeypatch.setattr(devices, "init_backends", lambda: calls.append("init"))
    with pytest.raises(plywise.UsageError, match="num_devices is 64"):
        run_study(device="cpu", num_devices=64)
    assert calls[:2] == [64, "init"]


def test_trial_score_is_a_mean_and_not_the_maximum():
    rows = [{"steps": n, "eval/mean_return": x} for n, x in [(5, 99), (7, 0), (8, 1), (10, 4)]]
    assert tune_trials.compute_run_score(rows, 10, TuneOptions()) == 2.5
    assert tune_trials.compute_run_score(rows, 10, TuneOptions(objective="curve")) == 26
    with pytest.raises(plywise.UsageError, match="one of eval/team/cat"):
        tune_trials.compute_run_score([*rows, {"steps": 11, "eval/team/cat": 1}], 11, TuneOptions())


@pytest.mark.slow
def test_study_starts_from_the_defaults_finds_the_optimum_and_confirms_it(trainer):
    result = run_study(trials=20, seeds=2, seed=10, activation="relu")
    assert (result.trials[0].options, result.trials[0].score) == ({}, -1)
    assert 0.006 < result.options["learning_rate"] < 0.016 and result.verdict == "better"
    seeds = {(purpose, seeds) for purpose, _, seeds in trainer.calls}
    assert seeds == {("trials", range(10, 12)), ("confirm", range(12, 17))}
    fixed_options = {"algorithm": "a2c", "env": "CartPole-v1", "steps": 100, "activation": "relu"}
    assert tomllib.loads(result.config.read_text()) == fixed_options | result.options


def test_unconfirmed_winner_keeps_the_defaults(trainer):
    trainer.score = lambda options, seed: (options["learning_rate"] != 1e-3) * (-1 if seed else 1)
    result = run_study(trials=3)
    assert (result.winner.number, result.verdict) == (1, "no better")
    assert "learning_rate" not in result.config.read_text()
    overlapping_scores = {
        "winner": Score.from_values([1, 2, 3, 4, 6]),
        "defaults": Score.from_values([0, 1, 2, 3, 5]),
    }
    assert tuner.compute_verdict(Trial(1, {}, None), overlapping_scores) == "unclear"


@pytest.mark.slow
def test_env_kwargs_reach_every_trial_unchanged(trainer):
    received_kwargs, env_kwargs = [], {"goal": (0, 3), "path": Path("map.txt")}
    trainer.before_train = lambda options: received_kwargs.append(options["env_kwargs"])

    def make_env(goal, path):
        return gymnasium.make("CartPole-v1")

    options = {"out": "study", "space": LEARNING_RATE_SPACE, "steps": 100, "confirm_seeds": 0}
    for trials in (1, 2):
        plywise.tune("a2c", make_env, trials=trials, env_kwargs=env_kwargs, **options)
    assert received_kwargs == [env_kwargs] * 2
    with pytest.raises(plywise.UsageError, match="different settings: env_kwargs"):
        plywise.tune("a2c", make_env, env_kwargs=env_kwargs | {"goal": (0, 4)}, **options)


def test_continued_study_keeps_the_defaults_that_it_started_with(trainer, monkeypatch):
    run_study(trials=1, confirm_seeds=0)
    new_preset = {"gae_lambda": 0.5, "num_envs": 4, "learning_rate": 0.5}
    monkeypatch.setattr(registry, "get_preset", lambda *_: new_preset)
    received_options = []
    trainer.before_train = received_options.append
    trial = run_study(trials=2, confirm_seeds=0).trials[1]
    (options,) = received_options
    assert (options["gae_lambda"], options["num_envs"]) == (0.95, 8)
    assert options["learning_rate"] == trial.options["learning_rate"]
    with pytest.raises(plywise.UsageError, match="different settings: gae_lambda"):
        run_study(gae_lambda=0.5)


def test_command_reports_only_held_out_scores(trainer, capsys):
    trainer.score = lambda options, seed: (options["learning_rate"] != 1e-3) * (2 if seed else 777)
    command = ["tune", "a2c", "CartPole-v1", "--out", "study", "--trials", "2", "--steps", "100"]
    for seed_count, expected in [("0", "no unbiased score"), ("2", "winner on new seeds: 2 over")]:
        assert (
            main(
                [
                    *command,
                    "--space",
                    json.dumps(LEARNING_RATE_SPACE),
                    "--confirm-seeds",
                    seed_count,
                ]
            )
            == 0
        )
        output = capsys.readouterr().out
        assert expected in output and "777" not in output


@pytest.mark.slow
def test_study_rejects_edited_environment_code(trainer):
    source = "import gymnasium\ndef make():\n    return gymnasium.make('CartPole-v1')\n"
    edited_source, task_path = source.replace("')", "', sutton_barto_reward=True)"), Path("task.py")

    def run_tuning(trials):
        return plywise.tune(
            "a2c", "task.py:make", out="s", space=LEARNING_RATE_SPACE, steps=100, trials=trials
        )

    task_path.write_text(source)
    run_tuning(1)
    trainer.before_train = lambda options: task_path.write_text(edited_source)
    for message in ("changed during the study", "fingerprint of the environment's code"):
        with pytest.raises(plywise.UsageError, match=message):
            run_tuning(2)
    trainer.before_train = lambda options: None
    task_path.write_text(f"# A comment.\n{source}")
    assert [trial.state for trial in run_tuning(2).trials] == ["complete"] * 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_outside_training_stops_the_study(trainer, signal_number):
    trainer.before_train = lambda options: signal.raise_signal(signal_number)
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)
    try:
        with pytest.raises(plywise.Stopped, match="repeat the command"):
            run_study()
    finally:
        assert signal.signal(signal_number, previous_handler) == signal.SIG_DFL


@pytest.mark.parametrize(
    "overrides",
    [
        {"score": "high"},
        {"score": None},
        {"number": 7},
        {"options": []},
        {"stages": 1},
        {"state": "done"},
        {"point": {"learning_rate": 5}},
        {"point": {"other": 1}},
    ],
)
@pytest.mark.slow
def test_corrupt_trial_record_is_rejected_by_field(trainer, overrides):
    run_study(trials=2)
    record = json.loads(Path("study/study.json").read_text())
    record["trials"][1] |= overrides
    Path("study/study.json").write_text(json.dumps(record))
    with pytest.raises(
        plywise.UsageError, match=rf"study.json is corrupt.*{next(iter(overrides))}"
    ):
        run_study(trials=3)


@pytest.mark.slow
def test_repeatedly_resumed_study_equals_an_uninterrupted_study(trainer):
    uninterrupted_study = run_study("uninterrupted", trials=11, prune=True)
    pruned_trials = [trial for trial in uninterrupted_study.trials if trial.state == "pruned"]
    assert pruned_trials and all(
        trial.number >= 5 and len(trial.stages) == 1 for trial in pruned_trials
    )

    call_counter = iter(range(1, 1000))

    def stop_every_seventh_call(options):
        if next(call_counter) % 7 == 0:
            raise plywise.Stopped

    trainer.before_train, stop_count = stop_every_seventh_call, 0
    while True:
        try:
            resumed_study = run_study("resumed", trials=11, prune=True)
            break
        except plywise.Stopped:
            stop_count += 1
    assert stop_count > 2 and resumed_study.trials == uninterrupted_study.trials

    trainer.before_train = lambda options: None
    assert (
        run_study("uninterrupted", trials=12, prune=True).trials[:11] == uninterrupted_study.trials
    )
    for overrides in ({"steps": 200}, {"seeds": 2}, {"space": {"discount": [0.9, 0.5]}}):
        with pytest.raises(plywise.UsageError, match="different settings"):
            run_study("uninterrupted", prune=True, **overrides)


@pytest.mark.slow
def test_study_survives_a_failed_trial_but_stops_on_a_full_disk(trainer):
    def raise_divergence_error(options):
        if options["learning_rate"] > 3e-3:
            raise plywise.RunError("the loss is not finite")

    def raise_disk_full_error(options):
        raise plywise.RunError("could not write") from OSError()

    trainer.before_train = raise_divergence_error
    result = run_study(trials=10)
    assert {x.state for x in result.trials} == {"complete", "failed"} and len(result.trials) == 10
    with pytest.raises(plywise.RunError, match="5 consecutive trials failed"):
        run_study("failing", space={"learning_rate": {"low": 0.1, "high": 1}})
    trainer.before_train = raise_disk_full_error
    with pytest.raises(plywise.RunError, match="could not write"):
        run_study(trials=11)
    assert json.loads(Path("study/study.json").read_text())["trials"][10]["state"] == "running"


@pytest.mark.slow
def test_invalid_inactive_and_duplicate_combinations_consume_no_trial(trainer):
    # 12 is not a multiple of the sequence length 8, and memory_size requires recurrent=True.
    space = {"recurrent": [False, True], "rollout_steps": [8, 12], "memory_size": [32]}
    assert sorted(json.dumps(trial.options) for trial in run_study(space=space).trials) == [
        '{"recurrent": false, "rollout_steps": 12}',
        '{"recurrent": true, "rollout_steps": 8, "memory_size": 32}',
        "{}",
    ]


def test_default_space_excludes_fixed_options_and_includes_extra_space(trainer):
    Path("more.toml").write_bytes(b"\xef\xbb\xbfnum_envs = { low = 2, high = 1e1 }\r\n")
    options = {"space": None, "extra_space": "more.toml", "discount": 0.5, "entropy": "target"}
    sampled_options = run_study(trials=2, **options).trials[1].options
    assert sampled_options["num_envs"] in range(2, 11) and "learning_rate" in sampled_options
    assert not {"discount", "entropy_weight"} & sampled_options.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"lr": [1]}}, "did you mean 'learning_rate'"),
        ({"space": {"discount": {"low": 0.9, "high": 2}}}, "at most 1"),
        ({"space": {"discount": {"low": 0, "high": 1, "log": True}}}, "log scale"),
        ({"space": {"hidden_sizes": {"low": 1, "high": 9}}}, "list of choices"),
        ({"space": {"discount": 0.9}}, "list of choices"),
        ({"space": {"seed": [1, 2]}}, "same in every trial"),
        ({"space": {"memory_size": [8, 64]}}, "no effect unless recurrent"),
        ({"space": {"rollout_steps": [3]}, "recurrent": True}, "none of 100 samples"),
        ({"space": {}}, "is empty"),
        ({"learning_rate": 0.1}, "both a fixed option and in the search space"),
        ({"until": 400}, "same score, so trials cannot be ranked"),
        ({"eval_episodes": 0}, "cannot be scored"),
        ({"trails": 3}, "did you mean 'trials'"),
        ({"prune": True, "eval_every": 0}, "prune requires"),
        ({"eval_opponent": "perfect"}, "no effect"),
        ({"out": "."}, "neither a study nor an empty directory"),
    ],
)
@pytest.mark.slow
def test_invalid_options_are_rejected_before_training(trainer, options, message):
    Path("best.toml").write_text("mine")
    with pytest.raises(plywise.UsageError, match=message):
        run_study(**options)
    assert not trainer.calls and [path.name for path in Path().iterdir()] == ["best.toml"]


@pytest.mark.slow
def test_study_uses_the_size_of_a_vector_env_and_requires_its_factory(trainer):
    def make_envs(num_envs=3):
        return gymnasium.make_vec("CartPole-v1", num_envs)

    options = {"out": "study", "space": {"num_envs": [2, 3]}, "steps": 100}
    with pytest.raises(plywise.UsageError, match="pass a factory"):
        plywise.tune("a2c", make_envs(), **options)
    assert not Path("study").exists()
    trials = plywise.tune("a2c", make_envs, **options).trials
    assert [trial.options for trial in trials] == [{}, {"num_envs": 2}]


def test_documented_search_space_is_valid_and_every_option_is_documented():
    page = (Path(__file__).parents[3] / "docs/tuning.md").read_text("utf-8")
    space = tomllib.loads(page.split("```toml")[1].split("```")[0])
    assert spaces.validate_space("ppo", space).keys() == space.keys()
    assert [name for name in TuneOptions.get_names() if f"| `{name}` |" not in page] == []
