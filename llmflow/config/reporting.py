"""The settings of the reports."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from llmflow.config.mail import MailAddress
from llmflow.config.section import Section
from llmflow.config.values import Duration, Name
from llmflow.errors import did_you_mean

Language = Literal["en", "fr"]
Format = Literal["pdf", "xlsx", "csv", "json"]


def _timezone(name: str) -> str:
    known = available_timezones() - {"localtime"}  # PostgreSQL may be on a machine with another
    if name not in known:
        hint = did_you_mean(name, known).removesuffix("?").replace(" Did you mean", "; the nearest is")
        raise ValueError(f'must be the name of a time zone, such as "Europe/Paris"{hint}')
    return name


def _at_least_a_day(seconds: float) -> float:
    if seconds < 86400:
        raise ValueError('must be a day or more, such as "90d"')
    return seconds


class DecisionReport(Section):
    """Delivers last month's report, once, to an export and by mail."""

    destination: Name
    """The `export` block that receives it, under `decision/YYYY-MM/`."""
    formats: Annotated[list[Format], Field(min_length=1)] = ["pdf", "xlsx"]
    """Any of pdf, xlsx, csv and json."""
    day: Annotated[int, Field(ge=1, le=28)] = 2
    """The day of the month from which it is due."""
    mail_to: Annotated[list[MailAddress], Field(max_length=50)] = []
    """Who gets it by mail, with every partner's figures. It needs `alerts { smtp }`."""


class Retention(Section):
    """How long a record of each request is kept. The sums by quarter hour, and so all totals, stay."""

    records: Annotated[Duration, AfterValidator(_at_least_a_day)]
    """Such as `"90d"`."""
    action: Literal["drop", "anonymise"] = "drop"
    """`anonymise` keeps the older records, without their person and key."""


class ReportingSettings(Section):
    """Its part of the top level."""

    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"
    """Where months and days begin, such as `"Europe/Paris"`."""
    report_language: Language = "en"
    """Of the PDF, the workbook and their mail: `en` or `fr`."""
    adoption_min_users: Annotated[int, Field(ge=2)] = 5
    """The reports hide a count of fewer people than this."""
    currency_decimals: dict[str, Annotated[int, Field(ge=0, le=9)]] = {}
    """The decimals that the chargeback rounds a currency to, where that is not 2, such as `{ JPY = 0 }`."""
    decision_report: DecisionReport | None = None
    retention: Retention | None = None

    @field_validator("decision_report")
    @classmethod
    def _can_be_delivered(cls, plan: DecisionReport, info: ValidationInfo) -> DecisionReport:
        """`info.data` has the blocks of the bases that `Settings` lists after this one, unless they are wrong."""
        if (exports := info.data.get("export")) is not None and plan.destination not in exports:
            raise ValueError(f'needs its destination. Add a block: export "{plan.destination}"')
        if plan.mail_to and "alerts" in info.data and not info.data["alerts"].smtp:
            raise ValueError("has mail_to, which needs a relay. Add an smtp block inside alerts { }")
        return plan

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)
