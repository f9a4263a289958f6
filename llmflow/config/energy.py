"""The fluids block."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from llmflow.config.section import Section
from llmflow.config.values import Duration, matching

MAX_GPU_WATTS = 3000
MAX_INTERVAL = 300


def _often(seconds: float) -> float:
    if seconds > MAX_INTERVAL:
        raise ValueError(f'must be "{MAX_INTERVAL // 60}m" at most')
    return seconds


Pue = Annotated[float, Field(ge=1, le=5)]
EnergyPrice = Annotated[float, Field(ge=0, le=1_000_000)]
Intensity = Annotated[float, Field(ge=0, le=5000)]
Weight = Annotated[float, Field(ge=0, le=1_000_000)]
Month = Annotated[str, matching(r"[0-9]{4}-(0[1-9]|1[0-2])", 'a month, such as "2027-01"')]


class EnergyPeriod(Section):
    """One month's own figures. Those that it leaves out are the block's."""

    pue: Pue | None = None
    """The facility's energy divided by that of its computers."""
    price_per_kwh: EnergyPrice | None = None
    """For a kWh of the facility's."""
    co2_g_per_kwh: Intensity | None = None
    """The grams of CO2 for a kWh of the facility's."""


class Fluids(Section):
    """How the energy that DCGM measures is divided and priced."""

    pue: Pue = 1
    """The facility's energy divided by that of its computers."""
    price_per_kwh: EnergyPrice | None = None
    """For a kWh of the facility's. Without it energy has no cost in the reports, rather than 0."""
    currency: Annotated[str, matching(r"[A-Za-z0-9_]{1,16}", 'a currency, such as "EUR"')] | None = None
    """Required with a price."""
    co2_g_per_kwh: Intensity | None = None
    """The grams of CO2 for a kWh of the facility's. Without it the reports give no CO2."""
    idle_energy: Literal["by_share", "by_usage"] = "by_share"
    """Organisations bear idle energy by their shares, or by their active energy in the month."""
    w_prefill: Weight = 1
    """The weight of a prompt token that was not cached."""
    w_decode: Weight = 1
    """The weight of a generated token."""
    idle_watts: Annotated[float, Field(ge=0, le=MAX_GPU_WATTS)] = 0
    """What each GPU draws up to this power is idle energy, even while it serves requests."""
    interval: Annotated[Duration, AfterValidator(_often)] = 15
    """Between two readings."""
    settle: Duration = 60
    """How long readings gather before they are stored."""
    period: dict[Month, EnergyPeriod] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        prices = [self.price_per_kwh, *(period.price_per_kwh for period in self.period.values())]
        if self.currency is None and any(price is not None for price in prices):
            raise ValueError('has a price, so it needs a currency, such as: currency = "EUR"')
        if not (self.w_prefill or self.w_decode):
            raise ValueError("needs w_prefill or w_decode to be above 0")
        return self


class EnergySettings(Section):
    """Its part of the top level."""

    fluids: Fluids = Fluids()
