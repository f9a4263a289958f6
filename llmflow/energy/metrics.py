"""The Prometheus metrics of energy."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from llmflow.energy.metering import Metering
from llmflow.gateway.metrics import metric


class EnergyCollector(Collector):
    def __init__(self, metering: Metering) -> None:
        self._metering = metering

    def collect(self) -> Iterator[Metric]:
        metering, meter = self._metering, self._metering.meter
        joules = ((labels, millijoules / 1000) for labels, millijoules in meter.millijoules.items())
        yield metric("energy_joules_total", "What the GPUs drew, active or idle.", "model kind", joules)
        scrapes = (([name], metering.outcomes[name]) for name in ("ok", "error") if metering.outcomes)
        yield metric("energy_scrapes_total", "Readings of DCGM exporters.", "outcome", scrapes)
        working = (([url], int(not trouble)) for url, trouble in metering.troubles.items())
        yield metric("energy_exporter_up", "1 if it showed all the GPUs that are metered there.", "exporter", working)
        resets = [((), meter.resets)] if metering.outcomes else []
        yield metric("energy_counter_resets_total", "Times that a GPU's counter started again.", "", resets)
