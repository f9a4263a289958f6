"""The sockets that the gateway serves on: its own, or those that systemd holds for it.

A socket that systemd holds stays bound while the gateway restarts, so nobody else can take its port, and clients wait.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from llmflow.config.settings import Settings
from llmflow.config.values import Address
from llmflow.errors import OperatorError
from llmflow.wire.server import open_listener

_FIRST_PASSED = 3  # sd_listen_fds(3)


class Listeners(NamedTuple):
    clients: list[socket.socket]  # the first is `listen`
    admin: socket.socket


@contextmanager
def open_listeners(settings: Settings) -> Iterator[Listeners]:
    with ExitStack() as stack:
        passed = {_place(one): stack.enter_context(one) for one in _passed_by_systemd()}

        def listen(name: str, where: Address | Path) -> socket.socket:
            try:
                held = passed.pop(where if isinstance(where, Path) else where.port, None)
                return held or stack.enter_context(_bind(where))
            except OSError as error:
                cause = (error.strerror or str(error)).partition(" (while")[0]
                raise OperatorError(f"Cannot listen on {where}: {cause}. Free it, or change {name}.") from None

        clients = [listen("listen", settings.listen)]
        if settings.listen_socket:
            clients.append(listen("listen_socket", settings.listen_socket))
        admin = listen("admin_listen", settings.admin_listen)
        if passed:
            places = ", ".join(map(str, passed))
            raise OperatorError(f"systemd holds {places}, which the configuration does not name. Make the two agree.")
        yield Listeners(clients, admin)


def _passed_by_systemd() -> list[socket.socket]:
    count = int(os.environ.pop("LISTEN_FDS", 0)) if os.environ.get("LISTEN_PID") == str(os.getpid()) else 0
    passed = [socket.socket(fileno=number) for number in range(_FIRST_PASSED, _FIRST_PASSED + count)]
    for one in passed:
        one.set_inheritable(False)
    return passed


def _place(listener: socket.socket) -> Path | int:
    name = listener.getsockname()
    return Path(name) if listener.family == socket.AF_UNIX else int(name[1])


def _bind(where: Address | Path) -> socket.socket:
    if isinstance(where, Address):
        return open_listener(*where)
    if where.is_socket():
        where.unlink()
    listener = socket.create_server(str(where), family=socket.AF_UNIX, backlog=4096)
    where.chmod(0o666)
    return listener
