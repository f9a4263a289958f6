"""Keys from a Slurm account, by a Unix socket's peer. munge is tested on real Slurm."""

import json
import tempfile

import httpx
import pytest

from tests.support.gateways import error_code
from tests.support.lifetimes import until
from tests.support.slurmrestd import captured, claim, polls, slots


@pytest.fixture
async def site(slurm, cluster_site, start_gateway, start_simulator, lifetimes, monkeypatch):
    """A gateway whose `call(person, ...)` comes from that Unix user."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        configuration = cluster_site(cluster='operators = ["carol"]\nmirror {}', extra=f'listen_socket = "{folder}/s"')
        slurm.add_job(claim(await start_simulator(), 64))
        slurm.add_job("someone else's", user_name="erin")
        gateway = await start_gateway(configuration)
        transport = httpx.AsyncHTTPTransport(uds=f"{folder}/s")
        client = await lifetimes.enter(httpx.AsyncClient(transport=transport, base_url="http://x"))
        await until(lambda: gateway.core.site.accounts.mirrored)
        await slots(gateway, 64)

        async def call(person, method, path, body=None):
            monkeypatch.setattr("llmflow.cluster.logins.pwd.getpwuid", lambda _: _user(person))
            monkeypatch.setattr("llmflow.admin.authentication.own_user", lambda: "svc_llm")
            return await client.request(method, path, json=body, headers={"authorization": "Peer"})

        async def sync(**options):
            return (await gateway.admin("POST", "/admin/slurm/sync", json=options)).json()

        gateway.call, gateway.sync, gateway.configuration = call, sync, configuration
        yield gateway
        await lifetimes.close()


def _user(name):
    return type("Entry", (), {"pw_name": name})


async def own_key(site, person, **wanted):
    return (await site.call(person, "POST", "/admin/keys", wanted)).raise_for_status().json()


async def test_a_person_gets_keys_for_their_own_accounts_only(site):
    default, chosen = await own_key(site, "bob"), await own_key(site, "bob", account="A_Lattice")
    assert [(key["team"], key["project"]) for key in (default, chosen)] == [
        ("a_physics", None),
        ("a_physics", "a_lattice"),
    ]
    assert (await site.chat(chosen["key"])).status_code == 200
    for wanted, expected in [
        ({"account": "b_robotics"}, (403, "not_a_member")),
        ({"team": "b_robotics"}, (403, "forbidden")),
        ({"org": "univ_a"}, (403, "forbidden")),
        ({"user": "alice"}, (403, "forbidden")),
        ({"account": "svc_llm"}, (403, "not_a_member")),
    ]:
        assert error_code(await site.call("bob", "POST", "/admin/keys", wanted)) == expected
    assert error_code(await site.call("stranger", "POST", "/admin/keys", {})) == (403, "not_a_member")


async def test_a_person_sees_and_revokes_only_their_own(site):
    bobs, alices = await own_key(site, "bob"), await own_key(site, "alice")
    for key in (bobs, alices):
        await site.chat(key["key"])
    assert [key["id"] for key in (await site.call("bob", "GET", "/admin/keys")).json()["keys"]] == [bobs["id"]]
    assert [row["user"] for row in (await site.call("bob", "GET", "/admin/spend?group_by=user")).json()["rows"]] == [
        "bob"
    ]
    assert (await site.call("bob", "GET", "/admin/models")).json()["models"][0]["jobs"] is None
    assert (await site.call("bob", "DELETE", f"/admin/keys/{alices['id']}")).status_code == 403
    assert (await site.call("bob", "DELETE", f"/admin/keys/{bobs['id']}")).status_code == 200
    assert [(await site.chat(key["key"])).status_code for key in (bobs, alices)] == [401, 200]


async def test_a_coordinator_manages_their_subtree_and_nothing_that_follows_a_person(site):
    bobs = await own_key(site, "bob", account="a_lattice")
    assert bobs["id"] in (await site.call("alice", "GET", "/admin/keys")).text
    assert (await own_key(site, "alice", account="a_lattice", user=None))["user"] is None
    for method, path, body in (
        ("POST", "/admin/keys", {"account": "a_lattice"}),  # she has no association with it
        ("POST", "/admin/keys", {"account": "a_lattice", "user": "bob"}),
        ("POST", f"/admin/keys/{bobs['id']}/rotate", None),
        ("POST", "/admin/users/bob/tokens", None),
        ("DELETE", "/admin/users/bob", None),
        ("PUT", "/admin/users/alice/roles", {"role": "team_admin", "team": "a_physics"}),
        ("PUT", "/admin/teams/a_biology/models", {"models": []}),
    ):
        assert (await site.call("alice", method, path, body)).status_code == 403, path
    assert (await site.call("alice", "DELETE", f"/admin/keys/{bobs['id']}")).status_code == 200


async def test_only_an_associate_can_name_a_mirrored_project_and_a_front_end_only_its_people(site):
    for person, status in (("bob", 200), ("alice", 403)):
        key = (await own_key(site, person, account="a_physics"))["key"]
        assert (await site.chat(key, {"x-llmflow-project": "a_lattice"})).status_code == status
    front = (await site.admin("POST", "/admin/keys", json={"org": "univ_a", "front_end": True})).json()["key"]
    assert (await site.chat(front, {"x-llmflow-user": "bob"})).status_code == 200
    assert error_code(await site.chat(front, {"x-llmflow-user": "dave"})) == (403, "end_user")
    charged = [(record["team"], record["project"], record["person"]) for record in await site.records()]
    assert charged == [("a_physics", "a_lattice", "bob"), ("a_physics", None, "bob")]


async def test_a_login_has_its_roles_and_no_more(site):
    for person, status in (("carol", 200), ("bob", 403)):
        assert (await site.call(person, "POST", "/admin/slurm/sync", {})).status_code == status
    assert (await site.call("carol", "GET", "/metrics")).status_code == 401
    assert (await site.call("carol", "GET", "/admin/audit")).status_code == 403
    await site.admin("PUT", "/admin/users/carol/roles", json={"role": "proxy_viewer"})
    actions = {entry["action"] for entry in (await site.call("carol", "GET", "/admin/audit")).json()}
    assert actions >= {"slurm.accounts_synced", "slurm.member_added"}
    await site.admin("DELETE", "/admin/users/carol")
    assert error_code(await site.call("carol", "GET", "/admin/whoami")) == (403, "disabled")
    for url in (site.app.url, site.app.admin_url):  # over TCP there is no peer
        for claimed in ("Peer", "Munge MUNGE:--help:"):
            assert (await site.client.get(f"{url}/admin/keys", headers={"authorization": claimed})).status_code == 401


async def test_a_key_follows_slurms_shares_moves_suspensions_and_removals(site, slurm):
    key = (await own_key(site, "bob", account="a_lattice"))["key"]
    assert site.scheduler.tree.reserved == {"univ_a": 52, "inst_b": 12}
    slurm.association("inst_b")["shares_raw"] = 26
    slurm.association("a_lattice")["parent_account"] = "inst_b"
    assert len((await site.sync(dry_run=True))["changes"]) == 2
    assert site.scheduler.tree.reserved["inst_b"] == 12
    await site.sync()
    await site.chat(key)
    [record] = await site.records()
    assert (site.scheduler.tree.reserved["inst_b"], record["org"], record["team"]) == (32, "inst_b", "a_lattice")
    slurm.association("a_lattice", "bob")["max"]["jobs"]["active"] = {"set": True, "infinite": False, "number": 0}
    await site.sync()
    assert error_code(await site.chat(key)) == (403, "suspended")
    slurm.associations.remove(slurm.association("a_lattice", "bob"))
    await site.sync()
    assert error_code(await site.chat(key)) == (403, "not_a_member")


async def test_a_large_removal_stops_and_the_tree_outlives_slurm_and_a_restart(site, slurm, lifetimes, start_gateway):
    key = (await own_key(site, "bob"))["key"]
    slurm.associations = [one for one in slurm.associations if not one["account"].startswith("a_")]
    assert "--force" in (await site.sync())["stopped"]
    good, slurm.token = slurm.token, "another"
    await lifetimes.close(site)
    gateway = await start_gateway(site.configuration)
    assert gateway.core.site.accounts.mirrored["a_physics"].serves("bob")
    slurm.token = good
    await gateway.admin("POST", "/admin/slurm/sync", json={"force": True})
    slurm.associations = captured(slurm.release, "associations.json")  # the name returns, and the key does not
    await gateway.admin("POST", "/admin/slurm/sync", json={})
    assert (await gateway.chat(key)).status_code == 401


async def test_an_account_made_below_slurms_is_no_way_around_a_suspension_or_a_removal(site, slurm):
    await site.call("alice", "POST", "/admin/teams/a_physics/projects", {"name": "p2"})
    role = {"role": "member", "team": "a_physics"}
    assert (await site.call("alice", "PUT", "/admin/users/alice/roles", role)).status_code == 403
    await site.call("alice", "PUT", "/admin/users/bob/roles", role)
    key = (await own_key(site, "bob", team="a_physics", project="p2"))["key"]
    assert (await site.chat(key)).status_code == 200
    slurm.association("a_physics", "bob")["max"]["jobs"]["active"] = 0
    await site.sync()
    assert error_code(await site.chat(key)) == (403, "suspended")
    slurm.associations = [one for one in slurm.associations if one["user"] != "bob"]
    await site.sync(force=True)
    assert error_code(await site.chat(key)) == (403, "not_a_member")
    assert (await site.call("bob", "GET", "/admin/whoami")).json()["roles"] == []


async def test_a_jobs_key_is_charged_to_the_job_and_ends_with_it(site, slurm):
    job = slurm.add_job("work", user_name="bob", account="a_lattice")
    pending = slurm.add_job("work", "PENDING", user_name="bob", account="a_lattice")
    for person, number in (("alice", job["job_id"]), ("bob", pending["job_id"]), ("bob", 99999)):
        assert error_code(await site.call(person, "POST", "/admin/keys", {"job": number})) == (403, "job_not_confirmed")
    key = await own_key(site, "bob", job=job["job_id"])
    good, slurm.token = slurm.token, "another"
    await polls(site)
    slurm.token = good
    await polls(site)
    assert (await site.chat(key["key"])).status_code == 200
    [row] = json.loads((await site.admin("GET", "/admin/spend?group_by=job,project")).text)["rows"]
    assert (row["job"], row["project"]) == (job["job_id"], "a_lattice")
    job["job_state"] = ["COMPLETED"]
    await until(lambda: not site.core.keyring.valid)
    assert (await site.chat(key["key"])).status_code == 401
