"""Complete multi-agent runs: teams, evaluation, resuming, and PettingZoo and JaxMARL adapters."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from assertions import assert_same_run
from multi_agent_options import SHORT_RUN_OPTIONS, SMALL_OPTIONS

import plywise
from plywise.cli.main import main
from plywise.envs.factory import EnvFactory

multi_agent_envs = pytest.importorskip("multi_agent_envs", exc_type=ImportError)
SPREAD_ENV_ID = "pettingzoo/mpe2.simple_spread_v4"


@pytest.fixture
def _allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_competitive_teams_have_no_joint_score_and_are_evaluated_against_opponents(capsys):
    with pytest.raises(plywise.UsageError, match="until requires a single score"):
        plywise.train(
            "maddpg", multi_agent_envs.ZeroSumEnv, until=0, out="rejected", **SHORT_RUN_OPTIONS
        )
    run = plywise.train(
        "maddpg",
        multi_agent_envs.ZeroSumEnv,
        steps=800,
        out="run",
        **SMALL_OPTIONS | {"eval_every": 200},
    )
    assert (
        not Path("rejected/run.json").exists()
        and not Path("run/policies/best.safetensors").exists()
    )
    assert run.summary["eval_return"] is None and "eval/team/red" in run.history[-1]

    env_flags = ["--env", f"{multi_agent_envs.__file__}:ZeroSumEnv", "--episodes", "400", "--json"]
    means = []
    for opponent_flags in (["--team", "blue"], ["--team", "red", "--opponent", "run"]):
        assert main(["eval", "run", *env_flags, *opponent_flags]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (
            result["mean"]
            == result["teams"][opponent_flags[1]]
            == result["agents"][f"{opponent_flags[1]}_0"]
        )
        means.append(result["mean"])
    assert means == [pytest.approx(0.5, abs=0.08), 0]
    constant_result = plywise.evaluate(
        lambda observations: dict.fromkeys(observations, 0),
        multi_agent_envs.ZeroSumEnv,
        team="red",
        opponent=run,
    )
    assert constant_result.mean == -1
    with pytest.raises(plywise.UsageError, match=r"opponent requires team.*: one of red, blue"):
        plywise.evaluate(run.policy, multi_agent_envs.ZeroSumEnv, opponent="random")


def test_zero_sum_rewards_within_one_team_are_competitive():
    with pytest.raises(plywise.UsageError, match="until requires a single score"):
        plywise.train(
            "maddpg",
            multi_agent_envs.ConstantParallelEnv,
            env_kwargs={"rewards": [1, -1]},
            until=0,
            **SHORT_RUN_OPTIONS,
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", r"agent_1: observation has shape \(2,\)"),
        ("nan", r"non-finite observation \(nan\) for agent_1"),
        ("unseen", "agent_1 acts next or was truncated, but has no observation"),
        ("unpaid", "agent_1 acted, but step returned no reward"),
        ("masked", "agent_1: the action mask allows no action"),
        ("unknown_agent", "'unknown_agent' is not among possible_agents"),
    ],
)
def test_environment_error_names_the_agent(fault, message):
    with EnvFactory(multi_agent_envs.ConstantParallelEnv, {"fault": fault}) as env_factory:
        env_factory.first_env.reset(0)
        with pytest.raises(plywise.PlywiseError, match=message):
            env_factory.first_env.step((0, 0))


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        ("ppo", multi_agent_envs.ZeroSumEnv, {}, "use maddpg"),
        ("maddpg", "CartPole-v1", {}, "no simultaneous-move agents"),
        ("maddpg", multi_agent_envs.ZeroSumEnv, {"teams": {"rde": "masac"}}, "did you mean 'red'"),
        (
            "maddpg",
            multi_agent_envs.ZeroSumEnv,
            {"teams": '{"red": "ppo"}'},
            "algorithm must be maddpg",
        ),
        (
            "maddpg",
            multi_agent_envs.ZeroSumEnv,
            {"teams": {"red": {"batch_size": 4}}},
            "batch_size applies to every team",
        ),
        ("maddpg", multi_agent_envs.ZeroSumEnv, {"noise_scale": 0.1}, "without continuous actions"),
        (
            "matd3",
            multi_agent_envs.ZeroSumEnv,
            {"critics": 3, "teams": {"red": {"critics": 1}, "blue": {"critics": 1}}},
            "on any agent",
        ),
        (
            "maddpg",
            multi_agent_envs.ZeroSumEnv,
            {"teams": {"red": {"noise_scale": 0.1}}},
            "no effect on red",
        ),
        ("maddpg", lambda: pytest.importorskip("mpe2.simple_v3").env(), {}, "its parallel_env"),
        ("maddpg", "pettingzoo/mpe2.simple_sprad_v4", {}, "did you mean"),
    ],
)
def test_invalid_options_are_rejected(algorithm, env, options, message):
    with pytest.raises(plywise.UsageError, match=message):
        plywise.train(algorithm, env, **options)


def test_done_agent_that_is_still_listed_is_treated_as_absent():
    result = plywise.evaluate(
        lambda observations: dict.fromkeys(observations, 0),
        multi_agent_envs.ConstantParallelEnv,
        env_kwargs={"fault": "stale"},
    )
    assert result.lengths == [3] * 20


def test_agent_options_override_team_options_and_inherit_applicable_defaults():
    teams = {"agent_0": {"actor_follows": "first"}, "agent": "masac", "adversary_1": "mad3pg"}
    with EnvFactory("pettingzoo/mpe2.simple_tag_v4", {}) as env_factory:
        actual, _ = plywise.MADDPG(value_loss="huber", teams=teams).resolve_agent_options(
            env_factory.spec.multi_agent_codec
        )
    default_options, agent_options = (
        plywise.MADDPG(value_loss="huber"),
        plywise.MASAC(value_loss="huber", actor_follows="first"),
    )
    assert actual == [default_options, plywise.MAD3PG(), default_options, agent_options]


def test_actor_uses_only_its_own_observation():
    kwargs = {"continuous_actions": True}
    policy = plywise.train(
        "maddpg", SPREAD_ENV_ID, env_kwargs=kwargs, share_parameters=True, **SHORT_RUN_OPTIONS
    ).policy
    observations = dict(
        zip(policy.spec.agents, np.random.default_rng(0).normal(size=(3, 18)), strict=True)
    )
    joint_actions = policy.act(observations)
    for agent, observation in observations.items():
        np.testing.assert_array_equal(policy.act({agent: observation})[agent], joint_actions[agent])
    assert (
        np.abs(
            policy.act({"agent_0": observations["agent_1"]})["agent_0"] - joint_actions["agent_0"]
        ).max()
        > 1e-3
    )


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (
            "pettingzoo/mpe2.simple_tag_v4",
            {
                "teams": {"agent": {"algorithm": "masac", "max_gradient_norm": None}},
                "prioritised": True,
            },
        ),
        ("jaxmarl/MPE_simple_speaker_listener_v4", {"max_gradient_norm": None}),
    ],
)
@pytest.mark.usefixtures("_allow_rank_promotion")
def test_resumed_run_equals_an_uninterrupted_run(env, options):
    pytest.importorskip(env.partition("/")[0])
    options = SHORT_RUN_OPTIONS | options | {"eval_every": 220, "log_every": 110}
    uninterrupted_run = plywise.train("matd3", env, **options | {"steps": 440})
    resumed_run = plywise.resume(plywise.train("matd3", env, **options | {"steps": 220}), steps=440)
    assert_same_run(uninterrupted_run, resumed_run)
    assert sum(
        x for name, x in uninterrupted_run.history[-1].items() if name.startswith("train/team/")
    ) == pytest.approx(uninterrupted_run.history[-1]["train/mean_return"], rel=1e-4)


def test_worker_count_does_not_change_the_result():
    runs = [
        plywise.train("maddpg", SPREAD_ENV_ID, workers=workers, **SHORT_RUN_OPTIONS)
        for workers in (0, 2)
    ]
    assert_same_run(*runs)


@pytest.mark.usefixtures("_allow_rank_promotion")
def test_jaxmarl_time_limits_are_truncations_and_deaths_are_terminations():
    pytest.importorskip("jaxmarl")

    def run_episode(name):
        with EnvFactory(f"jaxmarl/{name}", {}) as env_factory:
            env, key = env_factory.first_env, jax.random.key(0)
        (state, time_step), step, statuses = env.reset((), key), jax.jit(env.step), []
        while not (time_step.terminated or time_step.truncated):
            # Each agent's last legal action, which in SMAX is an attack if one is available.
            masks = [
                np.asarray(time_step.action_mask)[columns]
                for columns in env.spec.multi_agent_codec.mask_columns
            ]
            action = np.float32(
                [
                    np.flatnonzero(mask)[-1] if mask[5:].any() else 1 + 2 * (agent_index >= 5)
                    for agent_index, mask in enumerate(masks)
                ]
            )
            state, time_step = step((), state, action, key)
            statuses.append(env.spec.multi_agent_codec.get_status(time_step.observation).tolist())
        return statuses, time_step

    statuses, last_time_step = run_episode("MPE_simple_spread_v3")
    assert statuses == [[1, 1, 1]] * 25 + [[2, 2, 2]] and last_time_step.truncated
    statuses, last_time_step = run_episode("SMAX")
    assert last_time_step.terminated and any({0, 1} == set(status) for status in statuses)
