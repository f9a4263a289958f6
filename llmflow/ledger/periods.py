"""Periods of time, whose months and days are those of the configured time zone."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from llmflow.errors import Refusal
from llmflow.store.database import Connection

MAX_DAYS = 366
QUARTER_HOUR = 900


@dataclass(frozen=True)
class Period:
    """Its ends are in UTC, since Python subtracts two times of one zone by their wall clocks."""

    start: datetime
    end: datetime  # not included
    zone: ZoneInfo

    @classmethod
    def month_of(cls, instant: datetime, zone: ZoneInfo) -> "Period":
        first = instant.astimezone(zone).date().replace(day=1)
        return cls(_midnight(first, zone), _midnight((first + timedelta(days=31)).replace(day=1), zone), zone)

    @property
    def first_day(self) -> date:
        return self.start.astimezone(self.zone).date()

    @property
    def last_day(self) -> date:
        return (self.end - timedelta(seconds=1)).astimezone(self.zone).date()

    @property
    def month(self) -> str | None:
        """As 2027-01, if it is one whole month."""
        return f"{self.first_day:%Y-%m}" if self == Period.month_of(self.start, self.zone) else None

    def days(self) -> list[date]:
        return [self.first_day + timedelta(days=n) for n in range((self.last_day - self.first_day).days + 1)]

    def months(self) -> list["Period"]:
        """Its part of each month that it touches."""
        parts, start = [], self.start
        while start < self.end:
            parts.append(Period(start, min(self.end, Period.month_of(start, self.zone).end), self.zone))
            start = parts[-1].end
        return parts

    def previous(self) -> "Period":
        """As many months before it if it is whole months, and otherwise as much time."""
        months, start = self.months(), self.start
        if not all(part.month for part in months):
            return Period(start - (self.end - start), start, self.zone)
        for _ in months:
            start = Period.month_of(start - timedelta(seconds=1), self.zone).start
        return Period(start, self.start, self.zone)


def last_month(now: datetime, zone: ZoneInfo) -> Period:
    return Period.month_of(now, zone).previous()


def parse_month(text: str, zone: ZoneInfo) -> Period:
    if not re.fullmatch(r"(19[7-9]|2[0-9][0-9])[0-9]-(0[1-9]|1[0-2])", text):
        raise Refusal(400, "invalid_period", "A month is written as its year and number, such as 2027-01.", "month")
    return Period.month_of(_instant("month", text, zone), zone)


def parse_period(start: str | None, end: str | None, now: datetime, zone: ZoneInfo, max_days: int = MAX_DAYS) -> Period:
    """Without `end` the period runs to the end of this month, and without `start` from the start of its own."""
    until = _instant("to", end, zone) if end else Period.month_of(now, zone).end
    since = _instant("from", start, zone) if start else Period.month_of(until - timedelta(seconds=1), zone).start
    if since >= until:
        raise Refusal(400, "invalid_period", "from must be before to, which is not included in the period.")
    if until.astimezone(zone) - since.astimezone(zone) > timedelta(days=max_days):
        raise Refusal(400, "invalid_period", f"A period may be {max_days} days at most. Ask for it in parts.")
    return Period(since, until, zone)


def use_zone(connection: Connection, zone: ZoneInfo) -> None:
    """Until the transaction ends, `bucket::date` is a day in this zone."""
    connection.execute("SELECT set_config('timezone', %s, true)", [zone.key])


def _midnight(day: date, zone: ZoneInfo) -> datetime:
    return datetime(day.year, day.month, day.day, tzinfo=zone).astimezone(UTC)


def _instant(name: str, text: str, zone: ZoneInfo) -> datetime:
    # A month alone is its first day, and a query string turns the + of an offset into a space.
    text = re.sub(r"^(\d{4}-\d\d)$", r"\1-01", text.strip())
    text = re.sub(r"(?<=T)(\S+) (?=\d\d:?\d\d$)", r"\1+", text)
    try:
        written = datetime.fromisoformat(text)
        instant = written.replace(tzinfo=written.tzinfo or zone).astimezone(UTC)
        if not 1970 <= written.year < 9999:
            raise ValueError
    except (ValueError, OverflowError):
        message = f"{name} must be a date such as 2027-01-31, or a time such as 2027-01-31T08:15+01:00."
        raise Refusal(400, "invalid_period", message, name) from None
    if instant.timestamp() % QUARTER_HOUR:
        message = f"Usage is summed by quarter hours, so {name} must fall on one: :00, :15, :30 or :45."
        raise Refusal(400, "invalid_period", message, name)
    return instant
