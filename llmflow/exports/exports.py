"""The configured exports, by name.

Nothing is retried or kept here. A writer that must lose nothing keeps its data in the database, and writes
it again later. So a target that is down holds at most `queue_size` objects and a few threads.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

import trio

from llmflow.config.auditing import SEGMENT, Export
from llmflow.config.settings import Settings
from llmflow.errors import did_you_mean
from llmflow.exports.directory import Directory
from llmflow.exports.target import AlreadyExported, ExportError, Target

__all__ = ["AlreadyExported", "ExportError", "Exports"]

Result = TypeVar("Result")

THREADS = 4
TIMEOUT = 120
LISTING_TIMEOUT = 1800  # years of anchors take hundreds of pages


class Exports:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        self.failed: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self._settings = settings
        self._writing: Counter[str] = Counter()
        self._targets: dict[str, tuple[Export, Target]] = {}
        # A thread that hangs, as on a lost NFS server, keeps its place after we stop waiting for it.
        self._threads: defaultdict[str, trio.CapacityLimiter] = defaultdict(lambda: trio.CapacityLimiter(THREADS))

    async def put(self, name: str, key: str, data: bytes) -> None:
        """Writing the same bytes again succeeds. Other bytes raise `AlreadyExported`."""

        def write(target: Target, folder: str) -> bool:
            return target.create(folder + key, data) or target.get(folder + key) == data

        _check(key)
        if self._writing[name] >= self._export(name).queue_size:
            self.refused[name] += 1
            raise ExportError(f'Too many writes are waiting for the export "{name}". Is it down?')
        self._writing[name] += 1
        try:
            written = await self._run(name, write)
        finally:
            self._writing[name] -= 1
        if not written:
            raise AlreadyExported(f'The export "{name}" already holds another {key}. It is never replaced.')

    async def get(self, name: str, key: str) -> bytes | None:
        _check(key)
        return await self._run(name, lambda target, folder: target.get(folder + key))

    async def keys(self, name: str, prefix: str = "") -> list[str]:
        """Those that start with `prefix`, in order."""

        def listed(target: Target, folder: str) -> list[str]:
            return sorted(key.removeprefix(folder) for key in target.keys(folder + prefix))

        _check(f"{prefix}_")
        return await self._run(name, listed, LISTING_TIMEOUT)

    def _export(self, name: str) -> Export:
        exports = self._settings().export
        if name not in exports:
            raise ExportError(f'There is no export "{name}".{did_you_mean(name, exports) or " Add its block."}')
        return exports[name]

    async def _run(self, name: str, work: Callable[[Target, str], Result], timeout: float = TIMEOUT) -> Result:
        export = self._export(name)

        def call() -> Result:
            if name not in self._targets or self._targets[name][0] != export:
                self._targets[name] = export, _open(export)
            return work(self._targets[name][1], f"{export.prefix}/" if export.prefix else "")

        try:
            with trio.move_on_after(timeout):
                return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._threads[name])
            raise ExportError(f'The export "{name}" did not answer in {timeout:g} s. Is it down?')
        except ExportError:
            self.failed[name] += 1
            raise


def _open(export: Export) -> Target:
    if export.path:
        return Directory(export.path)
    from llmflow.exports.bucket import Bucket  # boto3 is an extra

    return Bucket(export)


def _check(key: str) -> None:
    if not re.fullmatch(f"{SEGMENT}(/{SEGMENT})*", key):
        raise ExportError(f"{key!r} is not a key. Use letters, digits and _ . - with / between the names.")
