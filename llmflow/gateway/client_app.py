"""The ASGI app that researchers call. Inference goes straight to the request path, the rest to Starlette."""

import time
from collections.abc import Callable

import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from llmflow.dialects import openai
from llmflow.errors import Refusal, did_you_mean
from llmflow.gateway.authentication import Authentication, bearer_token, client_address, refusal_headers
from llmflow.gateway.metrics import Tallies
from llmflow.gateway.path import RequestPath
from llmflow.identity import keys
from llmflow.identity.failures import FailureLimit
from llmflow.identity.keyring import Keyring
from llmflow.store.database import StoreUnavailable

_KEY_PREFIX = keys.PREFIX.encode()


def refusal_response(request: Request, error: Exception) -> Response:
    """Renders a `Refusal` that a Starlette or FastAPI route raised."""
    assert isinstance(error, Refusal)
    headers = {name.decode(): value.decode() for name, value in refusal_headers(error)}
    return Response(openai.error_body(error), error.status, headers)


def health_response(trouble: str | None) -> Response:
    return JSONResponse({"status": trouble or "ok"}, 503 if trouble else 200)


class ClientKeys:
    def __init__(self, keyring: Keyring, failures: FailureLimit, tallies: Tallies) -> None:
        self._keyring = keyring
        self._failures = failures
        self._tallies = tallies

    async def identify(self, scope: Scope) -> keys.Key:
        secret = bearer_token(scope)
        if not secret.startswith(_KEY_PREFIX):  # some clients fill both headers, one with a placeholder
            secret = scope["named_headers"].get(b"x-api-key") or secret
        digest = keys.digest(secret)
        if key := self._keyring.valid.get(digest):
            return key
        try:
            return await self._identify_anew(secret, digest, client_address(scope))
        except Refusal as refusal:
            self._tallies.denied[refusal.code] += 1
            raise

    async def _identify_anew(self, secret: bytes, digest: bytes, address: str) -> keys.Key:
        if not secret:  # a probe, and not a failed login
            raise Refusal(401, "missing_api_key", "Send your llmflow key as: Authorization: Bearer llmf-...")
        try:
            if secret.startswith(_KEY_PREFIX) and (key := await self._keyring.look_up(digest)):
                return key
        except StoreUnavailable:
            message = "Your key cannot be checked at the moment. Try again shortly."
            raise Refusal(503, "store_unavailable", message, retry_after=5) from None
        wrong = Refusal(401, "invalid_api_key", "This key is unknown or revoked. Check it, or ask for a new one.")
        raise self._failures.refusal(address, wrong, trio.current_time())


def create_client_app(path: RequestPath, client_keys: ClientKeys, trouble: Callable[[], str | None]) -> ASGIApp:
    dialects = {dialect.path: dialect for dialect in openai.DIALECTS}
    started = int(time.time())

    async def healthz(request: Request) -> Response:
        return health_response(trouble())

    async def models(request: Request) -> Response:
        listed = [
            {"id": name, "object": "model", "created": started, "owned_by": "llmflow"} for name in path.site.rules
        ]
        return JSONResponse({"object": "list", "data": listed})

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        wanted = request.scope["path"][:200]
        if error.status_code == 405 or wanted in dialects:
            allowed = "POST" if wanted in dialects else "GET"
            response = refusal_response(request, Refusal(405, "method_not_allowed", f"Use {allowed} on {wanted}."))
            response.headers["allow"] = allowed
            return response
        message = f"There is no route {wanted}.{did_you_mean(wanted, [*dialects, '/v1/models'])}"
        return refusal_response(request, Refusal(404, "unknown_route", message))

    ordinary = Starlette(
        routes=[Route("/healthz", healthz), Route("/v1/models", models)],
        exception_handlers={Refusal: refusal_response, HTTPException: no_route},
    )
    ordinary.router.redirect_slashes = False

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        dialect = dialects.get(scope.get("path", ""))
        if dialect and scope["method"] == "POST":
            await path.serve(dialect, scope, receive, send)
        else:
            await ordinary(scope, receive, send)

    return Authentication(app, client_keys.identify, public={"/healthz"})
