"""Counts wrong credentials by network, a minute at a time."""

import ipaddress
import logging
import math
from collections import Counter

from llmflow.errors import Refusal

log = logging.getLogger(__name__)

MAX_NETWORKS = 65_536


def network_of(address: str) -> str:
    """An IPv4 address, or an IPv6 /64, which is what one machine can usually choose from."""
    try:
        parsed = ipaddress.ip_address(address.partition("%")[0])
    except ValueError:
        return address
    if isinstance(parsed, ipaddress.IPv4Address):
        return address
    return str(parsed.ipv4_mapped or ipaddress.ip_network((parsed, 64), strict=False))


class FailureLimit:
    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        self._counts: Counter[str] = Counter()
        self._ends_at = -math.inf

    def refusal(self, address: str, usual: Refusal, now: float) -> Refusal:
        """Count a failure, and return `usual` unless its network has had too many."""
        if now >= self._ends_at:
            self._counts.clear()
            self._ends_at = now + 60
        network = network_of(address)
        if network not in self._counts and len(self._counts) >= MAX_NETWORKS:
            network = "other networks"
        self._counts[network] += 1
        if not self.per_minute or self._counts[network] <= self.per_minute:
            return usual
        if self._counts[network] == self.per_minute + 1:
            log.warning("More than %d wrong keys in a minute from %s.", self.per_minute, network)
        message = f"{usual.message} Too many wrong keys have come from your network."
        return Refusal(429, "too_many_auth_failures", message, retry_after=math.ceil(self._ends_at - now))
