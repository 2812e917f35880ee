"""Option groups, activity conditions and `OptionError`."""

import dataclasses
import pickle

import pytest
from gymnasium import spaces

import plywise
from plywise.agents import registry
from plywise.config.run_config import RunConfig, add_config_line_context
from plywise.core.errors import OptionError, UnusedOptionError
from plywise.core.option_conditions import HAS_CONTINUOUS_ACTIONS, has_value, is_set
from plywise.core.options import OptionGroup, Options, option, override_default
from plywise.core.spec import Spec

DISCRETE_SPEC = Spec(observation_space=spaces.Box(0, 1, (3,)), action_space=spaces.Discrete(2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoiseOptions(Options):
    noisy: bool = option(False, "adds noise")
    std: float = option(0.1, "noise std", above=0, active_when=is_set("noisy"))
    limit: float = option(1.0, "noise limit", active_when=HAS_CONTINUOUS_ACTIONS)
    seed: int = option(0, "noise seed")

    def validate_combination(self):
        if self.std > self.limit:
            raise OptionError("std", "std must be at most limit")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorOptions(Options):
    mode: str = option("train", "actor mode")
    noise_options = OptionGroup(
        NoiseOptions, exclude=["seed"], active_when=has_value("mode", "train")
    )
    std: float = override_default(NoiseOptions, "std", 0.5)


def test_group_is_flattened_and_holds_the_values_of_its_owner():
    assert ActorOptions.get_names() == ["mode", "noisy", "limit", "std"]
    options = dataclasses.replace(ActorOptions(noisy=True), limit=2)
    assert (options.limit, ActorOptions.limit) == (2.0, 1.0)
    assert options.noise_options == NoiseOptions(noisy=True, std=0.5, limit=2.0)
    assert pickle.loads(pickle.dumps(options)) == options


@pytest.mark.parametrize(
    ("values", "option_name", "message"),
    [
        ({"std": 0.1}, "std", "std has no effect unless noisy is set"),
        ({"mode": "test", "noisy": True}, "noisy", "noisy has no effect unless mode is train"),
        ({"noisy": True, "std": 2}, "std", "std must be at most limit"),
        ({"noisy": True, "std": 0}, "std", "std must be above 0"),
        ({"seed": 1}, "seed", "unknown option"),
    ],
)
def test_error_names_its_option(values, option_name, message):
    with pytest.raises(OptionError, match=message) as error_info:
        ActorOptions(**values)
    restored_error = pickle.loads(pickle.dumps(error_info.value))
    assert (restored_error.option_name, str(restored_error)) == (option_name, str(error_info.value))


def test_inactive_candidates_are_dropped_and_inactive_overrides_are_rejected():
    options, dropped_options = ActorOptions.resolve_values({}, {"std": 0.2, "limit": 3})
    assert (options, list(dropped_options)) == (ActorOptions(limit=3), ["std"])
    options, dropped_options = ActorOptions.resolve_values({}, {"limit": 3}, DISCRETE_SPEC)
    assert (options, list(dropped_options)) == (ActorOptions(), ["limit"])
    with pytest.raises(UnusedOptionError):
        ActorOptions.resolve_values({"std": 0.2}, {"limit": 3})


def test_run_config_rejects_an_override_that_the_spec_deactivates():
    with pytest.raises(UnusedOptionError, match="without continuous actions"):
        RunConfig.from_options(
            "mbpo", "CartPole-v1", {"action_gradient_limit": 1}, use_preset=True, spec=DISCRETE_SPEC
        )


def test_fixed_option_is_readable_but_not_settable():
    assert plywise.MERLIN().recurrent and not plywise.RPC().recurrent
    with pytest.raises(OptionError, match="unknown option 'recurrent'"):
        plywise.RPC(recurrent=True)


def test_subclass_can_redeclare_an_option_of_a_group():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class CustomSAC(plywise.SAC):
        priority_exponent: float = 0.9

    assert registry.resolve_algorithm_class(CustomSAC)().replay_options.priority_exponent == 0.9
    with pytest.raises(UnusedOptionError, match="unless prioritised is set"):
        CustomSAC(priority_exponent=0.6)


def test_unset_option_takes_the_default_of_each_group():
    options = plywise.MBPO(learner="ddpg")
    assert (options.ddpg_options.critics, options.td3_options.critics) == (1, 2)


@pytest.mark.parametrize("name", registry.ALGORITHMS)
def test_algorithm_options_use_single_inheritance(name):
    assert all(len(x.__bases__) <= 1 for x in registry.resolve_algorithm_class(name).__mro__)


def test_config_line_is_found_by_option_name(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("limit = 1\nstd = 2\n")
    with (
        pytest.raises(OptionError, match="line 2: limit is below std"),
        add_config_line_context(path, ["limit", "std"]),
    ):
        raise OptionError("std", "limit is below std")
