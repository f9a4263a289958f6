"""The admin app: its routes, who may call them, and the shape of its errors."""

import hmac
from importlib.metadata import version

import trio
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmflow.admin import keys, usage
from llmflow.errors import Refusal
from llmflow.gateway.authentication import Authentication, bearer_token, client_address
from llmflow.gateway.client_app import health_response, refusal_response
from llmflow.gateway.core import Gateway
from llmflow.identity.keys import digest
from llmflow.store.database import StoreUnavailable

MAX_BODY_BYTES = 64 * 1024
_SAFETY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'none'; frame-ancestors 'none'"),
]


def create_admin_app(gateway: Gateway) -> ASGIApp:
    api = FastAPI(title="llmflow admin API", version=version("llmflow"), docs_url=None, redoc_url=None)
    api.include_router(keys.router(gateway))
    api.include_router(usage.router(gateway))
    for kind in (Refusal, StoreUnavailable, RequestValidationError, HTTPException):
        api.add_exception_handler(kind, _error_response)

    registry = CollectorRegistry()
    registry.register(gateway.collector)
    ProcessCollector(registry=registry)

    @api.get("/healthz")
    async def healthz() -> Response:
        """200 while requests are taken. Needs no key."""
        return health_response(gateway.trouble())

    @api.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics. The metrics token opens this route too."""
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    async def identify(scope: Scope) -> str:
        token = bearer_token(scope)
        if not token:
            raise Refusal(401, "missing_admin_key", "Send the master key as: Authorization: Bearer KEY")
        if _matches(token, gateway.master_key):
            return "master"
        metrics_token = gateway.site.settings.metrics_token_file
        if scope["path"] == "/metrics" and metrics_token and _matches(token, metrics_token.value):
            return "metrics"
        wrong = Refusal(401, "invalid_admin_key", "This is not the master key.")
        raise gateway.failures.refusal(client_address(scope), wrong, trio.current_time())

    return _Hardened(Authentication(api, identify, public={"/healthz"}))


def _matches(token: bytes, secret: str) -> bool:
    return hmac.compare_digest(digest(token), digest(secret.encode()))


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, StoreUnavailable):
        error = Refusal(503, "store_unavailable", str(error), retry_after=5)
    elif isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        error = Refusal(400, "invalid_request", "; ".join(problems).encode(errors="replace").decode() + ".")
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, "invalid_request", f"{error.detail}. /openapi.json describes the API.")
    return refusal_response(request, error)


class _Hardened:
    """Bounds request bodies, and tells browsers to neither keep, guess at nor frame an answer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def bounded_receive() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES} bytes")
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SAFETY_HEADERS]
            await send(message)

        if scope["type"] == "http":
            # Every body here is JSON, and `curl -d` calls it a form. No cookie is accepted, so that is safe.
            others = (header for header in scope["headers"] if header[0] != b"content-type")
            scope["headers"] = [*others, (b"content-type", b"application/json")]
        await self._app(scope, bounded_receive, send_with_headers)
