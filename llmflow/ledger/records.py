"""The usage record and its price. Money is a whole number of billionths of its unit."""

from decimal import Decimal

import msgspec

from llmflow.config.settings import Cost
from llmflow.dialects.dialect import Usage

NANO = 10**9
_MILLION = 10**6


class Series(msgspec.Struct, frozen=True, cache_hash=True, gc=False, omit_defaults=True):
    """What usage is grouped by."""

    org: str
    team: str | None
    project: str | None
    person: str | None
    key_id: str
    model: str
    pool: str
    request_class: str = msgspec.field(name="class")
    unit: str
    lab: str | None = None
    tags: tuple[str, ...] = ()


class Record(msgspec.Struct, gc=False):
    """The fields are the columns of `usage_records`, and as JSON they are the spool's format."""

    id: str
    series: Series
    route: str
    width: int
    stream: bool
    cost_nano: int | None
    ended_us: int = 0  # since 1970
    instance: str | None = None
    status: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    estimated: bool = False
    slot_us: int = 0
    gpu_us: int | None = None
    discarded_slot_us: int = 0
    discarded_gpu_us: int | None = None
    wait_us: int = 0
    latency_us: int = 0
    reclaims: int = 0
    priority: int = 0
    borrowed: bool = False


class Prices(msgspec.Struct, frozen=True):
    """In billionths of the unit, for a million tokens."""

    prompt: int
    cached: int
    completion: int

    @classmethod
    def from_settings(cls, cost: Cost) -> "Prices":
        cached = cost.input_per_mtok if cost.cached_per_mtok is None else cost.cached_per_mtok
        prices = (cost.input_per_mtok, cached, cost.output_per_mtok)
        return cls(*(round(Decimal(str(price)) * NANO) for price in prices))

    def cost(self, usage: Usage) -> int:
        """Rounded once, to the nearest billionth."""
        total = (
            (usage.prompt_tokens - usage.cached_tokens) * self.prompt
            + usage.cached_tokens * self.cached
            + usage.completion_tokens * self.completion
        )
        return (total + _MILLION // 2) // _MILLION
