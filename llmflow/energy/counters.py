"""From the readings of one GPU's counter to energy that can be billed. No I/O; time is monotonic, in milliseconds.

A reading counts only once a later one follows from it. So a single wrong reading, high or low, is passed over and
loses nothing. Two readings that follow from each other but not from the past are a reset: counting starts again from
them, and the time between stays unknown.
"""

from typing import NamedTuple

from llmflow.config.energy import MAX_GPU_WATTS

# The exporter serves what it collected last, which by default is up to 30 s old.
STALENESS_MS = 120_000


class Reading(NamedTuple):
    at: int
    millijoules: int

    def leads_to(self, later: "Reading") -> bool:
        return 0 < later.millijoules - self.millijoules <= MAX_GPU_WATTS * (later.at - self.at + STALENESS_MS)


class Span(NamedTuple):
    since: int
    until: int
    millijoules: int | None  # None across a reset


class EnergyCounter:
    def __init__(self) -> None:
        self._counted: Reading | None = None
        self._unconfirmed: list[Reading] = []

    def read(self, reading: Reading) -> Span | None:
        """The span that this reading confirms, if any. Each begins where the one before ended."""
        # A GPU always draws something, so a value that comes again is old, and not a sign of 0 W.
        if any(reading.millijoules == seen.millijoules for seen in self._unconfirmed):
            return None
        counted = self._counted
        leading = [earlier for earlier in self._unconfirmed if earlier.leads_to(reading)]
        continuing = [earlier for earlier in leading if counted and counted.leads_to(earlier)]
        if counted and continuing:
            self._counted, self._unconfirmed = continuing[-1], [reading]
            return Span(counted.at, continuing[-1].at, continuing[-1].millijoules - counted.millijoules)
        if leading and not (counted and counted.leads_to(reading)):
            # Of two possible starts, the higher cannot bill too much.
            start = max(leading, key=lambda earlier: earlier.millijoules)
            self._counted, self._unconfirmed = start, [reading]
            return Span(counted.at, start.at, None) if counted else None
        self._unconfirmed = [*self._unconfirmed[-1:], reading]
        return None
