"""Latency of `policy.act` on one observation, against `predict` of Stable-Baselines3 and SBX."""

import json
import statistics
import subprocess
import timeit
from functools import partial

import jax

import plywise
from benchmarks import PEERS_DIRECTORY
from benchmarks.harness.subprocess_runner import find_peer_python, format_table
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.envs.factory import EnvFactory

WORKLOADS = [
    (algorithm, env, width)
    for algorithm, env in (("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("sac", "Pendulum-v1"))
    for width in (64, 256)
]
PEERS, CALL_COUNT = ("SB3", "SBX"), 50


def make_act_call(algorithm, env, width):
    """Returns a call of `act` on an untrained policy, as latency is independent of the weights."""
    with EnvFactory(env, {}) as env_factory:
        spec = env_factory.spec
    agent = getattr(plywise, algorithm.upper())(hidden_sizes=(width, width)).build(spec)
    policy = plywise.Policy(agent, spec, jax.jit(agent.init_policy)(wrap_key(DUMMY_KEY)))
    return partial(policy.act, spec.observation_space.sample())


def measure_workload(peer_process, round_count, algorithm, env, width):
    """Returns each library's median seconds per call. The libraries alternate in every round."""
    act, workload = make_act_call(algorithm, env, width), {"algorithm": algorithm, "env": env}
    workload |= {"width": width}
    times = {library: [] for library in ("plywise", *PEERS)}
    for _ in range(round_count):
        for library in PEERS:
            request = workload | {"library": library, "calls": CALL_COUNT}
            print(json.dumps(request), file=peer_process.stdin, flush=True)
            times[library].append(float(peer_process.stdout.readline()))
        act()
        times["plywise"].append(timeit.timeit(act, number=CALL_COUNT) / CALL_COUNT)
    return workload | {"seconds": {name: statistics.median(x) for name, x in times.items()}}


def measure_case(quick):
    command = [find_peer_python("SB3", "baselines"), PEERS_DIRECTORY / "predict_latency.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer_process:
        round_count = 11 if quick else 51
        return {"workloads": [measure_workload(peer_process, round_count, *x) for x in WORKLOADS]}


def format_result(result):
    rows = []
    for workload in result["workloads"]:
        seconds = workload["seconds"]
        ratio = seconds["plywise"] / min(seconds[library] for library in PEERS)
        labels = workload["algorithm"].upper(), workload["env"], workload["width"]
        rows.append([*labels, *(f"{1e6 * x:,.0f}" for x in seconds.values()), f"**{ratio:.2f}**"])
    time_header = [f"{library}, µs" for library in ("plywise", *PEERS)]
    return format_table(["Policy", "Task", "Width", *time_header, "Time / fastest peer's"], rows)
