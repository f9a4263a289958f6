"""What capacity there was, and whose, at every moment. The reports work out from it what each share guaranteed.

A row is a span of time in which nothing changed. Its end is written again each minute, so a gateway that is killed
leaves no capacity on record for the time that it was down.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import trio
from psycopg.types.json import Jsonb

from llmflow.audit.events import Event
from llmflow.gateway.site import Site
from llmflow.store.database import Connection, Database, StoreUnavailable

SAMPLE_INTERVAL, STORE_INTERVAL = 1.0, 60.0
TIMEOUT = 10
MAX_UNSTORED = 100_000

_CAPACITY_FIELDS = ("pool", "model", "capacity", "gpus", "shares", "reserved")
_CAPACITY = """
INSERT INTO capacity_history (since, until, pool, model, capacity, gpus, shares, reserved)
VALUES (%s, %s, %s, %s, %s, %s, %s, %s)
ON CONFLICT (since, pool, coalesce(model, '')) DO UPDATE SET until = excluded.until
"""
_INSTANCE = """
INSERT INTO instance_history (since, until, model, instance, pool, capacity, gpus, job_id, node)
VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s)
ON CONFLICT (since, model, instance) DO UPDATE SET until = excluded.until
"""


@dataclass(eq=False)
class _Span:
    statement: str
    values: tuple[Any, ...]  # the first two say of what
    since: datetime
    until: datetime


def _present(site: Site) -> Iterator[tuple[str, tuple[Any, ...]]]:
    for arena, scheduler in site.schedulers.items():
        routes = [route for route in site.routes.values() if route.lane in scheduler.lanes]
        # Models that share an engine share its GPUs.
        gpus = {one.url: one.gpus for route in routes for one in route.upstreams if one.available}
        total = None if None in gpus.values() else sum(count or 0 for count in gpus.values())
        capacity = scheduler.capacity if gpus else 0
        yield _CAPACITY, (*arena, capacity, total, scheduler.policy.shares, scheduler.tree.reserved if gpus else {})
        for route in routes:
            for upstream in route.upstreams:
                if upstream.available:
                    yield _INSTANCE, (route.name, upstream.name, route.pool, *upstream.placement)


def _store(spans: list[_Span], connection: Connection) -> None:
    for span in spans:
        values = (Jsonb(value) if isinstance(value, dict) else value for value in span.values)
        connection.execute(span.statement.encode(), (span.since, span.until, *values))


class History:
    def __init__(self, site: Callable[[], Site], database: Database, audit: Callable[[Event], None]) -> None:
        self._audit = audit
        self._site = site
        self._database = database
        self._open: dict[tuple[Any, ...], _Span] = {}
        self._closed: set[_Span] = set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_storing)
            while True:
                self._sample()
                await trio.sleep(SAMPLE_INTERVAL)

    async def flush(self) -> None:
        self._sample()
        closed = set(self._closed)
        await self._database.run(partial(_store, [*closed, *self._open.values()]), TIMEOUT)
        self._closed -= closed

    async def _keep_storing(self) -> None:
        while True:
            await trio.sleep(STORE_INTERVAL)
            with suppress(StoreUnavailable):
                await self.flush()

    def _sample(self) -> None:
        now, earlier, self._open = datetime.now(UTC), self._open, {}
        for span in earlier.values():
            span.until = max(span.until, now)
        for statement, values in _present(self._site()):
            subject = (statement, *values[:2])
            same = subject in earlier and earlier[subject].values == values
            if statement is _CAPACITY and subject in earlier and not same:
                before, after = (
                    dict(zip(_CAPACITY_FIELDS, one, strict=True)) for one in (earlier[subject].values, values)
                )
                self._audit(Event("system", "pool.capacity", target=values[0], before=before, after=after))
            self._open[subject] = earlier.pop(subject) if same else _Span(statement, values, now, now)
        if len(self._closed) < MAX_UNSTORED:
            self._closed.update(earlier.values())
