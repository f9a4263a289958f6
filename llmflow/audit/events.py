"""What is recorded, and its form as JSON.

Encoding never fails, since an entry that could not be stored would block the change it describes, or every
entry behind it. What PostgreSQL cannot hold is escaped, and what is too large or too deep is cut.
"""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from llmflow.config.auditing import AuditKind

MAX_TEXT = 2048
MAX_VALUE_BYTES = 128 << 10
MAX_DEPTH = 32

# A backslash is escaped only where it would read as an escape, so that no two texts are stored alike.
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]|\\(?=u[0-9a-f]{4})")
_VALUES = ("before", "after", "request")


class Event(msgspec.Struct, frozen=True):
    kind: AuditKind
    action: str
    actor: str = ""
    roles: tuple[str, ...] = ()
    target: str = ""
    status: int = 0
    address: str = ""
    request_id: str = ""
    before: Any = None
    after: Any = None
    request: Any = None


class Entry(Event, frozen=True, kw_only=True):
    """An event as it is read back."""

    seq: int
    time: datetime | None = None  # None if the entry is damaged
    hash: str = ""


def encode_event(event: Event, time: datetime) -> bytes:
    """A JSON object without the fields that are empty."""
    fields: dict[str, Any] = {"time": time}
    for name in Event.__struct_fields__:
        value = getattr(event, name)
        if name in _VALUES:
            if value is not None:
                fields[name] = _bounded(value)
        elif value:
            fields[name] = _short(value)
    return msgspec.json.encode(fields)


def _short(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_short(one) for one in value[:100]] + ["…"] * (len(value) > 100)
    if isinstance(value, int):
        return int(value)
    text = str(value)
    return escaped(text[:MAX_TEXT]) + "…" * (len(text) > MAX_TEXT)


def _bounded(value: Any) -> Any:
    encoded = msgspec.json.encode(_storable(value, MAX_DEPTH))
    if len(encoded) <= MAX_VALUE_BYTES:
        return msgspec.Raw(encoded)
    start = encoded[:MAX_TEXT].decode(errors="ignore")
    return {"cut": True, "bytes": len(encoded), "sha256": hashlib.sha256(encoded).hexdigest(), "start": start}


def _storable(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return escaped(str.__str__(value))
    if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() < 64):
        return value
    if type(value) is int:
        return str(value) if value.bit_length() < 1024 else hex(value)  # decimal digits are limited
    if depth == 0:
        return "…"
    if isinstance(value, Mapping):
        return {str(_storable(key, 1)): _storable(one, depth - 1) for key, one in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_storable(one, depth - 1) for one in value]
    try:
        return _storable(msgspec.to_builtins(value, enc_hook=str), depth - 1)
    except (TypeError, ValueError, RecursionError):
        return type(value).__name__


def escaped(text: str) -> str:
    return _UNSTORABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
