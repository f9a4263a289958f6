"""The manual's reference pages, made from the definitions that the code runs on."""

import inspect
import json
import re
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import click
import trio

from llmflow.admin.api import create_api
from llmflow.admin.services import Services
from llmflow.cli import main
from llmflow.config.loading import entries
from llmflow.config.settings import Settings
from llmflow.config.values import Address, Duration
from llmflow.gateway.core import Gateway
from llmflow.store.database import Database

FOLDER = Path(__file__).parents[2] / "docs/reference"
NOTICE = "<!-- Written by scripts/reference. Edit the code, not this page. -->\n"


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(' '.join(cell.split()) for cell in line)} |\n" for line in lines)


def default_of(field):
    value = field.default
    if field.is_required():
        return "required"
    if field.default_factory or value in (None, [], {}):
        return ""
    if Duration.__metadata__[0] in field.metadata:
        unit, size = next(pair for pair in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)) if value % pair[1] == 0)
        value = f"{value // size}{unit}"
    return f"`{json.dumps(str(value) if isinstance(value, Address) else value)}`"


def sections(section, title, enclosing=()):
    known, rows = entries(section), []
    for name, field in section.model_fields.items():
        if not known[field.alias or name].block:
            rows.append([f"`{field.alias or name}`", default_of(field), field.description])
    yield f"## {title}\n\n{inspect.getdoc(section)}\n\n{table(['Attribute', 'Default', 'Meaning'], rows)}"
    for name, entry in known.items():
        if entry.block and entry.block not in (section, *enclosing):
            own = f'`{name} "NAME"`' if entry.labelled else f"`{name}`"
            yield from sections(entry.block, f"{own} in {title}" if enclosing else own, (*enclosing, section))


def configuration():
    yield "# Configuration\n"
    yield (
        "The file is HCL, with constants and arithmetic but no variables or functions. `llmflow check-config -c FILE`\n"
        'lists every mistake. A relative path starts at the file\'s folder. A duration is text, such as `"1h30m"`.\n'
        "Secrets are never written in the file: each `*_file` attribute names a file that holds one.\n"
    )
    yield from sections(Settings, "The top level")


def commands(command=main, parent=None, name="llmflow"):
    context = click.Context(
        command, parent, name, terminal_width=110, max_content_width=110, help_option_names=["-h", "--help"]
    )
    if parent is None:
        yield "# Commands\n"
    if isinstance(command, click.Group):
        for inner in command.list_commands(context):
            yield from commands(command.get_command(context, inner), context, inner)
    else:
        yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"


def metrics():
    async def collect():
        with tempfile.TemporaryDirectory() as folder:
            gateway = Gateway(Settings(state_dir=folder), Database(""))
            return [metric for collector in Services(gateway).collectors for metric in collector.collect()]

    yield "# Metrics\n"
    yield (
        "`GET /metrics` on the admin listener takes the master key or the metrics token as a Bearer token. It also\n"
        "has Prometheus's `process_*` metrics. Counters start again with the process: bill from the ledger.\n"
    )
    rows = [
        [f"`{one.name}{'_total' * (one.type == 'counter')}`", one.type, ", ".join(one._labelnames), one.documentation]
        for one in trio.run(collect)
    ]
    yield table(["Name", "Type", "Labels", "Meaning"], rows)


def admin_api():
    yield "# Admin API\n"
    yield (
        "These routes are on `admin_listen`, and take an admin token or the master key as a Bearer. Bodies are\n"
        "JSON of 64 KiB at most, and an unknown field is refused. `GET /openapi.json` has every type.\n"
    )
    document, rows = create_api(MagicMock(), MagicMock()).openapi(), []
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            names = [one["name"] for one in operation.get("parameters", ()) if one["in"] == "query"]
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                names += document["components"]["schemas"][re.search(r"schemas/(\w+)", str(body))[1]]["properties"]
            rows.append([f"`{method.upper()} {path}`", ", ".join(names), operation["description"]])
    yield table(["Route", "Takes", "Does"], rows)


PAGES = {"configuration.md": configuration, "commands.md": commands, "metrics.md": metrics, "admin-api.md": admin_api}


def render(name):
    return "\n".join([NOTICE, *PAGES[name]()])


if __name__ == "__main__":
    for page in PAGES:
        (FOLDER / page).write_text(render(page))
