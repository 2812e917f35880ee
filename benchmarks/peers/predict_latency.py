"""Times `predict` of untrained Stable-Baselines3 and SBX models, one request per line of input.

Runs in the peer's virtual environment. A request is a JSON object with `library`, `algorithm`,
`env`, `width` and `calls`. The response is the seconds per call.
"""

import functools
import importlib
import json
import sys
import timeit

import torch

MODULES = {"SB3": "stable_baselines3", "SBX": "sbx"}


@functools.cache
def build_model(library, algorithm, env, width):
    model_class = getattr(importlib.import_module(MODULES[library]), algorithm.upper())
    model = model_class("MlpPolicy", env, policy_kwargs={"net_arch": [width] * 2}, device="cpu")
    return model, model.get_env().reset()[0]


def time_predict(calls, **model_arguments):
    model, observation = build_model(**model_arguments)
    predict = functools.partial(model.predict, observation, deterministic=True)
    predict()
    return timeit.timeit(predict, number=calls) / calls


if __name__ == "__main__":
    # At a batch size of 1, more threads only add synchronisation.
    torch.set_num_threads(1)
    for line in sys.stdin:
        print(time_predict(**json.loads(line)), flush=True)
