"""Trains with an algorithm's defaults for a fixed CPU time, and evaluates the final policy.

Runs as a subprocess on one core. Its argument and its output are JSON.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import plywise
from plywise.agents import registry

LOG_INTERVAL = 500
"""The budget is tested after this many steps, or at the end of their rollout."""
MAX_STEPS = 10**9


def main(job):
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[job["core_index"] % len(cores)]})
    # The clock starts once the update has run, so it excludes start-up and compilation.
    clock_readings = []

    def is_budget_spent(row, _):
        if row["updates"]:
            clock_readings.append(time.process_time())
        return bool(clock_readings) and clock_readings[-1] - clock_readings[0] >= job["seconds"]

    # The presets of a category, such as images, are the defaults of any such environment.
    presets = registry.load_presets(job["algorithm"])
    category_presets = {key: preset for key, preset in presets.items() if key.startswith("<")}
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(registry, "load_presets", return_value=category_presets),
    ):
        run = plywise.train(
            job["algorithm"],
            job["env"],
            seed=job["seed"],
            out=Path(directory, "run"),
            steps=MAX_STEPS,
            device="cpu",
            workers=0,
            eval_episodes=0,
            log_every=LOG_INTERVAL,
            callbacks=is_budget_spent,
        )
        policy, steps = plywise.load(run, "latest"), run.summary["steps"]
    evaluation = plywise.evaluate(policy, job["env"], episodes=job["episodes"], seed=job["seed"])
    result = {"steps": steps, "training_seconds": clock_readings[-1] - clock_readings[0]}
    print(json.dumps(result | {"held_out_return": evaluation.mean}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
