"""Divides a whole number so that the parts add up to it exactly."""

from collections.abc import Sequence
from itertools import accumulate, pairwise


def split(total: int, weights: Sequence[int]) -> list[int]:
    """Each part is within 1 of its exact value, and a weight of 0 gets 0. The weights must not all be 0."""
    whole = sum(weights)
    marks = ((total * so_far + whole // 2) // whole for so_far in accumulate(weights, initial=0))
    return [after - before for before, after in pairwise(marks)]
