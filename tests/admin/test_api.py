import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateways import error_code
from tests.support.sites import site


@pytest.fixture
async def gateway(start_engine, start_gateway, tmp_path):
    (tmp_path / "metrics.token").touch(0o600)
    (tmp_path / "metrics.token").write_text("scraper")
    return await start_gateway(site((await start_engine()).url, extra='metrics_token_file = "metrics.token"'))


async def test_every_route_but_healthz_needs_the_master_key(gateway):
    routes = (await gateway.admin("GET", "/openapi.json")).json()["paths"]
    calls = [(method, path) for path in routes for method in routes[path]] + [("get", "/openapi.json")]

    async def open_to(token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        answers = [await gateway.client.request(m, gateway.app.admin_url + path, headers=headers) for m, path in calls]
        return {answer.url.path for answer in answers if answer.status_code not in (401, 429)}

    assert len(calls) >= 8
    assert await open_to(None) == await open_to(gateway.key) == {"/healthz"}
    assert await open_to("scraper") == {"/healthz", "/metrics"}


async def test_a_key_is_shown_once_and_listed_under_its_account(gateway):
    wanted = {"team": "a-nlp", "project": "parsing", "name": "Zoë's laptop"}
    response = await gateway.admin("POST", "/admin/keys", json=wanted)
    created = response.json()
    assert (response.status_code, response.headers["cache-control"]) == (201, "no-store")
    assert created.pop("key").startswith("llmf-")
    assert created.items() >= (wanted | {"org": "a", "user": None, "class": "interactive"}).items()
    await gateway.admin("POST", "/admin/keys", json={"org": "b"})

    async def listed(**params):
        return (await gateway.admin("GET", "/admin/keys", params=params)).json()

    assert (await listed(team="a-nlp", project="parsing"))["keys"] == [created]
    assert [len((await listed(**params))["keys"]) for params in ({}, {"org": "a"}, {"user": "alice"})] == [3, 2, 1]
    first = await listed(limit=2)
    rest = await listed(limit=2, after=first["next"])
    assert (first["keys"] + rest["keys"], rest["next"]) == ((await listed())["keys"], None)


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"{}", 400, "an org, a team"),
        (b'{"team": "a-npl"}', 404, 'Did you mean "a-nlp"'),
        (b'{"org": "b", "team": "a-nlp"}', 404, 'a team of "a"'),
        (b'{"team": "a-nlp", "usr": "x"}', 400, "usr"),
        (b'{"team": "a-nlp", "name": "a\\u0000"}', 400, "one line"),
        (b'{"team": "a-nlp", "name": "\\ud800"}', 400, "name"),
        (b"{", 400, "JSON"),
        (b"[" * 60_000, 400, ""),
        (b" " * 100_000, 413, "larger"),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_bad_request_says_why(gateway, content, status, words):
    response = await gateway.admin("POST", "/admin/keys", content=content)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


async def test_revoking_an_unknown_key_is_an_error(gateway):
    assert error_code(await gateway.admin("DELETE", "/admin/keys/k0")) == (404, "key_not_found")


async def test_spend_includes_the_request_just_answered(gateway):
    await gateway.chat()
    [row] = (await gateway.admin("GET", "/admin/spend?group_by=org,model")).json()["rows"]
    expected = {"org": "a", "model": "m", "requests": 1, "prompt_tokens": 34, "completion_tokens": 5}
    assert row.items() >= (expected | {"gpu_hours": 1.68e-06}).items()
    assert (await gateway.admin("GET", "/admin/spend?format=csv")).text.startswith("org,team,requests,")


async def test_metrics_agree_with_the_ledger(gateway):
    await gateway.chat()
    await gateway.chat(model="none")
    await gateway.records()
    families = text_string_to_metric_families((await gateway.admin("GET", "/metrics")).text)
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        [found] = [one for one in samples if one.name == f"llmflow_{name}" and one.labels.items() >= labels.items()]
        return found.value

    assert value("requests_total", org="a", team="a-nlp", model="m", code="200") == 1
    assert (value("tokens_total", type="prompt"), value("gpu_hours_total")) == (34, 1.68e-06)
    assert value("denied_total", reason="model_not_found") == 1
    assert (value("reserved", org="a"), value("reserved", org="b"), value("pool_capacity")) == (52, 12, 64)
    assert value("queue_wait_seconds_bucket", le="0.0001") == value("upstream_seconds_count") == 1
    assert (value("accounting_written_total"), value("accounting_spooled"), value("upstream_healthy")) == (1, 0, 1)
