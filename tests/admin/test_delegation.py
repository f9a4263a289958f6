"""What the admin API changes, as the request path and the audit log see it."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from llmflow.config.vault import Vault, VaultUnavailable
from llmflow.identity.keys import update_key
from llmflow.store.database import StoreUnavailable
from tests.support.gateways import error_code
from tests.support.lifetimes import until


async def statuses(gateway, *keys):
    return [(await gateway.chat(key)).status_code for key in keys]


async def audit(gateway):
    return (await gateway.admin("GET", "/admin/audit?limit=200")).json()


async def test_accounts_and_roles_work_at_once_and_after_a_restart(staffed, lifetimes, start_gateway):
    await staffed.call("org_admin", "POST", "/admin/teams", {"name": "a-new", "org": "a"})
    await staffed.call("org_admin", "POST", "/admin/teams/a-new/projects", {"name": "p"})
    await staffed.call("org_admin", "POST", "/admin/teams/a-new/projects", {"name": "q", "parent": "p"})
    await staffed.call("org_admin", "PUT", "/admin/users/alice/roles", {"role": "member", "team": "a-new"})
    key = (await staffed.call("alice", "POST", "/admin/keys", {"team": "a-new", "project": "p/q"})).json()["key"]
    await staffed.chat(key)
    await lifetimes.close(staffed)
    again = await start_gateway(staffed.configuration)
    await again.chat(key)
    assert [(one["org"], one["team"], one["project"], one["person"]) for one in await again.records()] == [
        ("a", "a-new", "p/q", "alice")
    ] * 2
    roles = (await again.admin("GET", "/admin/users/alice/roles")).json()["roles"]
    assert {(one["team"], one["provenance"]) for one in roles} == {("a-nlp", "proxy_admin"), ("a-new", "org_admin")}


async def test_disabling_stops_keys_and_only_as_high_an_admin_undoes_it(staffed):
    await staffed.call("proxy_admin", "DELETE", "/admin/users/alice")
    assert error_code(await staffed.chat()) == (403, "disabled")
    assert (await staffed.call("org_admin", "POST", "/admin/users", {"name": "alice"})).status_code == 409
    await staffed.call("proxy_admin", "POST", "/admin/users", {"name": "alice"})
    assert (await statuses(staffed, None), (await staffed.call("alice", "GET", "/admin/whoami")).status_code) == (
        [200],
        401,
    )

    team = {"name": "a-nlp", "org": "a"}
    await staffed.call("proxy_admin", "DELETE", "/admin/teams/a-nlp")
    await staffed.call("org_admin", "DELETE", "/admin/teams/a-nlp")
    assert error_code(await staffed.call("member", "POST", "/admin/keys", {"team": "a-nlp"})) == (409, "disabled")
    assert [
        (await staffed.call(name, "POST", "/admin/teams", team)).status_code for name in ("org_admin", "master")
    ] == [403, 201]
    assert await statuses(staffed, None) == [401]


async def test_a_removed_teams_name_cannot_be_taken_by_another_organisation(staffed):
    staffed.reload(staffed.configuration.replace("a-nlp", "a-renamed"))
    for name in ("a-nlp", "a-vision"):
        assert (
            await staffed.call("other_admin", "POST", "/admin/teams", {"name": name, "org": "b"})
        ).status_code == 409


async def test_an_admin_cannot_pull_a_person_into_their_organisation(staffed):
    await staffed.call("other_admin", "POST", "/admin/users", {"name": "new"})
    for name in ("alice", "new", "other_admin"):
        refused = await staffed.call(
            "other_admin", "PUT", f"/admin/users/{name}/roles", {"role": "member", "team": "b-chem"}
        )
        assert error_code(refused) == (403, "not_placed")


async def test_model_lists_intersect_cover_aliases_and_hide_the_rest(staffed):
    async def listed():
        answer = await staffed.client.get("/v1/models", headers={"x-api-key": staffed.key})
        return [card["id"] for card in answer.json()["data"]]

    await staffed.call("org_admin", "PUT", "/admin/orgs/a/models", {"models": ["second"]})
    await staffed.call("team_admin", "PUT", "/admin/teams/a-nlp/models", {"models": ["m", "other"]})
    assert (await listed(), error_code(await staffed.chat())) == (["other", "second"], (404, "model_not_found"))
    assert [model["model"] for model in (await staffed.call("alice", "GET", "/admin/models")).json()["models"]] == [
        "other"
    ]
    await staffed.call("org_admin", "PUT", "/admin/orgs/a/models", {"models": []})
    await staffed.call("team_admin", "PATCH", f"/admin/keys/{staffed.key_id}", {"models": ["m"]})
    assert (await listed(), (await staffed.chat(model="second")).status_code) == (["m"], 404)


async def test_a_key_expires_and_an_old_secret_lasts_for_its_grace(staffed, monkeypatch):
    rotate = f"/admin/keys/{staffed.key_id}/rotate"
    await staffed.chat()
    second = (await staffed.call("alice", "POST", rotate, {"grace_period": "1h"})).json()["key"]
    brief = await staffed.new_key("a-nlp", expires_in="30m")
    assert await statuses(staffed, None, second, brief) == [200] * 3
    later = time.time() + 3601
    with monkeypatch.context() as patched:
        patched.setattr("llmflow.gateway.callers.time.time", lambda: later)
        assert await statuses(staffed, None, second, brief) == [401, 200, 401]
    third = (await staffed.call("alice", "POST", rotate)).json()["key"]
    assert await statuses(staffed, None, second, third) == [401, 401, 200]
    await staffed.records()
    assert (await staffed.call("alice", "GET", "/admin/keys")).json()["keys"][0]["last_used_at"]


async def test_a_scheduled_rotation_never_leaves_the_client_without_a_working_secret(staffed, monkeypatch):
    staffed.reload(
        staffed.configuration
        + 'vault {\naddress = "http://127.0.0.1:1"\ntoken_file = "dsn"\n}\nkey_rotation { vault_prefix = "kv/keys" }'
    )
    own = (await staffed.call("member", "POST", "/admin/keys", {"team": "a-nlp"})).json()["id"]
    for name, key_id, target, status in (
        ("alice", staffed.key_id, "a-nlp/ci#key", 200),
        ("member", own, "a-nlp/ci#key", 409),
        ("member", own, "b-chem/ci#key", 400),
        ("member", own, "a-nlp/../b-chem/ci#key", 400),
    ):
        schedule = {"every": "30d", "grace_period": "1h", "target": f"vault:kv/keys/{target}"}
        assert (await staffed.call(name, "PUT", f"/admin/keys/{key_id}/rotation", schedule)).status_code == status
    due = {"created_at": datetime.now(UTC) - timedelta(days=31)}
    await staffed.core.database.run(lambda connection: update_key(staffed.key_id, due, connection), 10)
    in_vault, outcomes = [staffed.key], ["lost", "lost", "unconfirmed", "lost", "written"]

    def write(vault, reference, secret):
        in_vault.extend([secret] * (outcomes[0] != "lost"))
        if outcomes.pop(0) != "written":
            raise VaultUnavailable("no answer")

    monkeypatch.setattr(Vault, "write_field", write)
    monkeypatch.setattr(Vault, "read", lambda *_: in_vault[-1])
    for _ in range(6):
        await staffed.core.rotation.rotate_due_keys()
        assert await statuses(staffed, in_vault[-1]) == [200]
    actions = [entry["action"] for entry in await audit(staffed)]
    assert (len(in_vault), actions.count("key.rotation_failed"), actions.count("key.rotated")) == (3, 4, 1)


async def test_a_request_names_its_project_and_tags_within_its_rights(staffed):
    staffed.reload(staffed.configuration.replace('team "a-nlp" {', 'team "a-nlp" {\nlab = "words"'))
    tagged = await staffed.new_key("a-nlp", tags=["grant-7"])
    assert (
        await staffed.chat(tagged, {"x-llmflow-project": "parsing", "x-llmflow-tags": "ci, thesis"})
    ).status_code == 200
    assert error_code(await staffed.chat(None, {"x-llmflow-tags": "free"})) == (400, "tag_not_allowed")
    stranger, next_door = await staffed.new_key("a-nlp", user="nobody"), await staffed.new_key("a-vision")
    refusals = [(stranger, "parsing"), (next_door, "parsing"), (tagged, "none"), (tagged, "../a-vision")]
    assert len({(await staffed.chat(key, {"x-llmflow-project": name})).text for key, name in refusals}) == 1
    rows = (await staffed.admin("GET", "/admin/spend?group_by=lab,project,tag")).json()["rows"]
    assert [(row["lab"], row["project"], row["tag"]) for row in rows] == [
        ("words", "parsing", tag) for tag in ("ci", "grant-7", "thesis")
    ]


async def test_only_a_front_end_names_the_end_user(staffed):
    front, plain = await staffed.new_key("a-nlp", front_end=True), await staffed.new_key("a-nlp")
    for key in (front, plain):
        await staffed.chat(
            key, {"x-llmflow-tags": "ci", "x-openwebui-user-email": "Member", "x-openwebui-user-name": "alice"}
        )
    assert [record["person"] for record in await staffed.records()] == ["member", None]
    assert error_code(await staffed.chat(front, {"x-llmflow-user": "other_admin"})) == (403, "end_user")
    await staffed.admin("DELETE", "/admin/users/member")
    assert error_code(await staffed.chat(front, {"x-llmflow-user": "member"})) == (403, "disabled")


@pytest.mark.parametrize(
    ("proxies", "forwarded", "status"),
    [
        ("", "10.1.2.3", 403),
        ('"127.0.0.1"', "10.1.2.3", 200),
        ('"127.0.0.1"', "10.1.2.3, 192.0.2.1", 403),
        ('"127.0.0.1", "192.0.2.0/24"', "8.8.8.8, ::ffff:10.1.2.3, 192.0.2.1", 200),
        ('"127.0.0.1"', "10.1.2.3, unknown", 403),
    ],
)
async def test_allowlists_believe_only_trusted_proxies(staffed, proxies, forwarded, status):
    await staffed.chat()
    await staffed.admin("PUT", "/admin/allowlists", json={"kind": "org", "name": "a", "cidrs": ["10.1.0.0/16"]})
    limits = 'routes {\nadmin { allow = ["10.1.0.0/16"] }\nhealthz { allow = ["10.1.0.0/16"] }\n}'
    staffed.reload(f"{staffed.configuration}\ntrusted_proxies = [{proxies}]\n{limits}")
    header = {"x-forwarded-for": forwarded}
    answers = [
        await staffed.chat(None, header),
        await staffed.call("alice", "GET", "/admin/whoami", **header),
        await staffed.client.get("/healthz", headers=header | {"x-api-key": staffed.key}),
    ]
    assert [answer.status_code for answer in answers] == [status] * 3


async def test_changes_and_refusals_are_audited_without_secrets(staffed):
    created = await staffed.call("alice", "POST", "/admin/keys", {"team": "a-nlp"}, **{"x-request-id": "ticket-7"})
    await staffed.call("other_admin", "DELETE", f"/admin/keys/{created.json()['id']}")
    await staffed.call("alice", "DELETE", f"/admin/keys/{created.json()['key']}")
    await staffed.call("alice", "GET", "/admin/keys")
    entries = await audit(staffed)
    made, refused, _ = entries[-3:]
    assert (made["actor"], made["roles"], made["status"], made["request_id"]) == (
        "alice",
        ["member:a/a-nlp"],
        201,
        "ticket-7",
    )
    assert (made["before"], made["after"]["id"], created.headers["x-request-id"]) == (
        None,
        created.json()["id"],
        "ticket-7",
    )
    assert (refused["actor"], refused["action"], refused["status"]) == (
        "other_admin",
        "DELETE /admin/keys/{key_id}",
        403,
    )
    assert not [word for word in ("llmf-", "llma-", "digest") if word in str(entries)]
    assert (await staffed.admin("POST", "/admin/audit/verify")).json()["ok"]


async def test_a_change_whose_entry_cannot_be_written_does_not_happen(staffed, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("the disk is full")

    with monkeypatch.context() as patched:
        patched.setattr("llmflow.admin.calls.append", fail)
        assert (await staffed.admin("DELETE", f"/admin/keys/{staffed.key_id}")).status_code == 503
    assert await statuses(staffed, None) == [200]


async def test_a_change_that_committed_unheard_still_takes_effect(staffed, monkeypatch):
    run = staffed.core.database.run

    async def lose_the_answer(work, timeout):
        result = await run(work, timeout)
        if getattr(work, "__name__", "") == "transaction":
            raise StoreUnavailable("no answer")
        return result

    monkeypatch.setattr(staffed.core.database, "run", lose_the_answer)
    assert (await staffed.admin("DELETE", "/admin/users/alice")).status_code == 503
    await until(lambda: staffed.core.directory.is_disabled("alice"))


async def test_listings_are_paged(staffed):
    for name, field in (("users", "name"), ("accounts", "name")):
        whole, paged, after = (await staffed.admin("GET", f"/admin/{name}")).json()[name], [], ""
        while after is not None:
            page = (await staffed.admin("GET", f"/admin/{name}", params={"limit": 2, "after": after})).json()
            paged, after = paged + page[name], page["next"]
        assert [row[field] for row in paged] == [row[field] for row in whole] != []


async def test_a_limit_from_above_can_be_narrowed_and_not_widened(staffed):
    async def allow(name, *cidrs):
        body = {"kind": "team", "name": "a-nlp", "cidrs": cidrs}
        return (await staffed.call(name, "PUT", "/admin/allowlists", body)).status_code

    assert [await allow("team_admin", "::1"), await allow("team_admin"), await allow("org_admin", "10.1.0.0/16")] == [
        200
    ] * 3
    assert [await allow("team_admin", *cidrs) for cidrs in ([], ["10.0.0.0/8"], ["::/0"], ["10.1.2.0/24"])] == [
        403,
        403,
        403,
        200,
    ]
    assert await allow("org_admin") == 200
