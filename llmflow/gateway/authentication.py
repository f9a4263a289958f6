"""Wraps an app so that every path is closed unless it is named as public."""

from collections.abc import Awaitable, Callable, Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from llmflow.dialects import openai
from llmflow.errors import Refusal

Headers = list[tuple[bytes, bytes]]
Identify = Callable[[Scope], Awaitable[object]]


class Authentication:
    """Adds to the scope `named_headers`, and as `principal` what `identify` returns. That may raise `Refusal`."""

    def __init__(self, app: ASGIApp, identify: Identify, public: Collection[str]) -> None:
        self._app = app
        self._identify = identify
        self._public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        if scope["type"] == "http" and scope["path"] not in self._public:
            scope["named_headers"] = dict(scope["headers"])
            try:
                scope["principal"] = await self._identify(scope)
            except Refusal as refusal:
                await send_refusal(send, refusal, openai.error_body(refusal))
                return
        await self._app(scope, receive, send)


def bearer_token(scope: Scope) -> bytes:
    scheme, _, token = scope["named_headers"].get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def client_address(scope: Scope) -> str:
    return str(scope["client"][0]) if scope.get("client") else "local"


def refusal_headers(refusal: Refusal) -> Headers:
    headers = [(b"content-type", b"application/json")]
    if refusal.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    if refusal.retry_after is not None:
        headers.append((b"retry-after", b"%d" % refusal.retry_after))
    return headers


async def send_refusal(send: Send, refusal: Refusal, body: bytes) -> None:
    headers = [*refusal_headers(refusal), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
