"""The keys that have been seen, so that only a key's first request needs the store.

Valid keys and misses are cached apart, so wrong keys cannot push out right ones. First look-ups are made in
batches, which caps the queries however many keys are tried. So nobody is ever refused a look-up, and a
valid key works even from a network that is being turned away for its failures.
"""

import logging
from collections import OrderedDict
from functools import partial

import trio

from llmflow.identity.keys import Key, find_revoked_digests, find_valid_keys, revoke_key
from llmflow.store.database import Database, StoreUnavailable

log = logging.getLogger(__name__)

MAX_VALID = 100_000
MAX_MISSES = 10_000
TIMEOUT = 4.0
PAUSE_BETWEEN_LOOK_UPS = 0.02
RECHECK_BATCH = 2000


class _LookUp:
    def __init__(self) -> None:
        self.digests: set[bytes] = set()
        self.wanted = trio.Event()
        self.done = trio.Event()
        self.found: dict[bytes, Key] | None = None  # None when the store failed


class Keyring:
    def __init__(self, database: Database, recheck_interval: float) -> None:
        self.valid: OrderedDict[bytes, Key] = OrderedDict()
        self.recheck_interval = recheck_interval
        self._database = database
        self._misses: OrderedDict[bytes, float] = OrderedDict()  # until when
        self._next = _LookUp()
        self._revocations = 0

    async def look_up(self, digest: bytes) -> Key | None:
        """Raises `StoreUnavailable` rather than guess."""
        if key := self.valid.get(digest):
            return key
        if self._misses.get(digest, -1e300) > trio.current_time():
            return None
        look_up = self._next
        look_up.digests.add(digest)
        look_up.wanted.set()
        with trio.move_on_after(TIMEOUT):
            await look_up.done.wait()
        if look_up.found is None:
            raise StoreUnavailable("a key could not be looked up")
        return look_up.found.get(digest)

    def remember(self, key: Key) -> None:
        self.valid[key.digest] = key
        if len(self.valid) > MAX_VALID:
            self.valid.popitem(last=False)

    async def revoke(self, key_id: str) -> Key | None:
        key = None
        try:
            key = await self._database.run(partial(revoke_key, key_id), TIMEOUT)
            return key
        finally:  # a call that failed may still have committed
            self._revocations += 1
            for revoked in [key] if key else [other for other in self.valid.values() if other.id == key_id]:
                self.valid.pop(revoked.digest, None)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_rechecking)
            while True:
                await self._next.wanted.wait()
                look_up, self._next = self._next, _LookUp()
                try:
                    look_up.found = await self._find(look_up.digests)
                except StoreUnavailable as error:
                    log.debug("%s", error)
                look_up.done.set()
                await trio.sleep(PAUSE_BETWEEN_LOOK_UPS)

    async def _find(self, digests: set[bytes]) -> dict[bytes, Key]:
        revocations = None
        while revocations != self._revocations:  # an answer from before a revocation is out of date
            revocations = self._revocations
            keys = await self._database.run(partial(find_valid_keys, list(digests)), TIMEOUT)
        found = {key.digest: key for key in keys}
        for key in keys:
            self.remember(key)
        for digest in digests - found.keys():
            self._misses[digest] = trio.current_time() + self.recheck_interval
            if len(self._misses) > MAX_MISSES:
                self._misses.popitem(last=False)
        return found

    async def _keep_rechecking(self) -> None:
        """Finds the keys that were revoked elsewhere. While the store is away, known keys keep working."""
        while True:
            await trio.sleep(self.recheck_interval)
            digests = list(self.valid)
            try:
                for start in range(0, len(digests), RECHECK_BATCH):
                    batch = digests[start : start + RECHECK_BATCH]
                    for digest in await self._database.run(partial(find_revoked_digests, batch), TIMEOUT):
                        self.valid.pop(digest, None)
            except StoreUnavailable as error:
                log.debug("%s", error)
