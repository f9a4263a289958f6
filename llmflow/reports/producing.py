"""Makes a report, from the store to its bytes. The command, the admin API and the deliveries all come here."""

from datetime import UTC, datetime, timedelta
from functools import partial

import trio

from llmflow.cluster.accounting.figures import SlurmUsage
from llmflow.cluster.accounting.usage import read_slurm_usage
from llmflow.cluster.mirroring import decode_mirror, read_stored_mirror
from llmflow.config.mirror import Mirror
from llmflow.config.settings import Settings
from llmflow.errors import OperatorError, Refusal
from llmflow.ledger.closing import check_against_closed, freeze, seal
from llmflow.ledger.opening import open_ledger
from llmflow.reports.assembling import assemble
from llmflow.reports.figures import Report
from llmflow.reports.fluids import read_fluids
from llmflow.reports.gathering import gather, read_closed
from llmflow.reports.orders import Order, Rendered
from llmflow.reports.rendering import render, render_fluids
from llmflow.store.database import Database
from llmflow.tables import as_json

TIMEOUT = 600
SETTLING = timedelta(hours=1)


async def produce(settings: Settings, order: Order) -> Rendered:
    async with open_ledger(settings) as database:
        if order.kind == "fluids":
            query = partial(read_fluids, settings, order.period, order.group_by, order.orgs)
            return render_fluids(await database.run(query, TIMEOUT), order)
        report = await read_report(database, settings, order, datetime.now(UTC))
    return render(report if order.orgs is None else report.only(order.orgs), order)


async def read_report(database: Database, settings: Settings, order: Order, now: datetime) -> Report:
    period = order.period
    if period.start > now:
        raise Refusal(
            400, "invalid_period", f"{period.month or period.first_day} has not begun. Choose an earlier period."
        )
    if closed := await database.run(partial(read_closed, period), TIMEOUT):
        if order.sacct is not None or order.sreport is not None:
            raise Refusal(409, "month_closed", f"{period.month} is closed, so no file can change it. Ask without one.")
        return closed
    await database.run(partial(check_against_closed, period, order.kind == "chargeback"), TIMEOUT)
    stored = await database.run(read_stored_mirror, TIMEOUT)
    mirror = decode_mirror(stored) if stored else None
    if order.close:
        return await _close(database, settings, mirror, order, now)
    slurm = SlurmUsage()

    async def ask_slurm() -> None:
        nonlocal slurm
        slurm = await _read_slurm(settings, mirror, order)

    async with trio.open_nursery() as nursery:
        if order.kind == "decision":
            nursery.start_soon(ask_slurm)
        found = await database.run(partial(gather, settings, period, now), TIMEOUT)
    report = assemble(settings, mirror, period, now, found, slurm)
    report.sample = order.sample
    return report


async def _read_slurm(settings: Settings, mirror: Mirror | None, order: Order) -> SlurmUsage:
    period = order.period
    read = partial(
        read_slurm_usage, settings, mirror, period.start, period.end, period.zone, order.sacct, order.sreport
    )
    try:
        return await trio.to_thread.run_sync(read, abandon_on_cancel=True)
    except OperatorError as error:
        raise Refusal(400, "invalid_slurm_file", str(error)) from None


async def _close(database: Database, settings: Settings, mirror: Mirror | None, order: Order, now: datetime) -> Report:
    """Whatever can refuse comes before the seal. If it is interrupted after that, closing again finishes it."""
    month = order.period
    if now < month.end:
        raise OperatorError(f"{month.month} has not ended, so it cannot be closed yet.")
    if now < month.end + SETTLING:
        raise OperatorError(
            f"The last of {month.month}'s capacity and energy is still being stored. Close it in an hour."
        )
    slurm = await _read_slurm(settings, mirror, order)
    failures = [str(note.values["reason"]) for note in slurm.notes if note.code == "unavailable"]
    if failures and not order.force:
        raise OperatorError(
            f"{month.month} stays open, since Slurm's figures would be missing for good. {failures[0].rstrip('.')}. "
            "Fix that, give --sacct FILE, or add --force."
        )
    await database.run(partial(seal, month), TIMEOUT)
    found = await database.run(partial(gather, settings, month, now), TIMEOUT)
    figures = as_json(assemble(settings, mirror, month, now, found, slurm)).encode()
    await database.run(partial(freeze, month, figures), TIMEOUT)
    closed = await database.run(partial(read_closed, month), TIMEOUT)
    assert closed
    return closed
