"""Who may connect from where, and what a request may say about itself."""

import ipaddress
from typing import Annotated, Any

from pydantic import PlainValidator

from llmflow.config.section import Section
from llmflow.config.values import Name, matching

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def parse_network(value: Any) -> Network:
    try:
        if isinstance(value, str) and "%" not in value:
            return ipaddress.ip_network(value.strip(), strict=False)
    except ValueError:
        pass
    raise ValueError('must list networks, such as "10.1.0.0/16" or "2001:db8::/32"')


Networks = list[Annotated[Network, PlainValidator(parse_network)]]
HeaderName = Annotated[str, matching(r"[Xx]-[A-Za-z0-9-]{1,62}", "a header's name that starts with X-")]
Tag = Annotated[str, matching(r"[A-Za-z0-9_][A-Za-z0-9_.:=/-]{0,63}", "1 to 64 letters, digits and _ . : = / -")]


class Allowed(Section):
    """One class of routes."""

    allow: Networks = []
    """The networks that may call them, with their usual keys. Any, when empty."""


class Routes(Section):
    """Limits each class of routes to some networks."""

    inference: Allowed = Allowed()
    admin: Allowed = Allowed()
    metrics: Allowed = Allowed()
    healthz: Allowed = Allowed()


class Attribution(Section):
    """Lets a request name the project that it is charged to."""

    project_header: HeaderName = "X-Llmflow-Project"
    """The header that names it."""
    default_project: Name | None = None
    """For a team's key that names none, if the team has a project of this name."""


class Tags(Section):
    """Lets a request carry tags, besides its key's."""

    header: HeaderName = "X-Llmflow-Tags"
    """The header that lists them, with commas."""
    allowed: list[Tag] = []
    """The tags that it may list."""


class AccessSettings(Section):
    """Its part of the top level."""

    trusted_proxies: Networks = []
    """The reverse proxies whose `X-Forwarded-For` is believed."""
    routes: Routes = Routes()
    attribution: Attribution = Attribution()
    tags: Tags = Tags()
