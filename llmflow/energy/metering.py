"""Reads the exporters at each interval, and stores what they measured. The request path knows nothing of it."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import httpx
import msgspec
import trio

from llmflow.cluster.supervisor import Supervisor
from llmflow.config.energy import Fluids
from llmflow.energy.dcgm import ExporterError, Sample, scrape
from llmflow.energy.meter import BUCKET_SECONDS, LONGEST_GAP_MS, Cell, Instance, Meter, Watched
from llmflow.energy.watching import Watchlist
from llmflow.gateway.core import Gateway
from llmflow.gateway.health import engine_client
from llmflow.store.database import Connection, StoreUnavailable

log = logging.getLogger(__name__)

STORE_TIMEOUT = 10
CONCURRENT_SCRAPES = 64
MAX_UNSTORED = 100_000
_OPEN_FOR = LONGEST_GAP_MS / 1000 + 2 * BUCKET_SECONDS  # while a bucket may still grow

_STORE = """
INSERT INTO energy_readings (bucket, id, model, pool, instance, job_id, active_mj, idle_mj, watched_ms, measured_ms)
VALUES (to_timestamp(%s), %s, %s, %s, %s, %s, %s, %s, %s, %s)
ON CONFLICT (bucket, id) DO UPDATE
SET active_mj = excluded.active_mj, idle_mj = excluded.idle_mj,
    watched_ms = excluded.watched_ms, measured_ms = excluded.measured_ms
WHERE excluded.watched_ms >= energy_readings.watched_ms AND excluded.measured_ms >= energy_readings.measured_ms
"""


def store_cells(cells: list[Cell], connection: Connection) -> None:
    rows = [
        (cell.bucket, cell.id, *cell.instance, cell.active_mj, cell.idle_mj, cell.watched_ms, round(cell.measured_ms))
        for cell in cells
    ]
    connection.cursor().executemany(_STORE, rows)


class Metering:
    def __init__(self, gateway: Gateway, supervisor: Supervisor) -> None:
        self.meter = Meter()
        self.outcomes = Counter[str]()
        self.troubles: dict[str, str] = {}  # by exporter, for all that are read; empty if it has none
        self._gateway = gateway
        self._watchlist = Watchlist(gateway, supervisor)
        self._stored: dict[tuple[int, Instance], Cell] = {}

    async def run(self) -> None:
        """Until some DCGM exporter is configured, it only looks at the settings now and then."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._repeat, self._watchlist.locate_jobs, lambda: self._fluids.interval)
            nursery.start_soon(self._repeat, self._try_to_flush, lambda: self._fluids.settle)
            await self._repeat(self.measure, lambda: self._fluids.interval)

    async def measure(self) -> None:
        if not self._watchlist.configured:
            self.meter.interrupt()
            self.troubles = {}
            return
        watched, samples = self._watchlist.look(), dict[str, dict[int, Sample]]()
        now, wall_clock = round(trio.current_time() * 1000), time.time()
        self.troubles = {url: self.troubles.get(url, "") for one in watched for url in one.gpus}
        limiter = trio.CapacityLimiter(CONCURRENT_SCRAPES)
        async with trio.open_nursery() as nursery:
            for url in self.troubles:
                nursery.start_soon(self._scrape, url, watched, samples, limiter)
        self.meter.take(watched, samples, now, wall_clock, self._fluids.idle_watts)

    async def flush(self) -> None:
        """Store what has been measured so far."""
        cells = self.meter.cells
        changed = {key: msgspec.structs.replace(cell) for key, cell in cells.items() if self._stored.get(key) != cell}
        if changed:
            await self._gateway.database.run(partial(store_cells, list(changed.values())), STORE_TIMEOUT)
        self._stored |= changed
        for key, stored in list(self._stored.items()):
            if cells.get(key, stored) == stored and abs(time.time() - stored.bucket) > _OPEN_FOR:
                cells.pop(key, None)
                del self._stored[key]

    @property
    def _fluids(self) -> Fluids:
        return self._gateway.site.settings.fluids

    async def _repeat(self, step: Callable[[], Awaitable[None]], pause: Callable[[], float]) -> None:
        while True:
            started_at = trio.current_time()
            try:
                await step()
            except Exception:  # a fault in metering must not end the requests that are being served
                log.exception("Unexpected error in measuring energy.")
            await trio.sleep_until(started_at + pause())

    async def _try_to_flush(self) -> None:
        with suppress(StoreUnavailable):
            await self.flush()
        for key in list(self.meter.cells)[MAX_UNSTORED:]:
            del self.meter.cells[key]

    async def _scrape(
        self, url: str, watched: list[Watched], samples: dict[str, dict[int, Sample]], limiter: trio.CapacityLimiter
    ) -> None:
        try:
            async with limiter, engine_client(url) as client:
                samples[url] = await scrape(client, url)
            missing = {index for one in watched for index in one.gpus.get(url) or ()} - samples[url].keys()
            trouble = f"it does not show GPU {', '.join(map(str, sorted(missing)))}" if missing else ""
        except (ExporterError, httpx.InvalidURL) as error:
            trouble = str(error)
        self.outcomes["error" if trouble else "ok"] += 1
        if trouble and trouble != self.troubles[url]:
            log.warning("Energy is not being measured at %s: %s.", url, trouble)
        elif self.troubles[url] and not trouble:
            log.info("Energy is being measured at %s again.", url)
        self.troubles[url] = trouble
