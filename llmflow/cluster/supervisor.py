"""Everything that follows Slurm, started and stopped as the configuration asks. With no slurm block, nothing runs."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from llmflow.cluster.fleet import Fleet
from llmflow.cluster.job_keys import JobKeys
from llmflow.cluster.logins import Logins
from llmflow.cluster.mirroring import Mirroring
from llmflow.cluster.polling import Poller
from llmflow.cluster.reading import Reader, source_of
from llmflow.cluster.sources.source import Source
from llmflow.cluster.targets import Target, read_targets
from llmflow.config.slurm import ModelJobs
from llmflow.gateway.core import Gateway

log = logging.getLogger(__name__)

STORE_TIMEOUT = 60
JOB_KEY_INTERVAL = 30
PAUSE_AFTER_A_BUG = 10

Task = Callable[[], Awaitable[None]]


class Supervisor:
    _nursery: trio.Nursery

    def __init__(self, gateway: Gateway) -> None:
        self.reader = Reader()
        self.logins = Logins()
        self.mirroring = Mirroring(gateway, self.reader)
        self.job_keys = JobKeys(gateway)
        self.fleets: dict[str, Fleet] = {}
        self.pollers: dict[Source, Poller] = {}
        self._gateway = gateway
        self._targets: dict[str, Target] = {}
        self._tasks: dict[object, trio.CancelScope] = {}

    async def load(self) -> None:
        """Before the gateway runs, so that past usage finds its accounts."""
        await self.mirroring.load()
        self._targets = await self._gateway.database.run(read_targets, STORE_TIMEOUT)
        await self.job_keys.load()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            self.reconfigure()
            task_status.started()
            await trio.sleep_forever()

    def reconfigure(self) -> None:
        """Call it straight after the gateway's own, with no checkpoint between."""
        settings = self._gateway.site.settings
        cluster, tasks = settings.slurm, dict[object, Task]()
        readers: defaultdict[Source, dict[str, ModelJobs]] = defaultdict(dict)
        for name, model in settings.model.items():
            if model.slurm:
                readers[source_of(model.slurm.access(cluster))][name] = model.slurm
        if cluster and cluster.mirror:
            readers.setdefault(source_of(cluster), {})
        self.pollers = {source: self.pollers.get(source) or Poller(source, self.reader) for source in readers}

        earlier, self.fleets = self.fleets, {}
        for source, models in readers.items():
            poller = self.pollers[source]
            poller.configure(
                [user for rules in models.values() for user in rules.users or ()],
                min((rules.interval for rules in models.values()), default=JOB_KEY_INTERVAL),
                min((rules.stale_after for rules in models.values()), default=float("inf")),
            )
            tasks[poller] = poller.run
            for name, rules in models.items():
                fleet = earlier.pop(name, None) or Fleet(name, self._gateway, self._targets.get(name))
                fleet.discovery.configure(rules, poller)
                self.fleets[name], tasks[fleet] = fleet, fleet.run
        for name, fleet in earlier.items():
            if left := " ".join(str(claim.job.id) for claim in fleet.discovery.claims):
                log.warning("%s no longer takes jobs, and its own still hold their GPUs. Run: scancel %s", name, left)
        self._targets |= {name: fleet.scaler.target for name, fleet in earlier.items()}
        self._gateway.path.wakers = {name: fleet.wake for name, fleet in self.fleets.items()}
        if cluster and cluster.mirror:
            poller = self.pollers[source_of(cluster)]
            tasks[self.job_keys, poller] = partial(self.job_keys.keep_revoking, poller)
            tasks[self.mirroring, cluster.mirror.interval] = partial(
                self.mirroring.keep_syncing, cluster.mirror.interval
            )
        self._run_only(tasks)

    def _run_only(self, tasks: dict[object, Task]) -> None:
        for name in self._tasks.keys() - tasks.keys():
            self._tasks.pop(name).cancel()
        for name in tasks.keys() - self._tasks.keys():
            self._tasks[name] = trio.CancelScope()
            self._nursery.start_soon(_keep_running, tasks[name], self._tasks[name])


async def _keep_running(task: Task, scope: trio.CancelScope) -> None:
    """A fault in following Slurm must not end the requests that are being served."""
    with scope:
        while True:
            await trio.lowlevel.checkpoint()
            try:
                await task()
            except Exception:
                if not scope.cancel_called:  # or its model has just left the configuration
                    log.exception("Unexpected error in following Slurm. Starting again.")
            await trio.sleep(PAUSE_AFTER_A_BUG)
