"""API keys in the store. A secret is 256 random bits, so its plain SHA-256 is all that needs keeping."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import datetime

from llmflow.config.settings import RequestClass
from llmflow.store.database import Connection

PREFIX = "llmf-"


@dataclass(frozen=True, eq=False)
class Key:
    id: str
    digest: bytes
    account: str
    person: str | None
    name: str
    request_class: RequestClass
    created_at: datetime
    revoked_at: datetime | None
    job_id: int | None = None  # of the Slurm job that it ends with
    job_ends_at: datetime | None = None


_COLUMNS = "id, digest, account, person, name, class AS request_class, created_at, revoked_at, job_id, job_ends_at"


def bearer_token(authorization: bytes) -> bytes:
    scheme, _, token = authorization.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def member(person: str | None, key_id: str) -> str:
    """Who competes for slots: the person, whichever key they use, or else the key itself."""
    return person or f"key:{key_id}"


def create_key(
    connection: Connection,
    *,
    account: str,
    person: str | None,
    name: str,
    request_class: RequestClass,
    job_id: int | None = None,
    job_ends_at: datetime | None = None,
) -> tuple[Key, str]:
    """The key, and its secret, which cannot be had again."""
    secret = PREFIX + secrets.token_urlsafe(32)
    [row] = connection.execute(
        f"INSERT INTO api_keys (id, digest, account, person, name, class, job_id, job_ends_at)"
        f" VALUES (%s, %s, %s, %s, %s, %s, %s, %s) RETURNING {_COLUMNS}",
        [
            f"k{secrets.token_hex(8)}",
            digest(secret.encode()),
            account,
            person,
            name,
            request_class,
            job_id,
            job_ends_at,
        ],
    )
    return Key(**row), secret


def find_valid_keys(digests: list[bytes], connection: Connection) -> list[Key]:
    query = f"SELECT {_COLUMNS} FROM api_keys WHERE digest = ANY(%s) AND revoked_at IS NULL"
    return [Key(**row) for row in connection.execute(query, [digests])]


def find_job_keys(connection: Connection) -> list[Key]:
    query = f"SELECT {_COLUMNS} FROM api_keys WHERE job_id IS NOT NULL AND revoked_at IS NULL"
    return [Key(**row) for row in connection.execute(query)]


def find_key(key_id: str, connection: Connection) -> Key | None:
    row = connection.execute(f"SELECT {_COLUMNS} FROM api_keys WHERE id = %s", [key_id]).fetchone()
    return Key(**row) if row else None


def count_live_keys(person: str, job_id: int | None, connection: Connection) -> int:
    """A person's for one job, or for none."""
    query = "SELECT count(*) FROM api_keys WHERE person = %s AND job_id IS NOT DISTINCT FROM %s AND revoked_at IS NULL"
    [row] = connection.execute(query, [person, job_id])
    return int(row["count"])


def find_revoked_digests(digests: list[bytes], connection: Connection) -> list[bytes]:
    query = """
        SELECT wanted FROM unnest(%s::bytea[]) AS wanted
        WHERE NOT EXISTS (SELECT FROM api_keys WHERE digest = wanted AND revoked_at IS NULL)
    """
    return [row["wanted"] for row in connection.execute(query, [digests])]


def list_keys(
    connection: Connection, *, accounts: list[str] | None, person: str | None, live: bool, after: str, limit: int
) -> list[Key]:
    query = f"""
        SELECT {_COLUMNS} FROM api_keys
        WHERE id > %(after)s
          AND (%(accounts)s::text[] IS NULL OR account = ANY(%(accounts)s))
          AND (%(person)s::text IS NULL OR person = %(person)s)
          AND (NOT %(live)s OR revoked_at IS NULL)
        ORDER BY id LIMIT %(limit)s
    """
    rows = connection.execute(
        query, {"accounts": accounts, "person": person, "live": live, "after": after, "limit": limit}
    )
    return [Key(**row) for row in rows]


def revoke_key(key_id: str, connection: Connection) -> Key | None:
    query = f"UPDATE api_keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = %s RETURNING {_COLUMNS}"
    row = connection.execute(query, [key_id]).fetchone()
    return Key(**row) if row else None
