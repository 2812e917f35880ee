"""The request loop of a worker process. It must not import JAX, which is slow."""

import contextlib
import logging
import os
import pickle
import traceback
from multiprocessing import connection
from typing import NamedTuple

from plywise.core.errors import PlywiseError, RunError
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.core.types import JsonObject
from plywise.envs.host_vector_env import HostVectorEnv
from plywise.envs.workers.batch_slice import BatchSlice
from plywise.envs.workers.process_setup import configure_worker_process
from plywise.envs.workers.serialisation import deserialise_factory
from plywise.envs.workers.shared_memory import SharedRegion


class Request(NamedTuple):
    """A call of a method of the worker's `BatchSlice` at `slice_index`, or if None its server."""

    slice_index: int | None
    method_name: str
    arguments: tuple[object, ...]


class Reply(NamedTuple):
    """The outcome of a request. If it has no content, an empty message replaces it."""

    result: object
    error: PlywiseError | None
    warnings: dict[str, str]
    """The warnings since the last reply, by topic."""


def run_worker(pipe_descriptor: int, memory_descriptor: int, parent_id: int) -> None:
    """Answers each request with one reply, until the parent closes the pipe or dies."""
    configure_worker_process(parent_id)
    # The parent logs the warnings, once for all workers.
    logging.getLogger("plywise").disabled = True
    for descriptor in (pipe_descriptor, memory_descriptor):
        os.set_inheritable(descriptor, False)
    pipe = connection.Connection(pipe_descriptor)
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, ConnectionError):
        server = _Server(stack, memory_descriptor)
        while True:
            pipe.send_bytes(server.handle_request(*pickle.loads(pipe.recv_bytes())))


class _Server:
    def __init__(self, exit_stack: contextlib.ExitStack, memory_descriptor: int):
        self._exit_stack, self._memory_descriptor = exit_stack, memory_descriptor
        self._slices: list[BatchSlice] = []
        self._error: PlywiseError | None = None
        self._warnings: dict[str, str] = {}
        self._sent_warning_count = 0

    def handle_request(
        self, slice_index: int | None, method_name: str, arguments: tuple[object, ...]
    ) -> bytes:
        """Returns the serialised `Reply`. After an error, every reply has that error."""
        result = None
        try:
            if not self._error:
                target = self if slice_index is None else self._slices[slice_index]
                result = getattr(target, method_name)(*arguments)
        except PlywiseError as error:
            self._error = error
        except Exception:
            traceback_text = traceback.format_exc().rstrip()
            self._error = RunError(f"the environment raised in a worker process:\n{traceback_text}")
        if result is None and not self._error and len(self._warnings) == self._sent_warning_count:
            return b""
        new_warnings = dict(list(self._warnings.items())[self._sent_warning_count :])
        self._sent_warning_count = len(self._warnings)
        return pickle.dumps(Reply(result, self._error, new_warnings))

    def load_factory(self, serialised_factory: bytes) -> None:
        self._env_factory = self._exit_stack.enter_context(
            deserialise_factory(serialised_factory)()
        )
        self._warnings = self._env_factory.instrumentation.warnings

    def open_slice(self, spec_json: JsonObject, region: SharedRegion, rows: slice) -> None:
        envs = self._env_factory.make_local_envs(rows.stop - rows.start)
        check_spec_compatibility(
            Spec.from_json(spec_json),
            envs[0].spec,
            "a worker process created a different environment: in the main process, "
            f"{self._env_factory.name}",
        )
        arrays = region.map_arrays(self._memory_descriptor)
        self._slices.append(BatchSlice(HostVectorEnv(envs), arrays, rows))
