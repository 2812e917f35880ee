"""pi-IW and pi-HIW in complete runs."""

import json
from pathlib import Path

import pytest
from assertions import assert_same_run
from probe_envs import SMALL_PI_IW
from simulator_envs import LineWalkEnv

import plywise
from plywise.cli.main import main


def test_illegal_actions_are_never_simulated():
    class MaskedLineWalkEnv(LineWalkEnv):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"action_mask": [False, True, True]}

        def step(self, action):
            assert self.position[0] + action >= 0
            *outcome, _ = super().step(action)
            return *outcome, {"action_mask": [self.position[0] > 0, True, True]}

    run = plywise.train(
        "pi-iw", MaskedLineWalkEnv, **SMALL_PI_IW | {"steps": 300, "eval_episodes": 0}
    )
    assert run.policy.act([0.0], action_mask=[True, False, False]) == -1


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("pi-iw", "CartPole-v1", {"value_head": "none", "width": 2}),
        ("pi-iw", "gymnax/Catch-bsuite", {"features": "basic"}),
        ("pi-hiw", "maze/open", {"batch_norm": True, "renormalise": True, "tiles": 4}),
    ],
)
def test_resumed_run_equals_an_uninterrupted_run(algorithm, env, options):
    if env.startswith("gymnax"):
        pytest.importorskip("gymnax")
    options = SMALL_PI_IW | options | {"eval_episodes": 0}
    uninterrupted_run = plywise.train(algorithm, env, steps=900, **options)
    resumed_run = plywise.train(algorithm, env, steps=300, **options)
    for steps in (600, 900):
        plywise.resume(resumed_run, steps=steps)
    assert_same_run(uninterrupted_run, resumed_run)


def test_planning_in_evaluation_solves_a_task_that_the_network_alone_fails(capsys):
    Path("map.txt").write_text("DA.K\n")
    flags = "--steps 1 --features basic --width 2 --simulations 60 --value-head none --out run"
    assert main(["train", "pi-iw", "maze/map.txt", *flags.split(), "--eval-episodes", "0"]) == 0
    # The run has its own copy of the map.
    Path("map.txt").write_text("AKD\n")
    results = []
    for plan_flags in ([], ["--plan"]):
        capsys.readouterr()
        assert main(["eval", "run", "--episodes", "3", "--json", *plan_flags]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert (results[0]["mean"], results[1]["mean"], results[1]["lengths"]) == (0, 1, [5] * 3)
    with pytest.raises(plywise.UsageError, match="plan has no effect"):
        plywise.evaluate(lambda _: 0, "maze/map.txt", plan=True)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("pi-iw", {"renormalise": True}, "unless batch_norm"),
        ("pi-iw", {"value_head": "none", "value_weight": 2}, "without a value head"),
        ("pi-iw", {"workers": 2}, "workers has no effect"),
        ("pi-iw", {"width": 3}, "tuples"),
        ("pi-hiw", {}, "requires an image observation"),
    ],
)
def test_invalid_options_are_rejected(algorithm, options, message):
    with pytest.raises(plywise.UsageError, match=message):
        plywise.train(algorithm, "CartPole-v1", **options)
