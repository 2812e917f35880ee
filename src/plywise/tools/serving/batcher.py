"""Batches queued requests into single calls of one compiled function."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree
from numpy.typing import NDArray

from plywise.core.devices import get_platform
from plywise.core.finite_checks import is_all_finite
from plywise.core.jax_settings import apply_jax_settings
from plywise.exporters.snapshot import PolicySnapshot
from plywise.inference.stateless_policy import PolicyStepOutput, StatelessPolicy
from plywise.tools.serving.request_codec import ActionRequest, RequestError

MAX_QUEUED_REQUESTS = 4096
MAX_INLINE_SECONDS = 0.002
"""A batch expected to take less than this runs in the event loop, without a thread hand-off."""

type ActionResponse = dict[str, object]


def step_rows_sequentially(
    policy: StatelessPolicy, weights: PyTree, inputs: tuple[Array, ...], row_count: Int[Array, ""]
) -> PolicyStepOutput:
    """Steps the first `row_count` rows of `inputs` in a loop, so no result depends on its index."""

    def step_row(index: Int[Array, ""]) -> PolicyStepOutput:
        return policy.step(weights, *(x[index] for x in inputs))

    def write_row(index: Int[Array, ""], outputs: PolicyStepOutput) -> PolicyStepOutput:
        return jax.tree.map(lambda rows, x: rows.at[index].set(x), outputs, step_row(index))

    batch_size, shapes = len(inputs[0]), jax.eval_shape(step_row, 0)
    initial_outputs = jax.tree.map(lambda x: jnp.zeros((batch_size, *x.shape), x.dtype), shapes)
    return jax.lax.fori_loop(0, row_count, write_row, initial_outputs)


def step_rows_vectorised(
    policy: StatelessPolicy, weights: PyTree, inputs: tuple[Array, ...], row_count: Int[Array, ""]
) -> PolicyStepOutput:
    """Steps all rows of `inputs`, including padding, in the time of one row on an accelerator."""
    return jax.vmap(partial(policy.step, weights))(*inputs)


class Batcher:
    """Processes the requests that arrived during the previous batch, without waiting for more.

    Batches are padded to one size, because matrix products round differently for each shape.
    """

    def __init__(
        self,
        policy: StatelessPolicy,
        snapshot: PolicySnapshot,
        batch_size: int,
        seed: int | None = None,
    ):
        self.snapshot = snapshot
        """Another thread may replace this at any time, so each batch reads it once."""
        self.request_count = self.batch_count = 0
        self._policy, self._batch_size, self._seconds_per_request = (
            policy,
            batch_size,
            MAX_INLINE_SECONDS,
        )
        self._generator = np.random.default_rng(seed)
        is_vectorised = get_platform() != "cpu" and not policy.uses_search
        step_function = jax.jit(
            partial(step_rows_vectorised if is_vectorised else step_rows_sequentially, policy)
        )
        self._compiled_step = step_function.lower(
            snapshot.weights, self._make_batch_inputs([]), np.int32(0)
        ).compile()
        self._queue: asyncio.Queue[tuple[ActionRequest, asyncio.Future]] = asyncio.Queue(
            MAX_QUEUED_REQUESTS
        )

    def _make_batch_inputs(self, requests: list[ActionRequest]) -> tuple[NDArray, ...]:
        """Stacks `requests` into arrays padded to the batch size, with PRNG keys if sampling."""
        spec, batch_size = self._policy.spec, self._batch_size
        inputs = (
            np.zeros((batch_size, spec.observations.width), spec.observations.dtype),
            np.ones((batch_size, sum(spec.actions.sizes)), bool),
            np.zeros((batch_size, self._policy.state_size), np.float32),
            np.zeros(batch_size, bool),
        )
        for rows, values in zip(inputs, zip(*requests, strict=True), strict=False):
            rows[: len(requests)] = values
        if self._policy.deterministic:
            return inputs
        # One key per request, in order of arrival, so that batching does not affect the samples.
        keys = np.zeros((batch_size, 2), np.uint32)
        keys[: len(requests)] = self._generator.integers(2**32, size=(len(requests), 2))
        return *inputs, keys

    @apply_jax_settings
    def process_batch(self, requests: list[ActionRequest]) -> list[ActionResponse | RequestError]:
        """Returns a response or a `RequestError` for each of `requests`."""
        snapshot, request_count, start_time = self.snapshot, len(requests), time.perf_counter()
        outputs = self._compiled_step(
            snapshot.weights, self._make_batch_inputs(requests), np.int32(request_count)
        )
        actions, states, finite_mask = (np.asarray(x)[:request_count] for x in outputs)
        self._seconds_per_request = (time.perf_counter() - start_time) / request_count
        actions = actions if is_all_finite(actions) else np.nan_to_num(actions)
        raw_actions = self._policy.spec.actions.decode_actions(actions)
        metadata = {"version": snapshot.version, "steps": snapshot.steps}
        responses: list[ActionResponse | RequestError] = []
        for request, action, state, is_finite in zip(
            requests, raw_actions, states, finite_mask, strict=True
        ):
            if request.agent_indices is not None:
                action = {agent: action[index] for agent, index in request.agent_indices.items()}
            response: ActionResponse = {"action": action, "state": state if state.size else None}
            message = "the policy's networks overflowed; the observation or the state is too large"
            responses.append({**response, **metadata} if is_finite else RequestError(422, message))
        self.request_count, self.batch_count = (
            self.request_count + request_count,
            self.batch_count + 1,
        )
        return responses

    async def submit_request(self, request: ActionRequest) -> ActionResponse:
        """Queues `request` and returns its response. Raises `RequestError` if it fails."""
        if self._queue.full():
            raise RequestError(
                503, f"{MAX_QUEUED_REQUESTS} requests are already queued; try again later"
            )
        future = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((request, future))
        if isinstance(response := await future, Exception):
            raise response
        return response

    async def process_queue(self) -> None:
        """Processes batches until cancelled. Slow ones run in a thread, off the event loop."""
        loop, queue = asyncio.get_running_loop(), self._queue
        with ThreadPoolExecutor(1) as executor:
            while True:
                batch = [await queue.get()]
                batch += [
                    queue.get_nowait() for _ in range(min(queue.qsize(), self._batch_size - 1))
                ]
                requests, futures = map(list, zip(*batch, strict=True))
                try:
                    if self._seconds_per_request * len(requests) < MAX_INLINE_SECONDS:
                        responses = self.process_batch(requests)
                    else:
                        responses = await loop.run_in_executor(
                            executor, self.process_batch, requests
                        )
                except Exception as error:
                    responses = [RequestError(500, f"the policy failed: {error}") for _ in requests]
                for future, response in zip(futures, responses, strict=True):
                    if not future.done():
                        future.set_result(response)
