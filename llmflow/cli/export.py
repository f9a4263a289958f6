"""`llmflow export`."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from llmflow.cli.shared import config_option, read_settings
from llmflow.errors import OperatorError

if TYPE_CHECKING:
    from llmflow.ledger.spend import Format


@click.command()
@config_option
@click.option("--from", "start", metavar="DATE", help="The first day, in UTC.  [default: the month's first]")
@click.option("--to", "end", metavar="DATE", help="The day after the last.  [default: next month's first]")
@click.option(
    "--group-by",
    default="org,team",
    show_default=True,
    help="Any of org, team, project, user, key, model, pool, class, day, job.",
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
    """Print usage and cost for a period. The gateway need not be running.

    \b
    llmflow export -c gateway.hcl --from 2027-01-01 --to 2027-02-01 > january.csv
    llmflow export -c gateway.hcl --group-by org,user --format parsable2
    """
    import trio

    from llmflow.ledger.ledger import Ledger
    from llmflow.ledger.spend import parse_query, render_spend
    from llmflow.ledger.spool import Spool
    from llmflow.store.opening import open_store

    settings = read_settings(config)
    query = parse_query(start, end, group_by, datetime.now(UTC), max_days, max_rows)
    dsn = settings.store.dsn_file
    if not dsn and not settings.state_dir.exists():
        raise OperatorError(f"No gateway has run on {settings.state_dir}. Name its configuration with -c.")

    async def read() -> str:
        async with open_store(dsn.value if dsn else None, settings.state_dir) as database:
            if settings.spool_dir.exists():
                await Ledger(Spool(settings.spool_dir), database, settings.store.spool_max_bytes).catch_up()
            return await database.run(partial(render_spend, query, style), timeout)

    text = trio.run(read)
    output.write(text if text.endswith("\n") else text + "\n")
