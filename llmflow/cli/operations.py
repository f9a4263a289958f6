"""What the commands of the admin API share: their options, paging, and how an answer is printed."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.shared import config_option

Command = TypeVar("Command", bound=Callable[..., None])


def operation(command: Command) -> Command:
    """Adds -c and the choice of output, which `call` and `show` read from click's context."""

    def keep(context: click.Context, option: click.Parameter, value: object) -> None:
        context.meta[f"llmflow.{option.name}"] = value

    for names, text in (
        (["--json"], "Print JSON."),
        (["-P", "--parsable2"], "Separate the fields with |, as Slurm does."),
    ):
        command = click.option(*names, is_flag=True, expose_value=False, callback=keep, help=text)(command)
    return config_option(command)


def account_options(command: Command) -> Command:
    for name, text in (
        ("project", "A project of the team; PARENT/CHILD for one below another."),
        ("team", "The team."),
        ("org", "The organisation."),
    ):
        command = click.option(f"--{name}", help=text)(command)
    return command


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def route(*parts: str) -> str:
    return "/admin/" + "/".join(quote(part, safe="") for part in parts)


def split_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


def read_pages(config: Path | None, name: str, **query: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    after: str | None = ""
    while after is not None:
        page = call_gateway(config, "GET", route(name), query=given({**query, "after": after}))
        rows += page[name]
        after = page["next"]
    return rows


def wants_json() -> bool:
    return bool(click.get_current_context().meta["llmflow.json"])


def show(answer: Any, columns: Sequence[str], rows: Sequence[Mapping[str, Any]] | None = None) -> None:
    """`rows` are the answer itself unless they are given."""
    if wants_json():
        click.echo(json.dumps(answer))
        return
    from llmflow.tables import as_parsable2, as_table

    rows = (answer if isinstance(answer, list) else [answer]) if rows is None else rows
    cells = [{column: _cell(column, row[column]) for column in columns} for row in rows]
    click.echo(
        (as_parsable2 if click.get_current_context().meta["llmflow.parsable2"] else as_table)(columns, cells), nl=False
    )


def show_secret(answer: Mapping[str, Any], field: str) -> None:
    """Alone on the standard output, so that it can be sent to a file."""
    click.echo(json.dumps(answer) if wants_json() else answer[field])
    if not wants_json():
        click.echo(f"Keep it now: it is not stored. Its id is {answer['id']}.", err=True)


def _cell(column: str, value: Any) -> Any:
    if column.endswith("_at") and value:
        return value[:16]
    return (
        ",".join(value) if isinstance(value, list) else ("yes" if value else "") if isinstance(value, bool) else value
    )
