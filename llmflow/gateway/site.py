"""Everything that one configuration decides, in the form that the request path reads.

A reload builds a new site, which takes over the instances, the requests and the usage of the old one.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llmflow.config import sharing
from llmflow.config.mirror import Mirror
from llmflow.config.settings import GPU_HOURS, Model, Settings
from llmflow.dialects.rebuilding import ModelRules
from llmflow.fairshare.accounts import account_id
from llmflow.fairshare.scheduler import Scheduler
from llmflow.fairshare.tickets import Lane
from llmflow.gateway.affinity import Affinity
from llmflow.gateway.callers import Callers
from llmflow.gateway.upstreams import Placement, Upstream
from llmflow.identity.directory import Directory
from llmflow.identity.keys import member
from llmflow.ledger.records import Prices
from llmflow.wire.watch import Watch


class Route:
    """A model as it is served."""

    def __init__(self, name: str, model: Model, upstreams: list[Upstream], previous: "Route | None") -> None:
        self.name = name
        self.pool = model.pool
        self.lane = Lane([])
        self.rules = ModelRules(
            name,
            frozenset(model.extra_fields),
            frozenset(domain.lower() for domain in model.media_domains),
            model.max_width,
        )
        self.batch = model.request_class == "batch"
        self.prices = Prices.from_settings(model.cost) if model.cost else None
        self.unit = model.cost.unit if model.cost else GPU_HOURS
        self.affinity: Affinity | None = previous.affinity if previous else None
        self.set_upstreams(upstreams)

    def set_upstreams(self, upstreams: list[Upstream]) -> None:
        """Its scheduler must `refresh` afterwards."""
        self.upstreams = upstreams
        self.lane.instances = list(upstreams)
        self.affinity = (self.affinity or Affinity()) if len(upstreams) > 1 else None
        for upstream in upstreams:
            upstream.lane = self.lane


class Site:
    def __init__(
        self,
        settings: Settings,
        mirror: Mirror | None,
        directory: Directory,
        watch: Watch,
        now: float,
        previous: "Site | None" = None,
    ) -> None:
        self.settings = settings
        self.mirror = mirror
        self.limits = settings.limits
        self.max_body_bytes = settings.limits.max_body_bytes
        self.accounts = sharing.account_tree(settings, mirror, directory.made_accounts())
        self.rules: dict[str, ModelRules] = {}
        self.callers = Callers(settings, self.accounts, directory, self.rules)
        kept = {(one.model, one.name, one.url): one for one in (previous.upstreams() if previous else ())}
        self.routes: dict[str, Route] = {}
        for name, model in settings.model.items():
            upstreams = []
            for label, described in model.upstream.items():
                identity = (name, label, described.base_url)
                upstreams.append(kept.pop(identity) if identity in kept else Upstream(*identity, watch))
                upstreams[-1].configure(model, Placement(described.capacity, described.gpus), described.key_file)
            for identity, upstream in list(kept.items()):
                if upstream.model == name and model.slurm and upstream.placement.job_id:
                    upstreams.append(kept.pop(identity))
                    upstream.configure(model, upstream.placement)
            route = self.routes[name] = Route(name, model, upstreams, previous.routes.get(name) if previous else None)
            self.rules |= dict.fromkeys([name, *model.aliases], route.rules)
        for removed in kept.values():
            removed.connections.close()

        self.schedulers = {
            arena: self._schedule(arena, names, now) for arena, names in sharing.arenas(settings).items()
        }
        if previous:
            self._take_over(previous, now)

    def upstreams(self) -> Iterator[Upstream]:
        return (upstream for route in self.routes.values() for upstream in route.upstreams)

    def restore_usage(self, rows: Iterable[Mapping[str, Any]], now: float) -> None:
        for row in rows:
            route = self.routes.get(row["model"])
            account = self.accounts.by_id.get(account_id(row["org"], row["team"], row["project"]))
            if route and account:
                tree = route.lane.scheduler.tree
                tree.charge(tree.leaf(account, member(row["person"], row["key_id"])), row["slot_seconds"], now)

    def _schedule(self, arena: sharing.Arena, models: list[str], now: float) -> Scheduler:
        policy = sharing.policy(self.settings, arena, self.accounts)
        routes = [self.routes[name] for name in models]
        engines = len({upstream.url for route in routes for upstream in route.upstreams})
        for route in routes:
            for upstream in route.upstreams:
                upstream.nominal_slots = policy.capacity / engines if policy.capacity else upstream.declared
        return Scheduler(policy, [route.lane for route in routes], now)

    def _take_over(self, previous: "Site", now: float) -> None:
        """Requests for a model that is gone stay with the old scheduler, and finish there."""
        lanes = {old.lane: self.routes[name].lane for name, old in previous.routes.items() if name in self.routes}
        tickets = []
        for arena, old in previous.schedulers.items():
            tickets += sorted([*old.running, *old.waiting], key=lambda ticket: ticket.number)
            if new := self.schedulers.get(arena):
                for (account, name), leaf in old.tree.leaves.items():
                    if successor := self.accounts.by_id.get(account.id):
                        new.tree.charge(new.tree.leaf(successor, name), old.tree.usage(leaf, now), now)
        for ticket in tickets:
            if lane := lanes.get(ticket.lane):
                lane.scheduler.adopt(ticket, lane, self.accounts.by_id.get(ticket.account.id, ticket.account))
        for scheduler in (*previous.schedulers.values(), *self.schedulers.values()):
            scheduler.refresh(now)
