"""The kinds of value that settings take, each with the message that a wrong one earns."""

import base64
import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, PlainValidator, ValidationInfo

from llmflow.config.secret_files import one_line, read_secret

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?|\.\d+)(ns|us|µs|ms|s|m|h|d)"
_TEN_YEARS = 3650 * 86400
_UNIT_CREDENTIALS = "/run/credentials/llmflow.service"  # for commands that run beside the unit


def _text(value: Any, example: str) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise ValueError(f"must be one line of text in double quotes, such as {example}")
    return value


def _duration(value: Any) -> float:
    example = '"30s", "1h30m" or "7d"'
    text = _text(value, example).replace(" ", "")
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError(f"must be a duration, such as {example}")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, text))
    if not 0 < seconds <= _TEN_YEARS:
        raise ValueError("must be longer than zero, and ten years at most")
    return seconds


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(value: Any) -> Address:
    example = '"127.0.0.1:8080" or "[::1]:8080"'
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]*)):([0-9]{1,5})", _text(value, example))
    if not found or int(found[3]) > 65535:
        raise ValueError(f"must be a host and a port, such as {example}")
    return Address(found[1] or found[2] or "0.0.0.0", int(found[3]))


def parse_base_url(value: Any) -> str:
    """The engine's root. People paste the URL that they give an SDK, so a final /v1 is dropped."""
    example = '"http://10.0.0.11:8000"'
    text = _text(value, example)
    if "@" in text:
        raise ValueError("must not hold credentials; name the engine's key with key_file")
    try:
        parts = urlsplit(text)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not re.fullmatch(r"[A-Za-z0-9_.~:/\[\]%-]+", text):
        raise ValueError(f"must be an http or https URL with no query or fragment, such as {example}")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _service_url(value: Any) -> str:
    """Of a service that is sent credentials."""
    text = _text(value, '"https://service.example.org:8200"')
    found = re.fullmatch(r"(https?)://(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9.-]+))(?::([0-9]{1,5}))?/?", text)
    if not found or int(found[4] or 0) > 65535:
        raise ValueError('must be a URL with no credentials and no path, such as "https://service.example.org:8200"')
    if found[1] == "http" and not Address(found[2] or found[3], 0).is_loopback:
        raise ValueError("must use https, unless it is on loopback")
    return text.rstrip("/")


class Sources(NamedTuple):
    """Where references lead. It is the validation's context."""

    folder: Path = Path()
    read_vault: Callable[[str], str] | None = None


def _path(value: Any, info: ValidationInfo) -> Path:
    """A relative path starts at the configuration file's folder."""
    text = _text(value, '"/var/lib/llmflow"')
    if text.startswith("vault:"):
        raise ValueError("must be a path, and cannot be in Vault. Have Vault Agent write it to a file")
    if text.startswith("credential:"):
        name = text.removeprefix("credential:")
        if not re.fullmatch(r"\w[\w.@-]*", name):
            raise ValueError('must give the name in the unit\'s LoadCredential=, such as "credential:master.key"')
        return Path(os.environ.get("CREDENTIALS_DIRECTORY") or _UNIT_CREDENTIALS, name)
    sources: Sources = info.context or Sources()
    return (sources.folder / os.path.expanduser(text.removeprefix("file:"))).absolute()  # noqa: PTH111 (never raises)


@dataclass(frozen=True)
class Secret:
    """What a `*_file` attribute refers to, read when the configuration is loaded."""

    value: str = field(repr=False)


def _secret(value: Any, info: ValidationInfo) -> Secret:
    reference = _text(value, '"/etc/llmflow/vllm.key"')
    if reference.startswith("vault:"):
        sources: Sources = info.context or Sources()
        if sources.read_vault is None:
            raise ValueError("is in Vault, which takes a valid block: vault { address = ..., token_file = ... }")
        return Secret(one_line(sources.read_vault(reference)))
    path = _path(reference, info)
    if reference.startswith("credential:") and not os.access(path, os.F_OK):
        raise ValueError(f"is not in {path.parent}. Give the unit a LoadCredential= of that name, and start it")
    return Secret(read_secret(path))


def _holding_a_secret(path: Path) -> Path:
    read_secret(path)
    return path


def parse_ed25519_key(text: str) -> bytes:
    """The 32 bytes of a seed or of a public key."""
    if re.fullmatch(r"[0-9A-Fa-f]{64}", text):
        return bytes.fromhex(text)
    if re.fullmatch(r"[A-Za-z0-9+/_-]{43}=?", text):
        return base64.urlsafe_b64decode(text[:43] + "=")
    raise ValueError("must be an Ed25519 key of 32 bytes in hex or base64, as from: llmflow audit keygen")


def _seed(secret: Secret) -> Secret:
    parse_ed25519_key(secret.value)
    return secret


def _strong(secret: Secret) -> Secret:
    if len(secret.value) < 32:
        raise ValueError("must name a secret of at least 32 characters; make one with: openssl rand -hex 32")
    return secret


def matching(pattern: str, description: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {description}")
        return value

    return AfterValidator(check)


Duration = Annotated[float, PlainValidator(_duration)]
ListenAddress = Annotated[Address, PlainValidator(parse_address)]
BaseUrl = Annotated[str, PlainValidator(parse_base_url)]
FilePath = Annotated[Path, PlainValidator(_path)]
SecretFile = Annotated[Secret, PlainValidator(_secret)]
StrongSecretFile = Annotated[SecretFile, AfterValidator(_strong)]
RenewedSecretFile = Annotated[FilePath, AfterValidator(_holding_a_secret)]
SigningKeyFile = Annotated[SecretFile, AfterValidator(_seed)]
PublicKey = Annotated[str, AfterValidator(lambda text: parse_ed25519_key(text).hex())]
ServiceUrl = Annotated[str, PlainValidator(_service_url)]
Name = Annotated[str, matching(r"\w[\w.-]{0,63}", "1 to 64 letters, digits and _ . - (not . or - first)")]
ModelName = Annotated[str, matching(r"[!-~]{1,256}", "1 to 256 ASCII characters with no space")]
HostName = Annotated[str, matching(r"[A-Za-z0-9.-]{1,253}", 'a host name, such as "images.example.org"')]
