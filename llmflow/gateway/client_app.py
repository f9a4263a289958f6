"""What researchers call. Every path but /healthz needs a key, so a new route is closed by default.

Inference goes straight to the request path, and the rest to Starlette.
"""

import time
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from llmflow.dialects import openai
from llmflow.errors import Refusal, did_you_mean
from llmflow.gateway.client_keys import ClientKeys
from llmflow.gateway.metrics import Tallies
from llmflow.gateway.path import RequestPath
from llmflow.identity.keys import Key
from llmflow.identity.networks import check_networks, client_address
from llmflow.vouching import MUNGE, PEER
from llmflow.wire.asgi import call_asgi
from llmflow.wire.calls import Call

_DIALECTS = {dialect.path.encode(): dialect for dialect in openai.DIALECTS}
_LOGIN_SCHEMES = (MUNGE.encode(), PEER.encode())


def refusal_response(refusal: Refusal) -> Response:
    return Response(openai.error_body(refusal), refusal.status, refusal.headers)


def health_response(trouble: str | None) -> Response:
    return JSONResponse({"status": trouble or "ok"}, 503 if trouble else 200)


class ClientApp:
    def __init__(
        self, path: RequestPath, client_keys: ClientKeys, tallies: Tallies, trouble: Callable[[], str | None]
    ) -> None:
        self._path = path
        self._keys = client_keys
        self._tallies = tallies
        self._trouble = trouble
        self.for_logins: ASGIApp | None = None  # answers those who show a Slurm login in place of a key
        self._started = int(time.time())
        self._ordinary = Starlette(
            routes=[Route("/v1/models", self._models)], exception_handlers={HTTPException: _no_route}
        )
        self._ordinary.router.redirect_slashes = False

    def handle(self, call: Call) -> Awaitable[None]:
        """Not a coroutine, because each one between the listener and the engine is resumed for every token."""
        key = self._keys.recognise(call)
        return self._route(key, call) if key else self._identify_and_route(call)

    async def _identify_and_route(self, call: Call) -> None:
        settings = self._path.site.settings
        address = client_address(call.peer[0], call.request.fields, settings.trusted_proxies)
        if self.for_logins and call.request.headers.get(b"authorization", b"").partition(b" ")[0] in _LOGIN_SCHEMES:
            return await call_asgi(self.for_logins, call, peer_uid=call.peer_uid)
        try:
            probing = call.request.path == b"/healthz"
            check_networks(address, (settings.routes.healthz if probing else settings.routes.inference).allow)
            key = None if probing else await self._keys.identify(call, address)
        except Refusal as refusal:
            self._tallies.denied[refusal.code] += 1
            return await call_asgi(refusal_response(refusal), call)
        return await self._route(key, call)

    def _route(self, key: Key | None, call: Call) -> Awaitable[None]:
        request = call.request
        if key and request.method == b"POST" and (dialect := _DIALECTS.get(request.path)):
            return self._path.serve(dialect, key, call)
        if request.path == b"/healthz":
            return self._identify_and_route(call) if key else call_asgi(health_response(self._trouble()), call)
        return call_asgi(self._ordinary, call, key=key, call=call)

    async def _models(self, request: Request) -> Response:
        try:
            models = self._path.site.callers.admit(request.scope["key"], request.scope["call"]).models
        except Refusal as refusal:
            return refusal_response(refusal)
        card = {"object": "model", "created": self._started, "owned_by": "llmflow"}
        return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in models]})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    wanted, inference = request.scope["path"][:200], request.scope["raw_path"] in _DIALECTS
    if error.status_code == 405 or inference:
        allowed = "POST" if inference else "GET"
        response = refusal_response(Refusal(405, "method_not_allowed", f"Use {allowed} on {wanted}."))
        response.headers["allow"] = allowed
        return response
    known = [*(dialect.path for dialect in openai.DIALECTS), "/v1/models"]
    return refusal_response(Refusal(404, "unknown_route", f"There is no route {wanted}.{did_you_mean(wanted, known)}"))
