"""From what was gathered to the report's figures. It does no I/O."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any

from llmflow.cluster.accounting.figures import SlurmUsage, Usage
from llmflow.config.mirror import Mirror
from llmflow.config.settings import Settings
from llmflow.config.sharing import account_tree
from llmflow.energy.reading import EnergyRow
from llmflow.energy.tariffs import kwh
from llmflow.ledger.periods import Period
from llmflow.reports import fluids, usage
from llmflow.reports.adoption import adoption
from llmflow.reports.capacity import NOBODY
from llmflow.reports.chargeback import charges, cost_center
from llmflow.reports.figures import (
    Balance,
    Day,
    Figure,
    Guarantee,
    Loan,
    ModelUse,
    Partner,
    ProjectUse,
    Report,
    Waits,
    added,
)
from llmflow.reports.gathering import Gathered
from llmflow.reports.guarantee import verdict
from llmflow.reports.money import by_unit, change, fraction, hours, known_sum, ratio
from llmflow.reports.notes import notes
from llmflow.reports.reconciliation import reconcile


def assemble(
    settings: Settings, mirror: Mirror | None, period: Period, now: datetime, found: Gathered, slurm: SlurmUsage
) -> Report:
    parts = _Parts(settings, period, now, found)
    names = {
        *(org.name for org in account_tree(settings, mirror).orgs),
        *found.usage.accounts["org"],
        *found.reserved.loc[found.reserved["reserved_slot_us"] > 0, "org"],
        *(charge.org for charge in parts.chargeback if charge.org),
        *found.previous,
        *slurm.partners,
    }
    partners = [parts.partner(name, slurm.partners.get(name, Usage())) for name in names - {NOBODY}]
    partners.sort(key=lambda partner: (-(partner.share or 0), partner.name))
    unallocated = parts.unallocated()
    tariffs = parts.meter.tariffs.items()
    return Report(
        start=period.start.astimezone(period.zone),
        end=period.end.astimezone(period.zone),
        month=period.month,
        timezone=period.zone.key,
        generated_at=now.replace(microsecond=0),
        partners=partners,
        total=added(partners, unallocated),
        unallocated=unallocated,
        fluids_currency=settings.fluids.currency,
        pue={month: ratio(one.pue) for month, one in tariffs},
        price_per_kwh={
            month: None if one.price_per_kwh is None else ratio(one.price_per_kwh) for month, one in tariffs
        },
        lending=parts.lending,
        reconciliation=reconcile(settings, found.served, slurm, found.energy, found.usage.accounts),
        adoption=adoption(found.usage.activity, period, settings.adoption_min_users),
        adoption_min_users=settings.adoption_min_users,
        chargeback=parts.chargeback,
        notes=list(notes(found, slurm, period)),
    )


class _Parts:
    def __init__(self, settings: Settings, period: Period, now: datetime, found: Gathered) -> None:
        self._settings, self._period, self._found = settings, period, found
        self._days = [day for day in period.days() if day <= now.astimezone(period.zone).date()]
        accounts, energy = found.usage.accounts, found.energy.rows
        self._by_org = usage.grouped(accounts, "org")
        self._by_flag = usage.grouped(accounts, "org", "borrowed")
        self._energy = fluids.grouped(energy, lambda row: row.org)
        self.meter = fluids.Meter(settings, period)
        self.lending = [
            Loan(lender, borrower, hours(microseconds))
            for (lender, borrower), microseconds in sorted(found.loans.items())
            if lender != NOBODY
        ]
        # A closed month's rows were booked, and stay as they are whatever has changed since.
        fresh = [row for row in charges(settings, accounts, energy, self.meter) if row.month not in found.booked]
        booked = [row for rows in found.booked.values() for row in rows]
        self.chargeback = sorted([*fresh, *booked], key=lambda row: row.month)

    def partner(self, name: str, batch: Usage) -> Partner:
        found, settings = self._found, self._settings
        use = self._use(self._by_org.get((name,), []), self._energy.get(name)) | self._money(name)
        requests_before, before = found.previous.get(name, (0, Decimal(0) if found.previous else None))
        activity = found.usage.activity
        return Partner(
            name=name,
            share=found.capacity.shares.get(name, 0 if found.capacity.shares else None),
            cost_center=settings.org[name].cost_center if name in settings.org else None,
            guarantee=self._guarantee(name),
            days=self._daily(name, use["occupied_gpu_hours"] is not None),
            projects=[
                ProjectUse(team or None, project or None, cost_center(settings, name, team, project), **own)
                for (team, project), own in self._breakdown(name, "team", "project")
            ],
            models=[ModelUse(model, **own) for (model,), own in self._breakdown(name, "model")],
            adoption=adoption(activity[activity["org"] == name], self._period, settings.adoption_min_users),
            **use,
            **self._lending(name, use["occupied_gpu_hours"]),
            previous_requests=requests_before,
            previous_occupied_gpu_hours=before,
            change=change(use["occupied_gpu_hours"], before),
            slurm_gpu_hours=None if batch.gpu_seconds is None else ratio(batch.gpu_seconds, 3600),
            slurm_kwh=_kwh(batch.joules),
            slurm_shared_kwh=_kwh(batch.shared_joules),
        )

    def unallocated(self) -> Balance | None:
        rows = self._energy.get(None)
        return Balance(**self.meter.energy(rows) | self._money(None)) if rows else None

    def _use(self, rows: usage.Rows, energy: list[EnergyRow] | None) -> dict[str, Any]:
        """Whoever ran nothing drew nothing, provided that anything was measured."""
        use = usage.use(rows)
        drew_nothing = not use["requests"] and self._found.energy.total.millijoules is not None
        return use | self.meter.energy(energy or ([] if drew_nothing else None))

    def _money(self, name: str | None) -> dict[str, Any]:
        own = [row for row in self.chargeback if row.org == name]
        tokens = by_unit(
            (row.provider_currency, row.provider_cost or Decimal(0)) for row in own if row.provider_currency
        )
        priced = any(row.fluids_cost is not None for row in self.chargeback)
        fluids_cost = known_sum(row.fluids_cost for row in own if not row.provider_currency) if priced else None
        return {"fluids_cost": fluids_cost, "token_costs": tokens}

    def _breakdown(self, name: str, *by: str) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
        """The busiest first. Idle energy that the partner bears without having run anything has empty names."""
        accounts = self._found.usage.accounts
        used = usage.grouped(accounts[accounts["org"] == name], *by)
        drawn = fluids.grouped(self._energy.get(name, []), lambda row: tuple(getattr(row, one) or "" for one in by))
        uses = {key: self._use(used.get(key, []), drawn.get(key)) for key in sorted(used.keys() | drawn.keys())}
        return iter(
            sorted(uses.items(), key=lambda item: (-(item[1]["occupied_gpu_hours"] or 0), -item[1]["requests"]))
        )

    def _guaranteed(self, name: str) -> dict[Any, float] | None:
        """Microseconds by day. Unknown if the partner held slots, but none whose GPUs are known."""
        own = self._found.reserved[self._found.reserved["org"] == name]
        if self._found.capacity.gpu_hours is None or (own["reserved_slot_us"].any() and not own["guaranteed_us"].any()):
            return None
        return dict(zip(own["day"], own["guaranteed_us"], strict=True))

    def _lending(self, name: str, occupied: Figure) -> dict[str, Any]:
        guaranteed, borrowing = self._guaranteed(name), self._by_flag.get((name, 1), [])
        borrowed = None if occupied is None else usage.occupied(borrowing)
        figures = {
            "guaranteed_gpu_hours": None if guaranteed is None else hours(round(sum(guaranteed.values()))),
            "in_share_gpu_hours": None if occupied is None else occupied - (borrowed or 0),
            "borrowed_gpu_hours": borrowed,
        }
        if guaranteed is None and any(flag for _, flag in self._by_flag):
            return figures
        lent = sum((loan.occupied_gpu_hours for loan in self.lending if loan.lender == name), Decimal(0))
        owed = sum((loan.occupied_gpu_hours for loan in self.lending if loan.borrower == name), Decimal(0))
        return figures | {
            "borrowed_from_others_gpu_hours": owed,
            "unattributed_gpu_hours": hours(self._found.loans[NOBODY, name]),
            "lent_gpu_hours": lent,
            "net_gpu_hours": lent - owed,
        }

    def _guarantee(self, name: str) -> Guarantee:
        in_share, borrowing = (_waits(self._by_flag.get((name, flag), [])) for flag in (0, 1))
        kept_waiting, unchecked = (counts[name] for counts in self._found.waits)
        if not self._found.capacity.shares:  # with no history, no wait can be explained
            unchecked = sum(row["delayed"] for row in self._by_flag.get((name, 0), []))
        found = verdict(in_share.requests, kept_waiting, unchecked)
        return Guarantee(found, None if found == "unknown" else kept_waiting, in_share, borrowing)

    def _daily(self, name: str, measured: bool) -> list[Day]:
        own = self._found.usage.days[self._found.usage.days["org"] == name]
        used = dict(zip(zip(map(usage.day_of, own["day"]), own["borrowed"], strict=True), own["gpu_us"], strict=True))
        guaranteed = self._guaranteed(name)
        return [
            Day(
                day,
                None if guaranteed is None else hours(round(guaranteed.get(day, 0))),
                *(hours(used.get((day, flag), 0)) if measured else None for flag in (0, 1)),
            )
            for day in self._days
        ]


def _waits(rows: usage.Rows) -> Waits:
    requests, delayed, wait_us = (sum(row[name] for row in rows) for name in ("requests", "delayed", "wait_us"))
    if not requests:
        return Waits()
    longest = max(row["longest_wait_us"] for row in rows)
    return Waits(requests, fraction(requests - delayed, requests), fraction(wait_us / 1e6, requests), longest / 1e6)


def _kwh(joules: int | None) -> Figure:
    return None if joules is None else ratio(kwh(joules * 1000))
