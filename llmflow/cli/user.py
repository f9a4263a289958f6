"""`llmflow user`."""

from pathlib import Path

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.operations import operation, read_pages, route, show, show_secret


@click.group()
def user() -> None:
    """Manage people, and their tokens for the admin API."""


@user.command("list")
@operation
def list_users(config: Path | None) -> None:
    """List the people that you may see, Slurm's included.

    \b
    llmflow user list
    """
    users = read_pages(config, "users")
    show(
        users,
        ["name", "roles", "disabled"],
        [one | {"roles": sorted({r["role"] for r in one["roles"]})} for one in users],
    )


@user.command()
@operation
@click.argument("name")
def create(config: Path | None, name: str) -> None:
    """Create a user who is not in Slurm.

    \b
    llmflow user create maria@example.org
    """
    show(call_gateway(config, "POST", route("users"), {"name": name}), ["name", "disabled"])


@user.command()
@operation
@click.argument("name")
def disable(config: Path | None, name: str) -> None:
    """Stop a person's login, tokens and keys, everywhere. For proxy admins.

    \b
    llmflow user disable maria@example.org
    """
    show(call_gateway(config, "DELETE", route("users", name)), ["name", "disabled"])


@user.command()
@operation
@click.argument("name")
@click.pass_context
def enable(context: click.Context, config: Path | None, name: str) -> None:
    """Let a disabled person's login and keys work again. For proxy admins.

    \b
    llmflow user enable maria@example.org
    """
    context.invoke(create, config=config, name=name)


@user.group()
def token() -> None:
    """Manage admin tokens, which carry a person's roles where their Slurm login cannot."""


@token.command("create")
@operation
@click.argument("name")
def create_token(config: Path | None, name: str) -> None:
    """Create a token and print it. It cannot be shown again.

    \b
    (umask 077; llmflow user token create maria > token)
    """
    show_secret(call_gateway(config, "POST", route("users", name, "tokens")), "token")


@token.command("list")
@operation
@click.argument("name")
def list_tokens(config: Path | None, name: str) -> None:
    """List a person's tokens, without their secrets.

    \b
    llmflow user token list maria
    """
    show(call_gateway(config, "GET", route("users", name, "tokens"))["tokens"], ["id", "created_at"])


@token.command("revoke")
@operation
@click.argument("name")
@click.argument("token_id", metavar="ID")
def revoke_token(config: Path | None, name: str, token_id: str) -> None:
    """Revoke a token.

    \b
    llmflow user token revoke maria t52c0e7a9b3d14f68
    """
    show(call_gateway(config, "DELETE", route("users", name, "tokens", token_id)), ["id", "created_at"])
