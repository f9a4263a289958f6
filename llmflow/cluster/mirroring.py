"""Keeps the account tree in step with Slurm's. The last good copy is stored, so a start needs no Slurm."""

import logging
import time
from functools import partial
from typing import NamedTuple

import msgspec
import trio

from llmflow.audit.chain import append
from llmflow.audit.events import Event
from llmflow.cluster.accounts import Difference, build_mirror, difference
from llmflow.cluster.reading import Reader, source_of
from llmflow.cluster.sources.source import Source
from llmflow.config.mirror import Mirror
from llmflow.config.sharing import account_tree
from llmflow.errors import OperatorError
from llmflow.gateway.core import Gateway
from llmflow.gateway.site import Site
from llmflow.identity.account_rules import forget_accounts
from llmflow.store.database import Connection

log = logging.getLogger(__name__)

STORE_TIMEOUT = 30
LOGGED_CHANGES = 20
CHANGES_IN_AN_ENTRY = 200


class Sync(NamedTuple):
    changes: list[str]
    stopped: str  # why it is not applied without being forced


def read_stored_mirror(connection: Connection) -> bytes | None:
    row = connection.execute("SELECT tree::text FROM slurm_mirror").fetchone()
    return row["tree"].encode() if row else None


def _store_mirror(encoded: bytes, changes: list[str], gone: list[str], connection: Connection) -> None:
    forget_accounts(gone, connection)
    connection.execute(
        "INSERT INTO slurm_mirror (tree) VALUES (%s)"
        " ON CONFLICT (only_row) DO UPDATE SET tree = excluded.tree, changed_at = now()",
        [encoded.decode()],
    )
    batches = (changes[start : start + CHANGES_IN_AN_ENTRY] for start in range(0, len(changes), CHANGES_IN_AN_ENTRY))
    append([Event("system", "slurm.accounts_synced", after=batch) for batch in batches], connection)


def _references_of_the_deleted(site: Site, mirror: Mirror) -> list[str]:
    """Their keys, roles and rules must not pass to whoever is given the name next."""
    deleted = [account for name, account in site.accounts.mirrored.items() if name not in mirror.accounts]
    configured = account_tree(site.settings).by_id if deleted else {}
    below = {one for account in deleted for one in account.walk() if not one.mirrored and account.id not in configured}
    return [reference for one in (*deleted, *below) for reference in one.references if reference not in configured]


def decode_mirror(encoded: bytes | None) -> Mirror:
    return msgspec.json.decode(encoded, type=Mirror) if encoded else Mirror()


def _compare(source: Source, cluster: str | None, current: bytes | None) -> tuple[bytes, Difference]:
    """All the work on a large tree stays in the child, and crosses as bytes."""
    mirror = build_mirror(source.associations(), cluster, source.coordinators())
    return msgspec.json.encode(mirror), difference(decode_mirror(current), mirror)


class Mirroring:
    def __init__(self, gateway: Gateway, reader: Reader) -> None:
        self.synced_at = 0.0  # seconds since 1970
        self.trouble = ""
        self._gateway = gateway
        self._reader = reader
        self._current: bytes | None = None
        self._turn = trio.Lock()

    async def load(self) -> None:
        self._current = await self._gateway.database.run(read_stored_mirror, STORE_TIMEOUT)
        if self._current:
            self._gateway.follow(decode_mirror(self._current))

    async def sync(self, dry_run: bool = False, force: bool = False) -> Sync:
        """Raises `OperatorError`, and then nothing has changed."""
        cluster = self._gateway.site.settings.slurm
        assert cluster
        assert cluster.mirror
        async with self._turn:
            encoded, found = await self._reader.call(_compare, source_of(cluster), cluster.cluster, self._current)
            if found.is_too_large(cluster.mirror.max_removed) and not force:
                return Sync(
                    found.lines,
                    f"It would take away {found.removed} of {found.before} accounts and memberships. Look at "
                    "`llmflow slurm sync --dry-run`, and if that is right, run `llmflow slurm sync --force`.",
                )
            if not dry_run:
                if found.lines:
                    await self._apply(encoded, found.lines)
                self.synced_at, self.trouble = time.time(), ""
            return Sync(found.lines, "")

    async def _apply(self, encoded: bytes, changes: list[str]) -> None:
        gateway, mirror = self._gateway, decode_mirror(encoded)
        gone = _references_of_the_deleted(gateway.site, mirror)
        async with gateway.changing:
            with gateway.keyring.changing(accounts=gone):
                await gateway.database.run(partial(_store_mirror, encoded, changes, gone), STORE_TIMEOUT)
        self._current = encoded
        gateway.follow(mirror)
        if gone:
            gateway.doubt_directory()
        more = f"\n... and {len(changes) - LOGGED_CHANGES} more" * (len(changes) > LOGGED_CHANGES)
        log.info("Slurm's accounts have changed:\n%s%s", "\n".join(changes[:LOGGED_CHANGES]), more)

    async def keep_syncing(self, interval: float) -> None:
        while True:
            try:
                trouble = (await self.sync()).stopped
            except OperatorError as error:
                trouble = str(error)
            if trouble and trouble != self.trouble:
                log.error("The sync with Slurm's accounts has stopped, and the tree stays as it is. %s", trouble)
            self.trouble = trouble
            await trio.sleep(interval)
