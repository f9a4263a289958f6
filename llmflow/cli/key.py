"""`llmflow key create`, `list` and `revoke`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.shared import config_option, json_option
from llmflow.errors import OperatorError


def _owner_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, text in (
        ("user", "The person."),
        ("project", "A project of the team; PARENT/CHILD for one below another."),
        ("team", "The team."),
        ("org", "The organisation."),
    ):
        command = click.option(f"--{name}", help=text)(command)
    return click.option("-A", "--account", help="The Slurm account.")(command)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@click.group()
def key() -> None:
    """Create, list and revoke API keys: your own by your Slurm login, or with -c anyone's."""


@key.command()
@config_option
@_owner_options
@click.option("--name", help="A reminder of what the key is for.")
@click.option(
    "--class", "request_class", type=click.Choice(["interactive", "batch"]), help="The best class it may use."
)
@json_option
def create(config: Path | None, request_class: str | None, as_json_text: bool, **wanted: str | None) -> None:
    """Create a key and print it. It cannot be shown again.

    \b
    llmflow key create -A physics --name laptop
    llmflow key create -c gateway.hcl --team lab-nlp --user alice --name laptop
    """
    body = _given({**wanted, "class": request_class})
    created = call_gateway(config, "POST", "/admin/keys", body=body)
    click.echo(json.dumps(created) if as_json_text else created["key"])
    if not as_json_text:
        click.echo(f"Keep it now: it is not stored. Its id is {created['id']}.", err=True)


@key.command("list")
@config_option
@_owner_options
@click.option("--all", "show_all", is_flag=True, help="Include the revoked.")
@json_option
def list_keys(config: Path | None, as_json_text: bool, show_all: bool, **filters: str | None) -> None:
    """List keys, oldest first, without their secrets.

    \b
    llmflow key list -c gateway.hcl --team lab-nlp
    """
    from llmflow.tables import as_json, as_table

    keys: list[dict[str, Any]] = []
    after: str | None = ""
    while after is not None:
        page = call_gateway(
            config, "GET", "/admin/keys", query=_given({**filters, "live": not show_all, "after": after})
        )
        keys += page["keys"]
        after = page["next"]
    keys.sort(key=lambda one: one["created_at"])
    if as_json_text:
        click.echo(as_json(keys))
        return
    rows = [one | {"created": one["created_at"][:10], "revoked": (one["revoked_at"] or "")[:10]} for one in keys]
    click.echo(
        as_table(
            ["id", "org", "team", "project", "user", "job", "name", "class", "created", *["revoked"] * show_all], rows
        ),
        nl=False,
    )


@key.command()
@config_option
@click.argument("key_id", metavar="ID")
def revoke(config: Path | None, key_id: str) -> None:
    """Revoke a key, at once.

    \b
    llmflow key revoke -c gateway.hcl k3f9a1c07d2e45b68
    """
    if not key_id.isalnum():
        raise OperatorError("Give the key's id, which `llmflow key list` shows, and not the key itself.")
    call_gateway(config, "DELETE", f"/admin/keys/{key_id}")
    click.echo(f"Revoked {key_id}.")
