"""Remembers which instance served which prompt prefixes, since that is where vLLM has them cached.

A prompt is sampled at offsets that grow by a third each time, so that one of 200 kB costs about 25 small
checksums. A collision only costs a cache miss.
"""

import zlib
from collections import OrderedDict
from collections.abc import Sequence

from llmflow.dialects.rebuilding import Request
from llmflow.fairshare.instances import Instance

FIRST_OFFSET = SAMPLE = 256
MAX_MARKS = 50_000
# A match on the first quarter of a prompt or less saves too little to be worth an uneven load.
_MARKS_IN_THREE_QUARTERS = 5


def prefix_marks(request: Request, salt: bytes) -> list[int]:
    """Checksums of ever longer prefixes, longest last."""
    marks = []
    mark, offset = zlib.crc32(salt), FIRST_OFFSET
    while offset <= request.prompt_bytes:
        mark = zlib.crc32(request.rest[offset - SAMPLE : offset], mark)
        marks.append(mark)
        offset += offset // 3
    return marks


class Affinity:
    def __init__(self) -> None:
        self._holders: OrderedDict[int, Instance] = OrderedDict()

    def holder(self, marks: Sequence[int]) -> Instance | None:
        for mark in reversed(marks[-_MARKS_IN_THREE_QUARTERS:]):
            if instance := self._holders.get(mark):
                return instance
        return None

    def remember(self, marks: Sequence[int], instance: Instance) -> None:
        for mark in marks:
            self._holders[mark] = instance
            self._holders.move_to_end(mark)
        while len(self._holders) > MAX_MARKS:
            self._holders.popitem(last=False)
