"""Loads one dataset in a fresh process, and prints the time and the added peak memory as JSON."""

import json
import sys
import time
from pathlib import Path

import psutil

from plywise.datasets.dataset import Dataset


def main(job):
    initial_bytes, start_time = psutil.Process().memory_info().rss, time.perf_counter()
    dataset = Dataset(job["data"])
    transitions = dataset.read_transitions(dataset.spec)
    seconds = time.perf_counter() - start_time
    # `ru_maxrss` would include the parent's peak, which Linux carries over to a new program.
    with Path("/proc/self/status").open() as file:
        peak_kibibytes = next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))
    result = {"seconds": seconds, "added_bytes": 1024 * peak_kibibytes - initial_bytes}
    result["transition_bytes"] = sum(x.nbytes for x in transitions if x is not None)
    print(json.dumps(result | {"transitions": len(transitions.reward)}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
