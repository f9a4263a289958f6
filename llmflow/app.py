"""Builds a running gateway from its settings. Several can live in one process."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from llmflow import state
from llmflow.admin.api import create_admin_apps
from llmflow.admin.services import Services
from llmflow.admin.serving import open_local_socket, serve_admin
from llmflow.audit.events import Event
from llmflow.config.credentials import server_context
from llmflow.config.settings import Settings
from llmflow.config.values import Address
from llmflow.gateway.core import Gateway
from llmflow.listeners import Listeners, open_listeners
from llmflow.store.database import StoreUnavailable
from llmflow.store.opening import open_store
from llmflow.wire.calls import ServerOptions
from llmflow.wire.server import Server

log = logging.getLogger(__name__)

LAST_WORDS = 1.0  # for clients to be told that their requests were ended
LAST_FLUSH = 3.0
_FIXED_AT_START = ("listen", "listen_socket", "admin_listen", "state_dir", "store")


class App:
    def __init__(self, gateway: Gateway, listeners: Listeners) -> None:
        settings = gateway.site.settings
        self.gateway = gateway
        self.services = Services(gateway)
        self.slurm = self.services.slurm
        self.tls = server_context(settings.tls) if settings.tls else None
        self.url, self.admin_url = (
            f"{'https' if self.tls else 'http'}://{Address(*one.getsockname()[:2])}"
            for one in (listeners.clients[0], listeners.admin)
        )
        self.server = Server(gateway.client_app.handle, gateway.watch, self._server_options(settings))
        self._listeners = listeners
        self._serving = trio.CancelScope()
        self._served = trio.Event()

    def reload(self, settings: Settings) -> None:
        """No request is dropped. What only a restart can change stays as it was."""
        current = self.gateway.site.settings
        fixed = [*_FIXED_AT_START, *(["tls"] if bool(settings.tls) != bool(self.tls) else [])]
        if changed := [name for name in fixed if getattr(settings, name) != getattr(current, name)]:
            log.warning("A change to %s takes a restart, and is not applied.", " and ".join(changed))
        settings = settings.model_copy(update={name: getattr(current, name) for name in fixed})
        self.gateway.reconfigure(settings)
        self.slurm.reconfigure()
        self.gateway.audit.note(Event("system", "config.reloaded"))
        if self.tls and settings.tls:
            self.tls.load_cert_chain(settings.tls.cert_file, settings.tls.key_file, password="")
        self.server.configure(self._server_options(settings))

    async def serve_clients(self) -> None:
        with self._serving:
            await self.server.serve(*self._listeners.clients)
        self._served.set()

    async def drain(self, timeout: float) -> None:
        """Take no new request, give the others `timeout` to finish, and store their records."""
        self.gateway.draining = True
        self.server.drain()
        with trio.move_on_after(timeout):
            await self._served.wait()
        self.gateway.turn_away()
        self._serving.deadline = min(self._serving.deadline, trio.current_time() + LAST_WORDS)
        await self._served.wait()
        try:
            with trio.fail_after(LAST_FLUSH):
                await self.gateway.ledger.flush()
                await self.gateway.history.flush()
                await self.services.metering.flush()
        except (StoreUnavailable, trio.TooSlowError):
            log.warning("Some usage stays in the spool. It will be stored at the next start.")
        with trio.move_on_after(LAST_FLUSH):
            await self.gateway.audit.flush()

    def _server_options(self, settings: Settings) -> ServerOptions:
        limits = settings.limits
        return ServerOptions(
            tls=self.tls,
            max_head_bytes=limits.max_header_bytes,
            head_timeout=limits.read_header_timeout,
            body_timeout=limits.read_timeout,
            idle_timeout=limits.idle_timeout,
            write_timeout=limits.write_timeout,
        )


@asynccontextmanager
async def open_app(settings: Settings) -> AsyncIterator[App]:
    """Leaving the block stops the gateway at once, unless it was drained before. Nothing goes unrecorded."""
    async with AsyncExitStack() as stack:
        stack.enter_context(state.claimed(settings.state_dir))
        listeners = stack.enter_context(open_listeners(settings))
        dsn = settings.store.dsn_file
        database = await stack.enter_async_context(open_store(dsn.value if dsn else None, settings.state_dir))
        app = App(Gateway(settings, database), listeners)
        await app.slurm.load()
        local_socket = stack.enter_context(open_local_socket(settings.state_dir))

        # Two nurseries, so that the requests end, and are recorded, before the ledger does.
        background = await stack.enter_async_context(trio.open_nursery())
        stack.callback(background.cancel_scope.cancel)
        await background.start(app.gateway.run)
        await background.start(app.slurm.run)
        background.start_soon(app.services.metering.run)
        background.start_soon(app.services.reports.run)
        admin_app, app.gateway.client_app.for_logins = create_admin_apps(app.gateway, app.services)
        background.start_soon(serve_admin, admin_app, listeners.admin, local_socket, app.tls)
        async with trio.open_nursery() as clients:
            clients.start_soon(app.serve_clients)
            yield app
            if not app.gateway.draining:
                await app.drain(0)
