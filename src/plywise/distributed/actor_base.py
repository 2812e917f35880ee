"""The Ray actors. Each unpacks the user's code, and then builds the service that it hosts.

An actor communicates only with processes of the cluster that the user specified.
"""

import contextlib
import pickle
import socket
import traceback
from typing import Any, NamedTuple

from plywise.core.errors import PlywiseError, RunError, UsageError
from plywise.distributed.code_bundle import CodeBundle
from plywise.distributed.file_lookups import LookupRecorder, Lookups, require_files_sent


class Response(NamedTuple):
    result: object
    lookups: Lookups


class ActorBase:
    """Hosts a service, and returns errors as values, to distinguish them from an actor crash.

    After a failure, later calls return the same error.
    """

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._failure: PlywiseError | None = None

    def signal_ready(self) -> None:
        pass

    def load_service(
        self, code_bundle: CodeBundle, service_factory: bytes
    ) -> PlywiseError | Response:
        """Unpacks `code_bundle`, and builds the service with the pickled `service_factory`."""
        try:
            root = self._stack.enter_context(code_bundle.unpack_files())
            _configure_jax()
            self._recorder = LookupRecorder(root, code_bundle.directory)
            self._recorder.install_hooks()
            self._service = pickle.loads(service_factory)(self._stack, root)
        except Exception as error:
            cause = error if isinstance(error, PlywiseError) else repr(error)
            is_dependency_missing = isinstance(error.__cause__ or error, OSError | ImportError)
            self._failure = UsageError(
                f"a Ray actor on {socket.gethostname()} could not start: {cause}"
                + ". Install your packages on every machine, and list other files in cluster_files"
                * is_dependency_missing
            )
        return self._failure or Response(None, self._recorder.get_lookups(should_clear=False))

    def call_service(self, method: str, *arguments: object) -> object:
        """Calls `method` of the service. Returns its result, a `Response` or a `PlywiseError`."""
        # Collection runs ahead of the learner, and may have failed in steps that the run will never
        # use. Such a failure must not block evaluation.
        is_evaluation = method == "evaluate_policy" and hasattr(self, "_service")
        if self._failure and not is_evaluation:
            return self._failure
        try:
            result = getattr(self._service, method)(*arguments)
            # Attach the lookups only to the methods whose responses the learner always reads.
            if method in ("collect_rollouts", "evaluate_policy"):
                return Response(result, self._recorder.get_lookups(should_clear=True))
            return result
        except PlywiseError as error:
            self._failure = error
        except Exception:
            traceback_text = traceback.format_exc().rstrip()
            self._failure = RunError(
                f"a Ray actor on {socket.gethostname()} raised:\n{traceback_text}"
            )
        return self._failure

    def close(self) -> None:
        self._stack.close()


# Ray names a process after its actor class.
class PlywiseWorker(ActorBase):
    pass


class PlywiseReplay(ActorBase):
    pass


def _configure_jax() -> None:
    import jax

    from plywise.storage import system_info

    # Otherwise JAX preallocates most of the memory of a GPU that Ray did not assign to this
    # process.
    jax.config.update("jax_platforms", "cpu")
    # Ray's processes may have inherited JAX_ENABLE_X64.
    jax.config.update("jax_enable_x64", False)
    # Every result is needed immediately, so asynchronous dispatch only adds a thread wake-up.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    system_info.enable_compilation_cache()


def unwrap_response(response: object) -> Any:
    """Returns an actor's result. Raises its error, or `UsageError` if the actor lacks a file."""
    if isinstance(response, PlywiseError):
        raise response
    if isinstance(response, Response):
        require_files_sent(response.lookups)
        return response.result
    return response
