"""Request throughput and latency on loopback, while the policy file is replaced periodically."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import plywise
from benchmarks import PEERS_DIRECTORY
from benchmarks.harness.subprocess_runner import format_table

LOADS = {"1 client": (1, None), "1,000 requests/s": (64, 1000), "64 clients": (64, None)}
"""Per load: the connection count, and the request rate or None for a closed loop."""
RELOAD_SECONDS = 1.0


@contextlib.contextmanager
def start_server(command):
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r":(\d+)/act", line) for line in process.stderr)
            yield int(next(filter(None, ports))[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def encode_request(observation):
    body = json.dumps({"observation": observation.tolist()})
    headers = "POST /act HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    return f"{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def generate_load(port, requests, seconds, client_count, rate, swap_policy):
    """Returns one record per request, and the elapsed seconds.

    A record has the request index, the latency since its scheduled time, and the response body or
    None on failure.
    """
    start_time, records = time.perf_counter(), []

    async def run_client(index):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (
            scheduled_time := start_time + index / rate if rate else time.perf_counter()
        ) < start_time + seconds:
            if rate:
                await asyncio.sleep(scheduled_time - time.perf_counter())
            writer.write(requests[index % len(requests)])
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            response = body if headers.startswith(b"HTTP/1.1 200") else None
            records.append((index % len(requests), time.perf_counter() - scheduled_time, response))
            index += client_count
        writer.close()

    async def swap_policy_periodically():
        for swap_index in range(1, int(seconds / RELOAD_SECONDS)):
            await asyncio.sleep(start_time + swap_index * RELOAD_SECONDS - time.perf_counter())
            swap_policy(swap_index)

    async with asyncio.timeout(seconds + 60):
        await asyncio.gather(swap_policy_periodically(), *map(run_client, range(client_count)))
    return records, time.perf_counter() - start_time


def measure_case(quick):
    seconds, rows = 3 if quick else 20, []
    observations = np.random.default_rng(0).normal(0, 0.2, (1000, 4)).astype(np.float32)
    requests = list(map(encode_request, observations))
    with tempfile.TemporaryDirectory() as directory:
        run_directory, expected_actions, policy_paths = Path(directory, "run"), {}, []
        latest_path = run_directory / "policies/latest.safetensors"
        for steps in (2048, 20_480):
            options = {"steps": steps, "eval_episodes": 0, "out": run_directory, "resume": True}
            run = plywise.train("ppo", "CartPole-v1", **options)
            expected_actions[run.summary["updates"]] = list(
                map(plywise.load(run, "latest").act, observations)
            )
            policy_paths.append(shutil.copy(latest_path, Path(directory, str(steps))))
        expected_actions[0] = expected_actions[run.summary["updates"]]

        def swap_policy(swap_index):
            Path(shutil.copy(policy_paths[swap_index % 2], Path(directory, "next"))).replace(
                latest_path
            )

        serve_command = [
            "-m",
            "plywise",
            "serve",
            run_directory,
            "--port",
            "0",
            "--reload-every",
            "0.2",
        ]
        servers = {
            "plywise serve": serve_command,
            "plain FastAPI": [PEERS_DIRECTORY / "fastapi_server.py", run_directory],
        }
        for server, command in servers.items():
            swap_policy(1)
            with start_server(command) as (port, process):
                asyncio.run(generate_load(port, requests, 0.5, 8, None, swap_policy))
                for name, load_parameters in LOADS.items():
                    initial_cpu_seconds = sum(process.cpu_times()[:2])
                    records, elapsed_seconds = asyncio.run(
                        generate_load(port, requests, seconds, *load_parameters, swap_policy)
                    )
                    cpu_seconds = sum(process.cpu_times()[:2]) - initial_cpu_seconds
                    responses = [(index, json.loads(body)) for index, _, body in records if body]
                    correct_count = sum(
                        x["action"] == expected_actions[x["version"]][index]
                        for index, x in responses
                    )
                    median, p99 = np.percentile([latency for _, latency, _ in records], [50, 99])
                    rows.append(
                        {"server": server, "load": name, "rate": len(records) / elapsed_seconds}
                        | {"median": median, "p99": p99, "cpu_seconds": cpu_seconds / len(records)}
                        | {"failed": len(records) - correct_count, "requests": len(records)}
                        | {"versions": len({x["version"] for _, x in responses})}
                    )
    return {"rows": rows}


def format_result(result):
    header = ["Server", "Load", "Requests/s", "Median, ms", "99th percentile, ms"]
    return format_table(
        [*header, "CPU per request, µs", "Failed or incorrect", "Versions seen"],
        [
            [
                *(x["server"], x["load"], f"{x['rate']:,.0f}"),
                *(f"{1e3 * x[name]:.2f}" for name in ("median", "p99")),
                f"{1e6 * x['cpu_seconds']:.0f}",
                f"{x['failed']} of {x['requests']:,}",
                x["versions"],
            ]
            for x in result["rows"]
        ],
    )
