"""Slurm's lists of nodes, such as gpu[01-03,07],big1."""

import re
from itertools import product
from math import prod

MAX_HOSTS = 100_000

_NAME = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand(hostlist: str) -> list[str]:
    """In Slurm's order. Raises `ValueError` for what is not such a list."""
    names = _NAME.findall(hostlist)
    if ",".join(names) != hostlist:
        raise ValueError(hostlist)
    hosts: list[str] = []
    for name in names:
        parts = _BRACKETS.split(name)
        choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        if len(hosts) + prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(hostlist)
        hosts += map("".join, product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part)
        if not found or len(numbers) + int(found[2] or found[1]) - int(found[1]) >= MAX_HOSTS:
            raise ValueError(ranges)
        numbers += (str(number).zfill(len(found[1])) for number in range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers
