"""Slurm's account of the jobs that served the models, against the gateway's own, and prices that would match them."""

from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import pandas as pd

from llmflow.cluster.accounting.figures import SlurmUsage
from llmflow.config.settings import Cost, Settings
from llmflow.dialects.dialect import Usage
from llmflow.energy.reading import Energy
from llmflow.energy.tariffs import kwh
from llmflow.ledger.periods import Period
from llmflow.ledger.records import Prices
from llmflow.reports import usage
from llmflow.reports.figures import Figure, Reconciled, Reconciliation, SuggestedPrice
from llmflow.reports.money import change, hours, known_sum, ratio, rounded
from llmflow.store.database import Connection

_FLAT = Cost(input_per_mtok=1, output_per_mtok=1)
_INSTANCES = """
SELECT model, array_agg(DISTINCT job_id) FILTER (WHERE job_id IS NOT NULL) AS jobs,
       array_agg(DISTINCT instance) FILTER (WHERE job_id IS NULL) AS static,
       sum(date_part('epoch', least(until, %(end)s) - greatest(since, %(start)s)) * gpus)
           FILTER (WHERE job_id IS NOT NULL) * 1e6 AS serving_us
FROM instance_history WHERE until >= %(start)s AND since < %(end)s
GROUP BY model HAVING count(job_id) > 0 ORDER BY model
"""
_ON_JOBS = """
SELECT count(instance) AS requests, coalesce(sum(gpu_us) FILTER (WHERE instance <> ALL(%(static)s)), 0) AS gpu_us,
       coalesce(sum(discarded_gpu_us) FILTER (WHERE instance <> ALL(%(static)s)), 0) AS discarded_gpu_us
FROM usage_records JOIN usage_series ON usage_series.id = series
WHERE ended_at >= %(start)s AND ended_at < %(end)s AND model = %(model)s
"""


class Served(NamedTuple):
    """What the gateway saw of one model's Slurm jobs, in GPU-hours."""

    jobs: list[int]
    serving: Figure
    occupied: Figure
    reclaimed: Figure


def read_served(period: Period, accounts: pd.DataFrame, connection: Connection) -> dict[str, Served]:
    by_model, found = usage.grouped(accounts, "model"), {}
    for row in connection.execute(_INSTANCES, vars(period)).fetchall():
        sums = by_model.get((row["model"],), [])
        known = usage.occupied(sums) is not None
        if row["static"]:  # only the records tell a job's requests from those of an instance at a fixed address
            requests, sums = (
                sum(one["requests"] for one in sums),
                connection.execute(_ON_JOBS, vars(period) | row).fetchall(),
            )
            known = known and sums[0]["requests"] >= requests
        occupied, reclaimed = (
            hours(int(sum(one[name] for one in sums))) if known else None for name in ("gpu_us", "discarded_gpu_us")
        )
        serving = None if row["serving_us"] is None else hours(row["serving_us"])
        found[row["model"]] = Served(row["jobs"], serving, occupied, reclaimed)
    return found


def reconcile(
    settings: Settings, served: dict[str, Served], slurm: SlurmUsage, energy: Energy, accounts: pd.DataFrame
) -> Reconciliation | None:
    """None if no Slurm job served a model, as far as either side knows."""
    if not served and not slurm.service.gpu_seconds:
        return None
    coverage = slurm.coverage

    def row(model: str | None, seconds: int | None, own: Served, comparable: bool) -> Reconciled:
        charged = None if seconds is None else ratio(seconds, 3600)
        both = [
            (joules * 1000, millijoules)
            for job in own.jobs
            if job in slurm.service_jobs and (joules := slurm.service_jobs[job].joules) is not None
            if job in energy.jobs and (millijoules := energy.jobs[job].millijoules) is not None
        ]
        by_slurm, by_dcgm = (ratio(kwh(sum(pair[side] for pair in both))) if both else None for side in (0, 1))
        idle = _less(own.serving, own.occupied, own.reclaimed)
        starting = _less(charged, own.serving) if comparable else None
        difference = change(by_dcgm, by_slurm) if coverage.spans_period else None
        return Reconciled(
            model, charged, own.occupied, own.reclaimed, idle, starting, len(both), by_slurm, by_dcgm, difference
        )

    def seconds_of(jobs: list[int]) -> int | None:
        known = [slurm.service_jobs[job].gpu_seconds for job in jobs if job in slurm.service_jobs]
        return None if not known or None in known else sum(filter(None, known))

    models = [row(model, seconds_of(own.jobs), own, coverage.spans_period) for model, own in served.items()]
    jobs = sorted({job for own in served.values() for job in own.jobs})
    if served and (seconds := seconds_of(list(slurm.service_jobs.keys() - jobs))):
        models.append(row(None, seconds, Served([], Decimal(0), Decimal(0), Decimal(0)), coverage.spans_period))
    serving, occupied, reclaimed = (
        _all([getattr(own, name) for own in served.values()]) for name in Served._fields[1:]
    )
    comparable = coverage.spans_period or coverage.gpu_source == "sreport"
    total = row(None, slurm.service.gpu_seconds, Served(jobs, serving, occupied, reclaimed), comparable)
    prices = _suggest(settings, total.slurm_gpu_hours, models, served, accounts) if comparable else []
    return Reconciliation(total, models, prices)


def _all(amounts: list[Figure]) -> Figure:
    return None if None in amounts or not amounts else known_sum(amounts)


def _less(whole: Figure, *parts: Figure) -> Figure:
    taken = _all(list(parts))
    return None if whole is None or taken is None else whole - taken


def _suggest(
    settings: Settings, charged: Figure, models: list[Reconciled], served: dict[str, Served], accounts: pd.DataFrame
) -> list[SuggestedPrice]:
    """Each model bears its jobs' part of all that Slurm charged, and keeps the proportions of its present prices."""
    weights = {row.model: row.slurm_gpu_hours for row in models if row.model}
    if None in weights.values():  # sreport names no jobs
        weights = {model: own.serving for model, own in served.items()}
    if not charged or not (whole := _all(list(weights.values()))):
        return []
    by_model, found = usage.grouped(accounts, "model"), []
    for model, weight in weights.items():
        use = usage.use(by_model.get((model,), []))
        tokens = Usage(use["prompt_tokens"], use["cached_tokens"], use["completion_tokens"])
        prices = Prices.from_settings((settings.model[model].cost if model in settings.model else None) or _FLAT)
        if not prices.cost(tokens):
            prices = Prices.from_settings(_FLAT)
        if weight and (brought_in := prices.cost(tokens)):
            owed = Fraction(charged) * Fraction(weight) / Fraction(whole)
            each = [
                rounded(owed * price / brought_in, 6) for price in (prices.prompt, prices.cached, prices.completion)
            ]
            found.append(SuggestedPrice(model, use["gpu_hours"], ratio(owed), *each))
    return found
