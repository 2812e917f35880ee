"""Every algorithm through train, stop, resume, load, evaluate, watch and export."""

import json
import os
import signal

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from multi_agent_envs import SignallingEnv
from PIL import Image

import plywise
from plywise.agents.registry import ALGORITHMS, resolve_algorithm_class

SMALL_OPTIONS = {
    "hidden_sizes": [4],
    "batch_size": 4,
    "replay_size": 200,
    "warmup_steps": 20,
    "epochs": 1,
    "simulations": 2,
    "latent_size": 4,
    "unroll_steps": 1,
    "reanalyse": 0,
    "consistency_weight": 0,
    "members": 1,
    "model_hidden_sizes": [4],
    "reward_hidden_sizes": [4],
    "model_epochs": 1,
    "horizon": 2,
    "rollouts": 2,
    "memory_rows": 2,
}
"""Each algorithm receives the subset of these options that it defines."""
ALGORITHM_OPTIONS = {
    "a2c ppo trpo pqn": {"rollout_steps": 4},
    "merlin": {"rollout_steps": 4, "sequence_length": 2},
    "muzero alphazero pi-iw pi-hiw": {"updates_per_step": 0.25},
    "pets": {"model_every": 20, "candidates": 4, "elites": 2, "iterations": 1},
    "mbpo": {"model_every": 20, "updates_per_step": 1, "imagined_size": 20},
    "me-ppo me-trpo": {"model_every": 20, "policy_every": 20},
}
RUN_OPTIONS = {"steps": 80, "num_envs": 1, "log_every": 20, "eval_every": 0, "eval_episodes": 1}


class LineEnv(gymnasium.Env):
    """Three steps along a line, from a seed-dependent initial position."""

    observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self, discrete):
        self.action_space = spaces.Discrete(2, start=-1) if discrete else spaces.Box(-2, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = np.float32([self.np_random.uniform(-1, 1), 0])
        return self.observation, {}

    def step(self, action):
        self.observation = self.observation + np.float32([np.sum(action), 1])
        return (
            self.observation,
            -abs(float(self.observation[0])),
            bool(self.observation[1] == 3),
            False,
            {},
        )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_trains_resumes_evaluates_and_exports(name):
    options_class = resolve_algorithm_class(name)
    options = {
        option: x for option, x in SMALL_OPTIONS.items() if option in options_class.get_names()
    } | RUN_OPTIONS
    options |= next(
        (overrides for names, overrides in ALGORITHM_OPTIONS.items() if name in names.split()), {}
    )
    env = (
        SignallingEnv
        if options_class.requirements.environment_kind == "multi_agent"
        else lambda: LineEnv(
            options_class.requirements.simulator_access != "none"
            or name in ("muzero", "dqn", "pqn")
        )
    )

    if name == "pi-hiw":
        env, options["env_kwargs"] = "maze/corridor", {"max_steps": 3}

    if options_class.requirements.is_offline:
        plywise.record(lambda observation: [0.5], env, steps=30, out="logs.npz")
        options |= {"data": "logs.npz", "updates": options.pop("steps")}

    def send_sigterm(record, policy):
        if record["steps"] >= 40:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(plywise.Stopped):
        plywise.train(name, env, out="run", callbacks=send_sigterm, **options)
    stopped_summary = plywise.Run("run").summary
    assert not stopped_summary["finished"] and 40 <= stopped_summary["steps"] < 80

    run = plywise.resume("run", env=env)
    assert run.summary["finished"] and run.summary["updates"] > stopped_summary["updates"]
    steps = [record["steps"] for record in run.history]
    assert steps == sorted(set(steps))

    policy = plywise.load("run")
    result = plywise.evaluate(policy, env, env_kwargs=options.get("env_kwargs"), episodes=1)
    assert result.policy_steps == run.summary["steps"] and not result.cut

    video = plywise.watch("run", "video.gif", env=env, plan=False)
    assert video.returns == pytest.approx(result.returns, abs=1e-4)
    with Image.open("video.gif") as image:
        assert image.n_frames == result.lengths[0] + 1

    # An export is compared with the policy's own actions before it is written.
    export_result = plywise.export("run", "policy.stablehlo")
    metadata = json.loads(
        jax.export.deserialize(bytearray(export_result.path.read_bytes())).fun_name
    )
    assert (metadata["algorithm"], metadata["version"]) == (name, run.summary["updates"])
