"""Compilation on a background thread."""

import threading

import jax
import numpy as np

from plywise.core.devices import compile_in_background


def test_program_is_compiled_in_the_background_and_again_only_for_another_dtype():
    compiling_threads = []

    def record_thread(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compiling_threads.append(threading.current_thread())

    double_value = jax.jit(lambda x: 2 * x, compiler_options={"xla_cpu_multi_thread_eigen": False})
    jax.monitoring.register_event_duration_secs_listener(record_thread)
    try:
        compiled_function = compile_in_background(
            double_value, jax.ShapeDtypeStruct((), np.float32)
        )
        # The second value is weakly typed.
        results = [compiled_function(x).item() for x in (np.float32(1.5), 2.0, np.int32(3))]
    finally:
        jax.monitoring.unregister_event_duration_listener(record_thread)
    assert results == [3, 4, 6]
    assert [thread is threading.current_thread() for thread in compiling_threads] == [False, True]
