"""`llmflow slurm sync`."""

from pathlib import Path

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.shared import config_option
from llmflow.errors import OperatorError


def left_out_message(name: str) -> str:
    return f"Slurm's account {name} is left out: another organisation has a team of that name. Rename it in Slurm."


@click.group()
def slurm() -> None:
    """Work on the mirror of Slurm's accounts. For operators."""


@slurm.command()
@config_option
@click.option("-n", "--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--force", is_flag=True, help="Apply it even if it takes away much of the tree.")
def sync(config: Path | None, dry_run: bool, force: bool) -> None:
    """Mirror Slurm's accounts, shares and users now, and show what changed.

    \b
    llmflow slurm sync --dry-run
    """
    result = call_gateway(config, "POST", "/admin/slurm/sync", {"dry_run": dry_run, "force": force})
    click.echo("\n".join(result["changes"]) or "llmflow's accounts are the same as Slurm's.")
    for name in result["left_out"]:
        click.echo(left_out_message(name), err=True)
    if result["stopped"] and dry_run:
        click.echo("A sync would stop, since this takes away much of the tree. --force applies it.", err=True)
    elif result["stopped"]:
        raise OperatorError(f"Nothing was changed. {result['stopped']}")
