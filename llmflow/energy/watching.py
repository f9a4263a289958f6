"""Which instances are metered just now, on which GPUs, and whether they have been at work."""

import logging
import math
import time
from collections.abc import Iterator

import trio

from llmflow.cluster.claims import Claim, instance_url
from llmflow.cluster.discovery import Discovery
from llmflow.cluster.sources.source import SlurmError
from llmflow.cluster.supervisor import Supervisor
from llmflow.energy.allocations import read_allocation
from llmflow.energy.meter import Instance, Watched
from llmflow.gateway.core import Gateway
from llmflow.gateway.upstreams import Upstream

log = logging.getLogger(__name__)

RETRY_AFTER = 60

_Run = tuple[int, int]  # a job and its start, since a requeued job has other GPUs


class Watchlist:
    def __init__(self, gateway: Gateway, supervisor: Supervisor) -> None:
        self._gateway = gateway
        self._supervisor = supervisor
        self._addresses: dict[_Run, dict[str, list[int]]] = {}  # the GPUs at each
        self._failed_at: dict[_Run, float] = {}
        self._running: set[Upstream] = set()
        self._looked_at = trio.current_time()

    @property
    def configured(self) -> bool:
        return any(
            (model.slurm and model.slurm.dcgm_port) or any(upstream.dcgm_url for upstream in model.upstream.values())
            for model in self._gateway.site.settings.model.values()
        )

    def look(self) -> list[Watched]:
        """An instance is busy if it has had a request since the last look."""
        site, running, watched = self._gateway.site, set(), []

        def busy(upstream: Upstream) -> bool:
            if upstream.running:
                running.add(upstream)
            return upstream in running or upstream in self._running or upstream.heard_at > self._looked_at

        for upstream in site.upstreams():
            model = site.settings.model[upstream.model]
            own = model.upstream.get(upstream.name)
            if own and own.dcgm_url and upstream.placement.job_id is None:
                instance = Instance(upstream.model, model.pool, upstream.name)
                watched.append(Watched(instance, {own.dcgm_url: own.dcgm_gpus}, busy(upstream)))
        for discovery, claim, upstreams in self._jobs():
            job, port = claim.job, discovery.rules.dcgm_port or 0
            found = self._addresses.get((job.id, job.start), {})
            gpus = {url: found[address] for address in found if (url := instance_url("http", address, port))}
            instance = Instance(discovery.model, site.settings.model[discovery.model].pool, f"job-{job.id}", job.id)
            watched.append(Watched(instance, gpus, sum(map(busy, upstreams)) > 0))
        self._running, self._looked_at = running, trio.current_time()
        return watched

    async def locate_jobs(self) -> None:
        """Ask Slurm about the jobs whose GPUs are not known yet."""
        jobs = {(claim.job.id, claim.job.start): discovery.poller for discovery, claim, _ in self._jobs()}
        self._addresses = {run: found for run, found in self._addresses.items() if run in jobs}
        self._failed_at = {run: when for run, when in self._failed_at.items() if run in jobs}
        for run, poller in jobs.items():
            if run in self._addresses or trio.current_time() < self._failed_at.get(run, -math.inf) + RETRY_AFTER:
                continue
            try:
                allocation = await self._supervisor.reader.call(read_allocation, poller.source, run[0])
                found: dict[str, list[int]] = {}
                for node, indexes in allocation.items():
                    found.setdefault(await poller.address(node), []).extend(indexes)
                self._addresses[run] = found
            except SlurmError as error:
                if run not in self._failed_at:
                    log.warning("The energy of job %d is not measured. %s", run[0], error)
                self._failed_at[run] = trio.current_time()

    def _jobs(self) -> Iterator[tuple[Discovery, Claim, list[Upstream]]]:
        """Those that surely hold their GPUs, from start-up on. An old listing is no proof, but an answer is."""
        for fleet in self._supervisor.fleets.values():
            discovery = fleet.discovery
            if not discovery.rules.dcgm_port:
                continue
            fresh = not discovery.poller.failure and (
                trio.current_time() - discovery.poller.polled_at <= discovery.rules.stale_after
            )
            for claim in discovery.claims:
                job, everyone = claim.job, (*discovery.members.values(), *discovery.draining)
                held = job.phase == "running" and not 0 < job.end <= time.time()
                if held and (fresh or job.id in discovery.members):
                    yield discovery, claim, [one.upstream for one in everyone if one.claim.job.id == job.id]
