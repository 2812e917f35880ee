"""The HTTP routes and access control of the server."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from plywise.inference.stateless_policy import StatelessPolicy
from plywise.tools.serving import authentication
from plywise.tools.serving.batcher import Batcher
from plywise.tools.serving.openapi import make_openapi_document
from plywise.tools.serving.request_codec import RequestError, encode_json, parse_request

JSON_MEDIA_TYPE = "application/json"
ASSETS_PATH = "/docs/assets"


def _make_error_response(error: RequestError) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return Response(encode_json({"detail": str(error)}), error.status, headers, JSON_MEDIA_TYPE)


async def _read_body(request: Request, max_bytes: int) -> bytes:
    """Returns the body of a JSON `request` of at most `max_bytes`, or raises `RequestError`."""
    # Browsers send other content types cross-origin without a CORS preflight (a CSRF risk).
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != JSON_MEDIA_TYPE:
        raise RequestError(
            415, f"the request requires the header `Content-Type: {JSON_MEDIA_TYPE}`"
        )
    chunks, byte_count = [], 0
    if int(request.headers.get("content-length", 0)) <= max_bytes:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (byte_count := byte_count + len(chunk)) > max_bytes:
                break
        else:
            return b"".join(chunks)
    raise RequestError(413, f"the request exceeds the limit of {max_bytes:,} bytes")


def _add_access_control(app: FastAPI, token: str | None) -> ASGIApp:
    """Wraps `app` to require the bearer `token` or, without one, a loopback Host header.

    The documentation routes need no token, because a browser cannot add one when navigating.
    """
    is_loopback = functools.lru_cache(64)(authentication.is_loopback_host)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                headers, path = dict(scope["headers"]), scope["path"]
                if not (token or is_loopback(headers.get(b"host", b"localhost"))):
                    message = "without a token, the Host header must be localhost or its address"
                    raise RequestError(403, message)
                if token and not (
                    path in ("/docs", "/openapi.json") or path.startswith(ASSETS_PATH)
                ):
                    authentication.require_token(headers, token)
        except RequestError as error:
            return await _make_error_response(error)(scope, receive, send)
        await app(scope, receive, send)

    return handle_request


def make_application(
    policy: StatelessPolicy, batcher: Batcher, max_bytes: int, token: str | None
) -> ASGIApp:
    @contextlib.asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        batcher_task = asyncio.create_task(batcher.process_queue())
        yield
        batcher_task.cancel()

    async def handle_action_request(request: Request) -> Response:
        try:
            action_request = parse_request(
                await _read_body(request, max_bytes), policy, batcher.snapshot.masked_actions
            )
            return Response(
                encode_json(await batcher.submit_request(action_request)),
                media_type=JSON_MEDIA_TYPE,
            )
        except ClientDisconnect:
            return _make_error_response(RequestError(400, "the request body was truncated"))
        except RequestError as error:
            return _make_error_response(error)

    async def get_policy_metadata(_: Request) -> Response:
        snapshot, spec = batcher.snapshot, policy.spec.drop_privileged_keys().to_json()
        metadata: dict[str, object] = {"algorithm": policy.algorithm}
        metadata |= {"version": snapshot.version, "steps": snapshot.steps}
        metadata |= {name: spec[name] for name in ("observation_space", "action_space", "agents")}
        metadata |= {"state_size": policy.state_size, "max_bytes": max_bytes}
        metadata["deterministic"] = policy.deterministic
        counts = {"requests": batcher.request_count, "batches": batcher.batch_count}
        return Response(encode_json(metadata | counts), media_type=JSON_MEDIA_TYPE)

    app = FastAPIOffline(
        title="plywise",
        redoc_url=None,
        static_url=ASSETS_PATH,
        lifespan=manage_lifespan,
        swagger_ui_parameters={"validatorUrl": None},
    )
    # The shapes depend on the policy, and validating an image with a Pydantic model would take
    # longer than inference. So these are plain routes, and the OpenAPI document is built from the
    # spaces.
    app.add_route("/act", handle_action_request, ["POST"])
    app.add_route("/policy", get_policy_metadata, ["GET"])
    app.openapi = lambda: make_openapi_document(  # type: ignore[method-assign]
        policy, batcher.snapshot.masked_actions, max_bytes, requires_token=bool(token)
    )
    return _add_access_control(app, token)
