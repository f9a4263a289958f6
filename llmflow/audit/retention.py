"""Deletes the longest beginning of the log that ends at a checkpoint and is wholly past its retention."""

from collections.abc import Mapping
from datetime import datetime, timedelta

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from llmflow.audit import chain, checkpoints
from llmflow.audit.chain import Link
from llmflow.audit.checkpoints import Checkpoint
from llmflow.audit.events import Event
from llmflow.config.auditing import AuditKind
from llmflow.store.database import Connection

_CUT = """
SELECT * FROM audit_checkpoints
WHERE NOT pruned AND seq <= %(limit)s AND seq < coalesce(
    (SELECT seq FROM audit_entries
     WHERE ((entry ->> 'time')::timestamptz < (%(cutoffs)s::jsonb ->> (entry ->> 'kind'))::timestamptz) IS NOT TRUE
     ORDER BY seq LIMIT 1),
    (SELECT max(seq) + 1 FROM audit_entries))
ORDER BY seq DESC LIMIT 1
"""


def find_cut(
    retention: Mapping[AuditKind, float], now: datetime, limit: int, connection: Connection
) -> Checkpoint | None:
    cutoffs = {kind: now - timedelta(seconds=seconds) for kind, seconds in retention.items()}
    row = connection.execute(_CUT, {"limit": limit, "cutoffs": msgspec.json.encode(cutoffs).decode()}).fetchone()
    return Checkpoint(**row) if row else None


def cut(through: Checkpoint, key: Ed25519PrivateKey, connection: Connection) -> None:
    connection.execute("SET LOCAL llmflow.pruning = on")
    # Its row is the lock between replicas: the one that comes second finds it gone.
    if not connection.execute("DELETE FROM audit_checkpoints WHERE seq = %s AND NOT pruned", [through.seq]).rowcount:
        return
    connection.execute("DELETE FROM audit_checkpoints WHERE seq < %s", [through.seq])
    checkpoints.store(checkpoints.sign(Link(through.seq, bytes.fromhex(through.hash)), key, pruned=True), connection)
    # The newest entry goes last, since the next one is chained to it. The rest need not hold up writers.
    deleted = connection.execute("DELETE FROM audit_entries WHERE seq < %s", [through.seq]).rowcount + 1
    chain.append([Event("system", "audit.pruned", after={"through": through.seq, "entries": deleted})], connection)
    connection.execute("DELETE FROM audit_entries WHERE seq = %s", [through.seq])
    checkpoints.sign_newest(key, connection)
