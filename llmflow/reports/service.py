"""The reports in a running gateway: those that are asked for, the monthly delivery, and retention."""

import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

import psycopg
import trio

from llmflow.config.reporting import Format, Language
from llmflow.errors import OperatorError, Refusal
from llmflow.exports.exports import Exports
from llmflow.gateway.core import Gateway
from llmflow.ledger.retention import expire_oldest
from llmflow.reports.child import produce_in_child
from llmflow.reports.delivery import Delivery
from llmflow.reports.orders import Kind, Order, Rendered, choose_period, file_name

log = logging.getLogger(__name__)

AT_ONCE = 2
FIRST_LOOK, INTERVAL = 5, 900
EXPIRY_TIMEOUT = 300


class Reports:
    def __init__(self, gateway: Gateway, exports: Exports) -> None:
        self._gateway = gateway
        self._delivery = Delivery(gateway.database, exports, self._produce)
        self._running = 0

    async def run(self) -> None:
        """It follows a reload. Without a decision_report or retention block it only sleeps."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._repeat, self.deliver, "The monthly report was not delivered")
            nursery.start_soon(self._repeat, self.expire, "Old records were not expired")

    async def render(
        self,
        kind: Kind,
        style: Format,
        *,
        month: str | None = None,
        start: str | None = None,
        end: str | None = None,
        orgs: frozenset[str] | None = None,
        language: Language | None = None,
        sacct: bytes | None = None,
        sreport: bytes | None = None,
        group_by: str = "org",
    ) -> tuple[bytes, str]:
        """The file and its name, for last month unless told. Raises `Refusal`."""
        settings = self._gateway.site.settings
        period = choose_period(month, start, end, datetime.now(UTC), settings.zone)
        groups = tuple(dict.fromkeys(group_by.lower().replace(",", " ").split()))
        order = Order(kind, period, (style,), language or settings.report_language, orgs, sacct, sreport, groups)
        try:
            return (await self._produce(order)).files[style], file_name(kind, period, style)
        except OperatorError as error:
            raise Refusal(503, "report_failed", str(error), retry_after=30) from None

    async def deliver(self, now: datetime) -> None:
        await self._delivery.deliver(self._gateway.site.settings, now)

    async def expire(self, now: datetime) -> None:
        while retention := self._gateway.site.settings.retention:
            if not await self._gateway.database.run(partial(expire_oldest, retention, now), EXPIRY_TIMEOUT):
                return

    async def _produce(self, order: Order) -> Rendered:
        if self._running >= AT_ONCE:
            raise Refusal(429, "reports_busy", f"{AT_ONCE} reports are being made already. Try again.", retry_after=10)
        self._running += 1
        try:
            await self._gateway.ledger.flush()
            await self._gateway.history.flush()
            return await produce_in_child(self._gateway.site.settings, order)
        finally:
            self._running -= 1

    async def _repeat(self, chore: Callable[[datetime], Awaitable[None]], failure: str) -> None:
        await trio.sleep(FIRST_LOOK)
        while True:
            try:
                await chore(datetime.now(UTC))
            except (OperatorError, Refusal, psycopg.Error) as error:
                log.error("%s. Trying again in %d minutes. %s", failure, INTERVAL // 60, error)
            except Exception:  # no report is worth the requests that the gateway is serving
                log.exception("%s.", failure)
            await trio.sleep(INTERVAL)
