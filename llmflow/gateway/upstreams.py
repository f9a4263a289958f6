"""One engine instance: how to reach it, whether it should get requests, and how fast it is."""

import logging
import math
from urllib.parse import urlsplit

from llmflow.config import settings
from llmflow.dialects.dialect import Dialect
from llmflow.fairshare.instances import Instance
from llmflow.fairshare.tickets import Lane
from llmflow.wire.channel import Watch
from llmflow.wire.client import ConnectionPool

log = logging.getLogger(__name__)

FAILURES_BEFORE_COOLDOWN = 3
UNMEASURED_TOKENS_PER_SECOND = 10
_RATE_MEMORY = 0.98


class Upstream(Instance):
    """It outlives a reload that keeps its model, name and URL."""

    lane: Lane

    def __init__(self, model: str, name: str, url: str, watch: Watch) -> None:
        super().__init__()
        self.model = model
        self.name = name
        self.url = url
        self.connections = ConnectionPool(url, watch)
        self.served_name = model
        self.auth_headers: dict[str, str] = {}
        self.gpus: float | None = None
        self.nominal_slots: float | None = None  # its part of the pool, unless that is learned
        self.last_dialect: Dialect | None = None
        self.heard_at = -math.inf  # the last sign of progress
        self.unhealthy = self.hung = ""  # why, if so
        self.retries = 0
        self._failures = 0
        self._cooling_until = -math.inf
        self._prefix = self._head = b""
        self._generated = self._generating_time = 0.0

    def __str__(self) -> str:
        return f"{self.model}/{self.name} ({self.url})"

    def configure(self, model: settings.Model, upstream: settings.Upstream) -> None:
        key = upstream.key_file or model.key_file
        self.auth_headers = {"authorization": f"Bearer {key.value}"} if key else {}
        self.served_name = model.upstream_model or self.model
        self.declared, self.gpus = upstream.capacity, upstream.gpus
        url = urlsplit(self.url)
        headers = {"host": url.netloc, "content-type": "application/json", **self.auth_headers}
        self._prefix = url.path.encode()
        self._head = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()

    def request_head(self, path: str, priority: int, length: int) -> bytes:
        """Nothing in it comes from the client."""
        head = b"POST %b%b HTTP/1.1\r\n%bx-vllm-priority: %d\r\ncontent-length: %d\r\n\r\n"
        return head % (self._prefix, path.encode(), self._head, priority, length)

    def gpu_seconds(self, slot_seconds: float) -> float | None:
        return self.gpus and slot_seconds * self.gpus / (self.nominal_slots or self.limit)

    @property
    def tokens_per_second(self) -> float:
        """For one sequence, over its recent answers."""
        return self._generated / self._generating_time if self._generating_time else UNMEASURED_TOKENS_PER_SECOND

    def answered(self, tokens: int, slot_seconds: float) -> None:
        self._failures = 0
        if tokens:
            self._generated = self._generated * _RATE_MEMORY + tokens
            self._generating_time = self._generating_time * _RATE_MEMORY + slot_seconds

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
