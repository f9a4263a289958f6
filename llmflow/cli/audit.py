"""`llmflow audit keygen`, `pubkey`, `verify` and `list`."""

import os
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from llmflow.cli.shared import config_option, json_option, parsable2_option, read_settings
from llmflow.errors import OperatorError, did_you_mean

if TYPE_CHECKING:
    from llmflow.audit.chain import Link
    from llmflow.audit.verification import Verdict
    from llmflow.config.settings import Settings
    from llmflow.store.database import Database

Result = TypeVar("Result")

_COLUMNS = ["seq", "time", "kind", "actor", "action", "target", "status", "address", "request_id"]
_UNANCHORED = "No anchor was checked, so a cut tail, a restored backup or a rewritten log could go unnoticed."


@click.group()
def audit() -> None:
    """Read and verify the audit log. The gateway need not be running."""


@audit.command()
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The new file for the secret.")
def keygen(output: Path) -> None:
    """Make a key for signing_key_file, and print its public key.

    \b
    llmflow audit keygen -o /etc/llmflow/audit.key > audit.pub
    """
    from llmflow.audit.keys import from_seed, public_key
    from llmflow.state import opened

    seed = secrets.token_hex(32)
    try:
        with opened(output, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            os.write(file, f"{seed}\n".encode())
            os.fsync(file)
    except OSError as error:
        raise OperatorError(f"Cannot create {output}: {error.strerror}. Choose another path.") from None
    click.echo(public_key(from_seed(seed)))


@audit.command()
@config_option
def pubkey(config: Path | None) -> None:
    """Print the gateway's public key. Keep it where the gateway's operators cannot change it.

    \b
    llmflow audit pubkey -c gateway.hcl > audit.pub
    """
    from llmflow.audit.keys import public_key, signing_key

    click.echo(public_key(signing_key(read_settings(config))))


@audit.command()
@config_option
@click.option("--public-key", "public_keys", metavar="KEY", multiple=True, help="Trust only this key. Repeatable.")
@click.option(
    "--anchor",
    metavar="export|file:PATH|none",
    help="The anchor export, a checkpoint that you kept, or nothing.  [default: export, if there is one]",
)
@json_option
@parsable2_option
def verify(
    config: Path | None, public_keys: tuple[str, ...], anchor: str | None, as_json_text: bool, parsable2: bool
) -> None:
    """Check every entry, checkpoint and anchor. Exits with 1 unless all agree.

    \b
    llmflow audit verify -c gateway.hcl --public-key "$(cat audit.pub)"
    """
    import msgspec

    from llmflow.audit import verification
    from llmflow.audit.keys import trusted_keys
    from llmflow.config.values import parse_ed25519_key
    from llmflow.tables import as_json

    settings = read_settings(config)
    try:
        trusted = {parse_ed25519_key(key).hex() for key in public_keys} or trusted_keys(settings)
    except ValueError:
        raise OperatorError("--public-key must be a key as `llmflow audit pubkey` prints it.") from None

    async def check(database: "Database") -> "Verdict":
        anchors = await _anchors(anchor or ("export" if settings.audit.anchor else "none"), settings)
        verdict = await verification.verify(database, trusted, anchors)
        if anchor == "export" and not anchors:
            verdict.report(f'The export "{settings.audit.anchor}" holds no checkpoint.')
        return verdict

    verdict = _with_store(settings, check)
    if as_json_text:
        click.echo(as_json(verdict))
    else:
        row = msgspec.structs.asdict(verdict) | {"result": "intact" if verdict.ok else "FAILED"}
        _show(["result", "first", "last", "entries", "checkpoints", "unsigned", "anchor_seq"], [row], parsable2)
        for problem in verdict.problems:
            click.echo(_printable(problem), err=True)
    if verdict.ok and not verdict.anchored:
        click.echo(_UNANCHORED, err=True)
    if not verdict.ok:
        raise click.exceptions.Exit(1)


@audit.command("list")
@config_option
@click.option("--from", "start", type=click.IntRange(1), metavar="SEQ", help="Start here, and not near the end.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="The most entries.")
@click.option("--kind", help="Only admin, auth, scim, system, guardrail or tool.")
@click.option("--actor", help="Only what this user did.")
@click.option("--action", help="Only this action, such as key.rotated.")
@click.option("--request-id", help="Only this request.")
@json_option
@parsable2_option
def list_entries(
    config: Path | None, start: int | None, limit: int, as_json_text: bool, parsable2: bool, **filters: str | None
) -> None:
    """List the latest entries, oldest first. --json adds the request, and the state before and after.

    \b
    llmflow audit list -c gateway.hcl --actor alice
    llmflow audit list -c gateway.hcl --from 1 --limit 1000 --json
    """
    from functools import partial
    from typing import get_args

    import msgspec

    from llmflow.audit.chain import read_entries
    from llmflow.config.auditing import AuditKind
    from llmflow.tables import as_json

    kind, kinds = filters["kind"], get_args(AuditKind)
    if kind and kind not in kinds:
        raise OperatorError(f"--kind must be one of {', '.join(kinds)}.{did_you_mean(kind, kinds)}")
    matching = {name: value for name, value in filters.items() if value}
    read = partial(read_entries, start or 1, limit, matching=matching, last=start is None)
    entries = _with_store(read_settings(config), lambda database: database.run(read, 600))
    if as_json_text:
        click.echo(as_json(entries))
        return
    rows = [
        msgspec.structs.asdict(one) | {"time": one.time and f"{one.time:%FT%TZ}", "status": one.status or None}
        for one in entries
    ]
    _show(_COLUMNS, rows, parsable2)


async def _anchors(choice: str, settings: "Settings") -> list["Link"]:
    from llmflow.audit.anchors import list_anchors, read_kept_anchor
    from llmflow.exports.exports import Exports

    if choice == "none":
        return []
    if choice.startswith("file:"):
        return [read_kept_anchor(Path(choice.removeprefix("file:")))]
    if choice != "export":
        raise OperatorError("--anchor must be export, file:PATH or none.")
    if not settings.audit.anchor:
        raise OperatorError('The configuration names no anchor. Add: audit { anchor = "EXPORT" }')
    return await list_anchors(Exports(lambda: settings), settings.audit.anchor)


def _with_store(settings: "Settings", work: Callable[["Database"], Awaitable[Result]]) -> Result:
    import trio

    from llmflow.ledger.opening import open_existing_store

    async def run() -> Result:
        async with open_existing_store(settings) as database:
            return await work(database)

    return trio.run(run)


def _show(columns: list[str], rows: list[dict[str, Any]], parsable2: bool) -> None:
    from llmflow.tables import as_parsable2, as_table

    safe = [{name: _printable(row[name]) for name in columns} for row in rows]
    click.echo((as_parsable2 if parsable2 else as_table)(columns, safe), nl=False)


def _printable(value: Any) -> Any:
    """Callers choose what is recorded. They must not be able to forge a line, or to steer the terminal."""
    if not isinstance(value, str) or value.isprintable():
        return value
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in value)
