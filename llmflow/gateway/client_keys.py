"""Finds the key of a researcher's request."""

import trio

from llmflow.errors import Refusal
from llmflow.identity import keys
from llmflow.identity.failures import FailureLimit
from llmflow.identity.keyring import Keyring
from llmflow.store.database import StoreUnavailable
from llmflow.wire.calls import Call

_PREFIX = keys.PREFIX.encode()


class ClientKeys:
    def __init__(self, keyring: Keyring, failures: FailureLimit) -> None:
        self._keyring = keyring
        self._failures = failures

    def recognise(self, call: Call) -> keys.Key | None:
        """The key that this connection showed last, if it shows it again and it is still valid. Hashes nothing."""
        headers = call.request.headers
        return self._keyring.valid.get(call.memo.get((headers.get(b"authorization"), headers.get(b"x-api-key")), b""))

    async def identify(self, call: Call, address: str) -> keys.Key:
        """Raises `Refusal`."""
        shown = authorization, api_key = tuple(map(call.request.headers.get, (b"authorization", b"x-api-key")))
        secret = keys.bearer_token(authorization or b"")
        if not secret.startswith(_PREFIX):  # some clients fill both headers, one with a placeholder
            secret = api_key or secret
        if not secret:  # a probe, and not a failed login
            raise Refusal(401, "missing_api_key", "Send your llmflow key as: Authorization: Bearer llmf-...")
        digest = keys.digest(secret)
        call.memo = {shown: digest}
        try:
            if secret.startswith(_PREFIX) and (key := await self._keyring.look_up(digest)):
                return key
        except StoreUnavailable:
            message = "Your key cannot be checked at the moment. Try again shortly."
            raise Refusal(503, "store_unavailable", message, retry_after=5) from None
        wrong = Refusal(401, "invalid_api_key", "This key is unknown or revoked. Check it, or ask for a new one.")
        raise self._failures.refusal(address, wrong, trio.current_time())
