"""The training and evaluation loops of a JAX environment need nothing from the host."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from accelerator import assert_no_host_calls, count_dynamic_loops, simulate_accelerator
from assertions import assert_same_run
from gymnasium import spaces
from probe_envs import MUZERO_ONLY_OPTIONS, SMALL_MUZERO, SMALL_SAC, PgxNim

import plywise
from plywise.config.run_config import RunConfig
from plywise.evaluation.jax_episodes import JaxEpisodeLoop
from plywise.training import jax_runner
from plywise.training.builder import TrainingComponents
from plywise.training.signals import StopRequest

pytestmark = pytest.mark.slow

PPO_OPTIONS = {"hidden_sizes": [4], "num_envs": 2, "rollout_steps": 4, "batch_size": 4, "epochs": 2}
SEARCH_OPTIONS = SMALL_MUZERO | {"updates_per_step": 1}
ALPHAZERO_OPTIONS = {
    name: x for name, x in SEARCH_OPTIONS.items() if name not in MUZERO_ONLY_OPTIONS
} | {"simulations": 4}


class RandomDrift(plywise.JaxEnv):
    """A random gain in each episode of 5 steps. The info entry `gain` is the reward."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))
    time_limit, gain = 5, 0.0

    def randomise_attributes(self, key):
        return {"gain": jax.random.uniform(key)}

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, position, action, key):
        position += self.gain * action
        return position, position, self.gain, False, {"gain": self.gain}


class StopEvaluationError(Exception):
    """Carries the traced evaluation loop."""


def trace_evaluation(loop, constants, carry, *other_arguments):
    raise StopEvaluationError(loop.run_steps.trace(constants, carry, jnp.int32(1)))


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "expected_loop_count"),
    [
        # The loop over iterations is always dynamic, and so is the guard of a replay buffer.
        ("ppo", RandomDrift, PPO_OPTIONS, 1),
        ("sac", RandomDrift, SMALL_SAC, 2),
        ("muzero", PgxNim, SEARCH_OPTIONS, 2),
        ("alphazero", PgxNim, ALPHAZERO_OPTIONS, 2),
    ],
)
def test_cuda_programs_have_no_callback_and_only_outer_dynamic_loops(
    algorithm, env, options, expected_loop_count
):
    config = RunConfig.from_options(algorithm, "env", options, use_preset=False)
    with simulate_accelerator(), contextlib.ExitStack() as stack:
        components = TrainingComponents(config, env, stack)
        with mock.patch.object(jax.stages.Traced, "lower", autospec=True) as lower:
            components.make_runner(1, StopRequest())
        # The last program is the one that runs after the warm-up.
        assert_no_host_calls(training_loop := lower.call_args.args[0])
        policy = components.policy.replace_weights(
            components.init_train_state(0).agent.policy, 0, ()
        )
        with (
            mock.patch.object(JaxEpisodeLoop, "run_episodes", trace_evaluation),
            pytest.raises(StopEvaluationError) as error,
        ):
            components.evaluator(policy, 0, "")
        assert_no_host_calls(evaluation_loop := error.value.args[0])
    assert count_dynamic_loops(training_loop.jaxpr.jaxpr) == expected_loop_count
    assert count_dynamic_loops(evaluation_loop.jaxpr.jaxpr) == 1


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("ppo", PPO_OPTIONS), ("sac", SMALL_SAC | {"warmup_steps": 7, "replay_size": 40})],
)
def test_accelerator_loops_make_no_implicit_transfer_and_resume_exactly(
    algorithm, options, monkeypatch
):
    def disallow_transfers(function):
        def call_function(*arguments):
            with jax.transfer_guard("disallow"):
                return function(*arguments)

        return call_function

    for owner, name in (jax_runner.JaxRunner, "__call__"), (JaxEpisodeLoop, "run_episodes"):
        monkeypatch.setattr(owner, name, disallow_transfers(getattr(owner, name)))
    options = options | {
        "log_info": ["gain"],
        "log_every": 24,
        "eval_every": 24,
        "eval_episodes": 2,
    }
    with simulate_accelerator():
        expected_run = plywise.train(algorithm, RandomDrift, steps=48, **options)
        # Every call now runs one iteration.
        monkeypatch.setattr(jax_runner, "SECONDS_PER_CALL", 0)
        run = plywise.train(algorithm, RandomDrift, steps=24, **options)
        run = plywise.resume(run, env=RandomDrift, steps=48)
    assert_same_run(run, expected_run)
    for row in run.history:
        assert (row["train/games"], row["train/mean_length"], row["eval/mean_length"]) == (4, 5, 5)
        assert row["train/mean_return"] == pytest.approx(5 * row["final_info/gain"])
