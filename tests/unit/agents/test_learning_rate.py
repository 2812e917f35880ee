"""The learning rate schedule, its floor and its metric."""

import jax
import jax.numpy as jnp
import optax
import pytest

import plywise
from plywise.agents import registry
from plywise.agents.options import LearningOptions


def run_optimizer(step_count, **options):
    """Returns the logged learning rates and the step sizes under a constant gradient of 1."""
    optimizer = LearningOptions(**options).make_optimizer()

    def apply_step(state, _):
        output = optimizer.step(jnp.zeros(1), jnp.ones(1), state)
        return output.state, (optimizer.get_metrics(state), -output.parameters[0])

    metrics, step_sizes = jax.lax.scan(apply_step, optimizer.init(jnp.zeros(1)), length=step_count)[
        1
    ]
    return metrics.get("learner/learning_rate"), step_sizes


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_learning_rate_halves_down_to_its_floor(optimizer):
    logged_rates, step_sizes = run_optimizer(
        6, optimizer=optimizer, learning_rate=8, learning_rate_half_life=1
    )
    assert logged_rates.tolist() == pytest.approx([8, 4, 2, 1, 0.8, 0.8])
    assert step_sizes.tolist() == pytest.approx(logged_rates.tolist(), rel=1e-4)


def test_floor_is_configurable():
    options = {"learning_rate_half_life": 1, "min_learning_rate_fraction": 0.5}
    logged_rates, _ = run_optimizer(3, optimizer="rmsprop", learning_rate=8, **options)
    assert logged_rates.tolist() == [8, 4, 4]
    with pytest.raises(plywise.UsageError, match="without learning_rate_half_life"):
        LearningOptions(min_learning_rate_fraction=0.5)


@pytest.mark.parametrize("half_life", [0, 3_000_000_000])
def test_rate_is_constant_for_a_half_life_of_zero_or_beyond_int32(half_life):
    logged_rates, _ = run_optimizer(2, learning_rate=8, learning_rate_half_life=half_life)
    assert logged_rates.tolist() == pytest.approx([8, 8])


def test_custom_transformation_logs_no_learning_rate():
    logged_rates, step_sizes = run_optimizer(1, optimizer=optax.sgd(2.0))
    assert (logged_rates, step_sizes.tolist()) == (None, [2])


@pytest.mark.parametrize("algorithm", ["muzero", "alphazero"])
def test_game_presets_keep_a_usable_learning_rate(algorithm):
    preset = registry.load_presets(algorithm)["<game>"]
    options = registry.resolve_algorithm_class(algorithm)(
        **{name: value for name, value in preset.items() if "learning_rate" in name}
    )
    optimizer = options.make_optimizer()
    state = optax.tree.set(optimizer.init(jnp.zeros(1)), count=jnp.int32(2**31 - 1))
    assert optimizer.get_metrics(state)["learner/learning_rate"] == pytest.approx(3e-4)


@pytest.mark.parametrize("algorithm", ["muzero", "alphazero", "pi-iw", "pi-hiw"])
@pytest.mark.parametrize("name", ["batch_size", "hidden_sizes"])
def test_array_size_beyond_int32_is_rejected_by_name(algorithm, name):
    with pytest.raises(plywise.UsageError, match=f"{name} must be at most"):
        registry.resolve_algorithm_class(algorithm)(**{name: 3_000_000_000})
