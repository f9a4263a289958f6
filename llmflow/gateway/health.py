"""Watches each instance: whether it is up, whether it makes progress, and how full it says it is.

`/health` proves little either way. vLLM answers it from its front end while the engine hangs, and answers it
late under load. So progress decides: bytes of an answer, or counters that move.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import httpx
import trio

from llmflow.config.settings import Health
from llmflow.fairshare.placement import count_as_waiting
from llmflow.gateway.engine_metrics import EngineMetrics, parse_engine_metrics
from llmflow.gateway.exchange import Exchange
from llmflow.gateway.reading import stalled
from llmflow.gateway.upstreams import Upstream
from llmflow.wire.client import system_trust

BUSY_INTERVAL = 1.0
IDLE_METRICS_INTERVAL = 30.0
METRICS_TIMEOUT = 3.0
STEP = 0.25  # longer than an engine takes to start a request that it has room for
READY_INTERVAL = 0.05
MAX_READY = 128


def engine_client(url: str) -> httpx.AsyncClient:
    """With no proxy and no redirects, so that an engine's key goes to the engine alone."""
    return httpx.AsyncClient(
        base_url=url,
        trust_env=False,
        timeout=None,
        verify=url.startswith("https:") and system_trust(),  # loading it is slow, and useless without TLS
        limits=httpx.Limits(keepalive_expiry=3),
    )


class Monitor:
    def __init__(self, upstream: Upstream, client: httpx.AsyncClient, settings: Callable[[], Health]) -> None:
        self._upstream = upstream
        self._client = client
        self._settings = settings
        self._metrics: EngineMetrics | None = None
        self._read_at = -math.inf
        self._idle_at = trio.current_time()

    async def run(self) -> None:
        """Until the instance is removed from the configuration."""
        upstream = self._upstream
        async with self._client, trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_checking_health)
            nursery.start_soon(self._keep_checking_progress)
            nursery.start_soon(self._keep_connections_ready)
            while not upstream.connections.closed:
                if upstream.running or trio.current_time() - self._read_at >= IDLE_METRICS_INTERVAL:
                    await self._read_metrics()
                await trio.sleep(min(BUSY_INTERVAL, self._settings().interval))
                now = trio.current_time()
                if not upstream.running:
                    self._idle_at = now
                upstream.connections.prune(now)
                upstream.review(now)
            nursery.cancel_scope.cancel()

    async def _keep_connections_ready(self) -> None:
        """A reclaim costs the borrower's connection, so the owner should find another one open."""
        upstream = self._upstream
        while True:
            scheduler = upstream.lane.scheduler
            lent = sum(org.load - org.group for org in scheduler.tree.borrowers)
            wanted = min(MAX_READY, upstream.running, round(lent)) if scheduler.waiting else 0
            if wanted and upstream.available:
                with suppress(OSError):
                    await upstream.connections.keep_ready(wanted, self._settings().timeout)
            await trio.sleep(READY_INTERVAL if wanted else BUSY_INTERVAL)

    async def _keep_checking_health(self) -> None:
        upstream = self._upstream
        while True:
            settings, started_at = self._settings(), trio.current_time()
            try:
                with trio.fail_after(settings.timeout):
                    status = (await self._client.get(settings.path, headers=upstream.auth_headers)).status_code
                upstream.unhealthy = "" if status == 200 else f"{settings.path} answered {status}"
            except trio.TooSlowError:
                working = upstream.heard_at >= started_at - settings.interval
                upstream.unhealthy = "" if working else f"{settings.path} did not answer in {settings.timeout:g} s"
            except httpx.HTTPError as error:
                upstream.unhealthy = f"{settings.path} cannot be reached ({error or type(error).__name__})"
            upstream.review(trio.current_time())
            await trio.sleep(settings.interval)

    async def _read_metrics(self) -> None:
        upstream, previous = self._upstream, self._metrics
        metrics = None
        with trio.move_on_after(METRICS_TIMEOUT), suppress(httpx.HTTPError):
            metrics = parse_engine_metrics((await self._client.get("/metrics", headers=upstream.auth_headers)).text)
        self._metrics = metrics
        self._read_at = now = trio.current_time()
        before = (upstream.learned, upstream.kv_per_token)
        if self._metrics:
            load = self._metrics.load
            own = [one for one in upstream.lane.scheduler.running if one.instance is upstream] if load.waiting else []
            load = load._replace(newcomers=sum(one.slots for one in own if now - one.started_at < STEP))
            upstream.observe(load, now)
            count_as_waiting(own, load, now)
            if previous and previous.work_done != self._metrics.work_done:
                upstream.heard_at = now
        elif not previous:  # the second failure in a row
            upstream.forget()
        if (upstream.learned, upstream.kv_per_token) != before:
            upstream.lane.scheduler.refresh(now)

    async def _keep_checking_progress(self) -> None:
        upstream = self._upstream
        while True:
            settings = self._settings()
            await trio.sleep(min(settings.interval, settings.stall_timeout / 2))
            silent_since = max(upstream.heard_at, self._idle_at)
            if upstream.hung or trio.current_time() - silent_since >= settings.stall_timeout:
                asked_at = trio.current_time()
                if await self._computes(settings.timeout):
                    upstream.heard_at = trio.current_time()
                hung = upstream.heard_at < asked_at
                upstream.hung = "it has requests, and makes no progress" if hung else ""
                upstream.review(trio.current_time())
                if hung and not self._may_only_be_full():
                    self._move_requests_away()

    async def _computes(self, timeout: float) -> bool:
        upstream = self._upstream
        if upstream.last_dialect is None:
            return True
        body = {**upstream.last_dialect.smallest_request, "model": upstream.served_name}
        with trio.move_on_after(timeout):
            try:
                answer = await self._client.post(upstream.last_dialect.path, json=body, headers=upstream.auth_headers)
            except httpx.HTTPError:
                return False
            return answer.status_code < 500
        return False

    def _may_only_be_full(self) -> bool:
        """Without counters, long answers in every slot look just like a hang."""
        if self._metrics and self._metrics.work_done is not None:
            return False
        return self._upstream.running >= self._upstream.limit or bool(self._metrics and self._metrics.load.waiting)

    def _move_requests_away(self) -> None:
        upstream = self._upstream
        if upstream not in upstream.lane.usable:  # so there is another
            for ticket in upstream.lane.scheduler.running:
                if isinstance(ticket, Exchange) and ticket.instance is upstream and not ticket.interruption:
                    ticket.interrupt(stalled(upstream.hung))
