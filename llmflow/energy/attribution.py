"""Says whose the energy of a month was. No I/O.

Every millijoule goes to exactly one consumer, by a division that does not depend on the grouping.

- Active energy goes to the requests of its model that ended in its quarter hour, by their weighted tokens.
- Idle energy goes to the organisations, and inside each to its consumers, by their active energy in the month.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from itertools import groupby
from typing import NamedTuple, TypeVar

from llmflow.energy.splitting import split

BUCKET = timedelta(minutes=15)

Group = tuple[object, ...]
Key = TypeVar("Key", int, str)


class Consumer(NamedTuple):
    org: str | None
    team: str | None = None
    project: str | None = None
    user: str | None = None


@dataclass
class Stretch:
    """One model's energy in a day, or in the part of a day that is on one side of the period's edge."""

    day: date
    model: str
    pool: str
    wanted: bool  # it is in the period. The others only count towards the month's usage
    shares: Mapping[str, int]
    active_mj: int = 0
    idle_mj: int = 0
    claims: Counter[int] = field(default_factory=Counter)  # on `active_mj`, by place in `Month.consumers`


class Month(NamedTuple):
    name: str
    consumers: list[Consumer]  # sorted
    stretches: list[Stretch]


def claimable(drawn: Iterable[tuple[datetime, int, float]]) -> Iterator[tuple[datetime, int]]:
    """From each bucket's active energy and finished work, in order, to the energy that this work pays for.

    A long request draws energy in buckets in which nothing ends. That energy waits for the bucket in which it does.
    """
    waiting, expected = 0, None
    for bucket, active_mj, work in drawn:
        waiting = active_mj + (waiting if bucket == expected else 0)
        expected = bucket + BUCKET if active_mj else None
        if work and waiting:
            yield bucket, waiting
            waiting = 0


def attribute(month: Month, idle_energy: str, names: Sequence[str]) -> Iterator[tuple[Group, int, int]]:
    """Active and idle millijoules, each with its values of `names`, which list a consumer's dimensions first."""
    own = [name for name in names if name in Consumer._fields]

    def labels(consumer: Consumer) -> Group:
        return tuple(getattr(consumer, name) for name in own)

    groups = [labels(consumer) for consumer in month.consumers]
    active = [_divide(stretch.active_mj, stretch.claims) for stretch in month.stretches]
    used = Counter[int]()
    for parts in active:
        used.update(parts)

    # Merging neighbours before `split` gives what adding their parts up would, at far less cost.
    bearers = defaultdict[str, list[tuple[Group, int]]](list)
    for (org, group), places in groupby(sorted(+used), key=lambda place: (month.consumers[place].org, groups[place])):
        bearers[org or ""].append((group, sum(used[place] for place in places)))
    usage = {org: sum(weight for _, weight in rows) for org, rows in bearers.items()}

    for stretch, parts in zip(month.stretches, active, strict=True):
        if not stretch.wanted:
            continue
        where = tuple(getattr(stretch, name) for name in names[len(own) :])
        yield from ((groups[place] + where, part, 0) for place, part in parts.items() if part)
        by_org = _divide(stretch.idle_mj, stretch.shares if idle_energy == "by_share" else usage)
        for org, idle_mj in by_org.items():
            rows = bearers.get(org) or [(labels(Consumer(org)), 1)]
            for (group, _), part in zip(rows, split(idle_mj, [weight for _, weight in rows]), strict=True):
                if part:
                    yield group + where, 0, part
        if stretch.idle_mj and not by_org:
            yield labels(Consumer(None)) + where, 0, stretch.idle_mj


def _divide(total: int, weights: Mapping[Key, int]) -> dict[Key, int]:
    keys = sorted(key for key, weight in weights.items() if weight)
    return dict(zip(keys, split(total, [weights[key] for key in keys]), strict=True)) if keys else {}
