import pytest
import trio

from llmflow.errors import Refusal
from llmflow.identity import keyring
from llmflow.identity.failures import FailureLimit, network_of
from tests.support.gateways import error_code
from tests.support.lifetimes import until
from tests.support.proxy import open_link
from tests.support.sites import site


@pytest.fixture
async def url(start_engine):
    return (await start_engine()).url


async def test_every_path_but_healthz_needs_a_key(url, start_gateway):
    gateway = await start_gateway(site(url))
    for path in ("/v1/models", "/v1/chat/completions", "/", "/healthz/", "/%68ealthz", "/a/route/of/the/future"):
        response = await gateway.client.get(path)
        assert (error_code(response), response.headers["www-authenticate"]) == ((401, "missing_api_key"), "Bearer")
    assert (await gateway.client.get("/healthz")).json() == {"status": "ok"}
    assert error_code(await gateway.chat(gateway.core.master_key)) == (401, "invalid_api_key")


async def test_a_key_goes_in_either_header_and_each_request_is_judged_by_its_own(url, start_gateway):
    gateway = await start_gateway(site(url))
    key = gateway.key
    for headers, status in [
        ({"authorization": f"bearer  {key}"}, 200),
        ({}, 401),
        ({"x-api-key": key}, 200),
        ({"x-api-key": key[:-1]}, 401),
        ({"authorization": "Bearer placeholder", "x-api-key": key}, 200),
        ({"authorization": "Bearer placeholder"}, 401),
        ({"authorization": f"Basic {key}"}, 401),
    ]:
        for _ in range(2):
            assert (await gateway.client.get("/v1/models", headers=headers)).status_code == status


async def test_revocation_takes_effect_at_once_even_on_an_open_connection(url, start_gateway):
    gateway = await start_gateway(site(url))
    assert [(await gateway.chat()).status_code for _ in range(2)] == [200, 200]
    [key] = (await gateway.admin("GET", "/admin/keys")).json()["keys"]
    assert (await gateway.admin("DELETE", f"/admin/keys/{key['id']}")).json()["revoked_at"]
    assert error_code(await gateway.chat()) == (401, "invalid_api_key")


async def test_a_key_revoked_in_the_database_stops_within_the_cache_time(url, start_gateway):
    gateway = await start_gateway(site(url, extra='key_cache_ttl = "50ms"'))
    assert (await gateway.chat()).status_code == 200
    await gateway.core.database.run(lambda connection: connection.execute("UPDATE api_keys SET revoked_at = now()"), 30)
    await until(lambda: not gateway.core.keyring.valid)
    assert (await gateway.chat()).status_code == 401


@pytest.mark.parametrize("fault", ["down", "hung"])
async def test_without_the_store_known_keys_work_and_others_get_503(
    url, start_gateway, lifetimes, dsn, monkeypatch, fault
):
    link = await lifetimes.enter(open_link(dsn))
    gateway = await start_gateway(site(url, extra='key_cache_ttl = "50ms"'), link.dsn)
    unseen = await gateway.new_key("b-chem")
    await gateway.chat()
    with monkeypatch.context() as patch:
        patch.setattr(keyring, "TIMEOUT", 0.3)
        link.state = fault
        assert error_code(await gateway.chat(unseen)) == (503, "store_unavailable")
        assert (await gateway.chat()).status_code == 200
        link.state = "up"
    assert (await gateway.chat(unseen)).status_code == 200


async def test_wrong_keys_are_limited_without_locking_out_a_right_one(url, start_gateway, monkeypatch):
    monkeypatch.setattr(keyring, "MAX_MISSES", 4)
    gateway = await start_gateway(site(url, extra="auth_failures_per_minute = 3"))
    statuses = []

    async def guess(number):
        statuses.append((await gateway.chat(f"llmf-{number}")).status_code)

    async with trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(guess, number)
    assert sorted(statuses) == [401] * 3 + [429] * 7
    assert (await gateway.chat()).status_code == 200
    assert len(gateway.core.keyring._misses) == 4


def test_failures_are_counted_by_network_and_by_minute():
    limit, wrong = FailureLimit(1), Refusal(401, "wrong", "Wrong.")
    attempts = [("2001:db8::1", 0), ("2001:db8::2", 20), ("2001:db8:0:1::1", 20), ("2001:db8::2", 60)]
    refusals = [limit.refusal(address, wrong, now) for address, now in attempts]
    assert [(one.status, one.retry_after) for one in refusals] == [(401, None), (429, 40), (401, None), (401, None)]
    assert network_of("::ffff:192.0.2.1") == "192.0.2.1"
