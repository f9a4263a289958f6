"""Opens one program's output: the file that was given, else the one that is configured, else the command's own."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from llmflow.cluster.accounting.figures import Note, Origin, Program
from llmflow.cluster.accounting.table import AccountingError, Table
from llmflow.errors import OperatorError

MAX_BYTES = {"sacct": 8 << 30, "sreport": 128 << 20}

Result = TypeVar("Result")


@dataclass(frozen=True)
class Input:
    program: Program
    remedy: str
    given: Path | bytes | None
    configured: Path | None
    command: Callable[[], AbstractContextManager[IO[bytes]]] | None

    @property
    def origin(self) -> Origin | None:
        return "file" if self.given is not None or self.configured else "command" if self.command else None

    def read(self, parse: Callable[[Table], Result], notes: list[Note]) -> Result | None:
        """Whoever gave a file is there to be told what is wrong with it. Any other failure becomes a note."""
        if self.origin is None:
            return None
        try:
            return self._parse(parse)
        except OperatorError as error:
            if self.given is not None:
                raise
            notes.append(Note("unavailable", {"program": self.program, "reason": str(error)}))
            return None

    @property
    def _title(self) -> str:
        """A note goes to people who have no business with the server's paths."""
        if self.given is None:
            return f"{self.program}_file" if self.configured else f"The output of {self.program}"
        return str(self.given) if isinstance(self.given, Path) else f"The {self.program} upload"

    def _parse(self, parse: Callable[[Table], Result]) -> Result:
        source = self.configured if self.given is None else self.given
        title = self._title
        try:
            size = source.stat().st_size if isinstance(source, Path) else len(source or b"")
            if size > MAX_BYTES[self.program]:
                raise AccountingError(f"{title} is over {MAX_BYTES[self.program] >> 20:,} MiB. Is it the right file?")
            # Only ASCII is read, and a job's name may be in any encoding.
            with self._open(source) as file, io.TextIOWrapper(file, "utf-8-sig", errors="replace") as text:
                return parse(Table(text, title, self.remedy))
        except OSError as error:
            raise AccountingError(f"{title} cannot be read: {error.strerror}.") from None

    def _open(self, source: Path | bytes | None) -> AbstractContextManager[IO[bytes]]:
        if source is None and self.command:
            return self.command()
        return source.open("rb") if isinstance(source, Path) else io.BytesIO(source or b"")
