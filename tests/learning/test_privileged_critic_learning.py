"""A critic learns a value that only a privileged entry of the observation reveals."""

import jax
import jax.numpy as jnp
import pytest
from gymnasium import spaces

import plywise


class HiddenBonus(plywise.JaxEnv):
    """One step, whose reward is a privileged bonus of 0 or 10, plus 1 for repeating the cue."""

    observation_space = spaces.Dict(bonus=spaces.Box(0, 10, ()), cue=spaces.Discrete(2))
    action_space, privileged_keys = spaces.Discrete(2), ["bonus"]

    def reset(self, key):
        has_bonus, cue = jax.random.bernoulli(key, shape=(2,))
        observation = {"bonus": 10.0 * has_bonus, "cue": jnp.int32(cue)}
        return observation, observation

    def step(self, state, action, key):
        return state, state, state["bonus"] + (action == state["cue"]), True


ON_POLICY = {"steps": 4096, "rollout_steps": 16, "batch_size": 32}
OFF_POLICY = {"steps": 1500, "warmup_steps": 100, "batch_size": 32}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "options"), [("ppo", ON_POLICY), ("sac", OFF_POLICY)])
def test_critic_predicts_the_privileged_bonus(algorithm, options):
    options = options | {"hidden_sizes": [16], "learning_rate": 1e-2, "log_every": 256}
    run = plywise.train(algorithm, HiddenBonus, eval_episodes=0, **options)
    # Without the bonus, the explained variance is at most 0.01, and the TD error is 5.
    if algorithm == "ppo":
        assert run.history[-1]["learner/explained_variance"] > 0.9
    else:
        assert run.history[-1]["learner/td_error"] < 0.5
    policy = plywise.load(run)
    assert [policy.act({"cue": cue}) for cue in (0, 1)] == [0, 1]
