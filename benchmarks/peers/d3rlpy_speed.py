"""Times the updates of d3rlpy's IQL. Takes a JSON job, and prints a JSON result."""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch


def main():
    job = json.loads(sys.argv[1])
    torch.set_num_threads(job["threads"])
    d3rlpy.seed(job["seed"])
    arrays = np.load(job["data"])
    dataset = d3rlpy.dataset.MDPDataset(
        *(arrays[name] for name in ("observations", "actions", "rewards", "terminations")),
        action_space=d3rlpy.ActionSpace.CONTINUOUS,
    )
    encoder = d3rlpy.models.VectorEncoderFactory(hidden_units=job["hidden_sizes"])
    algorithm = d3rlpy.algos.IQLConfig(
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        value_encoder_factory=encoder,
        batch_size=job["batch_size"],
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(
            mean=arrays["observations"].mean(0), std=arrays["observations"].std(0)
        ),
    ).create(device="cpu:0")
    update_times = []
    algorithm.fit(
        dataset,
        n_steps=job["updates"],
        n_steps_per_epoch=job["updates"],
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: update_times.append(time.perf_counter()),
    )
    timed_updates = update_times[len(update_times) // 5 :]
    speed = (len(timed_updates) - 1) / (timed_updates[-1] - timed_updates[0])
    print(json.dumps({"speed": speed, "version": d3rlpy.__version__}))


if __name__ == "__main__":
    main()
