"""Users, their admin tokens and their roles, in the store."""

import secrets
from datetime import datetime

import msgspec

from llmflow.identity.keys import digest
from llmflow.identity.roles import Provenance, Role
from llmflow.store.database import Connection

TOKEN_PREFIX = "llma-"


class Binding(msgspec.Struct, frozen=True):
    role: Role
    account: str  # a reference, or empty
    provenance: Provenance


class Token(msgspec.Struct, frozen=True):
    id: str
    digest: str  # in hex
    created_at: datetime


class User(msgspec.Struct, frozen=True):
    name: str
    created_at: datetime
    created_by: str | None
    disabled: bool
    bindings: list[Binding]
    tokens: list[Token]


_USERS = """
SELECT users.*,
       (SELECT coalesce(json_agg(role_bindings ORDER BY account, role), '[]') FROM role_bindings WHERE person = name)
       AS bindings,
       (SELECT coalesce(
                   json_agg(json_build_object('id', id, 'digest', encode(digest, 'hex'), 'created_at', created_at)
                            ORDER BY created_at), '[]')
        FROM admin_tokens WHERE person = name) AS tokens
FROM users WHERE %(name)s::text IS NULL OR name = %(name)s
"""


def read_users(name: str | None, connection: Connection) -> list[User]:
    """That one, or all."""
    return msgspec.convert(connection.execute(_USERS, {"name": name}).fetchall(), list[User])


def put_user(name: str, created_by: str | None, disabled: bool | None, connection: Connection) -> None:
    """Creates them if need be. Disabling ends their tokens for good."""
    connection.execute(
        "INSERT INTO users (name, created_by) VALUES (%s, %s) ON CONFLICT DO NOTHING", [name, created_by]
    )
    if disabled is not None:
        connection.execute("UPDATE users SET disabled = %s WHERE name = %s", [disabled, name])
    if disabled:
        connection.execute("DELETE FROM admin_tokens WHERE person = %s", [name])


def create_token(person: str, connection: Connection) -> tuple[str, str]:
    """Its id, and its secret, which cannot be had again."""
    token_id, secret = f"t{secrets.token_hex(8)}", TOKEN_PREFIX + secrets.token_urlsafe(32)
    connection.execute("INSERT INTO admin_tokens VALUES (%s, %s, %s)", [token_id, digest(secret.encode()), person])
    return token_id, secret


def delete_token(person: str, token_id: str, connection: Connection) -> None:
    connection.execute("DELETE FROM admin_tokens WHERE person = %s AND id = %s", [person, token_id])


def bind(person: str, binding: Binding, connection: Connection) -> None:
    """Granting a role again can raise its provenance, and never lower it."""
    connection.execute(
        "INSERT INTO role_bindings VALUES (%s, %s, %s, %s) ON CONFLICT (person, role, account)"
        " DO UPDATE SET provenance = excluded.provenance WHERE excluded.provenance = 'proxy_admin'",
        [person, binding.role, binding.account, binding.provenance],
    )


def unbind(person: str, role: Role, references: list[str], connection: Connection) -> None:
    query = "DELETE FROM role_bindings WHERE person = %s AND role = %s AND account = ANY(%s)"
    connection.execute(query, [person, role, references])
