"""The rows that a finance office books: one for each month, partner and cost centre."""

from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

import pandas as pd

from llmflow.config.settings import Settings
from llmflow.energy.reading import EnergyRow
from llmflow.reports import fluids, usage
from llmflow.reports.figures import UNALLOCATED, UNMAPPED, Charge
from llmflow.reports.money import rounded

CENTS = 2


def cost_center(settings: Settings, org: str | None, team: str | None, project: str | None) -> str:
    """That of the nearest account that has one, going up."""
    if org is None:
        return UNALLOCATED
    if org not in settings.org:
        return UNMAPPED
    code, blocks = settings.org[org].cost_center, settings.org[org].team
    if team in blocks and (lab := settings.org[org].lab.get(blocks[team].lab or "")):
        code = lab.cost_center
    for name in [team or "", *(project or "").split("/")]:
        if name not in blocks:
            break
        code, blocks = blocks[name].cost_center or code, blocks[name].project
    return code or UNMAPPED


def charges(
    settings: Settings, accounts: pd.DataFrame, energy: list[EnergyRow], meter: fluids.Meter
) -> Iterator[Charge]:
    places = zip(accounts["org"], accounts["team"], accounts["project"], strict=True)
    accounts = accounts.assign(cost_center=[cost_center(settings, *place) for place in places])
    used = usage.grouped(accounts, "month", "org", "cost_center")
    drawn = fluids.grouped(
        energy, lambda row: (row.month, row.org, cost_center(settings, row.org, row.team, row.project))
    )
    for key in sorted(used.keys() | drawn.keys(), key=lambda key: (key[0], key[1] is None, key[1:])):
        use = usage.use(used.get(key, []))
        month, org, code = key
        charge = Charge(
            month, org, code, use["gpu_hours"], use["occupied_gpu_hours"], meter.energy(drawn.get(key))["kwh"]
        )
        if (cost := meter.cost(drawn.get(key))) is not None and (currency := settings.fluids.currency):
            charge.fluids_currency = currency
            charge.fluids_cost, charge.fluids_cost_minor = _booked(cost, currency, settings)
        yield charge
        for currency, amount in sorted(use["token_costs"].items()):
            charge = Charge(month, org, code, provider_currency=currency)
            charge.provider_cost, charge.provider_cost_minor = _booked(amount, currency, settings)
            yield charge


def _booked(amount: Fraction | Decimal, currency: str, settings: Settings) -> tuple[Decimal, int]:
    """Rounded, and also as a count of the currency's smallest coin."""
    places = settings.currency_decimals.get(currency, CENTS)
    booked = rounded(amount, places)
    return booked, int(booked.scaleb(places))
