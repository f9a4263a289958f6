"""Keeps one model's instances in step with its jobs.

A job is admitted once it is trusted, runs and lists the model. It is drained when a listing no longer vouches
for it, when its time limit nears, or when it stops answering. A failed poll changes nothing.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import httpx
import trio

from llmflow.audit.events import Event
from llmflow.cluster.claims import Claim, instance_url, judge
from llmflow.cluster.polling import Poller
from llmflow.cluster.sources.source import Listing, SlurmError
from llmflow.config.slurm import ModelJobs
from llmflow.gateway.core import Gateway
from llmflow.gateway.health import engine_client
from llmflow.gateway.upstreams import Placement, Upstream

log = logging.getLogger(__name__)

PROBE_INTERVAL = 2.0


@dataclass(eq=False)
class Member:
    claim: Claim
    upstream: Upstream


class Discovery:
    rules: ModelJobs
    poller: Poller

    def __init__(self, model: str, gateway: Gateway) -> None:
        self.model = model
        self.claims: list[Claim] = []
        self.members: dict[int, Member] = {}  # by job
        self.draining: list[Member] = []
        self.retiring: Collection[int] = ()
        self.not_ready: dict[int, str] = {}  # why, for the jobs that were tried
        self.rejections: Counter[str] = Counter()
        self._gateway = gateway
        self._judged: Listing | None = None
        self._rejected: set[int] = set()
        self._doubted_at = -math.inf

    def configure(self, rules: ModelJobs, poller: Poller) -> None:
        self.rules, self.poller, self._judged = rules, poller, None
        self._doubted_at = trio.current_time()
        poller.hurry()

    def review(self) -> None:
        listing = self.poller.listing
        if listing and listing is not self._judged:
            self._judge(listing)
        claims, served = {claim.endpoint: claim for claim in self.claims}, self._gateway.site.routes[self.model]
        for member in list(self.members.values()):
            upstream, claim = member.upstream, claims.get(member.claim.endpoint)
            member.claim = claim or member.claim
            if reason := self._unfit(claim) or upstream.unhealthy or upstream.hung:
                self._drain(member, reason)
            elif member.claim.capacity != upstream.declared or upstream not in served.upstreams:
                self._drain(member, "it has changed")
            if upstream.unhealthy or upstream.hung:
                # Its job may have ended, and its port may be someone else's by now.
                self._doubted_at = trio.current_time()
            if upstream.unhealthy or not upstream.available:
                self.poller.hurry()
        for member in [member for member in self.draining if not member.upstream.running]:
            self.draining.remove(member)
            self.audit("member_removed", job_id=member.claim.job.id)

    def audit(self, action: str, **facts: object) -> None:
        self._gateway.audit.note(Event("system", f"slurm.{action}", target=self.model, after=facts))

    def requests_on(self, job_id: int) -> int:
        everyone = (*self.members.values(), *self.draining)
        return sum(member.upstream.running for member in everyone if member.claim.job.id == job_id)

    async def keep_admitting(self) -> None:
        while True:
            self.review()
            async with trio.open_nursery() as nursery:
                for claim in self._candidates():
                    nursery.start_soon(self._try_to_admit, claim)
            with trio.move_on_after(min(PROBE_INTERVAL, self.rules.interval)):
                await self.poller.next_poll()

    def _judge(self, listing: Listing) -> None:
        verdict = judge(listing.jobs, self.model, self.rules, self.rules.users or [listing.caller or ""])
        hidden = [one.claim for one in self.members.values() if listing.may_hide(one.claim.job.id, one.claim.job.user)]
        self.claims, self._judged = [*hidden, *verdict.trusted], listing
        self.not_ready = {job.id: self.not_ready[job.id] for job, *_ in self.claims if job.id in self.not_ready}
        self._rejected &= listing.seen
        for job, reason in verdict.rejected:
            if job.id not in self._rejected:
                self._rejected.add(job.id)
                self.rejections[reason] += 1
                message = "Job %d of %r claims %s, and is ignored: its %s is not allowed."
                log.warning(message, job.id, job.user, self.model, reason)
                self.audit("job_rejected", job_id=job.id, user=job.user, reason=reason)

    def _unfit(self, claim: Claim | None) -> str:
        if claim is None or claim.job.phase != "running" or not claim.port:
            return "Slurm no longer shows it serving"
        if claim.job.id in self.retiring:
            return "it is scaled away"
        return "its time limit is near" if time.time() >= claim.drains_at else ""

    def _candidates(self) -> list[Claim]:
        polled_at = self.poller.polled_at
        if polled_at < self._doubted_at or trio.current_time() - polled_at > self.rules.stale_after:
            return []
        # Array tasks on one node have one port between them, and the first to start holds it.
        holders: dict[tuple[str, int | None], Claim] = {}
        for claim in sorted(self.claims, key=lambda claim: (claim.job.id not in self.members, claim.job.start)):
            if claim.job.phase == "running":
                holders.setdefault((claim.job.node, claim.port), claim)
        return [claim for claim in holders.values() if claim.job.id not in self.members and not self._unfit(claim)]

    async def _try_to_admit(self, claim: Claim) -> None:
        job = claim.job
        try:
            url = instance_url(self.rules.scheme, await self.poller.address(job.node), claim.port or 0)
            problem = await self._probe(url) if url else f"the address of {job.node} is not a host name"
        except SlurmError as error:
            url, problem = None, str(error)
        if problem:
            self.not_ready[job.id] = problem
        elif url and claim in self._candidates():
            self.not_ready.pop(job.id, None)
            placement = Placement(claim.capacity, claim.gpus or None, job.id, job.node)
            upstream = self._gateway.attach(self.model, f"job-{job.id}", url, placement)
            self.members[job.id] = Member(claim, upstream)
            log.info("%s is admitted, with %d slots.", upstream, claim.capacity)
            self.audit("member_added", **placement._asdict())

    async def _probe(self, url: str) -> str:
        """Why it is not ready, if it is not."""
        settings = self._gateway.site.settings
        model = settings.model[self.model]
        served_name = model.upstream_model or self.model
        headers = {"authorization": f"Bearer {model.key_file.value}"} if model.key_file else {}
        with trio.move_on_after(settings.health.timeout):
            try:
                async with engine_client(url) as client:
                    for path in (settings.health.path, "/v1/models"):
                        if (answer := await client.get(path, headers=headers)).status_code != 200:
                            return f"{path} answers {answer.status_code}"
                names = [card["id"] for card in answer.json()["data"]]
            except httpx.HTTPError:
                return f"{url} cannot be reached"
            except (ValueError, KeyError, TypeError):
                names = []
            return "" if served_name in names else f'it does not serve "{served_name}"'
        return f"{url} does not answer"

    def _drain(self, member: Member, reason: str) -> None:
        log.info("%s is draining: %s.", member.upstream, reason)
        self.audit("member_drained", job_id=member.claim.job.id, reason=reason)
        del self.members[member.claim.job.id]
        self.draining.append(member)
        self._gateway.detach(member.upstream)
