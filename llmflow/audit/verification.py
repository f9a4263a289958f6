"""Recomputes the chain, and holds it against the checkpoints and the anchors.

It reads one batch at a time, each in a transaction of its own, so memory does not grow with the entries and
a gateway can serve meanwhile. After a fault it carries on from the stored hash, to show where each one is.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from llmflow.audit import chain, checkpoints
from llmflow.audit.chain import ORIGIN, Link
from llmflow.audit.checkpoints import Checkpoint
from llmflow.store.database import Connection, Database

TIMEOUT = 60
MAX_PROBLEMS = 20


class Verdict(msgspec.Struct):
    ok: bool = True
    first: int | None = None
    last: int | None = None
    entries: int = 0
    checkpoints: int = 0
    signed: int = 0  # the last entry that a trusted checkpoint covers
    unsigned: int = 0  # how many follow it
    anchored: bool = False
    anchor_seq: int | None = None
    problems: list[str] = []

    def report(self, problem: str) -> None:
        self.ok = False
        if len(self.problems) <= MAX_PROBLEMS:
            self.problems.append(problem if len(self.problems) < MAX_PROBLEMS else "There are more problems.")


async def verify(database: Database, trusted: Collection[str], anchors: Sequence[Link] = ()) -> Verdict:
    """Take `anchors` before the call, so that none is newer than the entries that it will see."""
    while True:
        walk = await database.run(lambda connection: _Walk(_extent(connection), trusted, anchors), TIMEOUT)
        while await database.run(walk.step, TIMEOUT):
            pass
        verdict = walk.finish()
        if verdict.ok or await database.run(checkpoints.start, TIMEOUT) == walk.extent.start:
            return verdict
        # Retention deleted entries from under the walk.


class _Extent(NamedTuple):
    start: Checkpoint | None
    first: int | None
    last: int | None
    last_checkpoint: int | None


_EXTENT = """
SELECT min(seq) AS first, max(seq) AS last, (SELECT max(seq) FROM audit_checkpoints) AS last_checkpoint
FROM audit_entries
"""


def _extent(connection: Connection) -> _Extent:
    start = checkpoints.start(connection)
    [row] = connection.execute(_EXTENT)
    return _Extent(start, **row)


class _Walk:
    def __init__(self, extent: _Extent, trusted: Collection[str], anchors: Sequence[Link]) -> None:
        self.extent = extent
        self._trusted = trusted
        self._strangers: set[str] = set()
        self._verdict = Verdict(first=extent.first, last=extent.last, anchored=bool(anchors))
        self._verdict.anchor_seq = max(anchors).seq if anchors else None
        self._at = ORIGIN
        if (start := extent.start) and self._is_sound(start):
            self._at = Link(start.seq, bytes.fromhex(start.hash))
            self._verdict.signed = start.seq
        if extent.first is not None and extent.first <= self._at.seq:
            self._verdict.report(f"Entry {extent.first} was inserted before the start of the log.")
        self._anchors = deque(sorted(one for one in anchors if one.seq >= self._at.seq))
        # Retention cuts only at an anchor. Otherwise a stolen key could put all anchors out of reach.
        if len(self._anchors) < len(anchors) and not (self._anchors and self._anchors[0].seq == self._at.seq):
            self._verdict.report(f"The log was pruned through entry {self._at.seq}, where there is no anchor.")
        self._check_anchors({self._at.seq: self._at.hash})

    def step(self, connection: Connection) -> bool:
        after, previous = self._at
        if not (rows := chain.read_batch(after, self.extent.last or 0, connection)):
            return False
        expected = after + 1
        for seq, entry, digest in rows:
            if seq != expected:
                self._verdict.report(_missing(expected, seq - 1))
            elif not entry.startswith(chain.opening(seq)):
                self._verdict.report(f"Entry {seq} was moved: it does not carry that number.")
            elif chain.link_hash(previous, entry) != digest:
                self._verdict.report(f"Entry {seq} was changed, or does not follow the entry before it.")
            expected, previous = seq + 1, digest
        self._at = Link(expected - 1, previous)
        self._verdict.entries += len(rows)
        hashes = {seq: digest for seq, _, digest in rows}
        for checkpoint in checkpoints.read(after, self._at.seq, chain.BATCH_ENTRIES, connection):
            self._check(checkpoint, hashes)
        self._check_anchors(hashes)
        self._verdict.unsigned += sum(seq > self._verdict.signed for seq in hashes)
        return True

    def finish(self) -> Verdict:
        verdict, end = self._verdict, self._at.seq
        if (self.extent.last_checkpoint or 0) > end:
            verdict.report(f"The log ends at entry {end}, but has a checkpoint at {self.extent.last_checkpoint}.")
        if self.extent.start and not verdict.entries:
            verdict.report("Every entry is missing, though retention always leaves its own.")
        if self._anchors:
            verdict.report(
                f"The log ends at entry {end}, but entry {self._anchors[-1].seq} was anchored. "
                "Its tail was cut, or an older backup was restored."
            )
        return verdict

    def _check(self, checkpoint: Checkpoint, hashes: dict[int, bytes]) -> None:
        if checkpoint == self.extent.start or not self._is_sound(checkpoint):
            return
        if checkpoint.hash == hashes.get(checkpoint.seq, b"").hex():
            self._verdict.signed, self._verdict.unsigned = checkpoint.seq, 0
        else:
            self._verdict.report(f"The log up to entry {checkpoint.seq} is not what was signed at {checkpoint.time}.")

    def _is_sound(self, checkpoint: Checkpoint) -> bool:
        self._verdict.checkpoints += 1
        if not checkpoint.is_signed:
            self._verdict.report(f"The checkpoint at entry {checkpoint.seq} has a false signature.")
            return False
        if checkpoint.key not in self._trusted and checkpoint.key not in self._strangers:
            if len(self._strangers) < MAX_PROBLEMS:
                self._strangers.add(checkpoint.key)
            self._verdict.report(
                f"The checkpoint at entry {checkpoint.seq} is the first by an unknown key, "
                f"{bytes.fromhex(checkpoint.key).hex()}. If that key was yours, list it in trusted_keys."
            )
        return checkpoint.key in self._trusted

    def _check_anchors(self, hashes: dict[int, bytes]) -> None:
        while self._anchors and self._anchors[0].seq <= self._at.seq:
            seq, digest = self._anchors.popleft()
            if hashes.get(seq) != digest:
                self._verdict.report(
                    f"The log up to entry {seq} is not what was anchored. It was rewritten, or a backup was restored."
                )


def _missing(first: int, last: int) -> str:
    return f"Entry {first} is missing." if first == last else f"Entries {first} to {last} are missing."
