"""`llmflow role` and `llmflow whoami`."""

from pathlib import Path
from typing import Any, get_args

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.operations import account_options, given, operation, read_pages, route, show
from llmflow.identity.roles import Role

_COLUMNS = ["user", "role", "org", "team", "project", "provenance"]

_role_argument = click.argument("role_name", metavar="ROLE", type=click.Choice(get_args(Role), case_sensitive=False))


def _show_roles(answer: dict[str, Any]) -> None:
    roles = answer["roles"] or [dict.fromkeys(_COLUMNS)]
    show(answer, _COLUMNS, [one | {"user": answer["user"] or "(master key)"} for one in roles])


@click.command()
@operation
def whoami(config: Path | None) -> None:
    """Show who the gateway takes you for, and your roles.

    \b
    llmflow whoami
    """
    _show_roles(call_gateway(config, "GET", route("whoami")))


@click.group()
def role() -> None:
    """Manage roles: proxy_admin, proxy_viewer, finance_viewer, org_admin, team_admin, member and viewer."""


@role.command("list")
@operation
@click.argument("user", required=False)
def list_roles(config: Path | None, user: str | None) -> None:
    """List a person's roles, or everyone's, and where each comes from.

    \b
    llmflow role list maria
    """
    if user:
        _show_roles(call_gateway(config, "GET", route("users", user, "roles")))
    else:
        show([{"user": one["name"], **held} for one in read_pages(config, "users") for held in one["roles"]], _COLUMNS)


@role.command()
@operation
@click.argument("user")
@_role_argument
@account_options
def grant(config: Path | None, user: str, role_name: str, **scope: str | None) -> None:
    """Give a person a role.

    \b
    llmflow role grant maria org_admin --org university
    """
    _show_roles(call_gateway(config, "PUT", route("users", user, "roles"), given({"role": role_name, **scope})))


@role.command()
@operation
@click.argument("user")
@_role_argument
@account_options
def revoke(config: Path | None, user: str, role_name: str, **scope: str | None) -> None:
    """Take a role away.

    \b
    llmflow role revoke maria org_admin --org university
    """
    _show_roles(
        call_gateway(config, "DELETE", route("users", user, "roles"), query=given({"role": role_name, **scope}))
    )
