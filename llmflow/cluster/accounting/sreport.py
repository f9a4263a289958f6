"""Reads `sreport cluster AccountUtilizationByUser`.

An account's row includes its people and all its sub-accounts, which follow it. Only `tree` shows which those are.
Without it they are found from the sums: the rows after an account are inside it until they add up to it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise
from typing import NamedTuple

from llmflow.cluster.accounting.owners import Owners, lineage, may_be
from llmflow.cluster.accounting.table import Table

ARGUMENTS = ("cluster", "AccountUtilizationByUser", "-P", "-T", "gres/gpu", "-t", "Seconds", "tree")
REMEDY = f"Make it with: sreport {' '.join(ARGUMENTS)} start=START end=END"
MAX_ROWS = 1_000_000
MAX_DEPTH = 64

_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600}
_TIME = r"([0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2})"


class Charge(NamedTuple):
    account: str
    user: str | None  # None for what the account has beyond its people's rows, from rounding or from hiding
    seconds: int


class Utilization(NamedTuple):
    charges: list[Charge]  # which do not overlap
    parents: dict[str, str]
    unit: str
    rounding: int  # the most seconds that the total may be off by
    complete: bool  # every account with any usage is in it
    start: datetime
    end: datetime


@dataclass
class _Account:
    name: str
    indent: int
    total: int
    error: float  # the most that rounding changed a row by
    people: Counter[str] = field(default_factory=Counter)
    inside: int = 0  # the sum of the rows directly in it
    rows: int = 0
    guessed: int = 0  # what may have been put on the wrong side of its sub-accounts' edges

    @property
    def left(self) -> int:
        return self.total - self.inside

    @property
    def slack(self) -> float:
        """How far from 0 `left` may be once all its rows have come."""
        return (self.rows + 1) * self.error + self.guessed

    def add(self, amount: int) -> None:
        self.inside += amount
        self.rows += 1


def read_sreport(
    table: Table, start: datetime, end: datetime, zone: tzinfo, cluster: str | None, owners: Owners
) -> Utilization:
    unit = _unit(table)
    printed_end = _check_period(table, start, end, zone)
    rounded = unit != "seconds"
    accounts = list(_accounts(table, cluster, rounded / 2))
    parents = _nest(accounts, owners)
    root = accounts[0] if accounts and accounts[0].name == "root" else None
    if root and root.left < -root.slack:
        raise table.refusal("has accounts whose nesting cannot be worked out from their sums")
    complete = not accounts or (root is not None and root.left <= root.slack)
    charges = []
    for account in accounts:
        charges += [Charge(account.name, user, used * _UNITS[unit]) for user, used in account.people.items()]
        if account is not root and (account.left or not account.people):
            charges.append(Charge(account.name, None, account.left * _UNITS[unit]))
    return Utilization(
        charges, parents, unit, rounded * len(accounts) * _UNITS[unit] // 2, complete, start, printed_end
    )


def _unit(table: Table) -> str:
    found = re.search(r"(?i)usage reported in (\w+) (\w+)", " ".join(table.above.split()))
    if not found:
        raise table.refusal('lacks the line "Usage reported in ...", so its unit is unknown')
    if found[2].lower() not in _UNITS:
        raise table.refusal("is in percent, and not in GPU time")
    if table.column("TRES Name") is None:
        raise table.refusal("counts CPUs and not GPUs, as sreport does without -T")
    return found[2].lower()


def _check_period(table: Table, start: datetime, end: datetime, zone: tzinfo) -> datetime:
    """Returns its end, which may be early while the period is not over."""
    found = re.search(f"(?i){_TIME} - {_TIME}", " ".join(table.above.split()))
    try:
        first, last = (datetime.fromisoformat(text).replace(tzinfo=zone) for text in (found.groups() if found else ()))
        since, until = (datetime.fromtimestamp(int(one), zone) for one in (first.timestamp(), last.timestamp() + 1))
    except (ValueError, OverflowError):
        raise table.refusal("lacks the line that gives its period, as 2027-01-01T00:00:00 - ...") from None
    early = until < end and end > datetime.now(zone) - timedelta(hours=1)
    if since.timestamp() != start.timestamp() or not (until.timestamp() == end.timestamp() or early):
        theirs, ours = (
            " to ".join(f"{one.astimezone(zone):%Y-%m-%d %H:%M}" for one in pair)
            for pair in ((since, until), (start, end))
        )
        raise table.refusal(f"is for {theirs}, and the report for {ours}")
    return until


def _accounts(table: Table, cluster: str | None, error: float) -> Iterator[_Account]:
    at_account, at_login = table.require("Account"), table.require("Login")
    at_tres, at_used, at_cluster = table.require("TRES Name"), table.require("Used"), table.column("Cluster")
    account, clusters, resources, seen = None, set(), set(), set()
    for cells in table.rows():
        if table.line > MAX_ROWS:
            raise table.refusal(f"has more than {MAX_ROWS:,} lines")
        its_cluster = "" if at_cluster is None else cells[at_cluster].strip().lower()
        clusters.add(its_cluster)
        resources.add(resource := cells[at_tres].strip().lower())
        # The rows of gres/gpu:TYPE repeat what is in these.
        if resource != "gres/gpu" or (cluster and its_cluster and not may_be(its_cluster, cluster)):
            continue
        if not cluster and len(clusters) > 1:
            cause = f"has a second cluster, {its_cluster[:64]!r}, on line {table.line}"
            raise table.refusal(f'{cause}; choose one in the slurm block with cluster = "NAME"')
        name, login = cells[at_account].strip().lower(), cells[at_login].strip()
        used = table.count(re.sub(r"\([0-9.,]+%\)", "", cells[at_used]))
        if (name, login) in seen and not login and not name.endswith("+"):
            raise table.refusal(f'has the account "{name[:64]}" a second time on line {table.line}')
        seen.add((name, login))
        if not login:
            account = _Account(name, len(cells[at_account]) - len(cells[at_account].lstrip()), used, error)
            yield account
        elif account and may_be(name, account.name):
            account.people[login] += used
            account.add(used)
        else:
            raise table.refusal(f"has a person's row on line {table.line} that does not follow its account's")
    if resources and account is None:
        wanted = f'the cluster "{cluster}"' if "gres/gpu" in resources else "gres/gpu"
        raise table.refusal(f"has no row for {wanted}")


def _nest(accounts: list[_Account], owners: Owners) -> dict[str, str]:
    """Adds each account to the one that it is in, and returns the parents.

    Rounding can leave it open whether a small account is the last inside another, or the first after it. It then stays
    inside, where it changes no partner's sum, unless it is itself a partner's or the service's.
    """
    steps = [after.indent - before.indent for before, after in pairwise(accounts)]
    indented = bool(steps) and accounts[0].indent == 0 and max(steps) == 1

    def holds(outer: _Account, account: _Account) -> bool | None:
        if indented:
            return outer.indent < account.indent
        if outer.name == "root":
            return True
        if account.name in owners.parents and outer.name in owners.parents:
            return outer.name in lineage(account.name, owners.parents)
        if account.total > outer.left + outer.slack + account.error:
            return False
        if outer.left > outer.slack or (outer.total and not outer.rows):
            return True
        return False if owners.stands_apart(account.name) else None

    parents: dict[str, str] = {}
    enclosing: list[_Account] = []
    for account in accounts:
        while enclosing and holds(enclosing[-1], account) is False:
            closed = enclosing.pop()
            if enclosing and not indented:
                enclosing[-1].guessed += closed.guessed + max(0, closed.left)
        if enclosing:
            outer, surely = enclosing[-1], [one for one in enclosing if holds(one, account)]
            if account.total or surely:
                parents[account.name] = (outer if account.total else surely[-1]).name
            if not holds(outer, account):
                outer.guessed += account.total
            outer.add(account.total)
        enclosing[MAX_DEPTH:] = [account]
    return parents
