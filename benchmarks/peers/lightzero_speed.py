"""Times self-play and updates of LightZero's MuZero on tic-tac-toe, in its virtual environment."""

import collections
import contextlib
import json
import os
import sys
import tempfile
import time

import torch
from ding.worker import BaseLearner
from lzero.entry import train_muzero
from lzero.mcts import MuZeroGameBuffer
from lzero.worker import MuZeroCollector, MuZeroEvaluator
from zoo.board_games.tictactoe.config.tictactoe_muzero_sp_mode_config import (
    create_config,
    main_config,
)

job = json.loads(sys.argv[1])
calls = collections.defaultdict(list)


def time_calls(owner, name):
    method = getattr(owner, name)

    def call_timed_method(self, *arguments, **keywords):
        steps, start_time = getattr(self, "envstep", 0), time.perf_counter()
        value = method(self, *arguments, **keywords)
        calls[name].append((time.perf_counter() - start_time, getattr(self, "envstep", 0) - steps))
        return value

    setattr(owner, name, call_timed_method)


if __name__ == "__main__":
    torch.set_num_threads(job["threads"])
    time_calls(MuZeroCollector, "collect")
    time_calls(MuZeroGameBuffer, "sample")
    time_calls(BaseLearner, "train")
    MuZeroEvaluator.eval = lambda *_: (False, None)
    # In-process environments are faster than subprocesses for this game.
    create_config.env_manager.type = "base"
    main_config.policy.update(update_per_collect=4)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        os.chdir(directory)
        train_muzero([main_config, create_config], seed=101, max_env_step=job["steps"])
    # The first two calls are warm-up.
    collection, sampling, training = (calls[name][2:] for name in ("collect", "sample", "train"))
    moves = sum(steps for _, steps in collection) / sum(seconds for seconds, _ in collection)
    updates = len(training) / sum(seconds for seconds, _ in sampling + training)
    print(json.dumps({"moves": moves, "updates": updates}))
