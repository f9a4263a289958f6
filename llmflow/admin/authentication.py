"""Wraps the admin app, so that every path is closed unless it is named as public."""

import hmac

import trio
from starlette.types import ASGIApp, Receive, Scope, Send

from llmflow.errors import Refusal
from llmflow.gateway.client_app import refusal_response
from llmflow.gateway.core import Gateway
from llmflow.identity.keys import bearer_token, digest

PUBLIC = {"/healthz"}


class Authentication:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http" and scope["path"] not in PUBLIC and (refusal := self._check(scope)):
            await refusal_response(refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> Refusal | None:
        token = bearer_token(dict(scope["headers"]).get(b"authorization", b""))
        if not token:
            return Refusal(401, "missing_admin_key", "Send the master key as: Authorization: Bearer KEY")
        metrics_token = self._gateway.site.settings.metrics_token_file
        if _matches(token, self._gateway.master_key) or (
            scope["path"] == "/metrics" and metrics_token and _matches(token, metrics_token.value)
        ):
            return None
        wrong = Refusal(401, "invalid_admin_key", "This is not the master key.")
        address = scope["client"][0] if scope.get("client") else "local"
        return self._gateway.failures.refusal(address, wrong, trio.current_time())


def _matches(token: bytes, secret: str) -> bool:
    return hmac.compare_digest(digest(token), digest(secret.encode()))
