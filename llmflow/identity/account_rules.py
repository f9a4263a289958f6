"""What the admin API has said of accounts, in the store: those it made, and its rules for any."""

import msgspec

from llmflow.identity.keys import revoke_keys_of
from llmflow.identity.roles import Provenance
from llmflow.store.database import Connection


class AccountRow(msgspec.Struct, frozen=True):
    reference: str
    name: str | None = None  # with `parent`, if the API made it
    parent: str | None = None
    disabled_by: Provenance | None = None
    models: list[str] = []
    cidrs: list[str] = []
    models_rank: int = 0
    cidrs_rank: int = 0


def read_accounts(reference: str | None, connection: Connection) -> list[AccountRow]:
    """That one, or all."""
    query = "SELECT * FROM accounts WHERE %(reference)s::text IS NULL OR reference = %(reference)s"
    return msgspec.convert(connection.execute(query, {"reference": reference}).fetchall(), list[AccountRow])


def put_account(row: AccountRow, connection: Connection) -> None:
    connection.execute("DELETE FROM accounts WHERE reference = %s", [row.reference])
    connection.execute("INSERT INTO accounts VALUES (%s, %s, %s, %s, %s, %s, %s, %s)", msgspec.structs.astuple(row))


def forget_accounts(references: list[str], connection: Connection) -> None:
    revoke_keys_of(references, connection)
    connection.execute("DELETE FROM role_bindings WHERE account = ANY(%s)", [references])
    connection.execute("DELETE FROM accounts WHERE reference = ANY(%s)", [references])


def was_ever_used(account_id: str, connection: Connection) -> bool:
    query = """
        SELECT FROM api_keys WHERE account = %(id)s UNION ALL SELECT FROM role_bindings WHERE account = %(id)s
        UNION ALL SELECT FROM usage_series WHERE 'team:' || team = %(id)s LIMIT 1
    """
    return bool(connection.execute(query, {"id": account_id}).rowcount)
