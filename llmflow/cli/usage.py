"""`llmflow usage`."""

import json
from pathlib import Path

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.shared import config_option, json_option, parsable2_option

_FIGURES = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens", "cost", "unit"]


@click.command()
@config_option
@click.option("--from", "start", metavar="DATE", help="The first day.  [default: the month's first]")
@click.option("--to", "end", metavar="DATE", help="The day after the last.  [default: next month's first]")
@click.option(
    "--group-by", default="org,team,project,model", show_default=True, help="Also: user, key, job, tag, class, day."
)
@click.option("--all", "everyone", is_flag=True, help="Also the usage of the accounts that you administer.")
@parsable2_option
@json_option
def usage(
    config: Path | None,
    start: str | None,
    end: str | None,
    group_by: str,
    everyone: bool,
    parsable2: bool,
    as_json_text: bool,
) -> None:
    """Show what you have used, or with -c what everyone has.

    \b
    llmflow usage --group-by job,model
    """
    from llmflow.tables import as_parsable2, as_table

    query = {name: value for name, value in (("from", start), ("to", end), ("group_by", group_by)) if value is not None}
    query["own"] = str(not everyone)
    spend = call_gateway(config, "GET", "/admin/spend", query=query)
    columns = [*spend["group_by"], *_FIGURES]
    if as_json_text:
        click.echo(json.dumps(spend))
    elif parsable2:
        click.echo(as_parsable2(columns, spend["rows"]), nl=False)
    else:
        period = f"from {spend['from'][:10]} until {spend['to'][:10]} ({spend['timezone']})"
        click.echo(
            f"Usage {period}\n{as_table(columns, spend['rows'])}" if spend["rows"] else f"No usage {period}.\n",
            nl=False,
        )
