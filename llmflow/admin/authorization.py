"""Who may call a route. One that does not say is the master key's alone."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, TypeVar

from fastapi import Depends, Request

from llmflow.errors import Refusal

Audience = Literal["anyone", "people", "operators", "master"]
Endpoint = TypeVar("Endpoint")


class Principal(NamedTuple):
    person: str | None  # None for the master key
    operator: bool


MASTER = Principal(None, operator=True)


def open_to(audience: Audience) -> Callable[[Endpoint], Endpoint]:
    """A route that is open to people shows and changes only what is the caller's own."""

    def mark(endpoint: Endpoint) -> Endpoint:
        endpoint.audience = audience  # type: ignore[attr-defined]
        return endpoint

    return mark


async def authorize(request: Request) -> None:
    audience: Audience = getattr(request.scope["endpoint"], "audience", "master")
    if audience == "anyone" or (principal := await _principal(request)) is MASTER or audience == "people":
        return
    if audience == "master":
        raise Refusal(403, "forbidden", "This takes the master key. On the gateway's host, give the command -c FILE.")
    if not principal.operator:
        raise Refusal(403, "forbidden", f"{principal.person} is not among the operators in the slurm block.")


async def _principal(request: Request) -> Principal:
    return request.scope["principal"]  # type: ignore[no-any-return]


Caller = Annotated[Principal, Depends(_principal)]
