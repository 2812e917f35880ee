"""Trains AgileRL's MADDPG on mpe2's simple_spread with its own training loop; prints steps/s."""

import json
import sys
import time
from importlib import metadata

import torch
from agilerl.algorithms import MADDPG
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
from mpe2 import simple_spread_v4


def make_env():
    return simple_spread_v4.parallel_env(continuous_actions=True)


def main(job):
    torch.set_num_threads(job["threads"])
    env, timestamps = AsyncPettingZooVecEnv([make_env] * job["num_envs"]), []
    env.reset(seed=job["seed"])
    agent = MADDPG(
        [env.single_observation_space(name) for name in env.agents],
        [env.single_action_space(name) for name in env.agents],
        agent_ids=env.agents,
        vect_noise_dim=job["num_envs"],
        batch_size=job["batch_size"],
        learn_step=job["learn_step"],
        net_config=job["networks"],
    )
    original_learn = MADDPG.learn

    def run_timestamped_update(self, *arguments):
        timestamps.append(time.time())
        return original_learn(self, *arguments)

    MADDPG.learn = run_timestamped_update
    train_multi_agent_off_policy(
        env,
        "spread",
        "MADDPG",
        [agent],
        ReplayBuffer(100_000),
        max_steps=job["steps"],
        evo_steps=job["steps"],
        eval_steps=1,
        verbose=False,
    )
    env.close()
    speed = job["learn_step"] * (len(timestamps) - 6) / (timestamps[-1] - timestamps[5])
    parameter_counts = [
        sum(x.numel() for x in networks.parameters()) for networks in (agent.actors, agent.critics)
    ]
    versions = {"version": metadata.version("agilerl")}
    print(
        json.dumps(
            {"steps_per_second": speed, "timed_at": timestamps[5], "weights": parameter_counts}
            | versions
        )
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
