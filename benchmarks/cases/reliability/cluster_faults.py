"""Compares a two-host run with four injected faults against the same run without faults.

The hosts are network namespaces with no external route, so this requires Linux, root and iproute2.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from local_cluster import RAY_ENVIRONMENT, find_actor_processes, start_node

from benchmarks import ENVS_DIRECTORY
from benchmarks.harness.subprocess_runner import SEEDS, format_table
from plywise.storage.metrics_file import read_rows
from plywise.storage.run_directory import RunDirectory

HOSTS = {f"plywise-{os.getpid()}-{n}": f"10.99.0.{n}" for n in (1, 2)}
HEAD_HOST, WORKER_HOST = HOSTS
MULTI_HOST_ENVIRONMENT = RAY_ENVIRONMENT | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
ADDRESS, STEPS, FAULT_INTERVAL = f"{HOSTS[HEAD_HOST]}:6379", 6000, 1200


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def create_hosts():
    with contextlib.ExitStack() as stack:
        for name in HOSTS:
            run_ip("netns", "add", name)
            stack.callback(run_ip, "netns", "delete", name)
        run_ip(
            "-n",
            HEAD_HOST,
            "link",
            "add",
            "veth0",
            "type",
            "veth",
            "peer",
            "veth0",
            "netns",
            WORKER_HOST,
        )
        for name, address in HOSTS.items():
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "veth0")
            for device in ("lo", "veth0"):
                run_ip("-n", name, "link", "set", device, "up")
        yield


def start_node_on_host(host, *arguments):
    command_prefix = "ip", "netns", "exec", host
    address_flag = f"--node-ip-address={HOSTS[host]}"
    return start_node(
        *arguments,
        address_flag,
        cpus=2,
        environment=MULTI_HOST_ENVIRONMENT,
        command_prefix=command_prefix,
    )


def start_learner(output_directory):
    arguments = [
        "train",
        "sac",
        f"{ENVS_DIRECTORY}/delayed_cartpole.py:DelayedCartPole",
        "--simulator",
        "--out",
        output_directory,
        "--resume",
    ]
    arguments += ["--cluster", ADDRESS, "--workers", 3, "--remote-replay", "--seed", SEEDS[0]]
    arguments += ["--steps", STEPS, "--log-every", 100, "--checkpoint-every", 500, "--num-envs", 6]
    arguments += ["--hidden-sizes", 32, "--warmup-steps", 200, "--eval-episodes", 0]
    command = [
        "ip",
        "netns",
        "exec",
        HEAD_HOST,
        sys.executable,
        "-m",
        "plywise",
        *map(str, arguments),
    ]
    return subprocess.Popen(command, env=os.environ | MULTI_HOST_ENVIRONMENT)


def read_step_count(output_directory):
    rows = read_rows(output_directory / "metrics.jsonl")
    return rows[-1]["steps"] if rows else 0


def wait_until_step(process, output_directory, steps):
    """Waits until the run has logged `steps`, and returns the lowest step count seen meanwhile."""
    min_steps, deadline = read_step_count(output_directory), time.monotonic() + 600
    while (current_steps := read_step_count(output_directory)) < steps:
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(
                f"the run exited or timed out at step {current_steps}, before step {steps}"
            )
        min_steps = min(min_steps, current_steps or min_steps)
        time.sleep(0.02)
    return min_steps


def run_with_faults(output_directory, nodes, stack):
    learner_processes = [start_learner(output_directory)]
    stack.callback(lambda: learner_processes[0].kill())

    def kill_actor(class_name):
        next(
            actor
            for node_process in nodes[::-1]
            for actor in find_actor_processes(node_process, class_name)
        ).kill()

    def kill_learner():
        learner_processes[0].kill()
        learner_processes[0].wait()
        # The disconnected host has left the cluster, and must rejoin it.
        run_ip("-n", WORKER_HOST, "link", "set", "veth0", "up")
        stack.enter_context(start_node_on_host(WORKER_HOST, f"--address={ADDRESS}"))
        learner_processes[0] = start_learner(output_directory)

    fault_injectors = {
        "A worker is killed": lambda: kill_actor("PlywiseWorker"),
        "The replay actor is killed": lambda: kill_actor("PlywiseReplay"),
        "The second host is disconnected": lambda: run_ip(
            "-n", WORKER_HOST, "link", "set", "veth0", "down"
        ),
        "The learner is killed and restarted": kill_learner,
    }
    events = []
    for index, (name, inject_fault) in enumerate(fault_injectors.items(), 1):
        wait_until_step(learner_processes[0], output_directory, index * FAULT_INTERVAL)
        initial_steps, start_time = read_step_count(output_directory), time.monotonic()
        inject_fault()
        # 500 steps exceed the rollouts that were delivered before the fault.
        min_steps = wait_until_step(learner_processes[0], output_directory, initial_steps + 500)
        events.append(
            {
                "name": name,
                "repeated_steps": initial_steps - min_steps,
                "seconds": time.monotonic() - start_time,
            }
        )
    learner_processes[0].wait()
    return events


def measure_case(quick):
    with (
        tempfile.TemporaryDirectory() as directory,
        create_hosts(),
        contextlib.ExitStack() as stack,
    ):
        head = stack.enter_context(start_node_on_host(HEAD_HOST, "--head", "--port=6379"))
        nodes = head, stack.enter_context(start_node_on_host(WORKER_HOST, f"--address={ADDRESS}"))
        output_directories = Path(directory, "reference"), Path(directory, "faulted")
        start_learner(output_directories[0]).wait()
        events = run_with_faults(output_directories[1], nodes, stack)
        expected, actual = (
            RunDirectory(output_directory).load_latest_checkpoint()[0]
            for output_directory in output_directories
        )
        counts = [
            [[row[key] for key in ("steps", "updates", "train/games")] for row in rows]
            for rows in (
                read_rows(output_directory / "metrics.jsonl")
                for output_directory in output_directories
            )
        ]
    is_equal = expected.keys() == actual.keys() and all(
        expected[name].tobytes() == actual[name].tobytes() for name in expected
    )
    return {"events": events, "same_checkpoint": is_equal, "same_counts": counts[0] == counts[1]}


def format_result(result):
    rows = [
        [event["name"], event["repeated_steps"], f"{event['seconds']:.0f}"]
        for event in result["events"]
    ]
    result_phrases = [
        "is" if result[key] else "is **not**" for key in ("same_checkpoint", "same_counts")
    ]
    return (
        format_table(["Failure", "Steps repeated", "Seconds to advance 500 steps"], rows)
        + f"\n\nThe last checkpoint {result_phrases[0]} bit-identical to the fault-free run's, "
        "and every metrics record's count of steps, updates and episodes "
        f"{result_phrases[1]} the same."
    )
