"""The duration of the critic warm-up, and the algorithms that support it."""

import types

import numpy as np
import pytest

from plywise import UsageError
from plywise.config.run_config import RunConfig
from plywise.core.agent import Schedule
from plywise.training.critic_warmup import CriticWarmup, make_critic_warmup


def test_actor_is_frozen_in_the_iterations_that_start_within_the_warm_up():
    transfer = types.SimpleNamespace(freeze_actor=lambda is_frozen, *_: is_frozen)
    warmup = CriticWarmup(transfer, update_count=2)
    assert [warmup.freeze_actor(np.uint32(x), None, None) for x in range(3)] == [True, True, False]


def test_other_algorithms_reject_critic_warmup_steps():
    options = {"start_from": "run", "critic_warmup_steps": 10}
    config = RunConfig.from_options("td3", "Pendulum-v1", options, use_preset=False)
    with pytest.raises(UsageError, match="critic_warmup_steps has no effect on td3"):
        make_critic_warmup(config, Schedule(1, 1.0))


@pytest.mark.parametrize(("steps", "expects_warning"), [(15, True), (16, False)])
def test_run_that_ends_within_the_warm_up_logs_a_warning(caplog, steps, expects_warning):
    options = {"start_from": "run", "critic_warmup_steps": 10, "steps": steps}
    config = RunConfig.from_options("sac", "Pendulum-v1", options, use_preset=False)
    make_critic_warmup(config, Schedule(1, 1.0, warmup_steps=5))
    assert ("freezes the actor until step 15" in caplog.text) == expects_warning
