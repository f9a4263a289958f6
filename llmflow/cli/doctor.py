"""`llmflow doctor`."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from llmflow.cli.calling import call_by_login, call_gateway
from llmflow.cli.client_file import find_client_file, read_client_file
from llmflow.cli.shared import config_option, read_settings
from llmflow.cli.slurm import left_out_message
from llmflow.errors import OperatorError, Refusal

if TYPE_CHECKING:
    from llmflow.config.settings import Settings
    from llmflow.installation.checks import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@config_option
def doctor(config: Path | None) -> None:
    """Check the whole installation, and say how to fix what is wrong. Run it as the gateway's user.

    It exits with 1 if it finds a problem. Warnings do not count.

    \b
    llmflow doctor -c /shared/llmflow/gateway.hcl
    """
    from llmflow.installation.checks import examine

    if config is None:
        raise click.UsageError("Name the configuration with -c.")
    settings, counts = read_settings(config), Counter[str]()
    for level, subject, text in itertools.chain(_gateway(config, settings), examine(settings)):
        counts[level] += 1
        click.echo(f"{click.style(f'{level:7}', fg=_COLOURS[level])}  {subject}: {text}")
    click.echo(f"\nProblems: {counts['problem']}. Warnings: {counts['warning']}.")
    raise click.exceptions.Exit(1 if counts["problem"] else 0)


def _gateway(config: Path, settings: "Settings") -> Iterator["Finding"]:
    from llmflow.installation.checks import Finding

    try:
        models = call_gateway(config, "GET", "/admin/models")["models"]
        yield Finding("ok", "gateway", "It is running.")
        for model in models:
            if model["jobs"] and model["jobs"]["failure"]:
                yield Finding("problem", model["model"], f"{model['jobs']['failure']} See `llmflow models`.")
        if settings.slurm and settings.slurm.mirror:
            sync = call_gateway(config, "POST", "/admin/slurm/sync", {"dry_run": True})
            if sync["stopped"]:
                yield Finding("problem", "accounts", f"The sync has stopped. {sync['stopped']}")
            yield from (Finding("problem", "accounts", left_out_message(name)) for name in sync["left_out"])
            beside = config.with_name("client.toml")
            if client := read_client_file(beside) if beside.exists() else find_client_file():
                call_by_login(client._replace(socket=None), "GET", "/admin/models", b"")
                yield Finding("ok", "client file", f"A login reaches {client.url} by munge.")
            else:
                yield Finding("warning", "client file", "None was found. Set LLMFLOW_CLIENT, as the modulefile does.")
    except (OperatorError, Refusal) as error:
        yield Finding("problem", "gateway", str(error))
