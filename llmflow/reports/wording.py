"""A language's sentences, from `words/`, and its way of writing numbers and dates."""

import tomllib
from datetime import date
from decimal import Decimal
from importlib import resources

from llmflow.config.reporting import Language
from llmflow.reports import money

Number = Decimal | float | None
_MOST_NAMES = 4


class Wording:
    def __init__(self, language: Language) -> None:
        self.language = language
        self._words = tomllib.loads((resources.files(__package__) / f"words/{language}.toml").read_text("utf-8"))
        self._digits = str.maketrans({",": self("format.thousands"), ".": self("format.decimal"), "-": "\u2212"})

    def __call__(self, key: str, /, **values: object) -> str:
        table, name = key.split(".")
        return str(self._words[table][name]).format(**values)

    def heading(self, column: str) -> str:
        figure, _, name = column.partition(":")
        return self(f"column.{figure}", name=name)

    def number(self, value: Number, places: int = 0, signed: bool = False) -> str:
        if value is None:
            return self("format.unknown")
        return f"{value:{'+' if signed and round(value, places) else ''}z,.{places}f}".translate(self._digits)

    def measure(self, value: Number, signed: bool = False) -> str:
        """To a tenth, but a small figure keeps two digits, so that it is not taken for none."""
        size = abs(Decimal(value or 0))
        places = 1 if size >= 1 or not size else 1 - size.adjusted()
        return self.number(value, min(places, 9), signed)

    def percent(self, value: Number, signed: bool = False) -> str:
        if value is None:
            return self("format.unknown")
        return self("format.percent", number=self.number(value * 100, 1, signed))

    def share(self, value: Number) -> str:
        """As it was agreed: 31.25, and 50."""
        if value is None:
            return self("format.unknown")
        return self("format.percent", number=self.amount(money.rounded(value * 100, 2).normalize()))

    def seconds(self, value: Number) -> str:
        if value is None:
            return self("format.none")
        return f"{self.number(value * 1000)}\u00a0ms" if value < 1 else f"{self.number(value, 1)}\u00a0s"

    def amounts(self, amounts: dict[str, Decimal]) -> str:
        """A line for each currency, with the decimals that it was rounded to."""
        return "\n".join(f"{self.amount(amount)}\u00a0{unit}" for unit, amount in sorted(amounts.items()))

    def amount(self, value: Decimal | None) -> str:
        return self.number(value, 0 if value is None else money.places(value))

    def month(self, day: date) -> str:
        return f"{self('format.months').split()[day.month - 1]} {day.year}"

    def day(self, day: date) -> str:
        return f"{self('format.first') if day.day == 1 else day.day} {self.month(day)}"

    def names(self, names: list[str]) -> str:
        if len(names) > _MOST_NAMES:
            names = [*names[: _MOST_NAMES - 1], self("format.others", count=len(names) - _MOST_NAMES + 1)]
        return self("format.and").join(filter(None, [", ".join(names[:-1]), names[-1]]))
