"""What every kind of export provides."""

from typing import Protocol

from llmflow.errors import OperatorError


class ExportError(OperatorError):
    """A write may or may not have been made. Repeating it is safe."""


class AlreadyExported(ExportError):
    """The key holds other bytes, and keeps them."""


class Target(Protocol):
    """Its calls block, and raise `ExportError`."""

    def create(self, key: str, data: bytes) -> bool:
        """False if the key is taken. An object appears whole or not at all."""

    def get(self, key: str) -> bytes | None: ...

    def keys(self, prefix: str) -> list[str]: ...
