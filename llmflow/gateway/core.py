"""The gateway's parts, put together: what the two apps serve, and the tasks that keep it running."""

from datetime import UTC, datetime
from functools import partial

import trio

from llmflow.audit.service import AuditLog
from llmflow.config.credentials import master_key
from llmflow.config.mirror import Mirror
from llmflow.config.settings import Settings
from llmflow.config.sharing import Made
from llmflow.errors import Refusal
from llmflow.exports.exports import Exports
from llmflow.gateway.client_app import ClientApp
from llmflow.gateway.client_keys import ClientKeys
from llmflow.gateway.health import Monitor, engine_client
from llmflow.gateway.history import History
from llmflow.gateway.metrics import GatewayCollector, Tallies
from llmflow.gateway.path import RequestPath
from llmflow.gateway.site import Site
from llmflow.gateway.upstreams import Placement, Upstream
from llmflow.identity.account_rules import AccountRow, read_accounts
from llmflow.identity.directory import Directory
from llmflow.identity.failures import FailureLimit
from llmflow.identity.keyring import Keyring
from llmflow.identity.people import User, read_users
from llmflow.identity.roles import Principal
from llmflow.identity.rotation import Rotation
from llmflow.ledger.ledger import Ledger
from llmflow.ledger.past_usage import read_past_usage
from llmflow.ledger.spool import Spool
from llmflow.store.database import Database, StoreUnavailable
from llmflow.wire.watch import Watch

RESTORE_TIMEOUT = 60
RETRY_PAUSE = 2


class Gateway:
    _tasks: trio.Nursery

    def __init__(self, settings: Settings, database: Database) -> None:
        self.database = database
        self.watch = Watch()
        self.master_key = master_key(settings)
        self.ledger = Ledger(Spool(settings.spool_dir), database, settings.store.spool_max_bytes)
        self.keyring = Keyring(database, settings.key_cache_ttl)
        self.failures = FailureLimit(settings.auth_failures_per_minute)
        self.draining = False
        self.exports = Exports(lambda: self.site.settings)
        self.audit = AuditLog(database, lambda: self.site.settings, self.exports)
        self.rotation = Rotation(database, self.keyring, lambda: (self.site.settings, self.site.accounts))
        self.directory = Directory()
        self.changing = trio.Lock()  # so that the directory takes changes in the store's order
        self._doubted = trio.Event()
        tallies = Tallies()
        self.path = RequestPath(
            Site(settings, None, self.directory, self.watch, trio.current_time()), self.ledger, tallies
        )
        self.history = History(lambda: self.site, database, self.audit.note)
        self.collector = GatewayCollector(lambda: self.site, tallies, self.ledger)
        self.client_app = ClientApp(self.path, ClientKeys(self.keyring, self.failures), tallies, self.trouble)

    @property
    def site(self) -> Site:
        return self.path.site

    def trouble(self) -> str | None:
        """Why it takes no requests, if it does not. Losing the store alone is no reason."""
        return "draining" if self.draining else "the spool is full" if self.ledger.full else None

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._load_directory()
        await self.ledger.flush()
        settings = self.site.settings
        query = partial(read_past_usage, settings.fairshare.half_life, datetime.now(UTC))
        self.site.restore_usage(await self.database.run(query, RESTORE_TIMEOUT), trio.current_time())
        try:
            async with trio.open_nursery() as self._tasks:
                for task in (
                    self.watch.run,
                    self.ledger.run,
                    self.keyring.run,
                    self.history.run,
                    self.rotation.run,
                    self._settle_doubts,
                ):
                    self._tasks.start_soon(task)
                await self._tasks.start(self.audit.run)
                for upstream in self.site.upstreams():
                    self._monitor(upstream)
                task_status.started()
        finally:
            for upstream in self.site.upstreams():
                upstream.connections.close()

    def reconfigure(self, settings: Settings) -> None:
        """All or nothing: whatever can fail comes first."""
        new_master_key = master_key(settings)
        known = set(self.site.upstreams())
        self.path.site = Site(settings, self.site.mirror, self.directory, self.watch, trio.current_time(), self.site)
        self.master_key = new_master_key
        self.keyring.recheck_interval = settings.key_cache_ttl
        self.failures.per_minute = settings.auth_failures_per_minute
        for upstream in set(self.site.upstreams()) - known:
            self._monitor(upstream)

    def follow(self, mirror: Mirror | None) -> None:
        """Take Slurm's accounts into the tree."""
        self.path.site = Site(self.site.settings, mirror, self.directory, self.watch, trio.current_time(), self.site)

    def principal(self, person: str) -> Principal:
        return self.directory.principal(person, self.site.accounts)

    def user_changed(self, user: User) -> None:
        self.directory.put_user(user)
        self.site.callers.forget()

    def account_changed(self, row: AccountRow) -> None:
        self.directory.accounts[row.reference] = row
        if row.name:
            Made(row.reference, row.name, row.parent).add_to(self.site.accounts)
        self.site.callers.forget()

    def doubt_directory(self) -> None:
        """A change may have been committed though it seemed to fail. Read everything again when the store is back."""
        self._doubted.set()

    def attach(self, model: str, name: str, url: str, placement: Placement) -> Upstream:
        """Add an instance that the configuration does not list."""
        upstream, route = Upstream(model, name, url, self.watch), self.site.routes[model]
        upstream.configure(self.site.settings.model[model], placement)
        upstream.nominal_slots = placement.capacity
        route.set_upstreams([*route.upstreams, upstream])
        route.lane.scheduler.refresh(trio.current_time())
        self._monitor(upstream)
        return upstream

    def detach(self, upstream: Upstream) -> None:
        """It gets no new request, not even as a last resort. Those that it has go on."""
        upstream.connections.close()
        route = self.site.routes[upstream.model]
        route.set_upstreams([other for other in route.upstreams if other is not upstream])
        route.lane.scheduler.refresh(trio.current_time())

    def turn_away(self) -> None:
        """End every request with an error that tells SDKs to try again. What was not delivered is not billed."""
        for exchange in self.path.exchanges:
            if exchange.instance and exchange.sent and not (exchange.committed and exchange.stream):
                exchange.discard_attempt(exchange.instance, trio.current_time())
            exchange.interrupt(Refusal(503, "shutting_down", "llmflow is restarting. Try again.", retry_after=5))

    async def _load_directory(self) -> None:
        async with self.changing:
            users = await self.database.run(partial(read_users, None), RESTORE_TIMEOUT)
            rows = await self.database.run(partial(read_accounts, None), RESTORE_TIMEOUT)
            for user in users:
                self.directory.put_user(user)
            self.directory.accounts = {row.reference: row for row in rows}
            self.follow(self.site.mirror)

    async def _settle_doubts(self) -> None:
        while True:
            await self._doubted.wait()
            self._doubted = trio.Event()
            try:
                await self._load_directory()
            except StoreUnavailable:
                self._doubted.set()
                await trio.sleep(RETRY_PAUSE)

    def _monitor(self, upstream: Upstream) -> None:
        monitor = Monitor(upstream, engine_client(upstream.url), lambda: self.site.settings.health)
        self._tasks.start_soon(monitor.run)
