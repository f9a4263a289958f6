"""References to fields of Vault's and OpenBao's KV version 2 engine, and a blocking client for them."""

import json
import re
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx

from llmflow.config.auditing import SEGMENT, VaultAccess
from llmflow.config.secret_files import read_secret
from llmflow.errors import OperatorError

TIMEOUT = 10
MAX_ANSWER_BYTES = 1 << 20

_REFERENCE = rf"vault:({SEGMENT})/({SEGMENT}(?:/{SEGMENT}){{0,31}})#({SEGMENT})(?:\?version=([1-9][0-9]{{0,8}}))?"


class VaultError(OperatorError):
    """Its message never holds a secret."""


class VaultUnavailable(VaultError):
    """A write may or may not have been made."""


class Reference(NamedTuple):
    mount: str
    path: str
    field: str
    version: int | None = None

    def __str__(self) -> str:
        return f"vault:{self.location}#{self.field}" + (f"?version={self.version}" if self.version else "")

    @property
    def location(self) -> str:
        return f"{self.mount}/{self.path}"

    def is_under(self, prefix: str) -> bool:
        """`prefix` starts with the mount, and counts in whole segments."""
        return self.location.startswith(prefix.rstrip("/") + "/")


def parse_reference(text: str) -> Reference:
    """Raises ValueError. A reference has one spelling, and none can climb out of its path."""
    if not (found := re.fullmatch(_REFERENCE, text)):
        raise ValueError('must be like "vault:MOUNT/PATH#FIELD", with only letters, digits and _ . - in each name')
    return Reference(found[1], found[2], found[3], int(found[4]) if found[4] else None)


class _Answer(NamedTuple):
    status: int
    data: dict[str, Any]
    complaint: str


class Vault:
    """It holds no connection, so it needs no closing, and threads may share it."""

    def __init__(self, access: VaultAccess) -> None:
        self._access = access
        self._cache: dict[tuple[str, int | None], tuple[float, dict[str, Any]]] = {}

    def read(self, reference: Reference) -> str:
        key = reference.location, reference.version
        read_at, fields = self._cache.get(key, (None, {}))
        if read_at is None or time.monotonic() - read_at >= self._access.cache_ttl:
            answer = self._call("GET", reference)
            if answer.status != 200 or not isinstance(answer.data.get("data"), dict):
                raise _refused(answer, reference, "read")
            fields = answer.data["data"]
            self._cache[key] = time.monotonic(), fields
        if not isinstance(value := fields.get(reference.field), str):
            raise VaultError(f'{reference.location} has no text field "{reference.field}". Add it: vault kv patch.')
        return value

    def write_field(self, reference: Reference, value: str) -> None:
        """Set one field and keep the others. The secret is created if it does not exist."""
        if reference.version:
            raise VaultError(f"{reference} names a version, which cannot be changed. Leave out ?version.")
        self._cache.pop((reference.location, None), None)
        change = {"data": {reference.field: value}}
        answer = self._call("PATCH", reference, change)
        if answer.status == 404:
            # The answer names a version if the secret was deleted. If another writer has created it since,
            # check-and-set refuses ours (or a policy without "update" does), and there is something to patch.
            answer = self._call("POST", reference, {**change, "options": {"cas": answer.data.get("version", 0)}})
            if answer.status in (400, 403) and (again := self._call("PATCH", reference, change)).status != 404:
                answer = again
        if answer.status != 200 or "version" not in answer.data:
            raise _refused(answer._replace(complaint=answer.complaint.replace(value, "...")), reference, "write")

    def _call(self, method: str, reference: Reference, body: object = None) -> _Answer:
        access, content = self._access, bytearray()
        deadline = time.monotonic() + TIMEOUT
        try:
            with httpx.stream(
                method,
                f"{access.address}/v1/{reference.mount}/data/{reference.path}",
                params={"version": reference.version} if reference.version else None,
                headers=self._headers(method),
                json=body,
                verify=self._trust(),
                timeout=TIMEOUT,
                trust_env=False,
            ) as response:
                for piece in response.iter_raw():
                    content += piece
                    if len(content) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
                        raise VaultUnavailable(f"The answer from {access.address} does not end. Is that Vault?")
        except httpx.HTTPError as error:
            raise VaultUnavailable(
                f"Cannot reach Vault at {access.address} ({str(error) or type(error).__name__}). "
                "Check the vault block's address and ca_file."
            ) from None
        try:
            document = json.loads(content)
            complaint = " ".join(" ".join(document.get("errors") or ()).split())[:300]
            return _Answer(response.status_code, dict(document.get("data") or {}), complaint)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return _Answer(response.status_code, {}, "")

    def _headers(self, method: str) -> dict[bytes, bytes]:
        try:
            token = read_secret(self._access.token_file)
        except ValueError as error:
            raise VaultError(f"The vault block's token_file {error}") from None
        headers = {b"x-vault-token": token.encode(), b"accept-encoding": b"identity"}
        if self._access.namespace:
            headers[b"x-vault-namespace"] = self._access.namespace.encode()
        if method == "PATCH":
            headers[b"content-type"] = b"application/merge-patch+json"
        return headers

    def _trust(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._access.ca_file)
        except OSError as error:
            raise VaultError(f"Cannot use {self._access.ca_file} ({error.strerror}). It must be in PEM.") from None


def _refused(answer: _Answer, reference: Reference, verb: str) -> VaultError:
    said = f"Vault answered {answer.status}{answer.complaint and f' ({answer.complaint})'} to a {verb} of"
    if answer.status >= 500:
        return VaultUnavailable(f"{said} {reference.location}. Is it unsealed? Ask: vault status.")
    if answer.status == 403:
        rights = "read" if verb == "read" else "create, update and patch"
        remedy = f"Renew the token, or let its policy {rights} {reference.mount}/data/{reference.path}."
    elif 300 <= answer.status < 400:
        remedy = "Redirects are not followed: give the address of the active node."
    else:
        remedy = f"Check the path, and that {reference.mount} is a KV version 2 mount without cas_required."
    return VaultError(f"{said} {reference.location}. {remedy}")


def attribute_reader(access: VaultAccess) -> Callable[[str], str]:
    """For one loading of the configuration. A server that is down is waited for once, not for each attribute."""
    vault = Vault(access)
    outage: VaultError | None = None

    def read(text: str) -> str:
        nonlocal outage
        reference, failure = parse_reference(text), outage
        if failure is None:
            try:
                return vault.read(reference)
            except VaultError as error:
                failure, outage = error, error if isinstance(error, VaultUnavailable) else None
        raise ValueError(f"cannot be read. {str(failure).removesuffix('.')}")

    return read
