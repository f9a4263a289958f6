"""The first gate of every route. A route that says nothing of its callers is for proxy admins alone."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request

from llmflow.admin.calls import Call
from llmflow.identity.roles import Action

Endpoint = TypeVar("Endpoint")


def needs(action: Action | None) -> Callable[[Endpoint], Endpoint]:
    """An action that the caller must be allowed everywhere."""

    def mark(endpoint: Endpoint) -> Endpoint:
        endpoint.needs = action  # type: ignore[attr-defined]
        return endpoint

    return mark


def scoped(endpoint: Endpoint) -> Endpoint:
    """The route asks about each account itself, and shows only what the caller may see."""
    return needs(None)(endpoint)


async def authorize(request: Request, call: Call) -> None:
    if action := getattr(request.scope["endpoint"], "needs", Action.ADMINISTER):
        call.principal.require(action)
