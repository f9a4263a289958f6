"""The table in what sacct or sreport printed: with -P, with -p, in fixed columns, or saved again by a spreadsheet."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import IO

from llmflow.errors import OperatorError

MAX_LINE = 65536
MAX_LINES_ABOVE = 50
_SEPARATORS = "|\t;,"
_SCIENTIFIC = re.compile(r"([0-9])[.,]?([0-9]*)[eE]\+?([0-9]{1,2})")
_GROUPED = re.compile(r"[0-9]{1,3}(?:(?:[,'\u2019\s][0-9]{3})+|(?:\.[0-9]{3}){2,})")


class AccountingError(OperatorError):
    """The output of sacct or sreport cannot give sound figures."""


def _heading(text: str) -> str:
    return re.sub(r'[\s_"]', "", text).lower()


class Table:
    """Its header is the first line that has an Account column. `remedy` says how to make a good file."""

    def __init__(self, file: IO[str], title: str, remedy: str) -> None:
        self.title = title
        self.line = 0
        self.above = ""
        self._remedy = remedy
        self._unescaped = False
        self._lines = iter(partial(file.readline, MAX_LINE), "")
        self._rows, header = self._find_header()
        self._header = [_heading(name) for name in header]

    def column(self, *names: str) -> int | None:
        """The place of the first of these that it has."""
        return next((self._header.index(name) for name in map(_heading, names) if name in self._header), None)

    def require(self, *names: str) -> int:
        if (place := self.column(*names)) is None:
            raise self.refusal(f"has no {names[0]} column")
        return place

    def refusal(self, cause: str) -> AccountingError:
        return AccountingError(f"{self.title} {cause}. {self._remedy}")

    def bad_value(self, value: str, expected: str) -> AccountingError:
        return self.refusal(f"has {value.strip()[:60]!r} on line {self.line}, which is not {expected}")

    def count(self, text: str) -> int:
        """Slurm prints whole numbers, which a spreadsheet may have written another way."""
        digits = re.sub(r"[.,]00?$", "", text.strip())
        # 8.6400E+04 is exact, and 8.64E+04 may have been rounded.
        if (found := _SCIENTIFIC.fullmatch(digits)) and len(found[2]) == int(found[3]):
            digits = found[1] + found[2]
        if _GROUPED.fullmatch(digits):
            digits = re.sub(r"\D", "", digits)
        if not digits.isdecimal() or len(digits) > 20:
            raise self.bad_value(text, "a whole number written in full")
        return int(digits)

    def rows(self) -> Iterator[list[str]]:
        """Each has a cell for every column. Empty rows and repeats of the header are passed over."""
        width, account = len(self._header), self.require("Account")
        try:
            for cells in self._rows:
                self.line += 1
                if len(cells) != width or cells[account].strip().lower() in ("", "account"):
                    if not "".join(cells).strip() or list(map(_heading, cells)) == self._header:
                        continue
                    cells = self._fitted(cells)
                yield cells
        except csv.Error as error:
            raise self.refusal(f"cannot be read at line {self.line + 1} ({error})") from None

    def _fitted(self, cells: list[str]) -> list[str]:
        """Slurm does not escape a | in a name, and spreadsheets add or drop empty cells at the end."""
        width, free = len(self._header), self.column("JobName", "Proper Name")
        if len(cells) > width and free is not None and self._unescaped:
            return [*cells[: free + 1], *cells[free + 1 + len(cells) - width :]]
        named = len("\n".join(self._header).rstrip("\n").split("\n"))
        if len(cells) < named or "".join(cells[width:]).strip():
            raise self.refusal(f"has {len(cells)} fields on line {self.line}, and {named} in its header")
        return (cells + [""] * width)[:width]

    def _find_header(self) -> tuple[Iterator[list[str]], list[str]]:
        previous = ""
        for text in islice(self._lines, MAX_LINES_ABOVE):
            self.line += 1
            for separator in _SEPARATORS:
                if separator in text and "account" in map(_heading, text.split(separator)):
                    # Slurm quotes nothing, so a quote that opens a job's name must not swallow the lines after it.
                    self._unescaped = separator == "|" and '"' not in text
                    if self._unescaped:
                        return (line.rstrip("\n").split("|") for line in self._lines), text.split("|")
                    return csv.reader(self._lines, delimiter=separator), text.split(separator)
            if re.fullmatch(r"-+( -+)+\s*", text) and "account" in previous.lower():
                spans = [slice(*rule.span()) for rule in re.finditer("-+", text)]
                return ([line[span] for span in spans] for line in self._lines), [previous[span] for span in spans]
            self.above, previous = self.above + text, text
        raise self.refusal("has no header with an Account column, or is not UTF-8 text" if self.line else "is empty")
