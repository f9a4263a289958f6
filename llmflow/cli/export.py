"""`llmflow export`."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from llmflow.cli.shared import config_option, read_settings

if TYPE_CHECKING:
    from llmflow.ledger.spend import Format


@click.command()
@config_option
@click.option("--from", "start", metavar="DATE", help="The first day.  [default: the month's first]")
@click.option("--to", "end", metavar="DATE", help="The day after the last.  [default: next month's first]")
@click.option(
    "--group-by",
    default="org,team",
    show_default=True,
    help="Any of org, lab, team, project, user, key, job, tag, model, pool, class, day.",
)
@click.option("--format", "style", type=click.Choice(["csv", "json", "parsable2"]), default="csv", show_default=True)
@click.option("-o", "--output", type=click.File("w", encoding="utf-8"), default="-", help="Write to this file.")
@click.option("--max-days", type=click.IntRange(1, 36_600), default=366, show_default=True, help="The longest period.")
@click.option("--max-rows", type=click.IntRange(1, 10**9), default=100_000, show_default=True, help="The most rows.")
@click.option("--timeout", type=click.IntRange(1, 86_400), default=60, show_default=True, help="Seconds for the query.")
def export(
    config: Path | None,
    start: str | None,
    end: str | None,
    group_by: str,
    style: "Format",
    output: TextIO,
    max_days: int,
    max_rows: int,
    timeout: int,
) -> None:
    """Print usage and cost for a period. Days are those of `timezone`. The gateway need not be running.

    \b
    llmflow export -c gateway.hcl --from 2027-01-01 --to 2027-02-01 > january.csv
    llmflow export -c gateway.hcl --group-by org,user --format parsable2
    """
    import trio

    from llmflow.ledger.opening import open_ledger
    from llmflow.ledger.periods import parse_period
    from llmflow.ledger.spend import parse_query, render_spend

    settings, now = read_settings(config), datetime.now(UTC)
    query = parse_query(parse_period(start, end, now, settings.zone, max_days), group_by, max_rows)

    async def read() -> str:
        async with open_ledger(settings) as database:
            return await database.run(partial(render_spend, query, style), timeout)

    text = trio.run(read)
    output.write(text if text.endswith("\n") else text + "\n")
