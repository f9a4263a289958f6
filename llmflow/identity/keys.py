"""API keys in the store. A secret is 256 random bits, so its plain SHA-256 is all that needs keeping."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from psycopg import sql

from llmflow.config.settings import RequestClass
from llmflow.store.database import Connection

PREFIX = "llmf-"


class Key(msgspec.Struct, frozen=True, eq=False):
    """The columns of `api_keys`."""

    id: str
    digest: bytes
    account: str
    person: str | None
    name: str
    request_class: RequestClass
    created_at: datetime
    revoked_at: datetime | None = None
    job_id: int | None = None  # of the Slurm job that it ends with
    job_ends_at: datetime | None = None
    expires_at: datetime | None = None
    last_used_at: datetime | None = None
    models: list[str] = []
    tags: list[str] = []
    cidrs: list[str] = []
    front_end: bool = False
    needs_association: bool = False
    previous_digest: bytes | None = None
    previous_expires_at: datetime | None = None
    rotated_at: datetime | None = None
    rotate_every: float | None = None
    rotate_grace: float | None = None
    rotate_target: str | None = None

    def as_previous(self) -> "Key":
        """What its replaced secret is a key to."""
        ends = min(filter(None, (self.expires_at, self.previous_expires_at)), default=None)
        return msgspec.structs.replace(self, digest=self.previous_digest, expires_at=ends)


def bearer_token(authorization: bytes) -> bytes:
    scheme, _, token = authorization.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def member(person: str | None, key_id: str) -> str:
    """Who competes for slots: the person, whichever key they use, or else the key itself."""
    return person or f"key:{key_id}"


def new_id() -> str:
    return f"k{secrets.token_hex(8)}"


def new_secret() -> str:
    return PREFIX + secrets.token_urlsafe(32)


def _keys(connection: Connection, query: str | sql.Composed, parameters: Any = None) -> list[Key]:
    rows = connection.execute(query.encode() if isinstance(query, str) else query, parameters)
    return [Key(request_class=row.pop("class"), **row) for row in rows]


def _columns(values: Mapping[str, Any]) -> tuple[sql.Composed, sql.Composed]:
    names = (sql.Identifier("class" if name == "request_class" else name) for name in values)
    return sql.SQL(", ").join(names), sql.SQL(", ").join(map(sql.Placeholder, values))


def create_key(connection: Connection, key_id: str | None = None, **values: Any) -> tuple[Key, str]:
    """The key, and its secret, which cannot be had again. `values` are fields of `Key`."""
    secret = new_secret()
    values |= {"id": key_id or new_id(), "digest": digest(secret.encode())}
    [key] = _keys(
        connection, sql.SQL("INSERT INTO api_keys ({}) VALUES ({}) RETURNING *").format(*_columns(values)), values
    )
    return key, secret


def update_key(key_id: str, values: Mapping[str, Any], connection: Connection) -> Key:
    query = sql.SQL("UPDATE api_keys SET ({}) = ROW({}) WHERE id = %(id)s RETURNING *").format(*_columns(values))
    [key] = _keys(connection, query, {**values, "id": key_id})
    return key


def find_key(key_id: str, connection: Connection) -> Key | None:
    return next(iter(_keys(connection, "SELECT * FROM api_keys WHERE id = %s", [key_id])), None)


def find_valid_keys(digests: list[bytes], connection: Connection) -> list[Key]:
    """Each under the digest that was asked for. They may have expired."""
    query = (
        "SELECT * FROM api_keys WHERE (digest = ANY(%(all)s) OR previous_digest = ANY(%(all)s)) AND revoked_at IS NULL"
    )
    found, wanted = _keys(connection, query, {"all": digests}), set(digests)
    return [key for key in found if key.digest in wanted] + [
        key.as_previous() for key in found if key.previous_digest in wanted
    ]


def find_revoked_digests(digests: list[bytes], connection: Connection) -> list[bytes]:
    query = """
        SELECT wanted FROM unnest(%s::bytea[]) AS wanted
        WHERE NOT EXISTS (SELECT FROM api_keys WHERE digest = wanted AND revoked_at IS NULL)
          AND NOT EXISTS (SELECT FROM api_keys WHERE previous_digest = wanted AND revoked_at IS NULL)
    """
    return [row["wanted"] for row in connection.execute(query, [digests])]


def find_job_keys(connection: Connection) -> list[Key]:
    return _keys(connection, "SELECT * FROM api_keys WHERE job_id IS NOT NULL AND revoked_at IS NULL")


def find_keys_due_for_rotation(connection: Connection) -> list[Key]:
    query = """
        SELECT * FROM api_keys
        WHERE rotate_target IS NOT NULL AND revoked_at IS NULL AND (expires_at > now()) IS NOT FALSE
          AND coalesce(rotated_at, created_at) + make_interval(secs => rotate_every) <= now()
    """
    return _keys(connection, query)


def count_live_keys(person: str, job_id: int | None, connection: Connection) -> int:
    """A person's for one job, or for none."""
    query = "SELECT count(*) FROM api_keys WHERE person = %s AND job_id IS NOT DISTINCT FROM %s AND revoked_at IS NULL"
    [row] = connection.execute(query, [person, job_id])
    return int(row["count"])


class KeyFilter(msgspec.Struct):
    """A key must pass all that is given."""

    readable: list[str] | None  # accounts; None for all
    reader: str | None  # whose own keys are readable anywhere
    accounts: list[str] | None = None
    person: str | None = None
    live: bool = False
    with_networks: bool = False


def list_keys(wanted: KeyFilter, after: str, limit: int, connection: Connection) -> list[Key]:
    conditions = {
        "(account = ANY(%(readable)s) OR person = %(reader)s)": wanted.readable is not None,
        "account = ANY(%(accounts)s)": wanted.accounts is not None,
        "person = %(person)s": wanted.person,
        "revoked_at IS NULL": wanted.live,
        "cidrs <> '{}'": wanted.with_networks,
    }
    where = "".join(f" AND {condition}" for condition, applies in conditions.items() if applies)
    query = f"SELECT * FROM api_keys WHERE id > %(after)s{where} ORDER BY id LIMIT %(limit)s"
    return _keys(connection, query, msgspec.structs.asdict(wanted) | {"after": after, "limit": limit})


def revoke_keys_of(references: list[str], connection: Connection) -> list[Key]:
    query = "UPDATE api_keys SET revoked_at = now() WHERE account = ANY(%s) AND revoked_at IS NULL RETURNING *"
    return _keys(connection, query, [references])
