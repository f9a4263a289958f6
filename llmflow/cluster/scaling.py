"""Brings one model to the number of jobs that is wanted, by draining and cancelling, and by submitting.

`llmflow scale` sets that number and a ceiling. Without a `launch` block the work ends once it is reached. With one,
the number is kept up, falls when the model is idle, and rises with demand as far as the ceiling.
"""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import trio

from llmflow.cluster import submitting
from llmflow.cluster.claims import Claim
from llmflow.cluster.discovery import Discovery
from llmflow.cluster.planning import is_expiring, plan
from llmflow.cluster.sources.source import Job, Listing, SlurmError
from llmflow.cluster.targets import Target, store_target
from llmflow.config.slurm import MAX_JOBS, Launch
from llmflow.errors import Refusal
from llmflow.gateway.core import Gateway
from llmflow.store.database import StoreUnavailable

log = logging.getLogger(__name__)

STORE_TIMEOUT = 10
STABLE_AFTER = 300  # of serving, when earlier failures stop counting
USUAL_START = 180.0
CANCEL_AGAIN_AFTER = 60


@dataclass
class _Life:
    """Times are the event loop's."""

    first_seen: float
    answered_or_pending_at: float
    claim: Claim | None = None  # None until a listing has it
    ready_at: float | None = None
    retiring_since: float | None = None
    cancelled: bool = False
    cancel_after: float = -math.inf


@dataclass(frozen=True)
class Failure:
    message: str
    log_tail: str


class Scaler:
    def __init__(self, discovery: Discovery, gateway: Gateway, target: Target | None) -> None:
        self.target = self._stored = target or Target(0, None, settled=True)
        self.failure: Failure | None = None
        self.failures_in_a_row = 0
        self._discovery = discovery
        self._gateway = gateway
        self._lives: dict[int, _Life] = {}
        self._turn = trio.Lock()
        self._submit_after = -math.inf
        self._start_takes = USUAL_START
        self._used_at = self._unqueued_at = trio.current_time()
        self._last_ticket = 0

    @property
    def _launch(self) -> Launch | None:
        return self._discovery.rules.launch

    @property
    def ceiling(self) -> int:
        most = self._launch.max if self._launch else MAX_JOBS
        return most if self.target.ceiling is None else min(most, self.target.ceiling)

    @property
    def wanted(self) -> int:
        return min(self.ceiling, max(self.target.wanted, self._launch.min if self._launch else 0))

    @property
    def can_wake(self) -> bool:
        return bool(self._launch and self.ceiling)

    @property
    def is_starting(self) -> bool:
        return bool(self.wanted and (self._launch or not self.target.settled)) or bool(self._coming())

    def seconds_to_start(self) -> int:
        now = trio.current_time()
        begun_at = min((life.first_seen for life in self._coming()), default=max(now, self._submit_after))
        return max(10, round(begun_at + self._start_takes - now))

    def wake(self) -> None:
        self._used_at = trio.current_time()
        if self.can_wake and not self.wanted:
            log.info("%s is wanted, and is woken.", self._discovery.model)
            self.target = replace(self.target, wanted=1)

    async def scale(self, count: int) -> None:
        """It submits at once, and the draining goes on afterwards."""
        model, rules = self._discovery.model, self._discovery.rules
        if count and not rules.template:
            message = f'{model} has nothing to submit. Add to its slurm block: template = "FILE.sbatch"'
            raise Refusal(409, "no_template", message)
        if rules.launch and count > rules.launch.max:
            raise Refusal(400, "above_max", f"{model} may have {rules.launch.max} jobs at most. Raise its launch max.")
        self.target, self._used_at = Target(count, count, settled=False), trio.current_time()
        self._submit_after, self.failures_in_a_row, self.failure = -math.inf, 0, None
        try:
            await self._discovery.poller.fresh_listing()
        except SlurmError as error:
            raise SlurmError(f"{error} {model} will be scaled to {count} once Slurm answers.") from None
        await self.step()
        if self.failure:
            raise SlurmError(self.failure.message)

    def job_states(self) -> dict[int, str]:
        def state(job_id: int, life: _Life) -> str:
            if life.cancelled or life.claim is None:
                return "is cancelled" if life.cancelled else "is submitted"
            if job_id in self._discovery.members:
                return "is serving"
            if life.retiring_since is not None or time.time() >= life.claim.drains_at:
                return f"is draining ({self._discovery.requests_on(job_id)} slots in use)"
            if life.claim.job.phase != "running":
                return f"is {life.claim.job.states[-1].lower()} ({life.claim.job.reason})"
            return f"is starting ({self._discovery.not_ready.get(job_id, 'it has announced no port')})"

        return {job_id: state(job_id, life) for job_id, life in sorted(self._lives.items())}

    async def step(self) -> None:
        async with self._turn:
            discovery, poller = self._discovery, self._discovery.poller
            discovery.review()
            if poller.listing and not poller.failure:  # or we might submit what exists already
                await self._follow_jobs(poller.listing, poller.polled_at)
                if self._launch:
                    self._follow_demand(self._launch)
                if self._launch or not self.target.settled:
                    await self._act()
            if (target := self.target) != self._stored:
                with suppress(StoreUnavailable):
                    store = partial(store_target, discovery.model, self._stored, target)
                    await self._gateway.database.run(store, STORE_TIMEOUT)
                    self._stored = target

    def _coming(self) -> list[_Life]:
        lives = (life for life in self._lives.values() if not life.cancelled and life.retiring_since is None)
        return [life for life in lives if life.claim is None or time.time() < life.claim.drains_at]

    async def _follow_jobs(self, listing: Listing, polled_at: float) -> None:
        now, claims = trio.current_time(), {claim.job.id: claim for claim in self._discovery.claims}
        for job_id, claim in claims.items():
            life = self._lives.setdefault(job_id, _Life(now, now))
            life.claim, serving = claim, job_id in self._discovery.members
            if serving or claim.job.phase != "running" or life.retiring_since is not None:
                life.answered_or_pending_at = now
            if serving and life.ready_at is None:
                life.ready_at = now
                if now - life.first_seen > 5:  # or it was up before we were
                    self._start_takes = now - life.first_seen
            if serving and now - (life.ready_at or now) > STABLE_AFTER and life.first_seen > self._submit_after:
                self.failures_in_a_row, self.failure = 0, None
        for job_id, life in list(self._lives.items()):
            if job_id not in claims and polled_at > life.first_seen:
                del self._lives[job_id]
                if not life.cancelled and not (life.claim and time.time() >= life.claim.drains_at):
                    await self._lost(job_id, life, listing)
            elif self._launch and not life.cancelled and now - life.answered_or_pending_at > self._launch.start_timeout:
                life.answered_or_pending_at = now
                await self._fail(f"Job {job_id} {self.job_states()[job_id]} after start_timeout.", job_id, life)
                await self._cancel(job_id)

    async def _lost(self, job_id: int, life: _Life, listing: Listing) -> None:
        job = next((job for job in listing.jobs if job.id == job_id), None)
        if life.claim is None and (job.phase != "ended" if job else job_id not in listing.seen):
            problem = (
                f"runs as {job.user} in {job.account} and {job.partition}, not all trusted. Correct the template"
                if job
                else "is hidden from llmflow. With PrivateData, read Slurm as the gateway's user or as an operator"
            )
            await self._fail(f"Job {job_id} {problem}.")
            with suppress(SlurmError):  # it would hold its GPUs for nothing
                await trio.to_thread.run_sync(submitting.cancel, Job(job_id, "", "", "", "", "", ()))
        elif life.ready_at is None or self._launch:
            await self._fail(f"Job {job_id} ended ({', '.join(job.states) if job else 'state unknown'}).", job_id, life)

    async def _fail(self, message: str, job_id: int | None = None, life: _Life | None = None) -> None:
        model, rules, tail = self._discovery.model, self._discovery.rules, ""
        if job_id and rules.template:
            key, path = self._gateway.site.settings.model[model].key_file, submitting.log_path(rules, job_id)
            tail = await trio.to_thread.run_sync(submitting.log_tail, path, key.value if key else None)
            message += f" Its log is {path}."
        self.failure = Failure(message, tail)
        self._discovery.audit("job_failed", message=message)
        if self._launch:
            self._submit_after = trio.current_time() + self._launch.back_off * 2 ** min(self.failures_in_a_row, 6)
        self.failures_in_a_row += 1
        # The log of a job that has served may quote a prompt, so only an operator is shown that.
        log.error("%s: %s%s", model, message, f" It ends:\n{tail}" if tail and life and life.ready_at is None else "")

    def _follow_demand(self, launch: Launch) -> None:
        now, lane = trio.current_time(), self._gateway.site.routes[self._discovery.model].lane
        last_ticket = max((instance.last_ticket for instance in lane.instances), default=0)
        if last_ticket != self._last_ticket or any(instance.running for instance in lane.instances):
            self._used_at, self._last_ticket = now, last_ticket
        if not lane.waiting or len(self._discovery.members) < self.wanted:
            self._unqueued_at = now
        if now - self._unqueued_at >= launch.grow_after and self.wanted < self.ceiling:
            log.info("%s has a queue, and gets another job.", self._discovery.model)
            self.target, self._unqueued_at = replace(self.target, wanted=self.wanted + 1), now
        elif now - self._used_at >= launch.idle_after and self.wanted > launch.min:
            log.info("%s is idle, and goes down to %d jobs.", self._discovery.model, launch.min)
            self.target = replace(self.target, wanted=launch.min)

    async def _act(self) -> None:
        discovery, target, now = self._discovery, self.target, trio.current_time()
        lives = {job_id: life for job_id, life in self._lives.items() if not life.cancelled}
        claims = [life.claim for life in lives.values() if life.claim]
        lead = self._launch.lead if self._launch else 0
        todo = plan(claims, discovery.members, self.wanted, lead, time.time())
        unseen = len(lives) - len(claims)
        discovery.retiring = todo.retire | (self._lives.keys() - lives.keys())
        discovery.review()
        for job_id, life in lives.items():
            life.retiring_since = (life.retiring_since or now) if job_id in todo.retire else None
            overdue = now - (life.retiring_since or now) >= discovery.rules.drain_timeout
            if job_id in todo.retire and (overdue or not discovery.requests_on(job_id)):
                await self._cancel(job_id)
        failures = self.failures_in_a_row
        for _ in range(todo.submit - unseen if now >= self._submit_after else 0):
            if failures == self.failures_in_a_row and (self._launch or not failures):
                await self._submit()
        expiring = any(is_expiring(claim, lead, time.time()) for claim in claims)
        given_up = not self._launch and self.failures_in_a_row and not todo.retire
        if self.target is target and (given_up or not (todo.submit or todo.retire or expiring)):
            self.target = replace(target, settled=True)

    async def _submit(self) -> None:
        discovery = self._discovery
        try:
            job_id = await trio.to_thread.run_sync(submitting.submit, discovery.model, discovery.rules)
        except SlurmError as error:
            await self._fail(str(error))
        else:
            log.info("%s: submitted job %d.", discovery.model, job_id)
            discovery.audit("job_submitted", job_id=job_id)
            self._lives[job_id] = _Life(trio.current_time(), trio.current_time())
        discovery.poller.hurry()

    async def _cancel(self, job_id: int) -> None:
        life = self._lives[job_id]
        if life.claim and trio.current_time() >= life.cancel_after:
            try:
                await trio.to_thread.run_sync(submitting.cancel, life.claim.job)
            except SlurmError as error:
                log.error("%s: %s", self._discovery.model, error)
                life.cancel_after = trio.current_time() + CANCEL_AGAIN_AFTER
            else:
                log.info("%s: cancelled job %d, with %d wanted.", self._discovery.model, job_id, self.wanted)
                self._discovery.audit("job_cancelled", job_id=job_id)
                life.cancelled = True
            self._discovery.poller.hurry()
