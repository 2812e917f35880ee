"""RPC's information budget, and acting without observations."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import plywise
from plywise import RPC

pytestmark = pytest.mark.slow


class RandomSignEnv(gymnasium.Env):
    """Each step observes a new sign. The reward is the action times the sign."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.step_count = self.np_random.choice([-1.0, 1.0]), 0
        return [self.sign], {}

    def step(self, action):
        reward, self.sign = float(action[0] * self.sign), self.get_next_sign()
        self.step_count += 1
        return [self.sign], reward, False, self.step_count == 10, {}

    def get_next_sign(self):
        return self.np_random.choice([-1.0, 1.0])


class AlternatingSignEnv(RandomSignEnv):
    def get_next_sign(self):
        return -self.sign


RPC_OPTIONS = {"hidden_sizes": (32,), "latent_size": 2, "batch_size": 64, "warmup_steps": 100}
RPC_OPTIONS |= {
    "discount": 0.0,
    "learning_rate": 5e-3,
    "price_learning_rate": 0.02,
    "log_every": 500,
}


def test_rpc_satisfies_an_active_information_budget():
    run = plywise.train("rpc", RandomSignEnv, steps=2000, information_budget=0.3, **RPC_OPTIONS)
    assert run.history[-1]["learner/information"] == pytest.approx(0.3, rel=0.2)
    assert run.history[-1]["learner/price"] > 0.05


def test_rpc_acts_from_its_prior_while_sac_repeats_the_last_observation():
    run = plywise.train(
        "rpc", AlternatingSignEnv, steps=2000, information_budget=0.3, **RPC_OPTIONS
    )
    assert [np.sign(run.policy.act(x)[0]) for x in ([1.0], None, None)] == [1, -1, 1]
    assert plywise.evaluate(run.policy, AlternatingSignEnv, drop_observations=0.5).mean > 7
    options = {
        name: x
        for name, x in RPC_OPTIONS.items()
        if name not in set(RPC.get_names()) - set(plywise.SAC.get_names())
    }
    sac_policy = plywise.train("sac", AlternatingSignEnv, steps=400, **options).policy
    # With all later observations dropped, SAC repeats its first action, which is correct in half of
    # the steps.
    assert plywise.evaluate(sac_policy, AlternatingSignEnv).mean > 7
    assert plywise.evaluate(
        sac_policy, AlternatingSignEnv, drop_observations=1
    ).mean == pytest.approx(0, abs=1e-4)
