import pytest

from tests.support.sites import model, site

ROLES = {
    "proxy_admin": {"role": "proxy_admin"},
    "proxy_viewer": {"role": "proxy_viewer"},
    "finance": {"role": "finance_viewer"},
    "org_admin": {"role": "org_admin", "org": "a"},
    "other_admin": {"role": "org_admin", "org": "b"},
    "team_admin": {"role": "team_admin", "team": "a-nlp"},
    "next_door": {"role": "team_admin", "team": "a-vision"},
    "org_viewer": {"role": "viewer", "org": "a"},
    "team_viewer": {"role": "viewer", "team": "a-nlp"},
    "member": {"role": "member", "team": "a-nlp"},
    "alice": {"role": "member", "team": "a-nlp"},
    "nobody": None,
}


@pytest.fixture
async def staffed(start_engine, start_gateway):
    """A gateway with a person of each role. `call(name, method, path, body)` uses that person's token."""
    engine = await start_engine()
    extra = model("other", engine.url, settings='aliases = ["second"]') + 'tags { allowed = ["thesis", "ci"] }\n'
    configuration = site(engine.url, extra=extra)
    gateway, tokens = await start_gateway(configuration), {}
    for name, role in ROLES.items():
        await gateway.admin("POST", "/admin/users", json={"name": name})
        if role:
            (await gateway.admin("PUT", f"/admin/users/{name}/roles", json=role)).raise_for_status()
        tokens[name] = (await gateway.admin("POST", f"/admin/users/{name}/tokens")).json()["token"]
    tokens |= {"master": gateway.core.master_key, "inference_key": gateway.key, "forged": "llma-" + "x" * 43}

    async def call(name, method, path, body=None, **headers):
        headers = {"authorization": f"Bearer {tokens[name]}", **headers}
        return await gateway.client.request(method, gateway.app.admin_url + path, json=body, headers=headers)

    gateway.call, gateway.tokens, gateway.configuration, gateway.engine = call, tokens, configuration, engine
    [alices] = (await gateway.admin("GET", "/admin/keys")).json()["keys"]
    gateway.key_id = alices["id"]
    return gateway
