"""Step counters and schedules, against values computed by hand."""

import jax.numpy as jnp
import numpy as np

from plywise.maths.schedules import (
    MAX_STEPS,
    add_steps_saturating,
    anneal_linearly,
    get_target_rate,
    is_before,
    select_stage_value,
    update_periodically,
)


def test_step_counter_saturates():
    assert add_steps_saturating(jnp.int32(MAX_STEPS - 1), 5) == MAX_STEPS


def test_end_step_may_be_unset_or_exceed_int32():
    assert [bool(is_before(jnp.int32(3), end)) for end in (3, 4, None, 2**40)] == [0, 1, 1, 1]


def test_linear_annealing_is_constant_outside_its_duration():
    steps = np.int32([-2, 0, 1, 4, 9])
    assert anneal_linearly(steps, 3, 1, 4).tolist() == [3, 3, 2.5, 1, 1]
    assert anneal_linearly(steps, 3, 1, 0) == 3


def test_stage_starts_at_its_boundary():
    assert [select_stage_value(jnp.int32(n), (4, 2, 1), (5, 8)) for n in (4, 5, 8)] == [4, 2, 1]
    assert select_stage_value(jnp.int32(9), (4,), ()) == 4


def test_delayed_update_starts_a_period_and_target_update_ends_it():
    def increment_count(count):
        return (count + 1,)

    counts = [jnp.int32(n) for n in range(4)]
    assert [update_periodically(n, 3, increment_count, 0)[0] for n in counts] == [1, 0, 0, 1]
    assert [get_target_rate(n, 0.5, 3) for n in counts] == [0, 0, 0.5, 0]
