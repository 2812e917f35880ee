"""Connects to a Ray cluster, and starts and stops actors on it, each with a timeout."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from plywise.config.run_options import RunOptions
from plywise.core.errors import UsageError

CLOSE_TIMEOUT_SECONDS, REPLACE_TIMEOUT_SECONDS = 5, 10

logger = logging.getLogger("plywise")


@contextlib.contextmanager
def join_cluster(address: str, timeout: float) -> Iterator[None]:
    """Connects to the cluster at `address`. An existing Ray connection is reused and kept."""
    if ray.is_initialized():
        connected_address = ray.get_runtime_context().gcs_address
        if address not in ("auto", connected_address):
            raise UsageError(
                f"this process is already connected to the Ray cluster at {connected_address}, "
                f"not at {address}"
            )
        yield
        return
    _connect_with_timeout(address, timeout)
    try:
        yield
    finally:
        ray.shutdown()


def _connect_with_timeout(address: str, timeout: float) -> None:
    connection: Future = Future()

    def init_ray() -> None:
        try:
            connection.set_result(ray.init(address, logging_level=logging.ERROR))
        except BaseException as error:
            connection.set_exception(error)

    # Use a thread: Ray retries for many minutes and, on the main thread, replaces the SIGTERM
    # handler.
    threading.Thread(target=init_ray, daemon=True).start()
    try:
        connection.result(timeout)
    except Exception as error:
        if not connection.done():
            raise UsageError(
                f"no Ray cluster responded at {address} within {timeout:g} s (cluster_wait). "
                "Start one with `ray start --head`, and join this machine to it with `ray start`"
            ) from None
        raise UsageError(f"could not join the Ray cluster at {address}: {error}") from error


def _launch_actor(actor_class: type, cpus_per_actor: float) -> Any:
    return (
        ray.remote(actor_class)
        .options(num_cpus=cpus_per_actor, scheduling_strategy="SPREAD")
        .remote()
    )


def _count_ready_actors(actors: Sequence[ActorHandle], timeout: float) -> int:
    futures: list[ray.ObjectRef] = [actor.signal_ready.remote() for actor in actors]
    return len(ray.wait(futures, num_returns=len(futures), timeout=timeout)[0])


def start_actors(actor_classes: Sequence[type], options: RunOptions) -> list[ActorHandle]:
    """Starts one Ray actor per class in `actor_classes`, each with `options.worker_cpus` CPUs.

    Actors are requested even if no CPU is free, because pending requests trigger autoscaling.
    Raises `UsageError` unless all are ready within `options.cluster_wait` seconds.
    """
    free_cpus, cpus_per_actor = ray.available_resources().get("CPU", 0), options.worker_cpus
    actors = [_launch_actor(actor_class, cpus_per_actor) for actor_class in actor_classes]
    if (ready_count := _count_ready_actors(actors, options.cluster_wait)) < len(actors):
        for actor in actors:
            ray.kill(actor)
        raise UsageError(
            f"only {ready_count} of {len(actors)} actors started within {options.cluster_wait:g} "
            f"s. They need {len(actors) * cpus_per_actor:g} CPUs, and the cluster has "
            f"{ray.cluster_resources().get('CPU', 0):g}, of which {free_cpus:g} were free; lower "
            "workers or worker_cpus, add machines, or raise cluster_wait"
        )
    return actors


def start_replacement_actors(
    actor_classes: Sequence[type], cpus_per_actor: float
) -> list[ActorHandle]:
    """Starts actors for a run in progress. If too few CPUs are free, they reserve none."""
    actors = [_launch_actor(actor_class, cpus_per_actor) for actor_class in actor_classes]
    if not cpus_per_actor or _count_ready_actors(actors, REPLACE_TIMEOUT_SECONDS) == len(actors):
        return actors
    for actor in actors:
        ray.kill(actor)
    logger.warning("the cluster has too few free CPUs, so replacement actors share CPUs")
    return [_launch_actor(actor_class, 0) for actor_class in actor_classes]


def stop_actors(actors: Sequence[ActorHandle]) -> None:
    """Kills `actors`, after up to `CLOSE_TIMEOUT_SECONDS` to close their environments."""
    with contextlib.suppress(RayError):
        futures: list[ray.ObjectRef] = [actor.close.remote() for actor in actors]
        ray.wait(futures, num_returns=len(futures), timeout=CLOSE_TIMEOUT_SECONDS)
        for actor in actors:
            ray.kill(actor)
