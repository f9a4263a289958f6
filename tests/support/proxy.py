"""Stands between a gateway and PostgreSQL, and can fail as a network or a server does."""

from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from psycopg.conninfo import conninfo_to_dict, make_conninfo


class FaultyLink:
    """`state` is "up", "down" (connections are closed), "hung" (bytes vanish) or "mute" (answers to COMMIT do)."""

    def __init__(self, dsn):
        self.state = "up"
        self.dsn = dsn
        self._socket = f"{conninfo_to_dict(dsn)['host']}/.s.PGSQL.5432"

    async def serve(self, client):
        committed = False

        async def carry(source, sink):
            nonlocal committed
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    committed = committed or (self.state == "mute" and source is client and b"COMMIT" in data)
                    if self.state == "down":
                        break
                    if self.state != "hung" and not (committed and sink is client):
                        await sink.send_all(data)
            nursery.cancel_scope.cancel()

        async with client, await trio.open_unix_socket(self._socket) as server, trio.open_nursery() as nursery:
            nursery.start_soon(carry, client, server)
            nursery.start_soon(carry, server, client)


@asynccontextmanager
async def open_link(dsn):
    link = FaultyLink(dsn)
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, link.serve, 0, host="127.0.0.1"))
        port = listener.socket.getsockname()[1]
        link.dsn = make_conninfo(dsn, host="127.0.0.1", port=port, sslmode="disable", gssencmode="disable")
        yield link
        nursery.cancel_scope.cancel()
