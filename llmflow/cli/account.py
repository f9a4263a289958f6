"""`llmflow account`."""

from pathlib import Path

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.operations import given, operation, read_pages, route, show, split_list
from llmflow.errors import OperatorError

_COLUMNS = ["org", "team", "project", "share", "source", "models", "disabled"]

_path_argument = click.argument("path", metavar="ORG[/TEAM[/PROJECT]]")


def _split(path: str) -> tuple[str, str, str]:
    org, team, project, *_ = *path.strip("/").split("/", 2), "", ""
    return org, team, project


def _check_place(config: Path | None, org: str, team: str) -> None:
    """The routes name a team without its organisation."""
    if team:
        call_gateway(config, "GET", route("keys"), query={"org": org, "team": team, "limit": 1})


@click.group()
def account() -> None:
    """Manage organisations, teams and projects."""


@account.command("list")
@operation
@click.option("--org", help="Only this organisation's.")
def list_accounts(config: Path | None, org: str | None) -> None:
    """List the accounts that you may see.

    \b
    llmflow account list --org university
    """
    show(read_pages(config, "accounts", org=org), _COLUMNS)


@account.command()
@operation
@_path_argument
def create(config: Path | None, path: str) -> None:
    """Create an account, or enable a disabled one again.

    \b
    llmflow account create university/physics/lattice
    """
    org, team, project = _split(path)
    if project:
        _check_place(config, org, team)
        parent, _, name = project.rpartition("/")
        target, body = route("teams", team, "projects"), given({"name": name, "parent": parent or None})
    else:
        target, body = (route("teams"), {"name": team, "org": org}) if team else (route("orgs"), {"name": org})
    show(call_gateway(config, "POST", target, body), _COLUMNS)


@account.command()
@operation
@_path_argument
def disable(config: Path | None, path: str) -> None:
    """Disable an account and all below it. Their keys are revoked for good.

    \b
    llmflow account disable university/physics/lattice
    """
    org, team, project = _split(path)
    _check_place(config, org, team)
    parts = ("teams", team, "projects", project) if project else ("teams", team) if team else ("orgs", org)
    show(call_gateway(config, "DELETE", route(*parts)), _COLUMNS)


@account.command()
@operation
@_path_argument
@click.option("--models", metavar="LIST", help='The only models that it may use, or "" for any.')
@click.option("--allow", metavar="LIST", help='The only networks that its keys may be used from, or "" for any.')
def limit(config: Path | None, path: str, models: str | None, allow: str | None) -> None:
    """Limit an account, and all below it, to some models or networks.

    \b
    llmflow account limit university/physics --models llama,qwen --allow 10.1.0.0/16
    """
    if models is None and allow is None:
        raise OperatorError("Give --models, --allow or both. `account list` and `account allowlists` show the limits.")
    org, team, project = _split(path)
    _check_place(config, org, team)
    limits: dict[str, list[str]] = {}
    if models is not None:
        target = route("teams", team, "models") if team else route("orgs", org, "models")
        limits |= call_gateway(
            config, "PUT", target, {"models": split_list(models)}, given({"project": project or None})
        )
    if allow is not None:
        kind, name = ("project", f"{team}/{project}") if project else ("team", team) if team else ("org", org)
        body = {"kind": kind, "name": name, "cidrs": split_list(allow)}
        limits["cidrs"] = call_gateway(config, "PUT", route("allowlists"), body)["cidrs"]
    show(limits, list(limits))


@account.command()
@operation
def allowlists(config: Path | None) -> None:
    """List the networks that accounts and keys are limited to.

    \b
    llmflow account allowlists
    """
    show(read_pages(config, "allowlists"), ["kind", "name", "cidrs"])
