"""Query results as pandas frames.

They cross as one text, which pandas parses as CSV. Fetching rows, or even COPY, costs Python some work for each.
"""

import io
from collections.abc import Mapping
from typing import Any

import pandas as pd

from llmflow.store.database import Connection

_NAMES = ("org", "team", "project", "model", "pool", "unit", "arena")
_FRACTIONS = ("guaranteed_us", "reserved_slot_us")

# A row as text is its values in brackets, quoted as in CSV but with backslashes doubled too.
_AS_TEXT = "SELECT string_agg(substr(left(found::text, -1), 2), chr(10)) AS lines FROM ({}) AS found"


def read_frame(connection: Connection, query: str, parameters: Mapping[str, Any]) -> pd.DataFrame:
    """A missing name is "". Any column that is not a name is a number, and must not be null."""
    columns = [column.name for column in connection.execute(f"{query} LIMIT 0".encode(), parameters).description or ()]
    types = {name: "str" if name in _NAMES else "float64" if name in _FRACTIONS else "int64" for name in columns}
    [found] = connection.execute(_AS_TEXT.format(query).encode(), parameters, prepare=False)
    text = io.BytesIO((found["lines"] or "").encode())
    return pd.read_csv(text, names=columns, dtype=types, escapechar="\\", na_filter=False)
