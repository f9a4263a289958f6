"""Query results as pandas frames. They cross as CSV, which pandas parses ten times faster than Python makes rows."""

import io
from collections.abc import Mapping
from typing import Any

import pandas as pd

from llmflow.store.database import Connection

_NAMES = ("org", "team", "project", "person", "model", "pool", "unit", "arena")
_FRACTIONS = ("guaranteed_us", "reserved_slot_us")


def read_frame(connection: Connection, query: str, parameters: Mapping[str, Any]) -> pd.DataFrame:
    """A missing name is "". Any column that is not a name is a number, and must not be null."""
    text = io.BytesIO()
    with connection.cursor().copy(f"COPY ({query}) TO STDOUT (FORMAT csv, HEADER)".encode(), parameters) as copy:
        text.writelines(copy)
    text.seek(0)
    columns = text.readline().decode().strip().split(",")
    types = {name: "str" if name in _NAMES else "float64" if name in _FRACTIONS else "int64" for name in columns}
    text.seek(0)
    return pd.read_csv(text, dtype=types, na_filter=False)  # type: ignore[call-overload, no-any-return]
