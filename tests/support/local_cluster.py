"""A local Ray cluster that listens only on loopback, and queries no cloud metadata endpoint."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this variable makes Ray bind to loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
}
"""Environment variables that cluster processes and clients must set before they import Ray."""
RAY_EXECUTABLE = Path(sys.executable).with_name("ray")


@contextlib.contextmanager
def start_node(*arguments, cpus, environment=RAY_ENVIRONMENT, command_prefix=()):
    """Runs `ray start` under `command_prefix`, and yields its process once the node is ready."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home_directory:
        # Without this file, a head node queries the metadata endpoints of cloud providers.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        command = [
            *command_prefix,
            RAY_EXECUTABLE,
            "start",
            "--block",
            "--disable-usage-stats",
            *arguments,
        ]
        command += [f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={2**28}"]
        if "--head" in arguments:
            command += ["--include-dashboard=false", f"--temp-dir={home_directory}"]
        env = os.environ | environment | {"HOME": home_directory, "PYTHONUNBUFFERED": "1"}
        log_path = Path(home_directory, "start.log")
        with log_path.open("w") as file:
            process = psutil.Popen(
                command, env=env, cwd=home_directory, stdout=file, stderr=subprocess.STDOUT
            )
        try:
            deadline = time.monotonic() + 120
            while "Ray runtime started" not in log_path.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ray did not start:\n{log_path.read_text()}")
                time.sleep(0.1)
            yield process
        finally:
            _kill_process_tree(process)


def _kill_process_tree(process):
    processes = []
    with contextlib.suppress(psutil.Error):
        processes = [process, *process.children(recursive=True)]
    for descendant in processes:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()


def find_actor_processes(process, class_name):
    """Returns the actor processes of class `class_name` under the node `process`."""
    actor_processes = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            actor_processes += [child] * "".join(child.cmdline()).startswith(f"ray::{class_name}")
    return actor_processes


@contextlib.contextmanager
def start_local_cluster(cpus):
    """Starts a single-node cluster with `cpus` CPUs, and yields its address and process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with start_node("--head", f"--port={port}", cpus=cpus) as process:
        yield f"127.0.0.1:{port}", process
