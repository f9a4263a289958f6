"""From millijoules to kWh, money and CO2. Nothing is rounded, so the parts of a sum always add up."""

from dataclasses import dataclass
from fractions import Fraction

from llmflow.config.energy import EnergyPeriod, Fluids

MILLIJOULES_PER_KWH = 3_600_000_000


def kwh(millijoules: int) -> Fraction:
    """What the GPUs drew, before PUE."""
    return Fraction(millijoules, MILLIJOULES_PER_KWH)


@dataclass(frozen=True)
class Tariff:
    """One month's."""

    pue: Fraction
    price_per_kwh: Fraction | None
    currency: str | None
    co2_g_per_kwh: Fraction | None

    def facility_kwh(self, millijoules: int) -> Fraction:
        return kwh(millijoules) * self.pue

    def cost(self, millijoules: int) -> Fraction | None:
        return None if self.price_per_kwh is None else self.facility_kwh(millijoules) * self.price_per_kwh

    def co2_kg(self, millijoules: int) -> Fraction | None:
        return None if self.co2_g_per_kwh is None else self.facility_kwh(millijoules) * self.co2_g_per_kwh / 1000


def tariff(fluids: Fluids, month: str) -> Tariff:
    """`month` is as in "2027-01"."""
    own = fluids.period.get(month, EnergyPeriod())
    return Tariff(
        Fraction(str(own.pue or fluids.pue)),
        _first_given(own.price_per_kwh, fluids.price_per_kwh),
        fluids.currency,
        _first_given(own.co2_g_per_kwh, fluids.co2_g_per_kwh),
    )


def _first_given(*values: float | None) -> Fraction | None:
    """As it was written: 0.18 is 18/100, which no float is."""
    return next((Fraction(str(value)) for value in values if value is not None), None)
