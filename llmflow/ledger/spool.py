"""Records on their way to PostgreSQL, in files that outlive the process.

A segment is a file of lines: eight hex digits of CRC-32, a space, and a record in JSON. Its writer holds a
lock on it, so any segment that can be locked is finished, whoever wrote it and however they ended. Several
processes may therefore share a directory.
"""

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from llmflow.ledger.records import Record
from llmflow.state import make_private_directory, opened, try_lock

SEGMENT_BYTES = 512 * 1024
SUFFIX = ".spool1"  # the format's version

_encode = msgspec.json.Encoder().encode


def encode_line(record: Record) -> bytes:
    payload = _encode(record)
    return b"%08x %b\n" % (zlib.crc32(payload), payload)


class Contents(NamedTuple):
    payloads: list[bytes]
    damaged_lines: int


def decode_lines(data: bytes) -> Contents:
    """An unfinished last line is a write that failed or was cut short, and is not damage."""
    *lines, _ = data.split(b"\n")
    payloads = [line[9:] for line in lines if line[:9] == b"%08x " % zlib.crc32(line[9:]) and line[9:]]
    return Contents(payloads, len(lines) - len(payloads))


class Spool:
    """`append` and `seal` belong to the event loop. The other methods block, and suit a thread."""

    def __init__(self, directory: Path) -> None:
        make_private_directory(directory)
        self.directory = directory
        self._unsynced: set[Path] = set()
        self.written: dict[Path, int] = {}  # the records in each of this process's finished segments
        self._path = directory
        self._descriptor: int | None = None
        self._size = self._lines = 0

    @property
    def waiting(self) -> int:
        """This process's records that are not shipped yet."""
        return self._lines + sum(self.written.values())

    def take_unsynced(self) -> set[Path]:
        paths, self._unsynced = self._unsynced, set()
        return paths | {self._path} if self._lines else paths

    def append(self, line: bytes) -> None:
        """Once this returns, the line survives the process. On `OSError` it may be tried again."""
        descriptor = self._descriptor or self._begin_segment()
        try:
            if os.write(descriptor, line) < len(line):
                raise OSError("the disk is full")
        except OSError:
            self.seal()  # nothing may follow half a line
            raise
        self._lines += 1
        self._size += len(line)
        if self._size >= SEGMENT_BYTES:
            self.seal()

    def seal(self) -> None:
        """Finish the current segment, so that it can be shipped."""
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            self._unsynced.add(self._path)
            self.written[self._path], self._lines = self._lines, 0
            os.close(descriptor)

    def _begin_segment(self) -> int:
        # It gets its name only once locked, or another process could ship it empty and delete it.
        draft = self.directory / f"{time.time_ns()}-{os.getpid()}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            try_lock(descriptor)
            self._path = draft.rename(draft.with_suffix(SUFFIX))
        except OSError:
            os.close(descriptor)
            raise
        self._descriptor, self._size = descriptor, 0
        return descriptor

    def sync(self, paths: set[Path]) -> None:
        for path in (*paths, self.directory):
            with suppress(FileNotFoundError), opened(path, os.O_RDONLY) as descriptor:
                os.fsync(descriptor)

    def segments(self) -> dict[Path, int]:
        """The sizes of all the segments, oldest first."""
        sizes = {}
        for path in sorted(self.directory.glob(f"*{SUFFIX}")):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        return sizes

    @contextmanager
    def claim(self, path: Path) -> Iterator[Contents | None]:
        """A segment's contents, or None if it is being written or shipped, or is gone."""
        try:
            file = path.open("rb")
        except FileNotFoundError:
            yield None
            return
        with file:
            yield decode_lines(file.read()) if try_lock(file.fileno()) and path.exists() else None
