import pytest

from llmflow.config.vault import Vault, parse_reference
from tests.support.sites import site

pytestmark = pytest.mark.services


async def test_a_due_key_is_rotated_into_its_field_and_the_old_secret_has_its_grace(
    vault, start_engine, start_gateway, tmp_path
):
    vault.put("rotated/a-nlp/ci", note="kept")
    access = vault.block(tmp_path / "token", {"rotated/*": ["create", "patch", "read"]})
    gateway = await start_gateway(
        site((await start_engine()).url, extra=access + 'key_rotation { vault_prefix = "secret/rotated" }')
    )
    [key], target = (await gateway.admin("GET", "/admin/keys")).json()["keys"], "vault:secret/rotated/a-nlp/ci"
    schedule = {"every": "2h", "grace_period": "1h", "target": f"{target}#key"}
    (await gateway.admin("PUT", f"/admin/keys/{key['id']}/rotation", json=schedule)).raise_for_status()
    await gateway.core.database.run(lambda db: db.execute("UPDATE api_keys SET created_at = now() - interval '3h'"), 10)
    await gateway.core.rotation.rotate_due_keys()
    new, note = (
        Vault(gateway.core.site.settings.vault).read(parse_reference(f"{target}#{name}")) for name in ("key", "note")
    )
    assert (new != gateway.key, note) == (True, "kept")
    assert [(await gateway.chat(secret)).status_code for secret in (gateway.key, new)] == [200, 200]
