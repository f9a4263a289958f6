"""Routes that give a key a new secret, now or on a schedule."""

from datetime import UTC, datetime, timedelta

import psycopg
from fastapi import APIRouter
from pydantic import Field

from llmflow.admin import key_access
from llmflow.admin.authorization import scoped
from llmflow.admin.calls import Call
from llmflow.admin.key_access import KeyInfo, KeyWithSecret
from llmflow.admin.shapes import Body, DurationText, Label
from llmflow.config.vault import parse_reference
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account
from llmflow.identity import keys
from llmflow.identity.roles import Action
from llmflow.identity.rotation import vault_folder
from llmflow.store.database import Connection

HOUR = 3600
MAX_GRACE, MAX_EVERY = 720 * HOUR, 8784 * HOUR

router = APIRouter(prefix="/admin/keys")


class Grace(Body):
    grace_period: DurationText = Field(0, description="How long the old secret still works. 720h at most.")


class Schedule(Grace):
    every: DurationText = Field(description='From 1h to 8784h, or "0s" to stop.')
    target: Label = Field("", description="vault:MOUNT/PATH#FIELD, below vault_prefix and the key's team.")


async def _find(call: Call, key_id: str) -> tuple[keys.Key, Account | None]:
    key, account = await key_access.find(call, key_id, Action.MANAGE, or_owner=True)
    key_access.check_may_hold(call, key.person, account, key.front_end)
    return key, account


@router.post("/{key_id}/rotate")
@scoped
async def rotate_key(call: Call, key_id: Label, wanted: Grace | None = None) -> KeyWithSecret:
    """Give a key a new secret. It keeps its id, its settings and its usage."""
    await _find(call, key_id)
    grace, secret, now = wanted.grace_period if wanted else 0, keys.new_secret(), datetime.now(UTC)
    if grace > MAX_GRACE:
        raise Refusal(400, "invalid_request", "grace_period may be 720h at most.")

    def rotate(key: keys.Key | None, connection: Connection) -> keys.Key:
        if key is None or key.revoked_at or key.rotate_target:
            problem = "This key is revoked, or its secret is kept in Vault."
            raise Refusal(409, "not_rotatable", f"{problem} Create another, or stop its schedule first.")
        previous = {
            "previous_digest": key.digest if grace else None,
            "previous_expires_at": now + timedelta(seconds=grace),
        }
        return keys.update_key(
            key_id, {"digest": keys.digest(secret.encode()), "rotated_at": now, **previous}, connection
        )

    key = await call.change_key(key_id, rotate, "key.rotated")
    return KeyWithSecret(**dict(key_access.describe(key, call.gateway.site.accounts)), key=secret)


@router.put("/{key_id}/rotation")
@scoped
async def schedule_rotation(call: Call, key_id: Label, wanted: Schedule) -> KeyInfo:
    """Rotate a key regularly, into a field of Vault that no other key uses."""
    key, account = await _find(call, key_id)
    if not wanted.every:
        return await key_access.update(call, key, rotate_every=None, rotate_grace=None, rotate_target=None)
    folder = vault_folder(call.gateway.site.settings, account)
    if folder is None:
        raise Refusal(409, "no_vault", "Scheduled rotation needs a vault and a key_rotation block, and a team's key.")
    if not (HOUR <= wanted.every <= MAX_EVERY and 0 < wanted.grace_period < min(wanted.every, MAX_GRACE + 1)):
        message = "every must be from 1h to 8784h, and grace_period above 0, below every and 720h at most."
        raise Refusal(400, "invalid_request", message)
    try:
        target = parse_reference(wanted.target)
    except ValueError as error:
        raise Refusal(400, "invalid_request", f"target {error}.") from None
    if target.version or not target.is_under(folder):
        raise Refusal(400, "invalid_request", f"target must be below vault:{folder}/, with no version.")
    try:
        return await key_access.update(
            call, key, rotate_every=wanted.every, rotate_grace=wanted.grace_period, rotate_target=str(target)
        )
    except psycopg.errors.UniqueViolation:
        raise Refusal(409, "target_taken", "Another key rotates into that field. Choose another.") from None
