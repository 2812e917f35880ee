"""Environments in worker subprocesses."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import probe_envs
import psutil
import pytest
from assertions import assert_same_run
from probe_envs import SMALL_ON_POLICY, CounterEnv, RandomWalkEnv

import plywise
from plywise import RunError, UsageError


class SlowEnv(RandomWalkEnv):
    def step(self, action):
        Path(f"{os.getpid()}.pid").touch()
        time.sleep(0.002)
        return super().step(action)


class RaisingEnv(CounterEnv):
    def step(self, action):
        assert self.total_step_count < 6, "simulated step failure"
        return super().step(action)


def count_exited_workers():
    worker_pids = {int(path.stem) for path in Path().glob("*.pid")} - {os.getpid()}
    assert not any(map(psutil.pid_exists, worker_pids))
    return len(worker_pids)


def test_slow_simulator_moves_to_workers_with_the_same_result(caplog):
    plywise.train("a2c", SlowEnv, out="undeclared", **SMALL_ON_POLICY)
    assert count_exited_workers() == 0 and "with --workers 2" in caplog.text
    plywise.train("a2c", SlowEnv, out="in_process", simulator=True, workers=0, **SMALL_ON_POLICY)
    plywise.train("a2c", SlowEnv, out="auto", simulator=True, **SMALL_ON_POLICY)
    assert count_exited_workers() == 1
    assert_same_run("in_process", "auto")
    plywise.train(
        "a2c",
        lambda: SlowEnv(),
        out="resumed",
        simulator=True,
        workers=1,
        **SMALL_ON_POLICY | {"steps": 8},
    )
    plywise.resume("resumed", env=SlowEnv, steps=24, workers="auto")
    assert count_exited_workers() == 3
    assert_same_run("in_process", "resumed", compare_metrics=False)


class SlowUnseededEnv(SlowEnv):
    def step(self, action):
        observation, _, *other_results = super().step(action)
        return observation, random.SystemRandom().random(), *other_results


def test_slow_simulator_moves_to_workers_although_it_is_not_deterministic():
    run = plywise.train("a2c", SlowUnseededEnv, simulator=True, **SMALL_ON_POLICY)
    assert run.summary["steps"] == SMALL_ON_POLICY["steps"] and count_exited_workers() == 1


@pytest.mark.parametrize(
    ("env", "kwargs", "error", "message"),
    [
        (RaisingEnv, {}, RunError, r"(?s)in a worker.*test_workers.py.*simulated step failure"),
        (
            CounterEnv,
            {"fault": "SIGKILL", "fault_step": 7},
            RunError,
            "worker process died of SIGKILL",
        ),
        (CounterEnv, {"fault": "shape", "fault_step": 7}, UsageError, "observation has shape"),
    ],
)
def test_worker_failure_is_reported_and_the_run_is_saved(env, kwargs, error, message):
    initial_children = set(psutil.Process().children())
    with pytest.raises(error, match=message):
        plywise.train("a2c", env, env_kwargs=kwargs, workers=2, out="run", **SMALL_ON_POLICY)
    assert plywise.load("run").steps == 8
    assert set(psutil.Process().children()) <= initial_children


def test_unpicklable_factory_is_rejected():
    unpicklable_generator = (x for x in ())
    with pytest.raises(UsageError, match="could not send the environment"):
        plywise.train(
            "a2c", lambda: unpicklable_generator and CounterEnv(), workers=1, **SMALL_ON_POLICY
        )


def test_workers_create_an_environment_registered_by_a_script_without_a_main_guard():
    Path("script.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(probe_envs.__file__).parent)!r})\n"
        "import gymnasium, plywise, probe_envs\n"
        "class CustomEnv(probe_envs.CounterEnv):\n"
        "    def reset(self, **kwargs):\n"
        "        print('noise')\n"
        "        return super().reset(**kwargs)\n"
        "gymnasium.register('Custom-v0', '__main__:CustomEnv')\n"
        f"run = plywise.train('a2c', 'Custom-v0', workers=2, **{SMALL_ON_POLICY})\n"
        "print(run.summary['eval_return'])\n"
    )
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.stdout == "8.0\n", process.stderr
