"""Trains until the first gradient update, and prints the time since the process was started.

Runs as a subprocess, so that import time is measured. Its argument and its output are JSON.
"""

import gc
import json
import sys
import time

import plywise

LOG_INTERVAL = 20
"""The first update is detected within this many steps, or at the end of its rollout."""


def main(job):
    # The command line sets the same threshold.
    gc.set_threshold(100_000)
    result = {}

    def stop_after_update(row, _):
        if row["updates"] and not result:
            result["seconds"] = time.time() - job["start_time"]
            result["cpu_seconds"] = time.process_time()
        return bool(result)

    options = {"log_every": LOG_INTERVAL, "eval_episodes": 0, "callbacks": stop_after_update}
    plywise.train(job["algorithm"], job["env"], seed=job["seed"], out=job["out"], **options)
    print(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
