"""Wraps the admin API and says who is calling, so that every path is closed unless it is named as public."""

import hmac
from collections.abc import Awaitable, Callable

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmflow.admin.authorization import MASTER, Principal
from llmflow.cluster.logins import Logins
from llmflow.cluster.programs import own_user
from llmflow.errors import Refusal
from llmflow.gateway.client_app import refusal_response
from llmflow.gateway.core import Gateway
from llmflow.identity.keys import bearer_token, digest
from llmflow.vouching import MUNGE, purpose

PUBLIC = {"/healthz"}

Identify = Callable[[Scope, bytes], Awaitable[Principal]]


class Authentication:
    """`identify` is given the body too, since a munge credential is made for one request."""

    def __init__(self, app: ASGIApp, gateway: Gateway, identify: Identify) -> None:
        self._app = app
        self._gateway = gateway
        self._identify = identify

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http" or scope["path"] in PUBLIC:
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
            scope["principal"] = await self._identify(scope, body)
        except HTTPException as error:
            return await refusal_response(Refusal(413, "invalid_request", f"{error.detail}."))(scope, receive, send)
        except Refusal as refusal:
            if refusal.code.startswith("invalid_"):
                address = scope["client"][0] if scope.get("client") else "local"
                refusal = self._gateway.failures.refusal(address, refusal, trio.current_time())
            return await refusal_response(refusal)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


async def by_key(gateway: Gateway, scope: Scope, body: bytes) -> Principal:
    token = bearer_token(dict(scope["headers"]).get(b"authorization", b""))
    if not token:
        raise Refusal(401, "missing_admin_key", "Send the master key as: Authorization: Bearer KEY")
    metrics_token = gateway.site.settings.metrics_token_file
    if _matches(token, gateway.master_key) or (
        scope["path"] == "/metrics" and metrics_token and _matches(token, metrics_token.value)
    ):
        return MASTER
    raise Refusal(401, "invalid_admin_key", "This is not the master key.")


async def by_login(gateway: Gateway, logins: Logins, scope: Scope, body: bytes) -> Principal:
    cluster = gateway.site.settings.slurm
    if cluster is None:
        raise Refusal(401, "no_slurm", "This gateway takes no Slurm logins. Ask its operator for a key.")
    if not scope["path"].startswith("/admin/"):
        raise Refusal(401, "missing_api_key", "This route takes a key, which `llmflow key create` gives you.")
    scheme, _, credential = dict(scope["headers"])[b"authorization"].partition(b" ")
    if scheme == MUNGE.encode():
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode("latin-1")
        person = await logins.by_munge(credential, purpose(scope["method"], target, body), cluster.munge_socket)
    else:
        person = await logins.by_uid(scope["peer_uid"])
    return Principal(person, operator=person in (*cluster.operators, own_user()))


def _matches(token: bytes, secret: str) -> bool:
    return hmac.compare_digest(digest(token), digest(secret.encode()))
