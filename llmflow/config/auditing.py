"""The audit, export, vault and key_rotation blocks."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from llmflow.config.section import Section
from llmflow.config.values import (
    Duration,
    FilePath,
    Name,
    PublicKey,
    RenewedSecretFile,
    SecretFile,
    ServiceUrl,
    SigningKeyFile,
    matching,
)

DAY = 86400
# One step of a path in Vault or in an export. It cannot be "." or "..".
SEGMENT = r"(?!\.\.?(?![A-Za-z0-9._-]))[A-Za-z0-9._-]{1,128}"

AuditKind = Literal["admin", "auth", "scim", "system", "guardrail", "tool"]


def _at_least_a_day(seconds: float) -> float:
    if seconds < DAY:
        raise ValueError('must be kept for "24h" at least')
    return seconds


Segments = Annotated[
    str,
    matching(f"{SEGMENT}(/{SEGMENT}){{0,15}}/?", "names of letters, digits and _ . - with / between them"),
    AfterValidator(lambda text: text.rstrip("/")),
]


class Audit(Section):
    """The audit log, which is kept with or without this block."""

    signing_key_file: SigningKeyFile | None = None
    """The Ed25519 seed that signs checkpoints. Generated as `audit.key` in `state_dir` when left out."""
    trusted_keys: list[PublicKey] = []
    """The public keys of earlier signing keys, whose checkpoints still count."""
    checkpoint_interval: Duration = 300
    """How often the newest entry is signed."""
    anchor: str | None = None
    """The export that gets a copy of each checkpoint and of the entries that it covers."""
    anchor_max_lag: Duration | None = None
    """A checkpoint that is not exported after this long is logged as an error. Three intervals when left out."""
    retention: dict[AuditKind, Annotated[Duration, AfterValidator(_at_least_a_day)]] = {}
    """How long entries are kept, by kind: `admin`, `auth`, `scim`, `system`, `guardrail` and `tool`.
    A kind that is left out is kept for ever, and so is everything after its first entry."""
    prune_interval: Duration = DAY
    """How often entries that are past their retention are deleted."""


class Export(Section):
    """A place outside the database, where each object is written once."""

    kind: Literal["file", "s3"]
    """`file` for a directory, or `s3`, which needs the `s3` extra."""
    prefix: Segments | None = None
    """A folder for all of this gateway's objects."""
    queue_size: Annotated[int, Field(ge=1, le=65_536)] = 16
    """The most writes that may be under way. One more is refused, and its writer tries again later."""
    path: FilePath | None = None
    """For `file`: the directory, which must exist."""
    endpoint: ServiceUrl | None = None
    """For `s3`, as is all that follows: the server, such as `"https://s3.eu-west-3.amazonaws.com"`."""
    bucket: Annotated[str, matching(r"[a-z0-9][a-z0-9.-]{2,62}", "3 to 63 small letters, digits and . -")] | None = None
    """The bucket, which must exist."""
    region: Annotated[str, matching(r"[A-Za-z0-9-]{1,63}", 'a region, such as "eu-west-3"')] = "us-east-1"
    """The region that requests are signed for."""
    path_style: bool = False
    """Name the bucket in the path and not in the host, as MinIO and Ceph usually want."""
    access_key_file: SecretFile | None = None
    """The access key's id."""
    secret_key_file: SecretFile | None = None
    """Its secret."""
    ca_file: FilePath | None = None
    """The authority that signed the server's certificate, if it is not a public one."""
    retention: Duration | None = None
    """How long Object Lock protects each object. The bucket's own default applies when left out."""
    lock_mode: Literal["COMPLIANCE", "GOVERNANCE"] = "COMPLIANCE"
    """`GOVERNANCE` lets the bucket's administrators lift a lock."""


class VaultAccess(Section):
    """The Vault or OpenBao server behind `vault:MOUNT/PATH#FIELD` references. Mounts must be KV version 2."""

    address: ServiceUrl
    """Where it listens, such as `"https://vault.example.org:8200"`."""
    token_file: RenewedSecretFile
    """The token, in a file or a systemd credential. It is read for each call, so an agent may replace it."""
    ca_file: FilePath | None = None
    """The authority that signed the server's certificate, if it is not a public one."""
    namespace: Segments | None = None
    """The namespace that holds the mounts."""
    cache_ttl: Duration = 300
    """How long a secret that was read serves other references to it. A reload always reads again."""


class KeyRotation(Section):
    """Lets keys be rotated on a schedule, with each new secret written to Vault."""

    vault_prefix: Segments
    """The mount and the path that all targets lie under, such as `"secret/llmflow/keys"`."""
    check_interval: Duration = 3600
    """How often llmflow looks for keys that are due."""


class AuditingSettings(Section):
    """Its part of the top level."""

    audit: Audit = Audit()
    export: dict[Name, Export] = {}
    vault: VaultAccess | None = None
    key_rotation: KeyRotation | None = None
