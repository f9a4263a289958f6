"""The Prometheus metrics of the audit log and of the exports."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmflow.audit.service import AuditLog


class AuditCollector(Collector):
    """Collect on the event loop: it reads live state."""

    def __init__(self, audit: AuditLog) -> None:
        self._audit = audit

    def collect(self) -> Iterator[Metric]:
        audit = self._audit
        steps, exports = ("store", "sign", "anchor", "prune"), audit.settings().export
        yield _counts("audit_failures", "Attempts that failed, and are repeated.", "step", steps, audit.failures)
        yield GaugeMetricFamily("llmflow_audit_waiting", "Events not yet in PostgreSQL.", len(audit.backlog))
        yield CounterMetricFamily("llmflow_audit_dropped", "Events lost for want of room.", audit.backlog.dropped)
        yield CounterMetricFamily(
            "llmflow_audit_prune_refused", "Prunes given up since the log did not verify.", audit.prunes_refused
        )
        yield from self._anchor()
        yield _counts("export_failed", "Calls to an export that failed.", "export", exports, audit.exports.failed)
        yield _counts("export_dropped", "Writes refused by queue_size.", "export", exports, audit.exports.refused)

    def _anchor(self) -> Iterator[Metric]:
        anchoring, age = self._audit.anchoring, None
        if anchoring and anchoring.newest:
            with suppress(ValueError):
                age = time.time() - datetime.fromisoformat(anchoring.newest.time).timestamp()
        lags, diverged = (int(self._audit.anchor_lags), int(anchoring.diverged)) if anchoring else (None, None)
        for name, text, value in (
            ("age_seconds", "Since the newest anchored checkpoint was signed. It grows while the log is idle.", age),
            ("lagging", "1 when anchoring has been failing for longer than anchor_max_lag.", lags),
            ("diverged", "1 when the anchor was found to hold a checkpoint that the database lacks.", diverged),
        ):
            yield GaugeMetricFamily(f"llmflow_audit_anchor_{name}", text, value)


def _counts(name: str, text: str, label: str, values: Iterable[str], counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"llmflow_{name}", text, labels=[label])
    for value in values:
        family.add_metric([value], counts.get(value, 0))
    return family
