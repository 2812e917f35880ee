"""Trains mbrl-lib's PETS or MBPO on Pendulum in its virtual environment, and prints steps/s."""

import json
import sys
import tempfile
import time

import gym
import mbrl.algorithms.mbpo
import mbrl.algorithms.pets
import numpy as np
import torch
from omegaconf import OmegaConf

job = json.loads(sys.argv[1])
workload = job["workload"]
SAC_PACKAGE = "mbrl.third_party.pytorch_sac.agent"


class MeasurementComplete(Exception):
    pass


class StepTimer(gym.Wrapper):
    times = []  # noqa: RUF012

    def step(self, action):
        self.times.append(time.perf_counter())
        if len(self.times) > job["last"]:
            raise MeasurementComplete
        observation, reward, done, info = self.env.step(np.ravel(action))
        return observation, float(reward), done, info


def compute_termination(action, observation):
    return torch.zeros(len(action), 1, dtype=torch.bool)


def compute_reward(action, observation):
    return observation[:, :1] - 0.1 * observation[:, 2:] ** 2


def make_planner_config():
    cem = {"_target_": "mbrl.planning.CEMOptimizer", "device": "cpu", "alpha": 0.1}
    cem |= {"num_iterations": workload["iterations"], "population_size": workload["candidates"]}
    cem |= {"elite_ratio": 0.1, "return_mean_elites": True}
    cem |= {"lower_bound": "???", "upper_bound": "???"}
    agent = {"_target_": "mbrl.planning.TrajectoryOptimizerAgent", "optimizer_cfg": cem}
    return agent | {"planning_horizon": workload["horizon"], "action_lb": "???", "action_ub": "???"}


def make_sac_config():
    sizes = {"obs_dim": 3, "action_dim": 1}
    network = sizes | {"hidden_dim": workload["hidden_sizes"][0], "hidden_depth": 2}
    actor = {"_target_": f"{SAC_PACKAGE}.actor.DiagGaussianActor", "log_std_bounds": [-5, 2]}
    agent = {"_target_": f"{SAC_PACKAGE}.sac.SACAgent", "action_range": [-2, 2], "device": "cpu"}
    agent |= {"critic_cfg": network | {"_target_": f"{SAC_PACKAGE}.critic.DoubleQCritic"}}
    agent |= {"actor_cfg": network | actor, "discount": 0.99, "init_temperature": 0.1}
    for component in ("alpha", "actor", "critic"):
        agent |= {f"{component}_lr": 1e-3, f"{component}_betas": [0.9, 0.999]}
    agent |= {"actor_update_frequency": 1, "critic_target_update_frequency": 1, "critic_tau": 0.01}
    return sizes | agent | {"batch_size": 256, "learnable_temperature": True, "target_entropy": -1}


def make_config(is_planner):
    model = {"_target_": "mbrl.models.GaussianMLP", "device": "cpu", "ensemble_size": 5}
    model |= {
        "num_layers": len(hidden_sizes := workload["model_hidden_sizes"]),
        "hid_size": hidden_sizes[0],
    }
    model |= {"in_size": "???", "out_size": "???", "propagation_method": "random_model"}
    # The Hydra version that mbrl-lib pins did not instantiate nested configs recursively.
    agent = (make_planner_config() if is_planner else make_sac_config()) | {"_recursive_": False}
    algorithm = {"normalize": True, "target_is_delta": True, "learned_rewards": not is_planner}
    algorithm |= {
        "agent": agent,
        "num_particles": 5 * workload.get("particles", 1),
    }
    algorithm |= {
        "initial_exploration_steps": workload["warmup_steps"],
        "random_initial_explore": True,
    }
    algorithm |= {"freq_train_model": workload["model_every"], "sac_samples_action": True}
    overrides = {"num_steps": 100_000, "epoch_length": 10_000, "validation_ratio": 0.1}
    overrides |= {
        "model_lr": 2e-3,
        "model_wd": 1e-4,
        "model_batch_size": workload["model_batch_size"],
    }
    overrides |= {
        "num_epochs_train_model": workload["model_epochs"],
        "patience": workload["model_epochs"],
    }
    overrides |= {"freq_train_model": workload["model_every"], "rollout_schedule": [1, 2, 1, 1]}
    overrides |= {"effective_model_rollouts_per_step": workload.get("rollouts")}
    overrides |= {"num_sac_updates_per_step": workload.get("updates_per_step")}
    overrides |= {"sac_updates_every_steps": 1, "num_epochs_to_retain_sac_buffer": 1}
    sections = {"dynamics_model": {"model": model}, "algorithm": algorithm, "overrides": overrides}
    return OmegaConf.create(sections | {"seed": 101, "device": "cpu", "log_frequency_agent": 10**9})


if __name__ == "__main__":
    torch.set_num_threads(job["threads"])
    env, is_planner = StepTimer(gym.make("Pendulum-v0")), job["algorithm"] == "pets"
    train = mbrl.algorithms.pets.train if is_planner else mbrl.algorithms.mbpo.train
    extra_arguments = (
        (compute_termination, compute_reward)
        if is_planner
        else (gym.make("Pendulum-v0"), compute_termination)
    )
    with tempfile.TemporaryDirectory() as directory:
        try:
            train(env, *extra_arguments, make_config(is_planner), silent=True, work_dir=directory)
        except MeasurementComplete:
            seconds = env.times[job["last"]] - env.times[job["first"]]
            print(json.dumps({"speed": (job["last"] - job["first"]) / seconds}))
