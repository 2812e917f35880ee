import functools

import gymnasium
import numpy as np
import optax
import pytest

from plywise import PPO
from plywise.agents import registry
from plywise.config.run_config import RunConfig
from plywise.config.run_options import RunOptions
from plywise.config.scaling import Placement, warn_of_unscaled_options
from plywise.core.spec import Spec

SPEC = Spec(
    observation_space=gymnasium.spaces.Box(-1, 1, (4,)), action_space=gymnasium.spaces.Discrete(2)
)
CPU, GPU, HOST_ENV_ON_GPU = Placement("cpu", True), Placement("gpu", True), Placement("gpu", False)


def resolve_record(algorithm, placement=CPU, spec=SPEC, env="Task-v0", **options):
    config = RunConfig.from_options(algorithm, env, options, use_preset=True)
    return config.apply_spec_presets(spec, placement).to_record()


def assert_has_values(record, **expected):
    assert {name: record[name] for name in expected} == expected


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "trpo", "sac", "muzero", "alphazero"])
@pytest.mark.parametrize("options", [{}, {"num_envs": 64}])
def test_defaults_are_unchanged_up_to_64_instances(algorithm, options):
    unscaled = RunConfig.from_options(algorithm, "Task-v0", options, use_preset=True, spec=SPEC)
    assert resolve_record(algorithm, **options) == unscaled.to_record() | {"device": "cpu"}


def test_a_preset_with_over_64_instances_scales_from_its_own_num_envs():
    env = "pgx/tic_tac_toe"
    unscaled = RunConfig.from_options("muzero", env, {}, use_preset=True, spec=SPEC).to_record()
    assert unscaled["num_envs"] == 128
    assert resolve_record("muzero", env=env) == unscaled | {"device": "cpu"}
    assert_has_values(
        resolve_record("muzero", env=env, num_envs=256),
        batch_size=unscaled["batch_size"] * 2,
        updates_per_step=unscaled["updates_per_step"] / 2,
    )


@pytest.mark.parametrize("algorithm", ["dqn", "pqn"])
def test_epsilon_schedule_grows_with_num_envs_up_to_a_quarter_of_the_run(algorithm):
    epsilon_steps = resolve_record(algorithm)["epsilon_steps"]
    for steps, factor in (100 * epsilon_steps, 4), (8 * epsilon_steps, 2), (epsilon_steps, 1):
        record = resolve_record(algorithm, num_envs=256, steps=steps)
        assert record["epsilon_steps"] == factor * epsilon_steps


def test_ppo_shortens_the_rollout_and_then_enlarges_the_minibatch():
    assert_has_values(
        resolve_record("ppo", num_envs=256), rollout_steps=32, batch_size=256, epochs=10
    )
    # 2,048 * 32 steps are 8 times 64 * 128; 10 / sqrt(8) rounds to 4.
    assert_has_values(
        resolve_record("ppo", num_envs=2048),
        rollout_steps=32,
        batch_size=2048,
        epochs=4,
        steps=2048 * 2048,
        eval_every=2048 * 2048 // 10,
        log_every=2048 * 2048 // 50,
    )


def test_explicit_values_win_and_the_other_defaults_adapt():
    options = {"rollout_steps": 128, "epochs": 7, "steps": 10**7, "log_every": 5}
    assert_has_values(resolve_record("ppo", num_envs=2048, **options), batch_size=8192, **options)


def test_a_default_rollout_fits_into_a_small_step_budget():
    record = resolve_record("ppo", num_envs=2048, steps=10_000)
    assert_has_values(record, rollout_steps=4, steps=10_000, eval_every=50_000)


def test_a_recurrent_rollout_stays_a_multiple_of_the_sequence():
    record = resolve_record("ppo", num_envs=2048, recurrent=True, sequence_length=64)
    assert record["rollout_steps"] == 64


def test_off_policy_updates_per_iteration_stay_at_64():
    assert_has_values(
        resolve_record("sac", num_envs=2048),
        batch_size=1024,
        updates_per_step=64 / 2048,
        warmup_steps=32 * 2048,
        replay_size="auto",
    )
    record = resolve_record("sac", num_envs=8192, steps=400_000)
    assert_has_values(record, replay_size=256 * 8192, warmup_steps=100_000)


def test_self_play_samples_each_transition_equally_often():
    assert_has_values(
        resolve_record("muzero", num_envs=2048),
        batch_size=128 * 8,
        updates_per_step=0.5 / 8,
        learning_rate_half_life=4000 // 8,
        replay_size=256 * 2048,
    )
    # 17 simulator calls per action, and one update per 16 actions.
    record = resolve_record("alphazero", num_envs=2048)
    assert_has_values(record, updates_per_step=1 / (16 * 17 * 8), warmup_steps=32 * 17 * 2048)


@pytest.mark.parametrize(
    ("algorithm", "placement", "options", "expected_num_envs"),
    [
        ("ppo", GPU, {}, 256),
        ("ppo", GPU, {"steps": 10**8}, 2048),
        ("ppo", GPU, {"steps": 10**8, "num_devices": 4}, 8192),
        ("ppo", GPU, {"steps": 1000}, 8),
        ("ppo", GPU, {"steps": 10**8, "num_envs": 16}, 16),
        ("ppo", GPU, {"steps": 10**8, "batch_size": 64}, 8),
        ("ppo", GPU, {"steps": 10**8, "device": "cpu"}, 8),
        ("ppo", HOST_ENV_ON_GPU, {"steps": 10**8}, 8),
        ("ppo", CPU, {"steps": 10**8}, 8),
        ("sac", CPU, {"num_devices": 4}, 4),
        ("alphazero", GPU, {"steps": 17 * 2048 * 512}, 512),
    ],
)
def test_default_num_envs(algorithm, placement, options, expected_num_envs):
    assert resolve_record(algorithm, placement, **options)["num_envs"] == expected_num_envs


def test_large_observations_limit_the_default_num_envs():
    space = gymnasium.spaces.Box(-1, 1, (2**14,))
    spec = Spec(observation_space=space, action_space=SPEC.action_space)
    assert resolve_record("ppo", GPU, spec, steps=10**8)["num_envs"] == 2**24 // (4 * 2**14)


@pytest.mark.parametrize(
    "algorithm", ["ppo", "a2c", "trpo", "merlin", "sac", "muzero", "alphazero"]
)
def test_any_num_envs_gives_few_updates_and_a_record_that_resolves_to_itself(algorithm):
    for num_envs in np.random.default_rng(0).integers(65, 20_000, 5).tolist():
        record = resolve_record(algorithm, num_envs=num_envs)
        options = {name: x for name, x in record.items() if name not in ("algorithm", "env")}
        assert resolve_record(algorithm, **options) == record
        options_class = registry.resolve_algorithm_class(algorithm)
        agent = options_class(**{x: options[x] for x in options_class.get_names() if x in options})
        schedule = agent.build(SPEC).schedule(num_envs)
        iteration_steps = num_envs * schedule.rollout_steps * schedule.steps_per_move
        assert 0.99 < schedule.updates_per_step * iteration_steps <= 400
        assert record["steps"] >= 32 * iteration_steps


def test_explicit_options_that_do_not_suit_num_envs_cause_warnings(caplog):
    schedule = PPO().build(SPEC).schedule(2048)
    warn_of_unscaled_options(RunOptions(num_envs=2048, steps=1000), schedule)
    assert "steps is 1000, but one iteration of num_envs=2048 takes 262144 steps" in caplog.text
    assert "num_envs=2048 gives 10240 sequential updates per iteration" in caplog.text


def test_flash_sac_has_the_published_sizes_on_a_gpu():
    box = gymnasium.spaces.Box(-1, 1, (4,))
    resolve = functools.partial(
        resolve_record, "flash-sac", spec=Spec(observation_space=box, action_space=box)
    )
    assert_has_values(resolve(), hidden_sizes=[128, 128], residual_blocks=0)
    assert_has_values(
        resolve(HOST_ENV_ON_GPU, atoms=21), hidden_sizes=[256], residual_blocks=2, atoms=21
    )
    assert_has_values(resolve(GPU, num_envs=256), batch_size=4 * 512, recency_steps=4 * 80_000)
    # The GPU's learning rate would have no effect, and is dropped.
    assert_has_values(resolve(HOST_ENV_ON_GPU, optimizer=optax.sgd(0.1)), atoms=101)
