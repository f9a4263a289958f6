"""One engine instance: how to reach it, whether it should get requests, and how fast it is."""

import logging
import math
from typing import NamedTuple
from urllib.parse import urlsplit

from llmflow.config import settings
from llmflow.config.values import Secret
from llmflow.dialects.dialect import Dialect
from llmflow.fairshare.instances import Instance
from llmflow.fairshare.tickets import Lane
from llmflow.wire.client import ConnectionPool
from llmflow.wire.watch import Watch

log = logging.getLogger(__name__)

FAILURES_BEFORE_COOLDOWN = 3
UNMEASURED_TOKENS_PER_SECOND = 10
_RATE_MEMORY = 0.98


class Placement(NamedTuple):
    """What an instance runs on."""

    capacity: int | None
    gpus: float | None
    job_id: int | None = None  # unless it is configured
    node: str | None = None


class Upstream(Instance):
    """It outlives a reload that keeps its model, name and URL."""

    lane: Lane
    placement: Placement

    def __init__(self, model: str, name: str, url: str, watch: Watch) -> None:
        super().__init__()
        self.model = model
        self.name = name
        self.url = url
        self.connections = ConnectionPool(url, watch)
        self.served_name = model
        self.auth_headers: dict[str, str] = {}
        self.prefix = urlsplit(url).path
        self.headers = ""  # as lines
        self.gpus: float | None = None
        self.nominal_slots: float | None = None  # its part of the pool, unless that is learned
        self.last_dialect: Dialect | None = None
        self.heard_at = -math.inf  # the last sign of progress
        self.unhealthy = self.hung = ""  # why, if so
        self.retries = 0
        self._failures = 0
        self._cooling_until = -math.inf
        self._generated = self._generating_time = 0.0

    def __str__(self) -> str:
        return f"{self.model}/{self.name} ({self.url})"

    def configure(self, model: settings.Model, placement: Placement, own_key: Secret | None = None) -> None:
        key = own_key or model.key_file
        self.auth_headers = {"authorization": f"Bearer {key.value}"} if key else {}
        self.served_name = model.upstream_model or self.model
        self.placement, self.declared, self.gpus = placement, placement.capacity, placement.gpus
        headers = {"host": urlsplit(self.url).netloc, "content-type": "application/json", **self.auth_headers}
        self.headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def gpu_us(self, slot_us: int) -> int:
        """Occupied GPU time, for an instance whose `gpus` are known."""
        return round(slot_us * (self.gpus or 0) / (self.nominal_slots or self.limit))

    @property
    def tokens_per_second(self) -> float:
        """For one sequence, over its recent answers."""
        return self._generated / self._generating_time if self._generating_time else UNMEASURED_TOKENS_PER_SECOND

    def answered(self, tokens: int, slot_us: int, now: float) -> None:
        self.heard_at = now
        self._failures = 0
        if tokens:
            self._generated = self._generated * _RATE_MEMORY + tokens
            self._generating_time = self._generating_time * _RATE_MEMORY + slot_us / 1e6

    def failed(self, reason: str, certain: bool, cooldown: float, now: float) -> None:
        """One error may be the request's own fault, so unless it is `certain` it takes several in a row."""
        self._failures += 1
        if now >= self._cooling_until and (certain or self._failures >= FAILURES_BEFORE_COOLDOWN):
            log.warning("%s is left out for %g s: %s.", self, cooldown, reason)
            self._cooling_until = now + cooldown
            self.review(now)

    def review(self, now: float) -> None:
        """Tell the scheduler if it has come or gone."""
        available = not (self.unhealthy or self.hung) and now >= self._cooling_until
        if available != self.available:
            self.available = available
            if available:
                log.info("%s takes requests again.", self)
            elif reason := self.unhealthy or self.hung:
                log.warning("%s is left out: %s.", self, reason)
            self.lane.scheduler.refresh(now)
