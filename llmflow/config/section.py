"""What every block of the configuration is made from.

A field whose type is a `Section` is a block, and a `dict` of them is a block with a label. The reference
in the manual is generated from the docstrings of the sections and their fields.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_SLOTS = 1 << 20

Part = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[int, Field(ge=1)]
Slots = Annotated[int, Field(ge=1, le=MAX_SLOTS)]


class Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, use_attribute_docstrings=True)
