"""The ledger, for a process that reads it whether or not a gateway is running."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from llmflow.config.settings import Settings
from llmflow.errors import OperatorError
from llmflow.ledger.ledger import Ledger
from llmflow.ledger.spool import Spool
from llmflow.store.database import Database
from llmflow.store.opening import open_store


def open_existing_store(settings: Settings) -> AbstractAsyncContextManager[Database]:
    dsn = settings.store.dsn_file
    if not dsn and not settings.state_dir.exists():
        raise OperatorError(f"No gateway has run on {settings.state_dir}. Name its configuration with -c.")
    return open_store(dsn.value if dsn else None, settings.state_dir)


@asynccontextmanager
async def open_ledger(settings: Settings) -> AsyncIterator[Database]:
    """The store, once it has all that was waiting in the spool."""
    async with open_existing_store(settings) as database:
        if settings.spool_dir.exists():
            await Ledger(Spool(settings.spool_dir), database, settings.store.spool_max_bytes).catch_up()
        yield database
