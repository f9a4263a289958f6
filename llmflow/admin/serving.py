"""Runs the admin app on Hypercorn, on sockets that are already open."""

import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hypercorn.trio
import trio
from hypercorn.config import Config, Sockets
from starlette.types import ASGIApp

from llmflow.state import ADMIN_SOCKET, short_path

log = logging.getLogger(__name__)


@contextmanager
def open_local_socket(state_dir: Path) -> Iterator[socket.socket]:
    """For llmflow's own commands. Unlike a port, no other user can take it over while the gateway is down."""
    path = state_dir / ADMIN_SOCKET
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, short_path(state_dir) as folder:
        listener.bind(str(folder / ADMIN_SOCKET))
        path.chmod(0o600)
        listener.listen()
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


class _Config(Config):
    def __init__(self, secure: list[socket.socket], plain: list[socket.socket], tls: ssl.SSLContext | None) -> None:
        super().__init__()
        self.sockets = Sockets([one.dup() for one in secure], [one.dup() for one in plain], [])
        self.tls = tls
        self.errorlog = logging.getLogger("hypercorn")
        self.include_server_header = False
        self.read_timeout = 120

    def create_sockets(self) -> Sockets:
        return self.sockets

    def create_ssl_context(self) -> ssl.SSLContext | None:
        return self.tls


async def serve_admin(app: ASGIApp, network: socket.socket, local: socket.socket, tls: ssl.SSLContext | None) -> None:
    while True:
        config = _Config([network], [local], tls) if tls else _Config([], [network, local], None)
        try:
            await hypercorn.trio.serve(app, config)  # type: ignore[arg-type]
        except Exception:
            # Hypercorn lets one connection's unexpected error end the server. It must not end inference too.
            log.exception("The admin listener failed, and is starting again.")
        finally:
            for duplicate in (*config.sockets.secure_sockets, *config.sockets.insecure_sockets):
                duplicate.close()
        await trio.sleep(1)
