"""What the settings only point to: the TLS certificate, and the secrets that llmflow makes for itself."""

import ssl

from llmflow.config.settings import Settings, Tls
from llmflow.errors import OperatorError
from llmflow.state import CACHE_SALT_KEY, MASTER_KEY, generated_secret


def master_key(settings: Settings) -> str:
    named = settings.master_key_file
    return named.value if named else generated_secret(settings.state_dir / MASTER_KEY)


def cache_salt_key(settings: Settings) -> str:
    named = settings.cache_salt_key_file
    return named.value if named else generated_secret(settings.state_dir / CACHE_SALT_KEY)


def server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")  # never prompt for a passphrase
    except OSError as error:
        raise OperatorError(
            f"Cannot use {tls.cert_file} and {tls.key_file} ({error.strerror}). "
            "They must be a PEM certificate and its key, with no passphrase."
        ) from None
    return context
