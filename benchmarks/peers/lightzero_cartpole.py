"""Trains LightZero's MuZero on CartPole-v0 until 20 episodes average 195.

Runs in LightZero's virtual environment. Arguments: seed, settings (`published` or `matched`),
thread count, timeout in seconds, result path.
"""

import json
import sys
import time
from pathlib import Path

import torch
from lzero.entry import train_muzero
from lzero.worker import MuZeroEvaluator
from zoo.classic_control.cartpole.config.cartpole_muzero_config import create_config, main_config

seed, settings, threads, timeout, result_path = sys.argv[1:]
process_start_time = time.perf_counter()
result = {"eval_seconds": 0.0, "steps": 0, "reached": False}


def make_timed_method(method):
    def call_timed_method(*arguments, **keywords):
        start_time = time.perf_counter()
        value = method(*arguments, **keywords)
        result["eval_seconds"] += time.perf_counter() - start_time
        if method.__name__ == "eval":
            result.update(steps=int(arguments[3]), reached=bool(value[0]))
            training_seconds = time.perf_counter() - process_start_time - result["eval_seconds"]
            return value[0] or training_seconds > float(timeout), value[1]
        return value

    return call_timed_method


if __name__ == "__main__":
    torch.set_num_threads(int(threads))
    MuZeroEvaluator.__init__ = make_timed_method(MuZeroEvaluator.__init__)
    MuZeroEvaluator.eval = make_timed_method(MuZeroEvaluator.eval)
    main_config.env.update(stop_value=195, evaluator_env_num=20, n_evaluator_episode=20)
    main_config.policy.update(evaluator_env_num=20)
    if settings == "matched":
        # Match plywise: the same sizes, and environments in the training process.
        create_config.env_manager.type = "base"
        main_config.policy.update(num_simulations=16, batch_size=128, td_steps=10)
        widths = ("latent_state_dim", "proj_hid", "proj_out", "pred_hid", "pred_out")
        main_config.policy.model.update(dict.fromkeys(widths, 64))
    train_muzero([main_config, create_config], seed=int(seed), max_env_step=100_000)
    Path(result_path).write_text(json.dumps(result))
