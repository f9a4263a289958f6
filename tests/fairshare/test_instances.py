"""What the scheduler learns from an engine's metrics, and where it puts a request."""

import pytest

from llmflow.fairshare.instances import FIRST_GUESS, EngineLoad, Instance
from tests.support.pools import Pool, running


def watch(pool, engine_slots, seconds):
    """Report each second as an engine of that size would. Returns the limits that the instance was given."""
    [instance], limits = pool.lanes[0].instances, []
    for _ in range(seconds):
        pool.now += 1
        instance.observe(
            EngineLoad(min(instance.running, engine_slots), max(0, instance.running - engine_slots)), pool.now
        )
        pool.scheduler.refresh(pool.now)
        limits.append(instance.limit)
        busy = list(pool.scheduler.running)
        pool.finish(*busy)
        pool.flood(len(busy), "a")
    return limits


@pytest.mark.parametrize("engine_slots", [4, 48, 1024])
def test_auto_finds_what_the_engine_sustains_and_stays_there(engine_slots):
    pool = Pool(instances=[(None,)])
    pool.flood(max(300, 2 * engine_slots), "a")
    settled = watch(pool, engine_slots, 60)[20:]
    assert min(settled) == engine_slots
    assert settled.count(engine_slots) > 0.9 * len(settled)


def test_a_standing_queue_lowers_a_declared_capacity_until_it_is_gone():
    pool = Pool()
    pool.flood(200, "a")
    assert watch(pool, 16, 4)[-1] == 16
    assert watch(pool, 1000, 30)[-1] == 64


def test_a_brief_queue_changes_nothing():
    pool = Pool()
    pool.flood(200, "a")
    assert set(watch(pool, 16, 2) + watch(pool, 64, 1) + watch(pool, 16, 2)) == {64}


def test_metrics_that_stop_coming_hold_nothing_back():
    pool = Pool(instances=[(None,)])
    [instance] = pool.lanes[0].instances
    pool.flood(300, "a", tokens=1000)
    watch(pool, 4, 4)
    instance.observe(EngineLoad(4, 0, kv_usage=1, kv_tokens=4000), pool.now)
    instance.forget()
    pool.scheduler.refresh(pool.now)
    assert len(pool.scheduler.running) == FIRST_GUESS


def test_a_cache_that_is_fuller_than_estimated_admits_fewer():
    pool = Pool()
    [instance] = pool.lanes[0].instances
    flood = pool.flood(20, "a", tokens=100)
    instance.observe(EngineLoad(10, 10, kv_usage=0.99, kv_tokens=1_000_000), 1)
    pool.scheduler.refresh(1)
    pool.finish(*flood)
    assert len(running(pool.flood(20, "a", tokens=100))) == 9


def test_load_is_spread_in_proportion_to_size():
    pool = Pool(instances=[(10, 30)])
    pool.flood(20, "a")
    assert [instance.running for instance in pool.lanes[0].instances] == [5, 15]


def test_a_cached_prefix_attracts_requests_until_its_instance_is_overloaded():
    pool = Pool(instances=[(64, 64)])
    holder, other = pool.lanes[0].instances
    pool.flood(5, "a", preferred=holder)
    assert (holder.running, other.running) == (5, 0)
    pool.flood(55, "a", preferred=holder)
    assert 30 < holder.running < 40


def test_a_sample_taken_as_a_flood_arrives_does_not_make_the_cache_look_larger():
    instance = Instance(64)
    instance.observe(EngineLoad(0, 0, 0, 100_000), 1)
    by_size, instance.tokens = instance.kv_per_token, 90_000
    instance.observe(EngineLoad(1, 0, 0.01, 100_000), 31)
    assert instance.kv_per_token == by_size


def test_requests_that_only_wait_for_the_next_step_are_no_standing_queue():
    instance = Instance(64)
    for second in range(5):
        instance.observe(EngineLoad(22, 1, 0.85, newcomers=1), second)
    assert instance.learned is None
