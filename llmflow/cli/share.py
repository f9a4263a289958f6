"""`llmflow share`."""

from pathlib import Path

import click

from llmflow.cli.calling import call_gateway
from llmflow.cli.shared import config_option, json_option, parsable2_option
from llmflow.errors import OperatorError, did_you_mean


@click.command()
@config_option
@click.option("--pool", help="Only this pool.")
@parsable2_option
@json_option
def share(config: Path | None, pool: str | None, parsable2: bool, as_json_text: bool) -> None:
    """Show the live account tree as sshare does: who has a right to what, and who holds it.

    Reserved, Running and Borrowing are slots, Waiting is requests, and RawUsage is decayed slot-seconds.
    Below the organisations, only the accounts that are active have reservations.

    \b
    llmflow share -c gateway.hcl
    """
    from llmflow.tables import as_json, as_parsable2, as_table, sshare_rows

    pools = call_gateway(config, "GET", "/admin/fairshare")["pools"]
    names = [one["pool"] for one in pools]
    if pool and pool not in names:
        raise OperatorError(f'No model runs in a pool "{pool}".{did_you_mean(pool, names)}')
    pools = [one for one in pools if pool in (None, one["pool"])]
    if as_json_text:
        click.echo(as_json({"pools": pools}))
    elif parsable2:
        rows = [{"Pool": one["pool"], "Model": one["model"], **row} for one in pools for row in sshare_rows(one)]
        click.echo(as_parsable2(list(rows[0]) if rows else [], rows), nl=False)
    else:
        for one in pools:
            model = f", model {one['model']}" if one["model"] else ""
            rows = sshare_rows(one)
            click.echo(f"Pool {one['pool']}{model}: {one['capacity']} slots\n{as_table(list(rows[0]), rows)}")
