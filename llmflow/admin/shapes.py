"""The types that several routes share."""

import heapq
from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple, TypeVar

from fastapi import Depends, Query
from pydantic import BaseModel, ConfigDict, Field, PlainValidator

from llmflow.config.values import ModelName, matching, parse_duration
from llmflow.dialects.rebuilding import find_model
from llmflow.gateway.core import Gateway

Item = TypeVar("Item")

Person = Annotated[str, matching(r"\w[\w.@+-]{0,127}", "1 to 128 letters, digits and _ . @ + -")]
Label = Annotated[str, matching(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{0,256}", "one line of 256 characters at most")]
DurationText = Annotated[
    float,
    PlainValidator(lambda text: 0 if text in ("0", "0s") else parse_duration(text), json_schema_input_type=str),
]
ModelList = Annotated[list[ModelName], Field(max_length=256, description="Names or aliases. Any model, if empty.")]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Page(BaseModel):
    next: str | None = Field(description="Give it as `after` to get the next page.")


class PageWanted(NamedTuple):
    after: str
    limit: int

    def of(self, items: Iterable[Item], name: Callable[[Item], str]) -> tuple[list[Item], str | None]:
        found = heapq.nsmallest(self.limit, (item for item in items if name(item) > self.after), name)
        return found, name(found[-1]) if len(found) == self.limit else None


async def _paging(after: Label = "", limit: Annotated[int, Query(ge=1, le=1000)] = 1000) -> PageWanted:
    return PageWanted(after, limit)


Paging = Annotated[PageWanted, Depends(_paging)]


def own_names(models: list[str], gateway: Gateway) -> list[str]:
    """An alias may be given to another model later, so a list keeps what it meant when it was written."""
    return sorted({find_model(name, gateway.site.rules).name for name in models})
