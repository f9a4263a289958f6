"""The listener: one task for each connection, which is cancelled when its client hangs up."""

import errno
import logging
import socket
import struct
from contextlib import suppress

import trio

from llmflow.wire.calls import Call, Handler, ServerOptions
from llmflow.wire.channel import Channel
from llmflow.wire.watch import Watch

log = logging.getLogger(__name__)

_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


def open_listener(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    everywhere = host == "::"
    return socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=everywhere)


class Server:
    def __init__(self, handler: Handler, watch: Watch, options: ServerOptions) -> None:
        self._handler = handler
        self._watch = watch
        self._options = options
        self._accepting = trio.CancelScope()
        self._calls: dict[Call, trio.CancelScope] = {}

    async def serve(self, *listeners: socket.socket) -> None:
        """Serve until `drain` was called and the last request is answered. Closes the listeners."""
        async with trio.open_nursery() as connections:
            with self._accepting:
                async with trio.open_nursery() as accepting:
                    for listener in listeners:
                        accepting.start_soon(self._accept, listener, connections)

    async def _accept(self, listener: socket.socket, connections: trio.Nursery) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    for _ in range(64):
                        connections.start_soon(self._handle, *listener.accept())
                except OSError as error:  # usually just the end of the backlog
                    if error.errno in _OUT_OF_RESOURCES:
                        log.error("Cannot accept connections: %s. Raise the open-file limit.", error)
                        await trio.sleep(1)

    def configure(self, options: ServerOptions) -> None:
        self._options = options
        for call in self._calls:
            call.options = options

    def drain(self) -> None:
        """Accept nothing new, and close each connection once it has no request."""
        self._accepting.cancel()
        for call, scope in self._calls.items():
            call.closing = True
            if call.idle:
                scope.cancel()

    async def _handle(self, accepted: socket.socket, peer: tuple[str, int]) -> None:
        channel = Channel(accepted, self._watch)
        if accepted.family == socket.AF_UNIX:
            _, uid, _ = struct.unpack("iII", accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            call = Call(channel, (f"uid {uid}", 0), ("localhost", 0), self._options)
            call.peer_uid = uid
        else:
            # The kernel's buffers can hide a client that stopped reading for the length of a whole answer.
            patience_ms = min(round(self._options.write_timeout * 1000), 2**31 - 1)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
            call = Call(channel, peer[:2], accepted.getsockname()[:2], self._options)
        call.closing = self._accepting.cancel_called
        try:
            with trio.CancelScope() as self._calls[call], suppress(OSError):
                self._watch.report_hang_up(channel, self._calls[call].cancel)
                await call.serve(self._handler)
        finally:
            del self._calls[call]
            channel.close()
