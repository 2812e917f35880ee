"""Trains Stable-Baselines3 or SBX on a JSON job, and prints the measurements as JSON.

Runs in the peer's virtual environment. The job has `library`, `algorithm`, `env`, `num_envs`,
`seed`, `steps`, `threads` and the algorithm's `settings`. It also has either `timed_from`, the step
at which start-up ends, or `until`, `eval_every` and `timeout`, in seconds since `start_time`. With
`timed_for`, it trains for that many seconds, then times evaluation, saving, loading and prediction.
"""

import importlib
import json
import runpy
import sys
import tempfile
import time
import timeit

import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

MODULES = {"SB3": "stable_baselines3", "SB3-Contrib": "sb3_contrib", "SBX": "sbx"}


def resolve_env(job):
    """Returns the id in `job["env"]`, or for FILE.py:NAME the class or function of that name."""
    path, _, name = job["env"].rpartition(":")
    return runpy.run_path(path)[name] if path.endswith(".py") else job["env"]


class BenchmarkCallback(BaseCallback):
    def __init__(self, job):
        super().__init__()
        self.job, self.samples = job, []
        self.result = {"reached": False, "eval_seconds": 0.0}
        self.evaluation_count = 0

    def _on_rollout_start(self):
        # The interval between two samples spans complete collection and update iterations.
        if self.num_timesteps >= self.job.get("timed_from", float("inf")):
            self.samples.append((self.num_timesteps, time.time()))

    def _on_step(self):
        job = self.job
        if time.time() - job["start_time"] - self.result["eval_seconds"] > job.get("timeout", 1e9):
            return False
        if self.samples and self.samples[-1][1] - self.samples[0][1] > job.get("timed_for", 1e9):
            return False
        if (
            "until" not in job
            or self.num_timesteps < (self.evaluation_count + 1) * job["eval_every"]
        ):
            return True
        start_time = time.perf_counter()
        self.evaluation_count += 1
        seed = 1000 * job["seed"] + 20 * self.evaluation_count
        env = make_vec_env(resolve_env(job), 20, seed, env_kwargs=job.get("eval_env_kwargs"))
        if job.get("normalise"):
            env = VecNormalize(env, training=False, norm_reward=False)
            env.obs_rms = self.training_env.obs_rms
        mean_return, _ = evaluate_policy(self.model, env, 20)
        self.result |= {"reached": bool(mean_return >= job["until"]), "score": float(mean_return)}
        self.result["eval_seconds"] += time.perf_counter() - start_time
        return not self.result["reached"]


def time_model_operations(model, job):
    def time_function(function, call_count=1):
        return sorted(timeit.repeat(function, number=call_count, repeat=3))[1] / call_count

    env, episode_lengths = make_vec_env(job["env"], 8, env_kwargs={"max_episode_steps": 20}), []
    observation = env.reset()[0]

    def run_evaluation():
        episode_lengths[:] = evaluate_policy(model, env, 8, return_episode_rewards=True)[1]

    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        return {
            "evaluation": time_function(run_evaluation) / float(sum(episode_lengths)),
            "checkpoint": time_function(lambda: model.save(file.name)),
            "load": time_function(lambda: type(model).load(file.name)),
            "act": time_function(lambda: model.predict(observation, deterministic=True), 200),
        }


def main(job):
    torch.set_num_threads(job["threads"])
    vec_env_class = SubprocVecEnv if job.get("processes") else None
    if job["env"].startswith("PointMaze"):
        importlib.import_module("gymnasium_robotics")
    if job["env"].startswith("ALE/"):
        env = make_atari_env(
            f"ale_py:{job['env']}",
            job["num_envs"],
            job["seed"],
            env_kwargs={"frameskip": 1},
            vec_env_cls=vec_env_class,
        )
        policy, env = "CnnPolicy", VecFrameStack(env, 4)
    else:
        env = make_vec_env(
            resolve_env(job), job["num_envs"], job["seed"], vec_env_cls=vec_env_class
        )
        policy = "MultiInputPolicy" if job.get("her") else "MlpPolicy"
    if job.get("normalise"):
        gamma = job["settings"].get("gamma", 0.99)
        env = VecNormalize(env, norm_reward=job.get("normalise_reward", True), gamma=gamma)
    settings = dict(job["settings"])
    if job.get("her"):
        settings["replay_buffer_class"] = HerReplayBuffer
    for name in job.get("decaying", ()):
        settings[name] = lambda progress_remaining, initial_value=settings[name]: (
            initial_value * progress_remaining
        )
    library = importlib.import_module(MODULES[job["library"]])
    model = getattr(library, job["algorithm"].upper())(policy, env, seed=job["seed"], **settings)
    callback = BenchmarkCallback(job)
    model.learn(job["steps"], callback=callback)
    env.close()
    result = callback.result | {"steps": model.num_timesteps, "device": model.device.type}
    if callback.samples:
        (start_step, start_time), (end_step, end_time) = callback.samples[0], callback.samples[-1]
        result |= {
            "steps_per_second": (end_step - start_step) / (end_time - start_time),
            "timed_at": start_time,
        }
    if "timed_for" in job:
        untimed_updating_steps = callback.samples[0][0] - settings.get("learning_starts", 0)
        start_up_seconds = (
            start_time - job["start_time"] - untimed_updating_steps / result["steps_per_second"]
        )
        result |= time_model_operations(model, job) | {"start_up": start_up_seconds}
    print(json.dumps(result | {"version": library.__version__}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
