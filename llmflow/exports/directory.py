"""An export in a directory. llmflow never replaces a file there, but nothing stops the directory's owner."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmflow.exports.target import ExportError
from llmflow.state import opened

_DRAFT = "~"  # no key has one


class Directory:
    def __init__(self, root: Path) -> None:
        self._root = root

    def create(self, key: str, data: bytes) -> bool:
        path = self._root / key
        with self._reaching():
            path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=_DRAFT) as draft:
                draft.write(data)
                draft.flush()
                os.fchmod(draft.fileno(), 0o440)
                os.fsync(draft.fileno())
                try:
                    os.link(draft.name, path)
                except FileExistsError:
                    return False
            for folder in Path(key).parents:
                with opened(self._root / folder, os.O_RDONLY) as descriptor:
                    os.fsync(descriptor)
        return True

    def get(self, key: str) -> bytes | None:
        with self._reaching():
            try:
                return (self._root / key).read_bytes()
            except FileNotFoundError:
                return None

    def keys(self, prefix: str) -> list[str]:
        def refuse(error: OSError) -> None:  # a folder that cannot be read must not pass for an empty one
            if not isinstance(error, FileNotFoundError):
                raise error

        found: list[str] = []
        with self._reaching():
            for folder, _, names in os.walk(self._root / prefix.rpartition("/")[0], onerror=refuse):
                above = "".join(f"{part}/" for part in Path(folder).relative_to(self._root).parts)
                found += (above + name for name in names if not name.startswith(_DRAFT))
        return [key for key in found if key.startswith(prefix)]

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """The root is never created: where it is missing, a file system is probably not mounted."""
        try:
            self._root.stat()
            yield
        except OSError as error:
            raise ExportError(
                f"Cannot use {self._root} ({error.strerror}). It must be a directory that llmflow can write to, "
                "and under systemd be in the unit's ReadWritePaths."
            ) from None
