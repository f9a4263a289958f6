"""The keys that have been seen, so that only a key's first request needs the store.

Valid keys and misses are cached apart, so wrong keys cannot push out right ones. First look-ups are made in
batches, which caps the queries however many keys are tried. So nobody is ever refused a look-up, and a
valid key works even from a network that is being turned away for its failures.
"""

import logging
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

import trio

from llmflow.identity.keys import Key, find_revoked_digests, find_valid_keys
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
        self._digests: dict[str, set[bytes]] = {}  # those in `valid`, by key
        self._changed: set[str] = set()  # ids, since the look-up under way began; "" for many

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
        self._digests.setdefault(key.id, set()).add(key.digest)
        if len(self.valid) > MAX_VALID:
            self._forget(next(iter(self.valid)))

    def _forget(self, digest: bytes) -> None:
        if key := self.valid.pop(digest, None):
            self._digests[key.id].discard(digest)
            if not self._digests[key.id]:
                del self._digests[key.id]

    @contextmanager
    def changing(self, key_id: str = "", accounts: Collection[str] = ()) -> Iterator[None]:
        """Around a change to a key, or to those of some accounts. One that fails may still have committed."""
        try:
            yield
        finally:
            if key_id or accounts:
                self._changed.add(key_id)
            references = set(accounts)
            ids = {key.id for key in self.valid.values() if key.account in references} if references else {key_id}
            for changed in ids:
                for digest in self._digests.pop(changed, ()):
                    self.valid.pop(digest, None)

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
        keys: list[Key] | None = None
        while keys is None or not self._changed.isdisjoint({"", *(key.id for key in keys)}):
            self._changed.clear()  # an answer from before a change is out of date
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
                        self._forget(digest)
            except StoreUnavailable as error:
                log.debug("%s", error)
