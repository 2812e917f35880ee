"""Runs exported policies in a process that cannot import plywise, as in deployment.

The argument is a JSON list of (export path, input path) pairs. Each input file is an .npz of arrays
with leading axes [time, batch]. The outputs are written to `<export path>.npz`.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

sys.modules["plywise"] = None


def load_export(path):
    """Returns the export's metadata, and a function from named inputs to named outputs."""
    if path.suffix == ".onnx":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        metadata = json.loads(session.get_modelmeta().custom_metadata_map["plywise"])
        names = list(metadata["outputs"])
        return metadata, lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
    import jax

    exported_function = jax.export.deserialize(bytearray(path.read_bytes()))
    call_export = jax.jit(exported_function.call)
    return json.loads(exported_function.fun_name), lambda inputs: jax.device_get(
        call_export(inputs)
    )


def run_steps(metadata, call_export, sequences):
    step_count, batch_size = next(iter(sequences.values())).shape[:2]
    outputs = []
    for step in range(step_count):
        inputs = {
            name: sequences[name][step].astype(x["dtype"])
            if name in sequences
            else np.zeros((batch_size, *x["shape"][1:]), x["dtype"])
            for name, x in metadata["inputs"].items()
        }
        if outputs and "state" in inputs:
            inputs["state"] = outputs[-1]["next_state"]
        start_time = time.perf_counter()
        outputs.append(call_export(inputs) | {"seconds": time.perf_counter() - start_time})
    return {name: np.stack([step[name] for step in outputs]) for name in outputs[0]}


if __name__ == "__main__":
    for file, inputs in json.loads(sys.argv[1]):
        np.savez(f"{file}.npz", **run_steps(*load_export(Path(file)), dict(np.load(inputs))))
