"""The audit log's work in a running gateway: storing, signing, anchoring, pruning and verifying.

Each has its own task, so an export that hangs delays no signature. Idle, they make a few small queries
in each checkpoint interval.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

import psycopg
import trio

from llmflow.audit import checkpoints, keys, retention
from llmflow.audit.anchors import Anchoring, list_anchors
from llmflow.audit.backlog import Backlog
from llmflow.audit.chain import LAST_POSSIBLE
from llmflow.audit.events import Event
from llmflow.audit.verification import Verdict, verify
from llmflow.config.settings import Settings
from llmflow.errors import OperatorError, Refusal
from llmflow.exports.exports import ExportError, Exports
from llmflow.store.database import Database

log = logging.getLogger(__name__)

GATHER = 0.05  # a burst of events shares one commit
STORE_RETRY = 1.0
ANCHOR_RETRY = 30.0
TIMEOUT = 10
PRUNE_TIMEOUT = 600


class AuditLog:
    def __init__(self, database: Database, settings: Callable[[], Settings], exports: Exports) -> None:
        self.settings = settings
        self.exports = exports
        self.backlog = Backlog(database)
        self.failures: Counter[str] = Counter()
        self.prunes_refused = 0
        self.anchoring: Anchoring | None = None
        self._database = database
        self._failing: set[str] = set()
        self._signed = trio.Event()
        self._exporting = trio.Lock()
        self._verifying = trio.Lock()

    def note(self, event: Event) -> None:
        """For an event that is not part of a transaction. Call it on the event loop; it does not wait."""
        self.backlog.add(event)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        keys.signing_key(self.settings(), generate=True)
        async with trio.open_nursery() as nursery:
            for keep_on in (self._keep_storing, self._keep_signing, self._keep_anchoring, self._keep_pruning):
                nursery.start_soon(keep_on)
            task_status.started()

    async def flush(self) -> None:
        """Store, sign and anchor all that was noted. A failure is logged, not raised. Give it a deadline."""
        if await self._attempt("store", self.backlog.write) and await self._attempt("sign", self._sign):
            await self._attempt("anchor", self._anchor)

    async def verify(self) -> Verdict:
        """With the gateway's own keys, and against its anchor. Refuses with 429 while another one runs."""
        if self._verifying.locked():
            raise Refusal(429, "verification_running", "The audit log is being verified. Try later.", retry_after=10)
        async with self._verifying:
            return await self._verify()

    async def prune(self, now: datetime) -> None:
        """Never what the anchor lacks, and never a log that does not verify: that would destroy the evidence."""
        audit = self.settings().audit
        find_cut = partial(retention.find_cut, audit.retention, now)
        if not audit.retention or not await self._database.run(partial(find_cut, LAST_POSSIBLE), PRUNE_TIMEOUT):
            return
        async with self._verifying:
            verdict = await self._verify()
        if not verdict.ok:
            self.prunes_refused += 1
            log.error("The audit log is not pruned, since it does not verify. %s", verdict.problems[0])
            self.note(Event("system", "audit.prune_refused", after={"problems": verdict.problems}))
            return
        limit = min(verdict.signed, verdict.anchor_seq or 0) if audit.anchor else verdict.signed
        if through := await self._database.run(partial(find_cut, limit), PRUNE_TIMEOUT):
            key = keys.signing_key(self.settings(), generate=True)
            await self._database.run(partial(retention.cut, through, key), PRUNE_TIMEOUT)

    @property
    def anchor_lags(self) -> bool:
        audit, since = self.settings().audit, self.anchoring.behind_since if self.anchoring else None
        allowed = audit.anchor_max_lag or 3 * audit.checkpoint_interval
        return since is not None and trio.current_time() - since >= allowed

    async def _verify(self) -> Verdict:
        settings = self.settings()
        trusted, name = keys.trusted_keys(settings), settings.audit.anchor
        try:
            anchors = await list_anchors(self.exports, name) if name else []
        except ExportError as error:
            verdict = await verify(self._database, trusted)
            verdict.report(f"The anchors could not be checked. {error}")
            return verdict
        return await verify(self._database, trusted, anchors)

    async def _sign(self) -> None:
        key = keys.signing_key(self.settings(), generate=True)
        await self._database.run(partial(checkpoints.sign_newest, key), TIMEOUT)

    async def _anchor(self) -> None:
        async with self._exporting:
            settings = self.settings()
            if not (name := settings.audit.anchor):
                self.anchoring = None
                return
            if not self.anchoring or self.anchoring.place != (name, settings.export[name]):
                self.anchoring = Anchoring(self._database, self.exports, name, settings.export[name])
            await self.anchoring.catch_up()

    async def _keep_storing(self) -> None:
        while True:
            await self.backlog.wait()
            await trio.sleep(GATHER)
            if not await self._attempt("store", self.backlog.write):
                await trio.sleep(STORE_RETRY)

    async def _keep_signing(self) -> None:
        while True:
            await trio.sleep(self.settings().audit.checkpoint_interval)
            await self._attempt("sign", self._sign)
            self._signed.set()

    async def _keep_anchoring(self) -> None:
        lagged = False
        while True:
            self._signed = trio.Event()
            done = await self._attempt("anchor", self._anchor)
            if self.anchor_lags and not lagged:
                log.error("Checkpoints have gone unanchored for longer than anchor_max_lag. Repair the export.")
                self.note(Event("system", "audit.anchor_lag", target=self.settings().audit.anchor or ""))
            lagged = self.anchor_lags
            with trio.move_on_after(float("inf") if done else ANCHOR_RETRY):
                await self._signed.wait()

    async def _keep_pruning(self) -> None:
        audit = self.settings().audit
        # Soon after the start, or a gateway that is restarted every day would never prune.
        await trio.sleep(min(audit.checkpoint_interval, audit.prune_interval))
        while True:
            await self._attempt("prune", lambda: self.prune(datetime.now(UTC)))
            await trio.sleep(self.settings().audit.prune_interval)

    async def _attempt(self, step: str, work: Callable[[], Awaitable[None]]) -> bool:
        """An outage is logged when it starts and when it ends."""
        try:
            await work()
        except (OperatorError, psycopg.Error, OSError) as error:
            self.failures[step] += 1
            if step not in self._failing:
                log.error("Cannot %s the audit log's entries for now. %s", step, error)
            self._failing.add(step)
            return False
        if step in self._failing:
            log.info("Able to %s the audit log's entries again.", step)
        self._failing.discard(step)
        return True
