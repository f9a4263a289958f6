from datetime import UTC, datetime, timedelta

import pytest
import trio

from llmflow.ledger.periods import Period
from llmflow.reports.orders import Order
from llmflow.reports.producing import read_report
from tests.support.lifetimes import until
from tests.support.reporting import used
from tests.support.sites import site

SECOND = 10**6


def waited(org="b", **fields):
    """It arrives at 12:04:30, starts at 12:04:50, and ends at 12:05."""
    return used(org, 0.001, **{"wait_us": 20 * SECOND, "latency_us": 30 * SECOND} | fields)


def borrowing():
    return used("a", 1, borrowed=True, wait_us=3 * SECOND)


def test_a_wait_within_share_while_another_borrows_is_a_breach(books):
    books.capacity()
    books.store(waited(), used("b", 0.001), borrowing())
    a, b, c = (partner.guarantee for partner in books.report().partners)
    assert (b.verdict, b.kept_waiting, a.verdict, c.verdict) == ("missed", 1, "untested", "untested")
    assert (b.in_share.requests, b.in_share.prompt, b.in_share.mean_seconds, b.in_share.longest_seconds) == (
        2,
        0.5,
        10,
        20,
    )
    assert (a.borrowing.requests, a.borrowing.prompt, a.borrowing.mean_seconds) == (1, 0, 3)


@pytest.mark.parametrize(
    "records",
    [
        pytest.param([waited(), borrowing(), used("b", 0.001, "2026-03-10T12:04:50")], id="behind its own request"),
        pytest.param([waited(), borrowing(), used("b", 0.49)], id="its reservation was full"),
        pytest.param([waited(), used("a", 1), used("b", 0.001, borrowed=True)], id="no other borrowed"),
        pytest.param([waited(reclaims=1), borrowing()], id="it had been reclaimed"),
        pytest.param([waited(wait_us=SECOND), borrowing()], id="for a second only"),
        pytest.param([waited(instance=None), used("b"), borrowing()], id="it never had a slot"),
        pytest.param([waited(), borrowing(), *(used("b") for _ in range(999))], id="one in a thousand"),
    ],
)
def test_other_waits_are_no_breach(books, records):
    books.capacity()
    books.store(*records)
    assert books.partners()["b"].guarantee.verdict == "held"


def test_waiting_for_an_instance_to_start_is_no_breach(books):
    books.capacity("2026-03-10T12:04:51")
    books.store(waited(), borrowing())
    assert books.partners()["b"].guarantee.verdict == "held"


@pytest.mark.parametrize("lost", ["usage_records", "capacity_history"])
def test_a_wait_that_cannot_be_explained_any_more_is_unknown(books, lost):
    books.capacity()
    books.store(waited(), borrowing())
    books.connection.execute(f"DELETE FROM {lost}")
    found = books.partners()["b"].guarantee
    assert (found.verdict, found.kept_waiting) == ("unknown", None)


async def test_a_real_queue_behind_ones_own_reservation_is_no_breach(start_gateway, start_simulator):
    simulator = await start_simulator(slots=8, step=0.01)
    accounts = "".join(f'org "{name}" {{\nshare = 0.25\nteam "{name}-nlp" {{}}\n}}\n' for name in "ab")
    gateway = await start_gateway(site(simulator.url, capacity=4, upstream="gpus = 4", accounts=accounts))
    bob = await gateway.new_key("b-nlp", user="bob")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: gateway.chat(max_tokens=130))
        await until(lambda: gateway.scheduler.running)
        for _ in range(3):
            nursery.start_soon(lambda: gateway.chat(bob, max_tokens=170))
        await until(lambda: len(gateway.scheduler.running) == 4)
        await gateway.chat(max_tokens=1)
    await gateway.records()
    await gateway.core.history.flush()
    settings, now = gateway.core.site.settings, datetime.now(UTC)
    hour = now.replace(minute=0, second=0, microsecond=0)
    order = Order(
        "lending", Period(hour - timedelta(hours=1), hour + timedelta(hours=1), settings.zone), ("json",), "en"
    )
    a, b = (await read_report(gateway.core.database, settings, order, now)).partners
    assert a.guarantee.in_share.longest_seconds > 1
    assert b.borrowed_gpu_hours > 0
    assert (a.guarantee.verdict, a.guarantee.kept_waiting) == ("held", 0)
