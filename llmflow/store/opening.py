"""Opens the store that the settings name, embedded or outside, with its schema up to date."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import trio

from llmflow.errors import OperatorError
from llmflow.store.database import Database
from llmflow.store.embedded import EmbeddedServer
from llmflow.store.migrate import migrate

log = logging.getLogger(__name__)

MIGRATION_TIMEOUT = 600
CHECK_INTERVAL = 2


@asynccontextmanager
async def open_store(dsn: str | None, state_dir: Path) -> AsyncIterator[Database]:
    async with AsyncExitStack() as stack:
        database = Database(dsn or await stack.enter_async_context(_embedded(state_dir)))
        stack.callback(database.close)
        await database.run(migrate, MIGRATION_TIMEOUT)
        yield database


@asynccontextmanager
async def _embedded(state_dir: Path) -> AsyncIterator[str]:
    server = EmbeddedServer(state_dir)
    dsn = await trio.to_thread.run_sync(server.open)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_keep_running, server)
            yield dsn
            nursery.cancel_scope.cancel()
    finally:
        with trio.CancelScope(shield=True):
            try:
                await trio.to_thread.run_sync(server.close)
            except OperatorError as error:
                log.warning("%s", error)


async def _keep_running(server: EmbeddedServer) -> None:
    while True:
        await trio.sleep(CHECK_INTERVAL)
        if not server.has_process():
            log.warning("The embedded PostgreSQL has stopped. Starting it again.")
            try:
                await trio.to_thread.run_sync(server.revive)
            except OperatorError as error:
                log.error("%s", error)
