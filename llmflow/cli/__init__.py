"""The `llmflow` command. A subcommand's module is imported only when it is called, so that all start quickly."""

import importlib
from typing import Any

import click

from llmflow.errors import OperatorError, Refusal, first_error

_MODULES = {
    "account": "account",
    "audit": "audit",
    "check-config": "serve",
    "completion": "completion",
    "demo": "demo",
    "doctor": "doctor",
    "env": "env",
    "export": "export",
    "init": "init",
    "key": "key",
    "models": "models",
    "report": "report",
    "role": "role",
    "scale": "models",
    "serve": "serve",
    "share": "share",
    "simulate": "simulate",
    "slurm": "slurm",
    "usage": "usage",
    "user": "user",
    "whoami": "role",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"llmflow.cli.{_MODULES[cmd_name]}")
        return getattr(module, cmd_name.replace("-", "_"))  # type: ignore[no-any-return]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except* (OperatorError, Refusal) as group:
            click.echo(first_error(group), err=True)
        raise click.exceptions.Exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="llmflow")
def main() -> None:
    """Fair-share inference for a Slurm cluster that several institutions share."""
