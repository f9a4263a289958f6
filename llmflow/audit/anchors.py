"""Copies of the checkpoints, and of the entries that they cover, in an export.

An anchor's key spells out its entry's number and hash. One listing therefore checks them all, and a log
that went back in time and grew again cannot hide the anchors of its past behind newer ones.
The database is the queue: what an export lacks is read from there, one batch at a time.
"""

import gzip
import logging
import re
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from llmflow.audit import chain, checkpoints
from llmflow.audit.chain import ORIGIN, Link
from llmflow.audit.checkpoints import Checkpoint
from llmflow.config.auditing import Export
from llmflow.errors import OperatorError
from llmflow.exports.exports import AlreadyExported, Exports
from llmflow.store.database import Connection, Database

log = logging.getLogger(__name__)

TIMEOUT = 30
_FOLDER = "audit/checkpoints/"
_KEY = re.compile(_FOLDER + r"([0-9]{12,18})-([0-9a-f]{64})\.json")


async def list_anchors(exports: Exports, name: str) -> list[Link]:
    """Oldest first."""

    def parse(keys: list[str]) -> list[Link]:
        return sorted(Link(int(found[1]), bytes.fromhex(found[2])) for found in map(_KEY.fullmatch, keys) if found)

    return await trio.to_thread.run_sync(parse, await exports.keys(name, _FOLDER))


def read_kept_anchor(path: Path) -> Link:
    """A checkpoint that someone copied from an export."""
    try:
        kept = msgspec.json.decode(path.read_bytes(), type=Checkpoint)
        if kept.is_signed:
            return Link(kept.seq, bytes.fromhex(kept.hash))
    except OSError as error:
        raise OperatorError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        pass
    raise OperatorError(f"{path} is not a signed checkpoint. Take a file from {_FOLDER} in the export.")


class Anchoring:
    """Keeps one export up with the database. Replicas may do so together, since they write the same objects."""

    def __init__(self, database: Database, exports: Exports, name: str, export: Export) -> None:
        self.place = name, export
        self.newest: Checkpoint | None = None  # the export has this one, and all before it
        self.behind_since: float | None = None
        self.diverged = False
        self._database = database
        self._exports = exports
        self._name = name
        self._located = False

    async def catch_up(self) -> None:
        try:
            if not (self._located and await self._database.run(self._still_there, TIMEOUT)):
                await self._locate()
            while following := await self._following():
                if not following.pruned:
                    await self._export_entries(following)
                    await self._export_checkpoint(following)
                self.newest = following
        except Exception:
            if self.behind_since is None:
                self.behind_since = trio.current_time()
            raise
        self.behind_since = None

    @property
    def _reached(self) -> int:
        return self.newest.seq if self.newest else 0

    async def _following(self) -> Checkpoint | None:
        return await self._database.run(partial(checkpoints.following, self._reached), TIMEOUT)

    def _still_there(self, connection: Connection) -> bool:
        return self.newest is None or checkpoints.following(self.newest.seq - 1, connection) == self.newest

    async def _locate(self) -> None:
        """Find the newest anchor that the database agrees with."""
        anchors = await list_anchors(self._exports, self._name)
        self.newest, self._located = None, False
        passed_over: Link = ORIGIN
        while anchors and not self.newest:
            some, anchors = anchors[-chain.BATCH_ENTRIES :], anchors[: -chain.BATCH_ENTRIES]
            self.newest = await self._database.run(partial(_newest_of, some), TIMEOUT)
            passed_over = max([passed_over, *(one for one in some if one.seq > self._reached)])
        self._located = True
        if passed_over.seq:
            self.diverged = True
            log.error(
                'The export "%s" has a checkpoint at entry %d that the audit log lacks. '
                "Was a backup restored? Run: llmflow audit verify",
                self._name,
                passed_over.seq,
            )

    async def _export_checkpoint(self, checkpoint: Checkpoint) -> None:
        key = f"{_FOLDER}{checkpoint.seq:012}-{checkpoint.hash}.json"
        with suppress(AlreadyExported):  # the same entry and hash, signed at another time
            await self._exports.put(self._name, key, msgspec.json.encode(checkpoint) + b"\n")

    async def _export_entries(self, checkpoint: Checkpoint) -> None:
        after = self._reached
        while packed := await self._database.run(partial(_pack, after, checkpoint.seq), TIMEOUT):
            after, key, data = packed
            try:
                await self._exports.put(self._name, key, data)
            except AlreadyExported:  # another build of zlib packs the same lines differently
                there = await self._exports.get(self._name, key)
                if not await trio.to_thread.run_sync(_same_lines, there or b"", data):
                    raise


def _newest_of(anchors: list[Link], connection: Connection) -> Checkpoint | None:
    row = connection.execute(
        "SELECT * FROM audit_checkpoints JOIN unnest(%s::bigint[], %s::text[]) AS anchors (seq, hash)"
        " USING (seq, hash) ORDER BY seq DESC LIMIT 1",
        [[one.seq for one in anchors], [one.hash.hex() for one in anchors]],
    ).fetchone()
    return Checkpoint(**row) if row else None


def _pack(after: int, through: int, connection: Connection) -> tuple[int, str, bytes] | None:
    """The last entry of the next batch, and that batch's key and contents."""
    if not (rows := chain.read_batch(after, through, connection)):
        return None
    (first, _, _), (last, _, last_hash) = rows[0], rows[-1]
    lines = b"".join(b'{"hash":"%s","entry":%s}\n' % (digest.hex().encode(), entry) for _, entry, digest in rows)
    return last, f"audit/entries/{first:012}-{last:012}-{last_hash.hex()[:16]}.jsonl.gz", gzip.compress(lines, mtime=0)


def _same_lines(theirs: bytes, ours: bytes) -> bool:
    lines = gzip.decompress(ours)
    try:
        return zlib.decompressobj(wbits=31).decompress(theirs, len(lines) + 1) == lines
    except zlib.error:
        return False
