"""What runs beside the request path, and is shown or steered through the admin API."""

from llmflow.audit.metrics import AuditCollector
from llmflow.cluster.metrics import SlurmCollector
from llmflow.cluster.supervisor import Supervisor
from llmflow.energy.metering import Metering
from llmflow.energy.metrics import EnergyCollector
from llmflow.gateway.core import Gateway
from llmflow.reports.service import Reports


class Services:
    def __init__(self, gateway: Gateway) -> None:
        self.slurm = Supervisor(gateway)
        self.metering = Metering(gateway, self.slurm)
        self.reports = Reports(gateway, gateway.exports)
        self.collectors = [
            gateway.collector,
            SlurmCollector(self.slurm),
            EnergyCollector(self.metering),
            AuditCollector(gateway.audit),
        ]
