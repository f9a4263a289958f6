"""Delivers last month's report to an export and by mail.

Each step is claimed in the store before it is taken and marked there after, so neither a restart nor a second
gateway repeats it. Only a gateway that is killed just as the relay takes the mail can cause a second one.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from email.message import EmailMessage
from typing import Any

import trio

from llmflow.audit import chain
from llmflow.audit.events import Event
from llmflow.config.reporting import DecisionReport, Format
from llmflow.config.settings import MIB, Settings
from llmflow.errors import OperatorError
from llmflow.exports.exports import AlreadyExported, Exports
from llmflow.ledger.periods import last_month
from llmflow.mail.sending import send_mail
from llmflow.reports.orders import MEDIA_TYPES, Order, Rendered
from llmflow.reports.wording import Wording
from llmflow.store.database import Connection, Database, StoreUnavailable

log = logging.getLogger(__name__)

MAIL = "mail"
MOST_ATTACHED = 8 * MIB
STORE_TIMEOUT = 10

_DONE = "SELECT step FROM report_deliveries WHERE month = %s AND done_at IS NOT NULL"
# A gateway that was installed this month has no last month to report on.
_RAN_BEFORE = """
SELECT true WHERE EXISTS (SELECT FROM usage_rollups WHERE bucket < %s)
               OR EXISTS (SELECT FROM capacity_history WHERE since < %s)
"""
_CLAIM = """
INSERT INTO report_deliveries AS other (month, step) VALUES (%s, %s)
ON CONFLICT (month, step) DO UPDATE SET claimed_at = now()
    WHERE other.done_at IS NULL AND other.claimed_at < now() - interval '1 hour'
RETURNING step
"""
_FINISH = "UPDATE report_deliveries SET done_at = now() WHERE month = %s AND step = %s AND done_at IS NULL"
_RELEASE = "DELETE FROM report_deliveries WHERE month = %s AND step = %s AND done_at IS NULL RETURNING step"


class Delivery:
    def __init__(self, database: Database, exports: Exports, produce: Callable[[Order], Awaitable[Rendered]]) -> None:
        self._database = database
        self._exports = exports
        self._produce = produce

    async def deliver(self, settings: Settings, now: datetime) -> None:
        """Take the steps that are due. Raises `OperatorError` or `Refusal`, and the next call goes on from there."""
        plan, period = settings.decision_report, last_month(now, settings.zone)
        if not plan or now.astimezone(settings.zone).day < plan.day:
            return
        month, formats = str(period.month), tuple(dict.fromkeys(plan.formats))
        steps = {*formats, *[MAIL] * bool(plan.mail_to)} - {row["step"] for row in await self._ask(_DONE, month)}
        if not steps or not await self._ask(_RAN_BEFORE, period.end, period.end):
            return
        # What the export holds is what is mailed, even if the figures have moved since.
        held = {style: await self._exports.get(plan.destination, _key(month, style)) for style in formats}
        missing = tuple(style for style, data in held.items() if data is None)
        made = await self._produce(Order("decision", period, missing, settings.report_language)) if missing else None
        for trouble in made.troubles if made else ():
            log.warning("The report of %s lacks some of Slurm's figures: %s", month, trouble)
        files = {style: data for style, data in held.items() if data is not None} | (made.files if made else {})
        for style in formats:
            async with self._step(month, style, len(files[style])) as mine:
                if mine and style in missing:
                    with suppress(AlreadyExported):
                        await self._exports.put(plan.destination, _key(month, style), files[style])
        if MAIL in steps and set(formats) <= {row["step"] for row in await self._ask(_DONE, month)}:
            assert settings.alerts.smtp
            say = Wording(settings.report_language)
            message = _message(plan, month, say("title.report", period=say.month(period.first_day)), files, say)
            async with self._step(month, MAIL, sum(map(len, files.values()))) as mine:
                if mine:
                    await send_mail(settings.alerts.smtp, message)

    @asynccontextmanager
    async def _step(self, month: str, step: str, size: int) -> AsyncIterator[bool]:
        """Says whether it is this gateway's to take."""
        if not await self._ask(_CLAIM, month, step):
            yield False
            return
        try:
            yield True
        except OperatorError:
            await self._ask(_RELEASE, month, step)
            raise
        await self._finish(month, step, size)
        log.info("Delivered the report of %s (%s, %d bytes).", month, step, size)

    async def _finish(self, month: str, step: str, size: int) -> None:
        """A step that was taken and not marked would be taken again, so this outlasts an outage or a stop."""

        def mark(connection: Connection) -> None:
            if connection.execute(_FINISH, [month, step]).rowcount:
                went = {"step": step, "bytes": size}
                chain.append(
                    [Event("system", "report.delivered", "decision-report", target=month, after=went)], connection
                )

        while True:
            with suppress(StoreUnavailable), trio.CancelScope(shield=True):
                await self._database.run(mark, STORE_TIMEOUT)
                return
            await trio.sleep(STORE_TIMEOUT)

    async def _ask(self, statement: str, *values: object) -> list[dict[str, Any]]:
        return await self._database.run(lambda db: db.execute(statement.encode(), values).fetchall(), STORE_TIMEOUT)


def _key(month: str, style: Format) -> str:
    return f"decision/{month}/decision-{month}.{style}"


def _message(plan: DecisionReport, month: str, title: str, files: dict[Format, bytes], say: Wording) -> EmailMessage:
    """The PDF is attached first, and then whatever else fits."""
    attached, lines, room = [], [say("mail.greeting")], MOST_ATTACHED
    for style in sorted(files, key=lambda style: style != "pdf"):
        if len(files[style]) <= room:
            room -= len(files[style])
            attached.append(style)
        else:
            lines.append(say("mail.too_large", key=_key(month, style), export=plan.destination))
    message = EmailMessage()
    message["Subject"], message["To"] = title, ", ".join(plan.mail_to)
    message.set_content("\n\n".join([title, *lines]))
    for style in attached:
        kind, subtype = MEDIA_TYPES[style].split("/")
        message.add_attachment(files[style], kind, subtype, filename=_key(month, style).rpartition("/")[2])
    return message
