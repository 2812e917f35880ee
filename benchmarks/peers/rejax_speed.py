"""Times rejax's fully compiled training on a JSON job, and prints the measurements as JSON.

Runs in rejax's virtual environment. The job has `algorithm`, `env`, `seed`, `steps` and the
algorithm's `settings`. `discard_first_run` excludes a GPU's initialisation from the timing.
"""

import json
import sys
import time
from importlib.metadata import version

import jax
import rejax


def main(job):
    steps = job["steps"]
    algorithm = (
        rejax.get_algo(job["algorithm"])
        .create(
            env=job["env"],
            total_timesteps=steps,
            eval_freq=steps,
            skip_initial_evaluation=True,
            **job["settings"],
        )
        .replace(eval_callback=lambda *_: ())
    )
    key = jax.random.PRNGKey(job["seed"])
    train = jax.jit(algorithm.train).lower(key).compile()
    if job.get("discard_first_run"):
        jax.block_until_ready(train(key))
    start_time = time.time()
    state, _ = jax.block_until_ready(train(key))
    speed = int(state.global_step) / (time.time() - start_time)
    description = {"version": version("rejax"), "device": jax.default_backend()}
    print(json.dumps(description | {"steps_per_second": speed, "timed_at": start_time}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
