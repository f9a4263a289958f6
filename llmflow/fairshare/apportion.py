"""Whole slots from fractional shares, by largest remainders (Hamilton's method)."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import lcm


def apportion(slots: int, groups: Sequence[tuple[int, int]], whole: int, to_give: int) -> list[tuple[int, int]]:
    """Hand `to_give` slots to groups of (share, members), where a share of `whole` is worth `slots`.

    Returns for each group the slots that every member gets, and how many members get one more.
    A tie goes to the earlier group.
    """
    quotas = [divmod(slots * share, whole) for share, _ in groups]
    left = to_give - sum(each * members for (each, _), (_, members) in zip(quotas, groups, strict=True))
    extras = [0] * len(groups)
    for index in sorted(range(len(groups)), key=lambda index: -quotas[index][1]):
        extras[index] = min(left, groups[index][1])
        left -= extras[index]
    return [(each, extra) for (each, _), extra in zip(quotas, extras, strict=True)]


def reservations(capacity: int, shares: Mapping[str, float]) -> dict[str, int]:
    """Each organisation's slots. What the shares leave below 1 is reserved for nobody."""
    # The nearest simple fraction, so that three shares of 1 / 3 make a whole.
    exact = [Fraction(share).limit_denominator(10**9) for share in shares.values()]
    whole = lcm(*(share.denominator for share in exact))
    weights = [int(share * whole) for share in exact]
    whole = max(whole, sum(weights))
    parts = apportion(capacity, [(weight, 1) for weight in weights], whole, capacity * sum(weights) // whole)
    return {name: each + extra for name, (each, extra) in zip(shares, parts, strict=True)}
