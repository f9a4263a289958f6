"""One ASGI app, behind llmflow's listener and behind Hypercorn, which is the oracle."""

import hashlib
from contextlib import asynccontextmanager
from functools import partial

import hypercorn.trio
import pytest
import trio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from llmflow.wire.asgi import call_asgi
from llmflow.wire.calls import ServerOptions
from llmflow.wire.server import Server, open_listener
from llmflow.wire.watch import Watch


class Example:
    def __init__(self):
        self.port = self.endless = 0
        self.server = None
        self.release = trio.Event()
        routes = [Route(f"/{name}", getattr(self, name)) for name in ("pieces", "large", "empty", "forever", "held")]
        routes += [Route(f"/{name}", getattr(self, name), methods=["GET", "POST"]) for name in ("crash", "split")]
        self.app = Starlette(routes=[*routes, Route("/{rest:path}", self.echo, methods=["GET", "POST", "OPTIONS"])])

    async def echo(self, request):
        try:
            body = await request.body()
        except ClientDisconnect:
            return Response(status_code=400)
        seen = {name: request.scope[name] for name in ("method", "path", "http_version", "scheme")}
        marked = [f"{name}={value}" for name, value in request.headers.items() if name.startswith("x-")]
        return JSONResponse(seen | {"query": request.url.query, "x": marked, "body": hashlib.sha256(body).hexdigest()})

    async def pieces(self, request):
        return StreamingResponse(iter([b"one ", b"", b"two ", b"three"]))

    async def large(self, request):
        return Response(bytes(range(256)) * 40_000)

    async def empty(self, request):
        return Response(status_code=204)

    async def held(self, request):
        self.endless += 1
        await self.release.wait()
        return Response("done")

    async def forever(self, request):
        async def app(scope, receive, send):
            self.endless += 1
            try:
                await send({"type": "http.response.start", "status": 200, "headers": []})
                while True:
                    await send({"type": "http.response.body", "body": bytes(65536), "more_body": True})
                    await trio.sleep(float(request.url.query))
            finally:
                self.endless -= 1

        return app

    async def crash(self, request):
        raise RuntimeError("on purpose")

    async def split(self, request):
        return Response(headers={"x-name": "a\r\nset-cookie: b"})


@asynccontextmanager
async def _ours(**options):
    example, watch, listener = Example(), Watch(), open_listener("127.0.0.1", 0)
    example.port = listener.getsockname()[1]
    example.server = Server(partial(call_asgi, example.app), watch, ServerOptions(**options))
    example.served = trio.Event()

    async def serve():
        await example.server.serve(listener)
        example.served.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch.run)
        nursery.start_soon(serve)
        yield example
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def _hypercorn():
    example, config, stop = Example(), hypercorn.Config(), trio.Event()
    config.bind, config.errorlog = ["127.0.0.1:0"], None
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(partial(hypercorn.trio.serve, example.app, config, shutdown_trigger=stop.wait))
        example.port = int(url.rpartition(":")[2])
        yield example
        stop.set()


@pytest.fixture
def start_ours(lifetimes):
    return lambda **options: lifetimes.enter(_ours(**options))


@pytest.fixture
async def ours(start_ours):
    return await start_ours()


@pytest.fixture
async def oracle(lifetimes):
    return await lifetimes.enter(_hypercorn())
