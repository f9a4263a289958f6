"""Signed statements that the chain had a certain hash at a certain entry."""

from datetime import UTC, datetime

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from llmflow.audit import chain
from llmflow.audit.chain import Link
from llmflow.audit.keys import public_key
from llmflow.store.database import Connection


class Checkpoint(msgspec.Struct, frozen=True):
    seq: int
    hash: str
    time: str
    pruned: bool  # it is signed too, so that only the key's holder can move the start of the log
    key: str
    signature: str = ""

    @property
    def message(self) -> bytes:
        purpose = "pruned" if self.pruned else "checkpoint"
        return f"llmflow-audit-{purpose}/v1\n{self.seq}\n{self.hash}\n{self.time}\n".encode()

    @property
    def is_signed(self) -> bool:
        """By its own `key`. Whether to trust that one is another question."""
        try:
            signer = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key))
            signer.verify(bytes.fromhex(self.signature), self.message)
        except (InvalidSignature, ValueError):
            return False
        return True


def sign(link: Link, key: Ed25519PrivateKey, pruned: bool = False) -> Checkpoint:
    time = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    draft = Checkpoint(link.seq, link.hash.hex(), time, pruned, public_key(key))
    return msgspec.structs.replace(draft, signature=key.sign(draft.message).hex())


def store(checkpoint: Checkpoint, connection: Connection) -> None:
    connection.execute(
        "INSERT INTO audit_checkpoints (seq, hash, time, pruned, key, signature) VALUES (%s, %s, %s, %s, %s, %s)",
        msgspec.structs.astuple(checkpoint),
    )


def sign_newest(key: Ed25519PrivateKey, connection: Connection) -> None:
    chain.take_turn(connection)  # so that checkpoints appear in order, and anchoring skips none
    newest = chain.newest(connection)
    if newest.seq and not read(newest.seq - 1, newest.seq, 1, connection):
        store(sign(newest, key), connection)


def read(after: int, through: int, limit: int, connection: Connection) -> list[Checkpoint]:
    query = "SELECT * FROM audit_checkpoints WHERE seq > %s AND seq <= %s ORDER BY seq LIMIT %s"
    return [Checkpoint(**row) for row in connection.execute(query, [after, through, limit])]


def following(seq: int, connection: Connection) -> Checkpoint | None:
    return next(iter(read(seq, chain.LAST_POSSIBLE, 1, connection)), None)


def start(connection: Connection) -> Checkpoint | None:
    """What the log follows on from, if retention has deleted its beginning."""
    first = following(0, connection)
    return first if first and first.pruned else None
