"""pi-IW+ on Atari: returns by simulator calls, against a random policy, and emulator time."""

import json
import statistics
import sys
import tempfile
import time

import numpy as np

import plywise
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_in_parallel, run_timed
from plywise.envs.factory import EnvFactory
from plywise.envs.simulators.cloneable_atari import RestorableAtari

GAMES = ("ALE/MsPacman-v5", "ALE/MontezumaRevenge-v5")
SIMULATOR_CALLS, QUARTER = 100_000, 25_000
ENV_KWARGS = {"max_num_frames_per_episode": 4500}


def measure_random_return(game, episodes=30):
    with EnvFactory(game, ENV_KWARGS, restorable=True) as env_factory:
        env, generator, scores = env_factory.first_env.env, np.random.default_rng(SEEDS[0]), []
        for episode in range(episodes):
            env.reset(seed=episode)
            scores.append(0.0)
            is_done = False
            while not is_done:
                _, reward, *done_flags, _ = env.step(generator.integers(env.action_space.n))
                scores[-1], is_done = scores[-1] + reward, any(done_flags)
    return statistics.fmean(scores)


def measure_game(game, steps):
    random_return, emulator_seconds, emulate_frames = (
        measure_random_return(game),
        [],
        RestorableAtari.emulate_frames,
    )

    def emulate_frames_with_timer(*arguments):
        start_time = time.perf_counter()
        reward = emulate_frames(*arguments)
        emulator_seconds.append(time.perf_counter() - start_time)
        return reward

    RestorableAtari.emulate_frames = emulate_frames_with_timer
    with tempfile.TemporaryDirectory() as directory:
        options = {"steps": steps, "seed": SEEDS[0], "log_every": 1000, "eval_episodes": 0}
        run = plywise.train("pi-iw", game, env_kwargs=ENV_KWARGS, out=directory, **options)
        episode_returns = [
            [row["steps"], row["train/mean_return"]] for row in run.history if row["train/games"]
        ]
        seconds = run.summary["seconds"]
    return {
        "random": random_return,
        "episode_returns": episode_returns,
        "speed": steps / seconds,
        "emulator_fraction": sum(emulator_seconds) / seconds,
    }


def measure_in_subprocess(game, steps):
    return json.loads(
        run_timed([sys.executable, "-m", __name__, game, str(steps)])[2].splitlines()[-1]
    )


def measure_case(quick):
    runs = run_in_parallel(
        measure_in_subprocess, [(game, 10_000 if quick else SIMULATOR_CALLS) for game in GAMES]
    )
    return {"games": dict(zip(GAMES, runs, strict=True))}


def format_result(result):
    def format_quarter_mean(episode_returns, end_step):
        scores = [
            score
            for steps, score in episode_returns
            if end_step - QUARTER < min(steps, SIMULATOR_CALLS) <= end_step
        ]
        return f"{statistics.fmean(scores):.0f} ({len(scores)})" if scores else ""

    quarter_ends = range(QUARTER, SIMULATOR_CALLS + 1, QUARTER)
    rows = [
        [
            game,
            f"{run['random']:.0f}",
            *(format_quarter_mean(run["episode_returns"], end_step) for end_step in quarter_ends),
            f"{run['speed']:.0f}",
            f"{run['emulator_fraction']:.0%}",
        ]
        for game, run in result["games"].items()
    ]
    quarter_headers = [f"To {end_step:,} calls" for end_step in quarter_ends]
    return format_table(
        ["Game", "Random policy", *quarter_headers, "Calls/s", "Time in the emulator"], rows
    )


if __name__ == "__main__":
    print(json.dumps(measure_game(sys.argv[1], int(sys.argv[2]))))
