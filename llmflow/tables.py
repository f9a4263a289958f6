"""Rows of figures as text: aligned for people, CSV for spreadsheets, and `sreport --parsable2` style."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec

Rows = Iterable[Mapping[str, Any]]

_json = msgspec.json.Encoder(decimal_format="number")


def as_json(value: Any) -> str:
    """Decimals keep all their digits."""
    return _json.encode(value).decode()


def as_csv(columns: Sequence[str], rows: Rows) -> str:
    def inert(value: Any) -> str:
        formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if formula else _text(value)

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([inert(row[column]) for column in columns] for row in rows)
    return output.getvalue()


def as_parsable2(columns: Sequence[str], rows: Rows) -> str:
    """The format has no escapes, so a | in a value becomes a broken bar."""
    lines = [columns, *([_text(row[column]).replace("|", "¦") for column in columns] for row in rows)]
    return "".join("|".join(line) + "\n" for line in lines)


def as_table(columns: Sequence[str], rows: Rows) -> str:
    rows = list(rows)
    lines: list[list[str]] = [[] for _ in range(len(rows) + 2)]
    for column in columns:
        cells = [_text(row[column]) for row in rows]
        width = max(map(len, [column, *cells]))
        numeric = any(isinstance(row[column], int | float | Decimal) for row in rows)
        for line, cell in zip(lines, [column, "-" * width, *cells], strict=True):
            line.append(cell.rjust(width) if numeric else cell.ljust(width))
    return "".join("  ".join(line).rstrip() + "\n" for line in lines)


def sshare_rows(pool: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One pool of /admin/fairshare under sshare's headings, with depth shown by leading spaces."""
    orgs = [row for row in pool["accounts"] if row["depth"] == 1]
    sums = {name: sum(org[name] for org in orgs) for name in ("running", "borrowing", "waiting", "usage")}
    root = {"account": "root", "depth": 0, "reserved": pool["capacity"], **sums}
    return [
        {
            "Account": " " * row["depth"] + row["account"],
            "User": row.get("user"),
            "RawShares": _short(row["share"]) if row.get("share") is not None else "parent" if row["depth"] else None,
            "NormShares": row.get("norm_share"),
            "Reserved": row["reserved"],
            "Running": row["running"],
            "Borrowing": round(row["borrowing"]),
            "Waiting": row["waiting"],
            "RawUsage": round(row["usage"]),
            "FairShare": row.get("fairshare"),
            "LevelFS": None if row.get("level_fairshare") is None else float(row["level_fairshare"]),
        }
        for row in [root, *pool["accounts"]]
    ]


def _short(number: float) -> Decimal:
    return Decimal(f"{number:.6f}").normalize()


def _text(value: Any) -> str:
    return "" if value is None else f"{value:f}" if isinstance(value, Decimal | float) else str(value)
