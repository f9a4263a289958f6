"""The key that signs checkpoints, and the public keys whose signatures count."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from llmflow.config.secret_files import read_secret
from llmflow.config.settings import Settings
from llmflow.config.values import parse_ed25519_key
from llmflow.errors import OperatorError
from llmflow.state import generated_secret

GENERATED_KEY = "audit.key"


def from_seed(text: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(parse_ed25519_key(text))


def public_key(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def signing_key(settings: Settings, generate: bool = False) -> Ed25519PrivateKey:
    if named := settings.audit.signing_key_file:
        return from_seed(named.value)
    if generate:
        generated_secret(settings.state_dir / GENERATED_KEY)
    if key := _generated_key(settings):
        return key
    raise OperatorError(f"No gateway has made a signing key in {settings.state_dir}. Name its configuration with -c.")


def trusted_keys(settings: Settings) -> frozenset[str]:
    """A generated key counts for as long as its file stays, so that naming another one breaks nothing."""
    own = [signing_key(settings), _generated_key(settings)]
    return frozenset([*(public_key(key) for key in own if key), *settings.audit.trusted_keys])


def _generated_key(settings: Settings) -> Ed25519PrivateKey | None:
    path = settings.state_dir / GENERATED_KEY
    try:
        return from_seed(read_secret(path)) if path.exists() else None
    except (ValueError, OSError) as error:
        raise OperatorError(f"The audit log's signing key, {path}, cannot be used: it {error}") from None
