"""Who starts, who waits and who is reclaimed. The pool has 64 slots shared 52 to 12, unless a test says otherwise."""

import pytest

from llmflow.errors import Refusal
from llmflow.fairshare.instances import EngineLoad
from llmflow.fairshare.scheduler import BORROWING, NO_SHARE
from llmflow.simulator.rehearsal import Load, Rehearsal
from tests.support.pools import Pool, running


@pytest.mark.parametrize(("flooder", "owner", "reserved"), [("a", "b", 12), ("b", "a", 52)])
def test_an_owner_takes_back_its_whole_reservation_and_no_more(flooder, owner, reserved):
    pool = Pool()
    flood = pool.flood(500, flooder)
    assert running(flood) == flood[:64]
    burst = pool.flood(reserved + 1, owner)
    assert running(burst) == burst[:-1]
    assert running(flood) == flood[: 64 - reserved]
    assert sum(ticket.reclaims for ticket in flood) == reserved


def test_a_reclaimed_request_keeps_its_place():
    pool = Pool()
    flood = pool.flood(100, "a")
    pool.finish(pool.send("b"))
    assert running(flood) == flood[:64]
    assert flood[63].reclaims == 1


def test_a_request_that_was_reclaimed_twice_is_passed_over_while_another_can_be():
    pool = Pool()
    flood = pool.flood(64, "a")
    for _ in range(3):
        pool.finish(pool.send("b"))
    assert [ticket.reclaims for ticket in flood[-3:]] == [0, 1, 2]


def test_a_lab_is_protected_from_the_lab_next_door():
    pool = Pool()
    flood = pool.flood(500, "a/nlp")
    assert len(running(pool.flood(40, "a/vision"))) == 26
    assert len(running(flood)) == 38


def test_lab_shares_divide_the_reservation_among_the_active_alone():
    pool = Pool()
    pool.account("a/large", share=3)
    pool.account("a/absent", share=100)
    pool.flood(500, "a/small")
    assert len(running(pool.flood(60, "a/large"))) == 39


def test_the_victim_is_the_sibling_furthest_over():
    pool = Pool(shares={"a": 0.5, "b": 0.25, "c": 0.25})
    slightly, far = pool.flood(34, "a"), pool.flood(30, "b")
    pool.flood(12, "c")
    assert (len(running(slightly)), len(running(far))) == (34, 18)


def test_one_of_five_hundred_accounts_gets_a_slot_at_once():
    pool = Pool()
    pool.flood(500, "a/flooder")
    for number in range(500):
        ticket = pool.send(f"a/lab{number}")
        assert ticket.instance
        pool.now += 1
        pool.finish(ticket)


def test_a_first_request_goes_ahead_of_a_colleagues_thousand():
    pool = Pool()
    pool.flood(1000, "a/nlp", "bob")
    assert pool.send("a/nlp", "alice").instance


def test_and_takes_the_next_slot_when_nothing_can_be_reclaimed():
    pool = Pool()
    pool.charge("a/nlp", "alice", 1e6)
    flood = pool.flood(1000, "a/nlp", "bob", deliver=True)
    first = pool.send("a/nlp", "alice")
    assert not first.instance
    pool.finish(flood[0])
    assert first.instance


def test_streams_leave_headroom_which_an_owner_or_a_newcomer_may_take():
    pool = Pool()
    flood = pool.flood(500, "a/nlp", "bob", stream=True, deliver=True)
    assert len(running(flood)) == 62
    for path, member in (("b", "carol"), ("a/vision", "dave"), ("a/nlp", "alice")):
        ticket = pool.send(path, member, stream=True)
        assert ticket.instance.running == 63
        pool.finish(ticket)
    assert len(running(flood)) == 62
    assert not any(ticket.reclaims for ticket in flood)


def test_when_nothing_can_be_reclaimed_an_owner_goes_to_the_engine_anyway():
    pool = Pool()
    pool.flood(500, "a", stream=True, deliver=True)
    burst = pool.flood(13, "b", stream=True, deliver=True)
    assert running(burst) == burst[:12]
    assert {ticket.priority for ticket in burst[:12]} == {0}


def two_models(*sizes):
    """They share the pool's 64 slots, and their engines have turned out to have these."""
    pool = Pool(instances=[[None] * len(lane) for lane in sizes], capacity=64)
    for lane, slots in zip(pool.lanes, sizes, strict=True):
        for instance, learned in zip(lane.instances, slots, strict=True):
            instance.learned = learned
    pool.scheduler.refresh(0)
    return pool


def test_an_owner_of_an_idle_model_does_not_wait_for_the_flooded_one():
    pool = two_models([64], [64])
    flood = pool.flood(500, "a")
    assert len(running(pool.flood(12, "b", model=1))) == 12
    assert not any(ticket.reclaims for ticket in flood)


def test_victims_come_from_the_requests_own_model_and_the_owner_goes_where_the_slot_is():
    pool = two_models([16, 16], [32])
    other, flood = pool.flood(20, "a", model=1), pool.flood(500, "a")
    where = flood[31].instance
    assert pool.send("b").instance is where
    assert (len(running(other)), len(running(flood))) == (20, 31)


def test_a_full_model_does_not_hold_up_the_other():
    pool = two_models([32], [32])
    pool.flood(500, "a")
    assert len(running(pool.flood(32, "a", model=1))) == 32


def test_a_full_kv_cache_counts_as_full():
    pool = Pool()
    pool.lanes[0].instances[0].observe(EngineLoad(0, 0, 0, kv_tokens=100_000), 0)
    pool.scheduler.refresh(0)
    flood = pool.flood(50, "b", tokens=19_000)
    assert len(running(flood)) == 5  # fewer than its reservation, by slots
    assert pool.send("a", tokens=5000).instance
    assert len(running(flood)) == 4


def test_a_wide_request_takes_a_slot_for_each_sequence_and_is_not_starved():
    pool = Pool()
    flood = pool.flood(64, "a", deliver=True)
    wide, later = pool.send("a", width=4), pool.send("a")
    pool.finish(*flood[:3])
    assert not running([wide, later])
    pool.finish(flood[3])
    assert running([wide, later]) == [wide]
    assert pool.send("b", width=8).instance


def test_a_request_wider_than_the_pool_still_runs():
    assert Pool(instances=[(4,)]).send("a", width=100).instance


def test_interactive_work_goes_before_batch_work_and_reclaims_it():
    pool = Pool()
    batch = pool.flood(100, "a", batch=True)
    assert len(running(pool.flood(70, "a"))) == 64
    assert not running(batch)


def test_priorities_follow_the_reservation_and_past_usage():
    pool = Pool(shares={"a": 1 / 64, "b": 1 / 64})
    pool.charge("a", "someone", 100)
    pool.charge("b", "someone", 10)
    sent = [pool.send("a"), pool.send("b", batch=True), pool.send("b"), pool.send("a"), pool.send("guest")]
    assert [ticket.priority for ticket in sent] == [0, 1, BORROWING, 2 * BORROWING, NO_SHARE]
    assert [ticket.borrowed for ticket in sent] == [False, False, True, True, True]


def test_a_free_slot_goes_to_the_borrower_with_the_least_usage_and_usage_decays():
    def winner(half_life):
        pool = Pool(instances=[(1,)], shares={"a": 0.1, "b": 0.1}, half_life=half_life)
        pool.charge("a", "someone", 1000)
        pool.now = 10_000
        pool.charge("b", "someone", 100)
        holder, waiters = pool.send("guest", deliver=True), [pool.send("a"), pool.send("b")]
        pool.finish(holder)
        return running(waiters)[0].account.name

    assert (winner(1e9), winner(100)) == ("b", "a")


def test_accounts_with_no_share():
    with pytest.raises(Refusal, match="has none"):
        Pool(borrow="shareholders").send("guest")
    for borrow, taken in (("all", 12), ("spare", 64)):
        pool = Pool(borrow=borrow)
        assert len(running(pool.flood(100, "guest"))) == 64
        assert len(running(pool.flood(100, "b"))) == taken


@pytest.mark.parametrize("bound", [{"max_waiting": 3}, {"max_waiting_bytes": 30}])
def test_the_queue_is_bounded_for_each_account_and_never_shuts_out_a_colleague(bound):
    pool = Pool(instances=[(1,)], **bound)
    pool.flood(4, "a/nlp", "bob", size=10, deliver=True)
    with pytest.raises(Refusal) as raised:
        pool.send("a/nlp", "bob", size=10)
    assert (raised.value.status, raised.value.retry_after) == (429, 30)
    assert pool.send("a/nlp", "alice", size=10) in pool.scheduler.waiting
    assert pool.send("a/vision", "bob", size=10) in pool.scheduler.waiting


@pytest.mark.parametrize("stream", [False, True])
def test_two_institutions_that_both_saturate_get_their_shares_of_slot_time(stream):
    pool = Pool()
    loads = [Load(pool.account("a"), 200), Load(pool.account("b"), 200)]
    Rehearsal(pool.lanes[0], 20, stream).run(loads, 1200)
    assert loads[0].slot_seconds / sum(load.slot_seconds for load in loads) == pytest.approx(0.8125, abs=0.01)


@pytest.mark.parametrize("stream", [False, True])
def test_one_institution_alone_keeps_the_pool_busy(stream):
    pool = Pool()
    load = Load(pool.account("b"), 200)
    Rehearsal(pool.lanes[0], 20, stream).run([load], 1200)
    assert load.slot_seconds / (64 * 1200) > 0.96
