"""`llmflow report`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click

from llmflow.cli.calling import download, is_remote
from llmflow.cli.operations import given, route
from llmflow.cli.shared import config_option, read_settings
from llmflow.errors import OperatorError

if TYPE_CHECKING:
    from llmflow.config.reporting import Format, Language
    from llmflow.reports.orders import Kind

_FORMATS = ("pdf", "xlsx", "csv", "json")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@config_option
@click.option("--month", is_flag=False, flag_value="", metavar="[YYYY-MM]", help="The month.  [default: last month]")
@click.option("--from", "start", metavar="DATE", help="The first day of another period, of up to 366 days.")
@click.option("--to", "end", metavar="DATE", help="The day after its last.")
@click.option("--format", "style", type=click.Choice(_FORMATS), help="[default: the output's suffix, or else pdf]")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Where to write.  [default: standard output for csv and json, or else llmflow-decision-YYYY-MM.pdf or .xlsx]",
)
@click.option(
    "--kind",
    type=click.Choice(["decision", "lending", "chargeback", "adoption", "fluids"]),
    default="decision",
    show_default=True,
    help="The whole report, or one part of it, which is csv by default.",
)
@click.option("--language", type=click.Choice(["en", "fr"]), help="[default: report_language, or else en]")
@click.option("--sacct", type=_FILE, help="Read sacct's output from this file, in place of running it.")
@click.option("--sreport", type=_FILE, help="Read sreport's output from this file, in place of running it.")
@click.option("--close", is_flag=True, help="Freeze the month for good. Late records go to the next open month.")
@click.option("--force", is_flag=True, help="Close it even if Slurm cannot be read.")
def report(
    config: Path | None,
    month: str | None,
    start: str | None,
    end: str | None,
    style: "Format | None",
    output: Path | None,
    kind: "Kind",
    language: "Language | None",
    sacct: Path | None,
    sreport: Path | None,
    close: bool,
    force: bool,
) -> None:
    """Write a month's report for the partners. With -c, the gateway need not be running.

    \b
    llmflow report -c gateway.hcl --month
    llmflow report -c gateway.hcl --month 2027-01 --close -o january.xlsx
    llmflow report -c gateway.hcl --month 2027-01 --kind chargeback > january.csv
    """
    suffix = output.suffix[1:].lower() if output else ""
    if suffix and not style and suffix not in _FORMATS:
        raise click.UsageError(
            f"A .{suffix} file cannot be written. Use one of {', '.join(_FORMATS)}, or give --format."
        )
    style = style or cast("Format", suffix if suffix in _FORMATS else "pdf" if kind == "decision" else "csv")
    if force and not close:
        raise click.UsageError("--force goes with --close.")
    if output and not output.parent.is_dir():
        raise OperatorError(f"There is no folder {output.parent}. Create it, or choose another with -o.")
    if is_remote(config):
        if sacct or sreport or close:
            raise OperatorError("--sacct, --sreport and --close work on the gateway's host. Run this there, with -c.")
        query = given({"month": month or None, "from": start, "to": end, "language": language, "format": style})
        name, content = download(route(kind), query)
    else:
        import trio

        from llmflow.reports.orders import Order, choose_period, file_name
        from llmflow.reports.producing import produce

        settings = read_settings(config)
        period = choose_period(month, start, end, datetime.now(UTC), settings.zone)
        language = language or settings.report_language
        order = Order(kind, period, (style,), language, sacct=sacct, sreport=sreport, close=close, force=force)
        rendered = trio.run(produce, settings, order)
        name, content = file_name(kind, period, style), rendered.files[style]
        if close:
            click.echo(f"{period.month} is closed. The SHA-256 of its figures is {rendered.sha256}.", err=True)
        for trouble in rendered.troubles:
            click.echo(trouble, err=True)
    _write(content, output or Path("-" if style in ("csv", "json") else name))


def _write(content: bytes, output: Path) -> None:
    try:
        with click.open_file(output, "wb") as file:
            file.write(content)
    except OSError as error:
        raise OperatorError(f"Cannot write {output}: {error.strerror}. Choose another file with -o.") from None
    if output != Path("-"):
        click.echo(f"Wrote {output}.")
