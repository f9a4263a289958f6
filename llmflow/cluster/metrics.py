"""The Prometheus metrics of discovery, scaling and the account mirror."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from llmflow.cluster.supervisor import Supervisor
from llmflow.gateway.metrics import metric


class SlurmCollector(Collector):
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        pollers, fleets = self._supervisor.pollers.values(), self._supervisor.fleets.values()
        outcomes = sum((poller.outcomes for poller in pollers), Counter[str]())
        polls = (([name], outcomes[name]) for name in ("ok", "error") if pollers)
        yield metric("slurm_polls_total", "Polls of Slurm's jobs.", "outcome", polls)
        oldest = [((), min(poller.succeeded_at for poller in pollers))] if pollers else []
        yield metric("slurm_last_success_timestamp_seconds", "When a poll last succeeded.", "", oldest)
        rejected = (((one.model, why), count) for one in fleets for why, count in one.discovery.rejections.items())
        yield metric("slurm_rejected_jobs_total", "Jobs that claimed a model without trust.", "model reason", rejected)
        for name, text, counts in (
            ("jobs", "Trusted jobs, pending or running.", [len(one.discovery.claims) for one in fleets]),
            ("jobs_serving", "Jobs that take requests.", [len(one.discovery.members) for one in fleets]),
            ("jobs_wanted", "Jobs that scaling asks for.", [one.scaler.wanted for one in fleets]),
            ("job_failures", "Jobs that failed in a row.", [one.scaler.failures_in_a_row for one in fleets]),
        ):
            yield metric(f"slurm_{name}", text, "model", zip(([one.model] for one in fleets), counts, strict=True))
        mirroring = self._supervisor.mirroring
        synced = [((), mirroring.synced_at)] if mirroring.synced_at or mirroring.trouble else []
        yield metric("slurm_last_sync_timestamp_seconds", "When the accounts were last in step.", "", synced)
