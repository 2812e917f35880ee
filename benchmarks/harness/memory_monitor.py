"""Trains through the Python API, and samples memory use and compilation count at each log record.

Runs as a subprocess. Its argument and its output are JSON. The argument has `algorithm`, `env`,
`options` and optionally `seconds`, the time limit of the run.
"""

import json
import sys
import tempfile
import time

import jax
import psutil

import plywise

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def main(job):
    samples, events, process = [], [], psutil.Process()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event) if event == COMPILE_EVENT else None
    )

    def record_sample(row, _):
        sample = {name: row[name] for name in ("steps", "updates", "seconds")}
        sample |= {"megabytes": process.memory_info().rss / 1e6, "programs": len(events)}
        samples.append(sample | {"cpu_seconds": time.process_time()})
        return row["seconds"] > job.get("seconds", float("inf"))

    with tempfile.TemporaryDirectory() as output_directory:
        plywise.train(
            job["algorithm"],
            job["env"],
            out=output_directory,
            callbacks=record_sample,
            **job["options"],
        )
    print(json.dumps(samples))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
