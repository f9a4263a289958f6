"""Wraps the admin API: says who is calling, so that every path is closed by default, and audits what is refused."""

import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmflow.admin.calls import MAX_BODY_BYTES, AdminCall
from llmflow.admin.reports import UPLOAD_PATHS
from llmflow.cluster.logins import Logins
from llmflow.cluster.programs import own_user
from llmflow.errors import Refusal
from llmflow.gateway.client_app import refusal_response
from llmflow.gateway.core import Gateway
from llmflow.identity.keys import bearer_token, digest
from llmflow.identity.networks import check_networks
from llmflow.identity.roles import MASTER, Action, Grant, Principal
from llmflow.vouching import MUNGE, purpose

MAX_UPLOAD_BYTES = 32 << 20

_SCRAPER = Principal("metrics token", (Grant("proxy_viewer", None, "proxy_admin"),))

Identify = Callable[[AdminCall, Scope], Awaitable[Principal]]


class Authentication:
    def __init__(self, app: ASGIApp, gateway: Gateway, identify: Identify) -> None:
        self._app = app
        self._gateway = gateway
        self._identify = identify

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        call, status = AdminCall(self._gateway, scope, receive), 500
        scope["admin_call"] = call

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", call.request_id.encode())]
            await send(message)

        try:
            with suppress(ClientDisconnect):
                await self._answer(call, scope, receive, send_with_id)
        finally:
            if not call.audited:
                self._gateway.audit.note(call.event(status))

    async def _answer(self, call: AdminCall, scope: Scope, receive: Receive, send: Send) -> None:
        routes, audited = self._gateway.site.settings.routes, call.audited
        call.audited = True  # or strangers could fill the log
        try:
            allowed = {"/healthz": routes.healthz, "/metrics": routes.metrics}.get(scope["path"], routes.admin)
            check_networks(call.address, allowed.allow if scope.get("client") else ())
            if scope["path"] != "/healthz":
                call.principal = await self._identify(call, scope)
                uploads = scope["path"] in UPLOAD_PATHS and call.principal.scopes(Action.READ_USAGE) != []
                await call.read_body(MAX_UPLOAD_BYTES if uploads else MAX_BODY_BYTES)
        except Refusal as refusal:
            if refusal.code.startswith("invalid_"):
                refusal = self._gateway.failures.refusal(call.address, refusal, trio.current_time())
                call.audited, call.body = audited or refusal.status == 429, b""
            return await refusal_response(refusal)(scope, receive, send)
        call.audited = audited or scope["path"] == "/healthz"
        unread: list[Message] = [{"type": "http.request", "body": call.body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


async def by_key(call: AdminCall, scope: Scope) -> Principal:
    gateway, token = call.gateway, bearer_token(dict(scope["headers"]).get(b"authorization", b""))
    if not token:
        raise Refusal(401, "missing_admin_key", "Send an admin token or the master key as: Authorization: Bearer KEY")
    if _matches(token, gateway.master_key):
        return MASTER
    if person := gateway.directory.token_owner(digest(token)):
        return _person(gateway, person)
    metrics_token = gateway.site.settings.metrics_token_file
    if scope["path"] == "/metrics" and metrics_token and _matches(token, metrics_token.value):
        return _SCRAPER
    raise Refusal(401, "invalid_admin_key", "This is neither an admin token nor the master key.")


async def by_login(logins: Logins, call: AdminCall, scope: Scope) -> Principal:
    cluster = call.gateway.site.settings.slurm
    if cluster is None:
        raise Refusal(401, "no_slurm", "This gateway takes no Slurm logins. Ask its operator for a key.")
    if not scope["path"].startswith("/admin/"):
        raise Refusal(401, "missing_api_key", "This route takes a key, which `llmflow key create` gives you.")
    scheme, _, credential = dict(scope["headers"])[b"authorization"].partition(b" ")
    if scheme == MUNGE.encode():
        person = await logins.by_munge(
            credential, purpose(scope["method"], call.target, await call.read_body()), cluster.munge_socket
        )
    else:
        person = await logins.by_uid(scope["peer_uid"])
    operates = [Grant("operator", None, "slurm")] * (person in (*cluster.operators, own_user()))
    return Principal(person, (*_person(call.gateway, person).grants, *operates))


def _person(gateway: Gateway, person: str) -> Principal:
    if gateway.directory.is_disabled(person):
        raise Refusal(403, "disabled", f"{person} is disabled in llmflow. Ask its admin.")
    return gateway.directory.principal(person, gateway.site.accounts)


def _matches(token: bytes, secret: str) -> bool:
    return hmac.compare_digest(digest(token), digest(secret.encode()))
