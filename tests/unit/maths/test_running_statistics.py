"""Running statistics are exact on ordinary data, and no isolated outlier dominates them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plywise.maths.running_statistics import (
    NORMALISED_LIMIT,
    Normaliser,
    RewardStatistics,
    update_in_chunks,
)

DISCOUNT = 0.9
SAMPLE_COUNT = 4096
NOISE = np.random.default_rng(0).normal(size=SAMPLE_COUNT).astype(np.float32)
SPARSE_VALUES = np.float32(np.arange(SAMPLE_COUNT) % 512 == 300)


@jax.jit
def accumulate_batches(batches):
    def add_batch(normaliser, rows):
        return normaliser.update_statistics(rows), None

    return jax.lax.scan(add_batch, Normaliser.init(batches.shape[2:]), batches)[0]


def accumulate_features(values, batch_size=1):
    return accumulate_batches(np.float32(values).reshape(-1, batch_size, 1))


@jax.jit
def accumulate_reward_batches(rewards, terminated):
    def add_batch(statistics, batch):
        return statistics.update_statistics(*batch, DISCOUNT), None

    return jax.lax.scan(add_batch, RewardStatistics.init(), (rewards, terminated))[0]


def accumulate_rewards(rewards, batch_size=1, terminated=False):
    terminated = np.broadcast_to(terminated, len(rewards)).reshape(-1, batch_size)
    return accumulate_reward_batches(np.float32(rewards).reshape(-1, batch_size), terminated)


def insert_outlier(values, index, outlier):
    values = np.array(values, np.float32)
    values[index] = outlier
    return values


@pytest.mark.parametrize("batch_size", [1, 256])
@pytest.mark.parametrize(("offset", "scale"), [(5e-6, 1e-6), (0, 1e6), (1e4, 1)])
def test_normaliser_matches_numpy_at_any_scale(batch_size, offset, scale):
    values = offset + scale * NOISE
    actual = accumulate_features(values, batch_size)(values[:, None])[:, 0]
    np.testing.assert_allclose(actual, (NOISE - NOISE.mean()) / NOISE.std(), atol=0.02)


@pytest.mark.parametrize("batch_size", [1, 256])
@pytest.mark.parametrize("index", [0, 1, 2, 255, 256, 3000])
@pytest.mark.parametrize("outlier", [1e6, -1e30])
def test_one_outlier_does_not_dominate_the_statistics(batch_size, index, outlier):
    values = insert_outlier(NOISE, index, outlier)
    normaliser = accumulate_features(values, batch_size)
    assert float(normaliser.std[0]) == pytest.approx(1, abs=0.15)
    assert float(normaliser.mean[0]) == pytest.approx(0, abs=0.2)
    statistics = accumulate_rewards(values, batch_size)
    assert 0.85 < statistics.get_transform(DISCOUNT).scale < 1.5
    assert 2 < statistics.largest_magnitude < 4.1
    assert abs(statistics.clip_rewards(jnp.float32(outlier))) < 80


def test_outliers_in_every_environment_and_recurring_outliers_do_not_accumulate():
    values = insert_outlier(NOISE, np.r_[:8, 256:264], 1e6)
    assert accumulate_features(values, 256).std[0] < 1.2
    values = insert_outlier(np.tile(NOISE, 50), np.s_[3000::4096], 1e6)
    assert accumulate_features(values, 256).std[0] < 1.2


@pytest.mark.parametrize("batch_size", [1, 256])
def test_rare_values_have_full_weight(batch_size):
    normaliser = accumulate_features(SPARSE_VALUES, batch_size)
    assert float(normaliser.variance[0]) == pytest.approx(SPARSE_VALUES.var(), rel=1e-3)
    statistics = accumulate_rewards(SPARSE_VALUES, batch_size)
    assert float(statistics.get_transform(DISCOUNT).scale) == pytest.approx(512**-0.5, rel=1e-3)
    assert statistics.recurring_range.tolist() == statistics.clipped_range.tolist() == [0, 1]


@pytest.mark.parametrize("batch_size", [1, 256])
@pytest.mark.parametrize("index", [0, 100, 2000])
@pytest.mark.parametrize(
    "rewards", [SPARSE_VALUES, np.ones(SAMPLE_COUNT)], ids=["sparse", "constant"]
)
def test_outlier_does_not_set_the_scale_of_sparse_or_constant_rewards(batch_size, index, rewards):
    statistics = accumulate_rewards(insert_outlier(rewards, index, 1e6), batch_size)
    assert 0.8 < statistics.root_mean_square / np.sqrt((rewards**2).mean()) < 4
    assert statistics.largest_magnitude == 1


@pytest.mark.parametrize("batch_size", [1, 256])
@pytest.mark.parametrize("indices", [[0, 300], [0, 4000], [2000, 4000], [0, 256, 512, 768]])
@pytest.mark.parametrize("reward", [100, -1e4])
def test_large_reward_has_full_weight_from_its_second_occurrence(batch_size, indices, reward):
    statistics = accumulate_rewards(insert_outlier(-0.01 * NOISE**2, indices, reward), batch_size)
    assert statistics.clip_rewards(jnp.float32(reward)) == reward
    assert statistics.largest_magnitude == abs(reward)
    assert statistics.root_mean_square > 0.99 * abs(reward) / SAMPLE_COUNT**0.5


def test_late_small_reward_does_not_discard_a_recurring_goal_reward():
    rewards = insert_outlier(insert_outlier(0 * NOISE, [500, 1000], 100), 3000, -0.1)
    assert accumulate_rewards(rewards).clip_rewards(jnp.float32(100)) == 100


def test_features_that_change_only_between_episodes_are_not_discarded():
    goals = np.random.default_rng(0).uniform(size=(16, 1, 200)).astype(np.float32)
    normaliser = accumulate_batches(goals.repeat(256, axis=0))
    assert (normaliser.std > 0.8 * goals.std((0, 1))).all()


def test_outlier_in_a_constant_feature_is_discarded_when_the_feature_varies():
    values = insert_outlier(NOISE * (np.arange(SAMPLE_COUNT) >= 1024), 100, 1e6)
    assert float(accumulate_features(values).std[0]) == pytest.approx(0.87, abs=0.1)


@pytest.mark.parametrize("initial_scale", [0, 1e-6])
def test_persistent_change_of_scale_is_tracked(initial_scale):
    values = NOISE * np.where(np.arange(SAMPLE_COUNT) < 1024, initial_scale, 1)
    assert float(accumulate_features(values).std[0]) == pytest.approx(values.std(), rel=0.05)
    scale = accumulate_rewards(values).get_transform(DISCOUNT).scale
    assert float(scale) == pytest.approx(values.std(), rel=0.05)


def test_previously_constant_feature_is_clipped():
    normaliser = Normaliser.init(1).update_statistics(jnp.zeros((50, 1)))
    assert normaliser(jnp.float32([[0], [1e30]])).tolist() == [[0], [NORMALISED_LIMIT]]


@pytest.mark.slow
def test_masked_entries_are_not_counted():
    rows = jnp.float32([[1, 1e30, 7], [3, 5, 7], [jnp.nan, 9, 7]])
    mask = jnp.bool_([[1, 0, 0], [1, 1, 0], [0, 1, 0]])
    normaliser = Normaliser.init(3, masked=True).update_statistics(rows, mask)
    assert [x.tolist() for x in normaliser[:3]] == [[2, 2, 0], [2, 7, 0], [1, 4, 1]]
    statistics = RewardStatistics.init().update_statistics(
        rows[:, 1], mask[:, 0], DISCOUNT, mask[:, 1]
    )
    assert (statistics.moments.mean, statistics.termination_rate) == (7, 0.5)
    assert statistics.clipped_range.tolist() == [5, 9]


@pytest.mark.parametrize("first_value", [0, 1e6])
def test_dataset_statistics_survive_later_single_row_updates(first_value):
    @jax.jit
    def accumulate_statistics(dataset, rows):
        normaliser = update_in_chunks(Normaliser.update_statistics, Normaliser.init(1), dataset)
        return jax.lax.scan(
            lambda previous_normaliser, row: (previous_normaliser.update_statistics(row), None),
            normaliser,
            rows,
        )[0]

    dataset = insert_outlier(NOISE, 0, first_value)[:4090, None]
    normaliser = accumulate_statistics(dataset, 1e-3 * NOISE[:20, None, None])
    assert normaliser.sample_count == 4110
    assert float(normaliser.std[0]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("terminated", "value_offset"), [(False, 1e5), (True, 1e4)])
def test_dominant_reward_offset_is_subtracted(terminated, value_offset):
    transform = accumulate_rewards(1e4 + NOISE, 256, terminated).get_transform(DISCOUNT)
    assert float(transform.value_offset) == pytest.approx(value_offset, rel=1e-4)
    assert float(transform.scale) == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(transform.shift_rewards(1e4 + NOISE, terminated), NOISE, atol=0.05)


def test_survival_reward_is_not_subtracted():
    terminated = np.arange(SAMPLE_COUNT) % 20 == 19
    transform = accumulate_rewards(1 + 0.01 * NOISE, 256, terminated).get_transform(DISCOUNT)
    assert (transform.step_offset, transform.value_offset) == (0, 0)
    assert float(transform.scale) == pytest.approx(1, abs=0.01)
