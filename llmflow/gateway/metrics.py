"""The Prometheus metrics. A request adds to plain numbers; everything else is worked out at scrape time."""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import trio
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from llmflow.config.settings import GPU_HOURS
from llmflow.fairshare.standing import Standing, org_standings
from llmflow.gateway.site import Site
from llmflow.ledger.ledger import Ledger
from llmflow.ledger.records import NANO, Record

_BUCKETS_US = [base * 10**power for power in range(2, 10) for base in (1, 2.5, 5)][:-1]

Samples = Iterable[tuple[Iterable[object], float]]


class _Histogram:
    __slots__ = ("counts", "total_us")

    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKETS_US) + 1)
        self.total_us = 0

    def add(self, microseconds: int) -> None:
        self.counts[bisect_left(_BUCKETS_US, microseconds)] += 1
        self.total_us += microseconds


class _Totals:
    def __init__(self) -> None:
        self.by_status: defaultdict[int, int] = defaultdict(int)
        self.prompt = self.cached = self.completion = self.cost_nano = 0
        self.slot_us = self.discarded_us = self.reclaims = self.estimated = 0


class Tallies:
    def __init__(self) -> None:
        self.denied: Counter[str] = Counter()
        self.totals: defaultdict[tuple[str, str | None, str, str, str], _Totals] = defaultdict(_Totals)
        self.waits: defaultdict[tuple[str, str, bool], _Histogram] = defaultdict(_Histogram)
        self.upstream: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self.overhead = _Histogram()

    def count(self, record: Record, overhead: float) -> None:
        series = record.series
        totals = self.totals[series.org, series.team, series.pool, series.model, series.unit]
        totals.by_status[record.status] += 1
        totals.prompt += record.prompt_tokens
        totals.cached += record.cached_tokens
        totals.completion += record.completion_tokens
        totals.cost_nano += record.cost_nano or 0
        totals.slot_us += record.slot_us
        totals.discarded_us += record.discarded_slot_us
        totals.reclaims += record.reclaims
        totals.estimated += record.estimated
        self.waits[series.pool, series.org, record.borrowed].add(record.wait_us)
        self.overhead.add(round(overhead * 1e6))
        if record.instance:
            self.upstream[series.model].add(record.latency_us - record.wait_us)


class GatewayCollector(Collector):
    """Collect on the event loop: it reads live state."""

    def __init__(self, site: Callable[[], Site], tallies: Tallies, ledger: Ledger) -> None:
        self._site = site
        self._tallies = tallies
        self._ledger = ledger

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._fair_share(self._site())
        yield from self._instances(self._site())
        yield from self._accounting()

    def _requests(self) -> Iterator[Metric]:
        tallies = self._tallies
        labels = "org team pool model"
        totals = [(key[:4], key[4], one) for key, one in tallies.totals.items()]

        def total(name: str, text: str, read: Callable[[_Totals], float]) -> Metric:
            sums: defaultdict[tuple[object, ...], float] = defaultdict(float)
            for key, _, one in totals:  # a reload may have changed a model's unit
                sums[key] += read(one)
            return metric(name, text, labels, sums.items())

        statuses = (((*key, code), count) for key, _, one in totals for code, count in one.by_status.items())
        yield metric("requests_total", "Requests that asked for a slot.", f"{labels} code", statuses)
        kinds = ("prompt", "cached", "completion")
        tokens = (((*key, kind), getattr(one, kind)) for key, _, one in totals for kind in kinds)
        yield metric("tokens_total", "Tokens billed; prompt includes cached.", f"{labels} type", tokens)
        hours = ((key, one.cost_nano / NANO) for key, unit, one in totals if unit == GPU_HOURS)
        yield metric("gpu_hours_total", "Priced cost, in GPU-hours.", labels, hours)
        money = (((*key, unit), one.cost_nano / NANO) for key, unit, one in totals if unit != GPU_HOURS)
        yield metric("cost_total", "Priced cost, in a currency.", f"{labels} unit", money)
        yield total("slot_seconds_total", "Slot time of the attempts that counted.", lambda one: one.slot_us / 1e6)
        yield total(
            "discarded_slot_seconds_total",
            "Slot time of attempts that were reclaimed or failed.",
            lambda one: one.discarded_us / 1e6,
        )
        yield total("reclaims_total", "Times that a request gave its slots back.", lambda one: one.reclaims)
        yield total("usage_estimated_total", "Requests billed by an estimate.", lambda one: one.estimated)
        denied = (([reason], count) for reason, count in tallies.denied.items())
        yield metric("denied_total", "Errors of llmflow's own, by their code.", "reason", denied)
        yield _histogram("queue_wait_seconds", "Time in the queue.", "pool org borrowed", tallies.waits.items())
        upstream = (([model], one) for model, one in tallies.upstream.items())
        yield _histogram("upstream_seconds", "Time at the engines.", "model", upstream)
        overhead = [((), tallies.overhead)]
        yield _histogram("overhead_seconds", "Time to read, check and rebuild a request.", "", overhead)

    def _fair_share(self, site: Site) -> Iterator[Metric]:
        capacities = ((arena, scheduler.capacity) for arena, scheduler in site.schedulers.items())
        yield metric("pool_capacity", "Slots that the reservations divide.", "pool model", capacities)
        rows = [
            ((*arena, row.account), row)
            for arena, scheduler in site.schedulers.items()
            for row in org_standings(scheduler, site.accounts, trio.current_time())
        ]
        gauges: list[tuple[str, str, Callable[[Standing], float]]] = [
            ("reserved", "Slots reserved.", lambda row: row.reserved),
            ("inflight", "Slots in use.", lambda row: row.running),
            ("inflight_borrowing", "Slots in use beyond the reservation.", lambda row: row.borrowing),
            (
                "borrowed_fraction",
                "The part of its use that is borrowed.",
                lambda row: row.borrowing and row.borrowing / (row.borrowing + row.reserved),
            ),
            ("inflight_tokens", "Estimated tokens of the running requests.", lambda row: row.tokens),
            ("queue_depth", "Requests waiting.", lambda row: row.waiting),
            ("fairshare_usage", "Decayed usage, in slot-seconds.", lambda row: row.usage),
            ("fairshare_level", "Level fairshare: share over usage.", lambda row: row.level_fairshare or 0),
        ]
        for name, text, read in gauges:
            yield metric(name, text, "pool model org", ((key, read(row)) for key, row in rows))

    def _instances(self, site: Site) -> Iterator[Metric]:
        for name, text, attribute in (
            ("upstream_healthy", "1 while the instance takes requests.", "available"),
            ("upstream_inflight", "Its slots in use.", "running"),
            ("upstream_slots", "The slots it may be given, as declared or learned.", "limit"),
            ("upstream_retries_total", "Requests that it failed and another was given.", "retries"),
        ):
            samples = (((one.model, one.name), getattr(one, attribute)) for one in site.upstreams())
            yield metric(name, text, "model upstream", samples)

    def _accounting(self) -> Iterator[Metric]:
        ledger = self._ledger
        for name, text, value in (
            ("spooled", "This process's records that wait for PostgreSQL.", ledger.spooled),
            ("spooled_bytes", "The size of the spool.", ledger.spooled_bytes),
            ("queue_length", "Records held in memory because the disk refused them.", len(ledger.unwritten)),
            ("store_up", "0 while records cannot be stored.", ledger.store_reachable),
            ("written_total", "Records stored.", ledger.stored),
            ("replayed_total", "Records stored on behalf of a process that ended.", ledger.replayed),
            ("failed_total", "Damaged records, set aside in a .corrupt file.", ledger.damaged),
        ):
            yield metric(f"accounting_{name}", text, "", [((), value)])


def _label_values(values: Iterable[object]) -> list[str]:
    return [str(value).lower() if isinstance(value, bool) else str(value or "") for value in values]


def metric(name: str, text: str, labels: str, samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"llmflow_{name}", text, labels=labels.split())
    for values, number in samples:
        family.add_metric(_label_values(values), number)
    return family


def _histogram(name: str, text: str, labels: str, samples: Iterable[tuple[Iterable[object], _Histogram]]) -> Metric:
    family = HistogramMetricFamily(f"llmflow_{name}", text, labels=labels.split())
    bounds = [*(str(bound / 1e6) for bound in _BUCKETS_US), "+Inf"]
    for values, histogram in samples:
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        family.add_metric(_label_values(values), buckets, histogram.total_us / 1e6)
    return family
