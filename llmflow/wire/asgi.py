"""Answers a call with an ASGI app.

It departs from other ASGI servers in one way. When a client hangs up or sends a bad body, the app is cancelled
instead of being sent `http.disconnect`, so that it needs no second task to listen for that.
"""

from collections.abc import Awaitable
from urllib.parse import unquote

import trio
from starlette.types import ASGIApp, Message

from llmflow.wire.calls import Call, ClientGone
from llmflow.wire.requests import BadRequest


async def call_asgi(app: ASGIApp, call: Call, /, **more_scope: object) -> None:
    request = call.request
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": request.version,
        "method": request.method.decode(),
        "scheme": "https" if call.options.tls else "http",
        "path": unquote(request.path.decode("latin-1")),
        "raw_path": request.path,
        "root_path": "",
        "query_string": request.query,
        "headers": request.fields,
        "client": call.peer,
        "server": call.local,
        **more_scope,
    }
    delivered = False
    failure: Exception | None = None
    running = trio.CancelScope()

    async def or_cancel(step: Awaitable[None]) -> None:
        """Raised to the app, the client's fault would be taken for the app's own."""
        nonlocal failure
        try:
            await step
        except (BadRequest, ClientGone) as error:
            failure = error
            running.cancel()
            await trio.sleep_forever()

    async def receive() -> Message:
        nonlocal delivered
        if call.finished:
            return {"type": "http.disconnect"}
        if delivered:
            await trio.sleep_forever()
        if not request.body:
            await or_cancel(call.read_body())
        body = b"".join(request.body)
        request.body.clear()
        delivered = request.complete
        return {"type": "http.request", "body": body, "more_body": not delivered}

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            fields = list(message.get("headers", ()))
            headers = b"".join(b"%b: %b\r\n" % (name, value) for name, value in fields)
            if not headers.count(b"\n") == headers.count(b"\r") == len(fields):
                raise ValueError("a response header holds a line break")
            call.start(message["status"], headers, any(name.lower() == b"content-length" for name, _ in fields))
        else:
            call.write(message.get("body", b""), last=not message.get("more_body"))
            await or_cancel(call.flush())

    with running:
        await app(scope, receive, send)
    if failure:
        raise failure
