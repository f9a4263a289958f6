"""A made-up month, put into a store in the form that a gateway leaves, for the real report to be made from."""

import math
import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from psycopg.types.json import Jsonb

from llmflow.config.settings import Settings
from llmflow.dialects.dialect import Usage
from llmflow.fairshare.apportion import reservations
from llmflow.ledger.periods import QUARTER_HOUR, Period
from llmflow.ledger.records import Prices, Series
from llmflow.ledger.storing import number_series
from llmflow.store.database import Connection

PARTNERS = """
org "university" {
  share       = 0.5
  cost_center = "GL-7001"
  team "physics" {}
  team "linguistics" {}
  team "medicine" { cost_center = "GL-7002" }
}
org "institute" {
  share       = 0.3125
  cost_center = "GL-8100"
  team "chemistry" {}
  team "climate" {}
}
org "college" {
  share       = 0.1875
  cost_center = "GL-9050"
  team "robotics" {}
  team "teaching" {}
}
"""
SERVICE = """
fluids {
  pue           = 1.3
  price_per_kwh = 0.18
  currency      = "EUR"
  co2_g_per_kwh = 55
}
slurm { source = "commands" }
pool "gpu" {}
""" + "".join(
    f"""
model "{model}" {{
  pool = "gpu"
  cost {{
    input_per_mtok  = {price}
    cached_per_mtok = {price / 10}
    output_per_mtok = {price * 10}
  }}
  slurm {{
    accounts   = ["serving"]
    partitions = ["gpu"]
  }}
}}
"""
    for model, price in (("chat-70b", 0.03), ("code-32b", 0.015))
)

_SLOTS, _GPUS, _PEOPLE = 128, (8, 4), 9
_APPETITES = (0.8, 0.35, 2.1)  # at the busiest hour, as a part of the partner's reservation
_GROWTH = (1.08, 0.9, 1.45)
_REQUEST_SECONDS = 20
_START_UP = timedelta(minutes=30)
_QUARTER = timedelta(seconds=QUARTER_HOUR)
_ROLLUPS = """
COPY usage_rollups (
    bucket, series, borrowed, requests, prompt_tokens, cached_tokens, completion_tokens, cost_nano, slot_us, gpu_us,
    discarded_slot_us, discarded_gpu_us, delayed, wait_us, served_wait_us, longest_wait_us, longest_served_wait_us,
    unserved, estimated, reclaims
) FROM STDIN
"""
_ENERGY = """
INSERT INTO energy_readings (bucket, active_mj, idle_mj, watched_ms, measured_ms, job_id, model, pool, instance)
SELECT bucket, coalesce(used.gpu_us, 0) * 0.55, gpus * 900 * 90000, 900000, 900000, job_id, model, pool, instance
FROM instance_history CROSS JOIN generate_series(since, until - interval '1 s', '15 minutes') AS bucket
LEFT JOIN (
    SELECT bucket, model, sum(gpu_us) AS gpu_us FROM usage_rollups JOIN usage_series ON id = series GROUP BY 1, 2
) AS used USING (bucket, model)
WHERE since >= %(start)s AND until <= %(end)s
"""


def store_sample(settings: Settings, month: Period, connection: Connection) -> bytes:
    """`settings` has `SERVICE` and any partners. Returns what sacct would print for the month."""
    shares = {name: org.share for name, org in settings.org.items()}
    reserved = reservations(_SLOTS, shares)
    people = {
        (model, name): [
            Series(name, team, None, f"{team}-{number}", "sample", model, "gpu", "interactive", "gpu_hours")
            for place, team in enumerate(org.team)
            for number in range(max(3, _PEOPLE - 2 * place))
        ]
        for model in settings.model
        for name, org in settings.org.items()
    }
    numbers = number_series(connection, {one for own in people.values() for one in own})
    with connection.cursor().copy(_ROLLUPS) as copy:
        for bucket, series, *sums in _rollups(settings, month, reserved, people):
            copy.write_row([bucket, numbers[series], *sums])

    jobs: list[tuple[str, datetime, datetime, int, float]] = []
    for model, gpus in zip(settings.model, _GPUS, strict=True):
        connection.execute(
            "INSERT INTO capacity_history VALUES (%s, %s, 'gpu', %s, %s, %s, %s, %s)",
            [month.start, month.end, model, _SLOTS, gpus, Jsonb(shares), Jsonb(reserved)],
        )
        for day in range(len(month.days())):
            since, until = (min(month.end, month.start + timedelta(days=day + more)) for more in (0, 1))
            jobs.append(("serving", since - _START_UP, until, gpus, 520))
            connection.execute(
                "INSERT INTO instance_history VALUES (%s, %s, %s, %s, 'gpu', %s, %s, %s)",
                [since, until, model, f"job-{len(jobs)}", _SLOTS, gpus, len(jobs)],
            )
    connection.execute(_ENERGY, vars(month))
    chance = random.Random(2)
    for name, share in shares.items():
        for _ in range(round(200 * share)):
            start = month.start + timedelta(hours=chance.randrange(26 * 24))
            jobs.append((name, start, start + timedelta(hours=chance.randint(1, 40)), 4, chance.uniform(300, 550)))
    return _sacct(jobs, month)


def _rollups(
    settings: Settings, month: Period, reserved: dict[str, int], people: dict[tuple[str, str], list[Series]]
) -> Iterator[tuple[Any, ...]]:
    """The month before is only compared with, so a row there stands for five hours."""
    chance = random.Random(1)
    for period, stride in ((month.previous(), 20), (month, 1)):
        for quarter in range(0, (period.end - period.start) // _QUARTER, stride):
            bucket = period.start + quarter * _QUARTER
            local = bucket.astimezone(month.zone)
            busy = (0.62 - 0.38 * math.cos((local.hour - 2) / 12 * math.pi)) * (0.45 if local.weekday() > 4 else 1)
            for (model, block), gpus in zip(settings.model.items(), _GPUS, strict=True):
                assert block.cost
                for name, borrowed, slots in _loads(reserved, busy, period is month, chance):
                    series = chance.choice(_at_work(people[model, name], local))
                    yield (
                        bucket,
                        series,
                        borrowed,
                        *_sums(slots * stride, gpus, borrowed, Prices.from_settings(block.cost), chance),
                    )


def _at_work(people: list[Series], day: datetime) -> list[Series]:
    """The same few all day, and fewer at the weekend."""
    return random.Random(day.day).sample(people, max(1, len(people) // (5 if day.weekday() > 4 else 2)))


def _loads(
    reserved: dict[str, int], busy: float, grown: bool, chance: random.Random
) -> Iterator[tuple[str, bool, float]]:
    """The slots that each partner holds within its share, and those that it borrows from what is left."""
    wanted = {
        name: slots * busy * _APPETITES[place % 3] * chance.uniform(0.6, 1.4) / (1 if grown else _GROWTH[place % 3])
        for place, (name, slots) in enumerate(reserved.items())
    }
    free = _SLOTS - sum(min(wanted[name], slots) for name, slots in reserved.items())
    for name, slots in reserved.items():
        yield name, False, min(wanted[name], slots)
        if (extra := min(free, wanted[name] - slots)) > 0:
            free -= extra
            yield name, True, extra


def _sums(slots: float, gpus: int, borrowed: bool, prices: Prices, chance: random.Random) -> tuple[int, ...]:
    requests, slot_us = math.ceil(slots * QUARTER_HOUR / _REQUEST_SECONDS), round(slots * QUARTER_HOUR * 1e6)
    tokens = Usage(requests * 2400, requests * 900, requests * 520)
    discarded, delayed = slot_us // 12 * borrowed, round(requests * chance.uniform(0, 0.5)) * borrowed
    longest = round(chance.uniform(5, 40) * 1e6 if delayed else chance.uniform(5, 90) * 1e3)
    waited = delayed * longest // 3 + requests * 3000
    return (
        *(requests, tokens.prompt_tokens, tokens.cached_tokens, tokens.completion_tokens, prices.cost(tokens)),
        *(slot_us, slot_us * gpus // _SLOTS, discarded, discarded * gpus // _SLOTS),
        *(delayed, waited, waited, longest, longest, 0, 0, 0),
    )


def _sacct(jobs: list[tuple[str, datetime, datetime, int, float]], month: Period) -> bytes:
    """Each job has an account, a start, an end, its GPUs, and the watts that its node draws for each."""
    lines = ["JobIDRaw|Account|Partition|Start|End|NodeList|AllocTRES|ConsumedEnergyRaw"]
    for number, (account, start, end, gpus, watts) in enumerate(jobs, 1):
        times = "|".join(f"{one.astimezone(month.zone):%Y-%m-%dT%H:%M:%S}" for one in (start, end))
        joules = round((end - start).total_seconds() * gpus * watts)
        lines.append(f"{number}|{account}|gpu|{times}|node{number}|cpu=32,gres/gpu={gpus},node=1|{joules}")
    return "\n".join([*lines, ""]).encode()
