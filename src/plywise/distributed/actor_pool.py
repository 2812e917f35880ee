"""The rollout workers of a run. A crashed worker is replaced, and its pending calls resent."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from plywise.core.errors import RunError
from plywise.distributed import connection
from plywise.distributed.actor_base import PlywiseWorker, unwrap_response

MAX_CONSECUTIVE_FAILURES = 3
"""The run fails when one worker has crashed this many consecutive times."""
SLOW_WORKER_WARNING_SECONDS = 300
POLL_SECONDS = 0.25

logger = logging.getLogger("plywise")


class ActorPool:
    def __init__(
        self,
        actors: list[ActorHandle],
        code_bundle: ray.ObjectRef,
        service_factories: Sequence[bytes],
        cpus_per_actor: float,
    ):
        self.actors, self._code_bundle = actors, code_bundle
        self._service_factories, self._cpus_per_actor = service_factories, cpus_per_actor
        self._call_ids = itertools.count()
        self._pending_calls: dict[int, tuple[tuple[object, ...], list[ray.ObjectRef]]] = {}
        """Maps a call ID to the call and each worker's future."""
        self._failure_counts = [0] * len(actors)
        self.replacement_count = 0
        self.is_stopping: Callable[[], bool] = lambda: False
        self.restore_calls: list[tuple[object, ...]] = []
        """For each worker, the call that restores a replacement to the state of its last result."""
        load_futures: list[ray.ObjectRef] = [
            actor.load_service.remote(code_bundle, factory)
            for actor, factory in zip(actors, service_factories, strict=True)
        ]
        for future in load_futures:
            try:
                unwrap_response(ray.get(future))
            except RayError as error:
                raise RunError(
                    "a worker could not start; check that every machine has the same versions of "
                    f"plywise, Python and Ray: {error}"
                ) from error

    def restore_workers(self) -> None:
        for actor, call in zip(self.actors, self.restore_calls, strict=True):
            actor.call_service.remote(*call)

    def submit_call(self, *call: object) -> int:
        """Sends `call`, a method name and its arguments, to every worker, and returns a call ID.

        Each worker executes calls in the order of submission.
        """
        call_id = next(self._call_ids)
        self._pending_calls[call_id] = (
            call,
            [actor.call_service.remote(*call) for actor in self.actors],
        )
        return call_id

    def get_results(self, call_id: int, on_wait: Callable[[], None]) -> list[Any]:
        """Waits for every worker's result of `call_id`, calling `on_wait` periodically.

        If `on_wait` raises, the call stays pending, and its results can be requested again.
        """
        futures = self._pending_calls[call_id][1]
        warning_time = time.monotonic() + SLOW_WORKER_WARNING_SECONDS
        while True:
            _, pending_futures = ray.wait(futures, num_returns=len(futures), timeout=POLL_SECONDS)
            if pending_futures:
                on_wait()
                if time.monotonic() > warning_time:
                    warning_time, worker_index = math.inf, futures.index(pending_futures[0])
                    logger.warning(
                        "still waiting for worker %d, and %d more",
                        worker_index,
                        len(pending_futures) - 1,
                    )
                continue
            try:
                responses = ray.get(futures)
                break
            except RayError:
                self._replace_failed_workers(futures)
        del self._pending_calls[call_id]
        self._failure_counts = [0] * len(self.actors)
        return list(map(unwrap_response, responses))

    def _replace_failed_workers(self, futures: list[ray.ObjectRef]) -> None:
        for index, future in enumerate(futures):
            try:
                ray.get(future)
            except RayError as error:
                self._replace_worker(index, error)

    def _replace_worker(self, index: int, error: RayError) -> None:
        self._failure_counts[index] += 1
        if self._failure_counts[index] >= MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"worker {index} died {MAX_CONSECUTIVE_FAILURES} times in a row: {error}"
            ) from error
        logger.warning("worker %d was lost; starting a replacement", index)
        ray.kill(self.actors[index])
        (actor,) = connection.start_replacement_actors([PlywiseWorker], self._cpus_per_actor)
        self.actors[index] = actor
        self.replacement_count += 1
        actor.load_service.remote(self._code_bundle, self._service_factories[index])
        actor.call_service.remote(*self.restore_calls[index])
        for call, futures in self._pending_calls.values():
            futures[index] = actor.call_service.remote(*call)

    def cancel_pending_calls(self) -> None:
        for _, futures in self._pending_calls.values():
            for future in futures:
                ray.cancel(future)
