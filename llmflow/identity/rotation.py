"""Gives keys new secrets on their schedules, and writes each into Vault for its client to read.

The new secret works before Vault has it, and the old one's grace starts only once Vault has. So whichever step
fails, the client's secret works, and the key is still due at the next check.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import trio

from llmflow.audit.chain import append
from llmflow.audit.events import Event
from llmflow.config.settings import Settings
from llmflow.config.vault import Vault, VaultError, parse_reference
from llmflow.fairshare.accounts import Account, AccountTree
from llmflow.identity import keys
from llmflow.identity.keyring import Keyring
from llmflow.store.database import Connection, Database, StoreUnavailable

log = logging.getLogger(__name__)

TIMEOUT = 30


def vault_folder(settings: Settings, account: Account | None) -> str | None:
    if settings.vault and settings.key_rotation and account and account.team:
        return f"{settings.key_rotation.vault_prefix}/{account.team}"
    return None


class Rotation:
    def __init__(
        self, database: Database, keyring: Keyring, present: Callable[[], tuple[Settings, AccountTree]]
    ) -> None:
        self._database = database
        self._keyring = keyring
        self._present = present

    async def run(self) -> None:
        while True:
            settings, _ = self._present()
            if settings.key_rotation:
                with suppress(StoreUnavailable):
                    await self.rotate_due_keys()
            await trio.sleep(settings.key_rotation.check_interval if settings.key_rotation else 60)

    async def rotate_due_keys(self) -> None:
        for key in await self._database.run(keys.find_keys_due_for_rotation, TIMEOUT):
            try:
                await self._rotate(key)
            except VaultError as error:
                log.error("The key %s is not rotated, and keeps its secret. %s", key.id, error)
                failure = Event("system", "key.rotation_failed", target=key.id, after={"error": str(error)})
                await self._database.run(partial(append, [failure]), TIMEOUT)

    async def _rotate(self, key: keys.Key) -> None:
        (settings, accounts), target = self._present(), parse_reference(key.rotate_target or "")
        folder = vault_folder(settings, accounts.resolve(key.account))
        if not (folder and settings.vault and target.is_under(folder)):
            raise VaultError(f"{target} is no longer below its team's vault_prefix. Schedule it again.")
        secret, interrupted = keys.new_secret(), key.previous_digest and not key.previous_expires_at
        in_vault = key.previous_digest
        if interrupted:  # Vault has one of the two secrets, and that one must stay
            with suppress(VaultError):
                in_vault = keys.digest((await trio.to_thread.run_sync(Vault(settings.vault).read, target)).encode())
        kept = key.previous_digest if interrupted and in_vault != key.digest else key.digest
        staged = {"digest": keys.digest(secret.encode()), "previous_digest": kept, "previous_expires_at": None}
        if await self._change(key.id, key.digest, staged):
            await trio.to_thread.run_sync(Vault(settings.vault).write_field, target, secret)
            now = datetime.now(UTC)
            done = {"rotated_at": now, "previous_expires_at": now + timedelta(seconds=key.rotate_grace or 0)}
            event = Event("system", "key.rotated", target=key.id, after={"target": str(target), **done})
            await self._change(key.id, keys.digest(secret.encode()), done, event)

    async def _change(self, key_id: str, expected: bytes, values: dict[str, Any], *events: Event) -> bool:
        """Unless the key has had another secret since, or was revoked."""

        def change(connection: Connection) -> bool:
            query = "SELECT FROM api_keys WHERE id = %s AND digest = %s AND revoked_at IS NULL FOR UPDATE"
            if unchanged := bool(connection.execute(query, [key_id, expected]).rowcount):
                keys.update_key(key_id, values, connection)
                append(events, connection)
            return unchanged

        with self._keyring.changing(key_id):
            return await self._database.run(change, TIMEOUT)
