"""Presets by environment name and by environment category."""

import itertools

from gymnasium import spaces
from probe_games import Nim

from plywise import MEPPO, MERLIN, MuZero
from plywise.agents import registry
from plywise.config.run_config import RunConfig
from plywise.core.spec import Spec
from plywise.envs.factory import EnvFactory


def test_category_preset_does_not_deactivate_options_of_a_named_preset():
    for name, env in itertools.product(
        ("muzero", "alphazero"), ("pgx/tic_tac_toe", "pgx/connect_four")
    ):
        shape = (3, 3, 2) if "toe" in env else (6, 7, 2)
        spec = Spec(
            observation_space=spaces.Box(0, 1, shape), action_space=spaces.Discrete(7), players=2
        )
        record = RunConfig.from_options(name, env, {}, use_preset=True, spec=spec).to_record()
        assert registry.get_preset(name, env).items() <= record.items()


def test_named_preset_overrides_the_category_preset():
    with EnvFactory(Nim, {}) as envs:
        category_preset, named_preset = (
            registry.get_preset("muzero", x, envs.spec) for x in ("x", "pgx/connect_four")
        )
    assert category_preset == registry.load_presets("muzero")["<game>"]
    assert (
        named_preset
        == category_preset | registry.load_presets("muzero")["pgx/connect_four"]
        != category_preset
    )
    assert MuZero().discount != category_preset["discount"]


def test_atari_keeps_ppos_published_hyperparameters_over_the_image_preset():
    spec = Spec(observation_space=spaces.Box(0, 1, (84, 84, 4)), action_space=spaces.Discrete(4))
    for env, expected in ("Task-v0", [32, 64, 2]), ("ALE/Pong-v5", [8, 128, 3]):
        preset = registry.get_preset("ppo", env, spec)
        assert [preset[name] for name in ("num_envs", "rollout_steps", "epochs")] == expected


def test_variants_of_ppo_keep_their_own_defaults():
    for options, entropy_weight in (MERLIN(), 0.01), (MEPPO().learner_options, 0):
        assert (options.entropy_weight, options.fit_value_bias) == (entropy_weight, False)
