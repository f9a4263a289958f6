"""What can be asked for. It is light enough for the gateway's own process."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from llmflow.config.reporting import Format, Language
from llmflow.errors import Refusal
from llmflow.ledger.periods import Period, last_month, parse_month, parse_period

Kind = Literal["decision", "lending", "chargeback", "adoption", "fluids"]

MEDIA_TYPES: dict[Format, str] = {
    "pdf": "application/pdf",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "csv": "text/csv",
    "json": "application/json",
}


def choose_period(month: str | None, start: str | None, end: str | None, now: datetime, zone: ZoneInfo) -> Period:
    """Last month, unless another month or period is named."""
    if not (start or end):
        return parse_month(month, zone) if month else last_month(now, zone)
    if month is not None:
        raise Refusal(400, "invalid_period", "Give either a month, or from and to.")
    return parse_period(start, end, now, zone)


def file_name(kind: Kind, period: Period, style: Format) -> str:
    return f"llmflow-{kind}-{period.month or f'{period.first_day}-{period.last_day}'}.{style}"


@dataclass(frozen=True)
class Order:
    kind: Kind
    period: Period
    formats: tuple[Format, ...]
    language: Language
    orgs: frozenset[str] | None = None  # every partner, if None
    sacct: Path | bytes | None = None
    sreport: Path | bytes | None = None
    group_by: tuple[str, ...] = ("org",)  # of fluids
    close: bool = False
    force: bool = False  # close though Slurm could not be read
    sample: bool = False

    def __post_init__(self) -> None:
        if "pdf" in self.formats and self.kind != "decision":
            raise Refusal(400, "invalid_format", f"Only the decision report is a PDF. Ask for {self.kind} as csv.")
        if self.close and not (self.period.month and self.kind == "decision"):
            raise Refusal(400, "invalid_period", "Only a whole month's decision report can be closed. Use --month.")


class Rendered(NamedTuple):
    files: dict[Format, bytes]
    troubles: list[str]  # what could not be read
    sha256: str | None  # of a closed month
