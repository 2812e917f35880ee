"""Runs plywise and the peer libraries as subprocesses, and measures their time and memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import PEERS_DIRECTORY, REPOSITORY_ROOT
from plywise.storage.metrics_file import read_rows

SEEDS = (101, 102, 103, 104, 105)
"""No default or preset was tuned on these seeds."""


def run_timed(command, *, cwd=None, env=None):
    """Runs `command`, and returns its wall-clock seconds, resource usage and standard output."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=cwd, env=os.environ | (env or {}), stdout=stdout, stderr=stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{stderr.read()[-3000:]}")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        resources = {"megabytes": megabytes, "cpu_seconds": usage.ru_utime + usage.ru_stime}
        return seconds, resources, stdout.read()


def run_harness_module(module, job, *, cache=None):
    """Runs `benchmarks.harness.<module>` on `job`; returns its JSON output and resource usage."""
    command = [sys.executable, "-m", f"benchmarks.harness.{module}", json.dumps(job)]
    _, resources, stdout = run_timed(
        command, cwd=REPOSITORY_ROOT, env=cache and {"XDG_CACHE_HOME": str(cache)}
    )
    return json.loads(stdout.splitlines()[-1]), resources


def run_cli(*arguments, cache=None, variables=None):
    """Returns the JSON output of `plywise <arguments>`, with the process's time and peak memory.

    `cache` is the directory of the compilation cache; an empty directory gives a cold start.
    `variables` are additional environment variables.
    """
    env = {"XDG_CACHE_HOME": str(cache), "HOME": str(cache)} if cache else {}
    env |= variables or {}
    command = [sys.executable, "-m", "plywise", *map(str, arguments), "--json"]
    seconds, resources, stdout = run_timed(command, env=env)
    return json.loads(stdout) | {"process_seconds": seconds} | resources


def run_training(
    algorithm, env, seed, *options, directory, name="run", use_cold_cache=True, variables=None
):
    """Runs `plywise train` with output in `directory / name`, and returns its summary.

    With `use_cold_cache`, runs in one `directory` share a compilation cache there. Otherwise they
    use the user's cache.
    """
    arguments = ("train", algorithm, env, "--seed", seed, "--out", Path(directory, name), *options)
    summary = run_cli(
        *arguments, cache=use_cold_cache and Path(directory, "cache"), variables=variables
    )
    keys = ("steps", "reached", "eval_seconds", "compile_seconds", "process_seconds", "megabytes")
    return {"seed": seed} | {key: summary[key] for key in (*keys, "cpu_seconds")}


def train_with_history(algorithm, env, seed, *options, **kwargs):
    """Like `run_training`, but adds the metrics records as `history`, and the `start_up` time."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.time()
        run = run_training(algorithm, env, seed, *options, directory=directory, **kwargs)
        history = read_rows(Path(directory, "run/metrics.jsonl"))
    return run | {"history": history, "start_up": history[0]["time"] - start_time}


def compute_throughput(history):
    """Returns the steps per second between the first and last records of `history`."""
    first_record, *_, last_record = history
    return (last_record["steps"] - first_record["steps"]) / (
        last_record["time"] - first_record["time"]
    )


def run_in_parallel(function, jobs):
    """Calls `function(*job)` for each job, one per core. Distorts wall-clock timings."""

    def run_job(job):
        result = function(*job)
        print(*job, "done", flush=True)
        return result

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(run_job, jobs))


def find_peer_python(library, venv_name):
    """Returns the interpreter of the virtual environment in which `library` is installed."""
    python = PEERS_DIRECTORY / f".venv/{venv_name}/bin/python"
    if not python.exists():
        raise SystemExit(
            f"{library} is not installed; run bash benchmarks/peers/install.sh {venv_name}"
        )
    return python


def run_peer(library, job, *, cache=None):
    """Runs `job` with the script for `library` in peers/, in that peer's virtual environment."""
    installations = {"rejax": ("rejax", "rejax_speed"), "AgileRL": ("agilerl", "agilerl_speed")}
    installations |= {
        "mbrl-lib": ("mbrl", "mbrl_speed"),
        "d3rlpy": ("d3rlpy", "d3rlpy_speed"),
        "LightZero": ("lightzero", "lightzero_speed"),
    }
    venv_name, script = installations.get(library, ("baselines", "baselines"))
    python = find_peer_python(library, venv_name)
    env = {"WANDB_MODE": "disabled"}
    if cache:
        env["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    job = job | {"library": library, "start_time": time.time()}
    command = [python, PEERS_DIRECTORY / f"{script}.py", json.dumps(job)]
    seconds, _, stdout = run_timed(command, env=env)
    return json.loads(stdout.splitlines()[-1]) | {
        "start_time": job["start_time"],
        "process_seconds": seconds,
    }


def format_flags(options):
    arguments = []
    for name, value in options.items():
        arguments += [
            "--" + name.replace("_", "-"),
            *(value if isinstance(value, list) else [value]),
        ]
    return arguments


def compute_median(runs, key):
    return statistics.median(key(run) for run in runs)


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
