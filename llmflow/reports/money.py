"""Exact amounts. Sums are made in integers, and an amount that is booked is rounded once, half to even."""

from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

HOUR_US = 3600 * 10**6
PLACES = 9


def rounded(amount: Fraction | Decimal | float, decimals: int) -> Decimal:
    """With exactly that many decimals, however long it is."""
    return Decimal(f"{round(Fraction(amount) * 10**decimals)}e-{decimals}")


def ratio(total: Fraction | float, unit: int = 1) -> Decimal:
    """To a billionth, as `llmflow export` gives it."""
    return Decimal(f"{rounded(Fraction(total) / unit, PLACES).normalize():f}")


def hours(microseconds: float) -> Decimal:
    return ratio(microseconds, HOUR_US)


def known_sum(amounts: Iterable[Decimal | None]) -> Decimal | None:
    """What is unknown is left out. But if all the rest is 0, the sum is unknown too."""
    amounts = list(amounts)
    known = [amount for amount in amounts if amount is not None]
    return None if len(known) < len(amounts) and not any(known) else sum(known, Decimal(0))


def by_unit(amounts: Iterable[tuple[str, Decimal]]) -> dict[str, Decimal]:
    sums: dict[str, Decimal] = {}
    for unit, amount in amounts:
        sums[unit] = sums.get(unit, 0) + amount
    return sums


def fraction(part: Decimal | float | None, whole: Decimal | float | None) -> float | None:
    return round(float(part) / float(whole), 6) if part is not None and whole else None


def change(now: Decimal | float | None, before: Decimal | float | None) -> float | None:
    """0.25 is a quarter more."""
    times = fraction(now, before)
    return None if times is None else round(times - 1, 6)


def places(amount: Decimal) -> int:
    """The decimals that it is written with."""
    return max(0, -int(amount.as_tuple().exponent))
