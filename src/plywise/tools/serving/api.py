"""Serves a run's policy over HTTP, and reloads it as the run trains."""

import contextlib
import logging
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from plywise.config.run_options import pop_user_code_options
from plywise.core.errors import RunError, UsageError, require_extra
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.types import OptionValues
from plywise.exporters.snapshot import read_run_snapshot, read_snapshot
from plywise.inference.policy import load
from plywise.inference.stateless_policy import StatelessPolicy
from plywise.storage.run_directory import RunDirectory, RunPath
from plywise.tools.serving import authentication
from plywise.tools.serving.batcher import Batcher
from plywise.tools.serving.options import ServeOptions
from plywise.tools.serving.request_codec import compute_default_max_bytes

SHUTDOWN_TIMEOUT_SECONDS = 10
"""The time allowed for in-flight requests to finish at shutdown."""

logger = logging.getLogger("plywise")


class Server:
    """Serves in background threads until `close` is called or its `with` block exits."""

    @apply_jax_settings
    def __init__(self, run: RunPath, options: ServeOptions, user_code: OptionValues):
        require_extra("serving", "serve", "fastapi", "fastapi_offline", "httptools", "uvicorn")
        import uvicorn

        from plywise.tools.serving.http_protocol import BoundedProtocol
        from plywise.tools.serving.routes import make_application

        self._options, self._run_directory = options, RunDirectory.open_existing(run)
        if options.deterministic:
            options.reject_inactive_options(["seed"], "with deterministic actions")
        self._tracks_best = False
        token = authentication.read_token(options)
        with contextlib.ExitStack() as cleanup_stack:
            listener = cleanup_stack.enter_context(authentication.open_listener(options, token))
            self._policy = load(run, "latest" if options.latest else "best", **user_code)
            self._stateless_policy, self._file_signature = (
                StatelessPolicy(self._policy, options.deterministic),
                self._read_file_signature(),
            )
            snapshot = read_run_snapshot(self._run_directory, self._policy, latest=options.latest)
            self._batcher = Batcher(
                self._stateless_policy, snapshot, options.max_batch, options.seed
            )
            cleanup_stack.pop_all()
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

        max_bytes = options.max_bytes or compute_default_max_bytes(self._stateless_policy)
        configuration = uvicorn.Config(
            make_application(self._stateless_policy, self._batcher, max_bytes, token),
            lifespan="on",
            http=BoundedProtocol,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server, self._closing = uvicorn.Server(configuration), threading.Event()
        self._server_thread = threading.Thread(
            target=self._server.run, args=([listener],), daemon=True
        )
        self._server_thread.start()
        while not self._server.started:
            self._require_running_server()
            time.sleep(0.01)
        if options.reload_every:
            threading.Thread(target=self._poll_for_updates, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def summary(self) -> dict[str, str | int]:
        batcher, snapshot = self._batcher, self._batcher.snapshot
        metadata: dict[str, str | int] = {
            "url": self.url,
            "version": snapshot.version,
            "steps": snapshot.steps,
        }
        return metadata | {"requests": batcher.request_count, "batches": batcher.batch_count}

    def _read_file_signature(self) -> tuple[Path, *tuple[int, ...]]:
        """Returns the policy file's path, then its inode, size and timestamps if it exists."""
        run_directory = self._run_directory
        # If the best policy's file is deleted, do not fall back to the latest policy.
        self._tracks_best = not self._options.latest and (
            self._tracks_best
            or run_directory.get_policy_path("best").exists()
            or "best" in run_directory.read_checkpoint_metadata().get("policies", {})
        )
        path = run_directory.get_policy_path("best" if self._tracks_best else "latest")
        try:
            file_stat = path.stat()
        except OSError:
            return (path,)
        return (
            path,
            file_stat.st_ino,
            file_stat.st_size,
            file_stat.st_mtime_ns,
            file_stat.st_ctime_ns,
        )

    @apply_jax_settings
    def reload(self) -> bool:
        """Loads the policy file if it has changed and is valid. Returns whether it was loaded."""
        if (signature := self._read_file_signature()) == self._file_signature:
            return False
        self._file_signature, current_snapshot = signature, self._batcher.snapshot
        try:
            new_snapshot = read_snapshot(signature[0], self._policy)
            if new_snapshot.architecture != current_snapshot.architecture:
                raise UsageError(f"{signature[0]} now has different options or spaces")
        except Exception as error:
            # `current_snapshot` remains valid after any error in reading the new file.
            logger.warning("%s; still serving version %s", error, current_snapshot.version)
            return False
        self._batcher.snapshot = new_snapshot
        return True

    def _poll_for_updates(self) -> None:
        while not self._closing.wait(self._options.reload_every):
            self.reload()

    def _require_running_server(self) -> None:
        if not (self._server_thread.is_alive() or self._closing.is_set()):
            raise RunError("the web server stopped unexpectedly")

    def wait_until_closed(self) -> None:
        """Blocks until Ctrl-C, or until another thread closes the server."""
        with contextlib.suppress(KeyboardInterrupt):
            while not self._closing.wait(1):
                self._require_running_server()

    def close(self) -> None:
        """Stops the server after completing in-flight requests."""
        self._closing.set()
        self._server.should_exit = True
        self._server_thread.join()


def serve(run: RunPath, *, background: bool = False, **options: Any) -> Server:
    """Serves the policy of `run` until Ctrl-C.

    With `background`, it returns once the server is ready, and serves until `Server.close`.
    `options` are the fields of `ServeOptions`, and any custom code that the policy needs.
    """
    user_code = pop_user_code_options(options)
    server = Server(run, ServeOptions(**options), user_code)
    if not background:
        with server:
            template = (
                "plywise: serving version {version} at {url}/act; documentation at {url}/docs"
            )
            print(template.format(**server.summary), file=sys.stderr, flush=True)
            server.wait_until_closed()
    return server
