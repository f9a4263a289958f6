"""`llmflow key`."""

from pathlib import Path
from typing import Any

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.operations import (
    Command,
    account_options,
    given,
    operation,
    read_pages,
    route,
    show,
    show_secret,
    split_list,
)
from llmflow.errors import OperatorError

_COLUMNS = ["id", "org", "team", "project", "user", "job", "name", "class", "created_at", "expires_at", "last_used_at"]
_SETTINGS = ["id", "name", "class", "expires_at", "models", "tags", "cidrs", "front_end"]


def _check_id(context: click.Context, parameter: click.Parameter, key_id: str) -> str:
    if not key_id.isalnum():
        raise OperatorError("Give the key's id, which `llmflow key list` shows, and not the key itself.")
    return key_id


_id_argument = click.argument("key_id", metavar="ID", callback=_check_id)


def _owner_options(command: Command) -> Command:
    command = account_options(click.option("--user", help="The person.")(command))
    return click.option("-A", "--account", help="The Slurm account.")(command)


def _setting_options(command: Command) -> Command:
    for option in (
        click.option("--front-end/--no-front-end", default=None, help="Let it name end users. For proxy admins."),
        click.option("--tags", metavar="LIST", help="Tags for all its requests, with commas."),
        click.option("--models", metavar="LIST", help='The only models that it may use, or "" for any.'),
        click.option(
            "--expires", metavar="WHEN", help="A duration such as 90d, a date (UTC) such as 2027-06-30, or never."
        ),
        click.option(
            "--class", "request_class", type=click.Choice(["interactive", "batch"]), help="The best class it may use."
        ),
        click.option("--name", help="A reminder of what the key is for."),
    ):
        command = option(command)
    return command


def _body(options: dict[str, Any]) -> dict[str, Any]:
    body = given(options | {"class": options.pop("request_class"), "request_class": None, "expires": None})
    body |= {name: split_list(body[name]) for name in ("models", "tags") if name in body}
    if expires := options["expires"]:
        if expires.lower() == "never":
            body["expires_at"] = None
        elif "-" in expires:
            body["expires_at"] = expires if ":" in expires else f"{expires}T00:00Z"
        else:
            body["expires_in"] = expires
    return body


@click.group()
def key() -> None:
    """Manage API keys: your own, and those of the accounts that you administer."""


@key.command()
@operation
@_owner_options
@click.option("--no-user", is_flag=True, help="The account alone owns it. For its admins.")
@_setting_options
def create(config: Path | None, no_user: bool, **options: Any) -> None:
    """Create a key and print it. It cannot be shown again.

    \b
    llmflow key create -A physics --name laptop --expires 90d
    llmflow key create -c gateway.hcl --team lab-nlp --user alice
    """
    body = _body(options) | ({"user": None} if no_user else {})
    show_secret(call_gateway(config, "POST", route("keys"), body), "key")


@key.command("list")
@operation
@_owner_options
@click.option("--all", "show_all", is_flag=True, help="Include the revoked.")
def list_keys(config: Path | None, show_all: bool, **filters: str | None) -> None:
    """List keys, oldest first, without their secrets. Times are in UTC.

    \b
    llmflow key list --team lab-nlp
    """
    keys = sorted(read_pages(config, "keys", live=not show_all, **filters), key=lambda one: one["created_at"])
    show(keys, _COLUMNS + ["revoked_at"] * show_all)


@key.command()
@operation
@_id_argument
@_setting_options
@click.option("--allow", metavar="LIST", help='The only networks that it may be used from, or "" for any.')
def update(config: Path | None, key_id: str, allow: str | None, **options: Any) -> None:
    """Change a key's settings. For its account's admins.

    \b
    llmflow key update k3f9a1c07d2e45b68 --models llama --allow 10.1.0.0/16
    """
    if allow is not None:
        call_gateway(config, "PUT", route("allowlists"), {"kind": "key", "name": key_id, "cidrs": split_list(allow)})
    show(call_gateway(config, "PATCH", route("keys", key_id), _body(options)), _SETTINGS)


@key.command()
@operation
@_id_argument
@click.option("--grace", default="0s", show_default=True, help="How long the old secret still works.")
def rotate(config: Path | None, key_id: str, grace: str) -> None:
    """Give a key a new secret, and print it.

    \b
    llmflow key rotate k3f9a1c07d2e45b68 --grace 24h
    """
    show_secret(call_gateway(config, "POST", route("keys", key_id, "rotate"), {"grace_period": grace}), "key")


@key.command()
@operation
@_id_argument
@click.option("--every", required=True, help="How often to rotate it, or 0s to stop.")
@click.option("--grace", default="24h", show_default=True, help="How long each old secret still works.")
@click.option("--target", default="", metavar="vault:MOUNT/PATH#FIELD", help="Where its client reads the secret.")
def schedule(config: Path | None, key_id: str, every: str, grace: str, target: str) -> None:
    """Rotate a key regularly, into Vault.

    \b
    llmflow key schedule k3f9a1c07d2e45b68 --every 30d --target vault:secret/llmflow/lab-nlp/ci#key
    """
    body = {"every": every, "grace_period": grace, "target": target}
    changed = call_gateway(config, "PUT", route("keys", key_id, "rotation"), body)
    show(changed, ["id", "target"], [{"id": key_id, "target": (changed["rotation"] or {}).get("target")}])


@key.command()
@operation
@_id_argument
def revoke(config: Path | None, key_id: str) -> None:
    """Revoke a key, at once.

    \b
    llmflow key revoke k3f9a1c07d2e45b68
    """
    show(call_gateway(config, "DELETE", route("keys", key_id)), ["id", "name", "revoked_at"])
