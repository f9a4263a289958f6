"""The address of a client, behind any trusted proxies, and whether it is in an allowed network."""

import functools
import ipaddress
from collections.abc import Iterable, Sequence

from llmflow.config.access import Network
from llmflow.errors import Refusal

MAX_HOPS = 64

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_THIS_HOST = ipaddress.IPv4Address("127.0.0.1")


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return None if "%" in text else getattr(address, "ipv4_mapped", None) or address


def _peer(text: str) -> Address:
    """One that is no IP address is on a Unix socket."""
    return _parse(text.partition("%")[0]) or _THIS_HOST


def client_address(peer: str, headers: Iterable[tuple[bytes, bytes]], proxies: Sequence[Network]) -> str:
    """Read from the right, since whatever stands left of the first untrusted hop is the client's own writing."""
    if not (proxies and any(_peer(peer) in proxy for proxy in proxies)):
        return peer
    forwarded = b",".join(value for name, value in headers if name == b"x-forwarded-for").decode("latin-1")
    for hop in forwarded.split(",")[: -MAX_HOPS - 1 : -1]:
        if (address := _parse(hop.strip()[:64])) is None:
            break
        peer = str(address)
        if not any(address in proxy for proxy in proxies):
            break
    return peer


def check_networks(address: str, *allowlists: Sequence[Network]) -> None:
    """It must be in each list that is not empty. The message does not say which one refused."""
    for networks in allowlists:
        if networks and not any(_peer(address) in network for network in networks):
            raise Refusal(403, "address_not_allowed", f"This is not allowed from your address, {address}.")
