"""Trains until one evaluation reaches a score, and prints the run's summary and options as JSON.

Unlike the option `until`, which confirms a score on further episodes, this is the peers' criterion.
"""

import json
import sys

import plywise


def main(job):
    target_score = job.pop("until")

    def is_reached(record, policy=None):
        return record.get("eval/mean_return", -float("inf")) >= target_score

    run = plywise.train(**job, callbacks=is_reached)
    result = {"reached": is_reached(run.history[-1]), "score": run.history[-1]["eval/mean_return"]}
    print(json.dumps(run.summary | result | {"config": run.config}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
