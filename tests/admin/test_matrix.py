"""Every route against every kind of caller, on the objects of the team a-nlp and of its member alice."""

from unittest.mock import AsyncMock, MagicMock

import pytest

from llmflow.admin.api import create_api
from llmflow.cluster.mirroring import Sync
from llmflow.config.mirror import Mirror, SlurmAccount

PROXY = {"master", "proxy_admin"}
AUDITORS = PROXY | {"proxy_viewer"}
ORG = PROXY | {"org_admin"}
TEAM = ORG | {"team_admin"}
MANAGERS = TEAM | {"coordinator"}
READERS = MANAGERS | {"proxy_viewer", "org_viewer", "team_viewer"}
MEMBERS = {"member", "alice"}
SIGNED_IN = READERS | MEMBERS | {"finance", "other_admin", "next_door", "nobody"}
REPORT_READERS = AUDITORS | {"finance", "org_admin", "org_viewer", "other_admin"}
ANYONE = SIGNED_IN | {"inference_key", "forged"}

# A route, then for each way of calling it: the path, the body, and who is not refused.
MATRIX = {
    "GET /healthz": [("", None, ANYONE)],
    "GET /metrics": [("", None, AUDITORS)],
    "GET /admin/whoami": [("", None, SIGNED_IN)],
    "GET /admin/users": [("", None, SIGNED_IN)],
    "POST /admin/users": [("", {"name": "new"}, ORG | {"other_admin"})],
    "DELETE /admin/users/{name}": [("/admin/users/ghost", None, PROXY)],
    "GET /admin/users/{name}/tokens": [("/admin/users/alice/tokens", None, PROXY | {"alice"})],
    "POST /admin/users/{name}/tokens": [("/admin/users/alice/tokens", None, PROXY | {"alice"})],
    "DELETE /admin/users/{name}/tokens/{token_id}": [("/admin/users/alice/tokens/t0", None, PROXY | {"alice"})],
    "GET /admin/users/{name}/roles": [("/admin/users/alice/roles", None, READERS | {"alice"})],
    "PUT /admin/users/{name}/roles": [
        ("/admin/users/nobody/roles", {"role": "viewer", "team": "a-vision"}, PROXY),
        ("/admin/users/alice/roles", {"role": "viewer", "team": "a-nlp"}, MANAGERS),
        ("/admin/users/member/roles", {"role": "team_admin", "team": "a-nlp", "project": "parsing"}, ORG),
        ("/admin/users/org_admin/roles", {"role": "org_admin", "org": "a"}, PROXY),
        ("/admin/users/proxy_viewer/roles", {"role": "finance_viewer"}, PROXY),
    ],
    "DELETE /admin/users/{name}/roles": [
        ("/admin/users/ghost/roles?role=member&team=a-nlp", None, MANAGERS),
        ("/admin/users/ghost/roles?role=org_admin&org=a", None, ORG),
        ("/admin/users/ghost/roles?role=proxy_admin", None, PROXY),
    ],
    "GET /admin/accounts": [("", None, SIGNED_IN)],
    "GET /admin/orgs": [("", None, SIGNED_IN)],
    "POST /admin/orgs": [("", {"name": "c"}, PROXY)],
    "DELETE /admin/orgs/{name}": [("/admin/orgs/a", None, PROXY)],
    "GET /admin/orgs/{name}/models": [("/admin/orgs/a/models", None, AUDITORS | {"org_admin", "org_viewer"})],
    "PUT /admin/orgs/{name}/models": [("/admin/orgs/a/models", {"models": ["m"]}, ORG)],
    "GET /admin/teams": [("", None, SIGNED_IN)],
    "POST /admin/teams": [("", {"name": "a-new", "org": "a"}, ORG)],
    "DELETE /admin/teams/{name}": [("/admin/teams/a-nlp", None, ORG)],
    "GET /admin/teams/{team}/projects": [("/admin/teams/a-nlp/projects", None, READERS | MEMBERS)],
    "POST /admin/teams/{team}/projects": [("/admin/teams/a-nlp/projects", {"name": "p"}, MANAGERS)],
    "DELETE /admin/teams/{team}/projects/{name}": [("/admin/teams/a-nlp/projects/parsing", None, MANAGERS)],
    "GET /admin/teams/{team}/models": [("/admin/teams/a-nlp/models", None, READERS | MEMBERS)],
    "PUT /admin/teams/{team}/models": [("/admin/teams/a-nlp/models", {"models": ["m"]}, MANAGERS)],
    "GET /admin/keys": [("", None, SIGNED_IN), ("/admin/keys?team=a-nlp", None, READERS | MEMBERS)],
    "POST /admin/keys": [
        ("", {"team": "a-nlp"}, TEAM | MEMBERS),
        ("", {"team": "a-nlp", "user": None}, MANAGERS),
        ("", {"team": "a-nlp", "user": "alice"}, TEAM | {"alice"}),
        ("", {"team": "a-nlp", "user": "other_admin"}, PROXY),
        ("", {"team": "a-nlp", "front_end": True}, PROXY),
    ],
    "PATCH /admin/keys/{key_id}": [
        ("/admin/keys/ID", {"models": []}, MANAGERS),
        ("/admin/keys/ID", {"front_end": True}, PROXY),
    ],
    "DELETE /admin/keys/{key_id}": [("/admin/keys/ID", None, MANAGERS | {"alice"})],
    "POST /admin/keys/{key_id}/rotate": [("/admin/keys/ID/rotate", None, TEAM | {"alice"})],
    "PUT /admin/keys/{key_id}/rotation": [("/admin/keys/ID/rotation", {"every": "0s"}, TEAM | {"alice"})],
    "GET /admin/allowlists": [("", None, SIGNED_IN)],
    "PUT /admin/allowlists": [
        ("", {"kind": "org", "name": "a", "cidrs": ["127.0.0.1"]}, ORG),
        ("", {"kind": "team", "name": "a-nlp", "cidrs": ["127.0.0.1"]}, MANAGERS),
        ("", {"kind": "key", "name": "ID", "cidrs": []}, MANAGERS),
    ],
    "GET /admin/spend": [("/admin/spend?group_by=team,user,key", None, SIGNED_IN)],
    "GET /admin/usage.csv": [("", None, SIGNED_IN)],
    **{
        f"GET /admin/{kind}": [(f"/admin/{kind}?month=2000-13", None, REPORT_READERS)]
        for kind in ("decision", "lending", "chargeback", "adoption", "fluids")
    },
    "GET /admin/export": [("", None, SIGNED_IN), ("/admin/export?format=pdf&month=2000-13", None, REPORT_READERS)],
    **{
        f"POST /admin/{kind}": [(f"/admin/{kind}?month=2000-13", None, REPORT_READERS)]
        for kind in ("decision", "export")
    },
    "GET /admin/fairshare": [("", None, SIGNED_IN)],
    "GET /admin/models": [("", None, SIGNED_IN)],
    "POST /admin/models/wake": [("", {"model": "m"}, MANAGERS | MEMBERS | {"other_admin", "next_door"})],
    "POST /admin/models/scale": [("", {"model": "m", "jobs": 0}, PROXY)],
    "POST /admin/slurm/sync": [("", {}, PROXY)],
    "GET /admin/audit": [("", None, AUDITORS)],
    "POST /admin/audit/verify": [("", None, AUDITORS)],
}


def test_every_route_has_a_row():
    paths = create_api(MagicMock(), MagicMock()).openapi()["paths"]
    assert {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods} == MATRIX.keys()


@pytest.fixture
async def gateway(staffed):
    await staffed.chat()
    await staffed.admin("PUT", "/admin/allowlists", json={"kind": "team", "name": "a-nlp", "cidrs": ["127.0.0.0/8"]})
    await staffed.admin("POST", "/admin/users", json={"name": "coordinator"})
    staffed.tokens["coordinator"] = (await staffed.admin("POST", "/admin/users/coordinator/tokens")).json()["token"]
    # The gateway alone is told, so that nothing asks Slurm.
    settings = staffed.settings(staffed.configuration + 'slurm {\nsource = "commands"\nmirror {}\n}')
    staffed.core.reconfigure(settings)
    members = {"alice": 1, "member": 1}
    staffed.core.follow(
        Mirror({"a": SlurmAccount("root", 1), "a-nlp": SlurmAccount("a", 1, members, coordinators={"coordinator"})})
    )
    staffed.app.slurm.mirroring.sync = AsyncMock(return_value=Sync([], ""))
    return staffed


CHANGES = [route for route in MATRIX if not route.startswith("GET")]


@pytest.mark.parametrize(
    "routes",
    [[route for route in MATRIX if route not in CHANGES], *([route] for route in CHANGES)],
    ids=lambda routes: routes[0],
)
async def test_exactly_those_are_let_in_who_should_be(gateway, routes):
    for route in routes:
        method, usual = route.split()
        for path, body, expected in MATRIX[route]:
            path = (path or usual).replace("ID", gateway.key_id)
            body = body and {name: gateway.key_id if value == "ID" else value for name, value in body.items()}
            statuses = {}
            # Outsiders first, while the object is as it was. Then the weakest, so that no change outranks them.
            for name in sorted(ANYONE, key=lambda name: (name in expected, name in PROXY, name)):
                statuses[name] = (await gateway.call(name, method, path, body)).status_code
            assert {name for name, status in statuses.items() if status not in (401, 403)} == expected, (route, body)
            assert max(statuses.values()) < 500


async def test_no_answer_tells_an_outsider_of_the_team_or_its_people(gateway):
    for route, ways in MATRIX.items():
        method, usual = route.split()
        for path, _, _ in ways if method == "GET" else ():
            for name in ("other_admin", "next_door", "nobody"):
                text = (await gateway.call(name, method, path or usual)).text
                assert not [word for word in ("a-nlp", "alice", "parsing", gateway.key_id) if word in text], (
                    route,
                    name,
                )
            assert "alice" not in (await gateway.call("member", method, path or usual)).text
    for name, path, word in (
        ("finance", "/admin/spend?group_by=user", "alice"),
        ("team_viewer", "/admin/spend?group_by=user", "alice"),
        ("alice", "/admin/spend?group_by=user", "alice"),
        ("coordinator", "/admin/users", "alice"),
        ("org_viewer", "/admin/fairshare", "alice"),
        ("org_admin", "/admin/keys", gateway.key_id),
        ("team_admin", "/admin/allowlists", "127.0.0.0/8"),
    ):
        assert word in (await gateway.call(name, "GET", path)).text
    assert (await gateway.call("finance", "GET", "/admin/teams")).json()["teams"] == []
    guesses = [await gateway.call("other_admin", "GET", f"/admin/keys?team={team}") for team in ("a-nlp", "a-nlq")]
    assert guesses[0].text == guesses[1].text
