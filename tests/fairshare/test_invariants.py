import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.fairshare.apportion import reservations
from tests.support.pools import Pool

PATHS = ["a", "a/x", "a/y", "a/y/p", "b/z", "b/w", "c", "guest"]


@given(st.integers(0, 5000), st.lists(st.integers(0, 1000), min_size=1, max_size=12), st.integers(0, 1000))
def test_reservations_are_within_a_slot_of_the_shares_and_never_exceed_capacity(capacity, weights, unreserved):
    whole = sum(weights) + unreserved or 1
    reserved = reservations(capacity, {str(n): weight / whole for n, weight in enumerate(weights)})
    assert sum(reserved.values()) == capacity * sum(weights) // whole
    assert all(abs(slots - capacity * weights[int(n)] / whole) < 1 for n, slots in reserved.items())


def check_counts(pool):
    scheduler, tree = pool.scheduler, pool.scheduler.tree
    slots, loads = Counter(), Counter()
    for ticket in scheduler.running:
        slots[ticket.instance] += ticket.slots
        loads.update(dict.fromkeys(ticket.leaf.path, ticket.weight))
    assert all(one.running == slots[one] for lane in pool.lanes for one in lane.instances)
    assert all(node.load == loads[node] for node in (*tree.accounts.values(), *tree.leaves.values()))
    assert not any(ticket.instance for ticket in scheduler.waiting)
    assert sum(tree.reserved.values()) <= scheduler.capacity
    given_out, held = Counter(), {}
    for leaf in tree.leaves.values():
        held |= {node: (above, own) for node, above, own in tree.reservations_along(leaf) if node.parent.path}
    for node, (above, own) in held.items():
        given_out[node.parent] += own
        assert given_out[node.parent] <= above


def check_nothing_idles(pool, widest):
    scheduler = pool.scheduler
    for lane in pool.lanes:
        if lane.waiting:
            free = sum(max(0, one.limit - one.running) for one in lane.usable)
            if scheduler.policy.capacity:
                free = min(free, scheduler.capacity - sum(ticket.slots for ticket in scheduler.running))
            streams = any(ticket.stream for ticket in scheduler.waiting)
            gathering = (widest - 1) * len(lane.usable)
            assert free <= streams * max(other.headroom for other in pool.lanes) + gathering


@pytest.mark.parametrize("seed", range(60))
def test_no_slot_leaks_or_idles_under_any_mix_of_events(seed):
    chance = random.Random(seed)
    instances, capacity = chance.choice([([(8,)], None), ([(4, 4, 6)], None), ([(6, 6), (12,)], 12), ([(1,)], 1)])
    borrow, widest = chance.choice(["all", "spare"]), chance.choice([1, 1, 3])
    pool = Pool(instances, {"a": 0.5, "b": 0.3, "c": 0.1}, capacity=capacity, borrow=borrow, half_life=5)
    scheduler, tickets, committed = pool.scheduler, [], {}
    for _ in range(500):
        pool.now += chance.random() * 2
        event, busy = chance.random(), list(scheduler.running)
        if event < 0.45:
            kinds = {"batch": chance.random() < 0.3, "stream": chance.random() < 0.4 * (seed % 2)}
            where = (chance.choice(PATHS), chance.choice("uvw"), chance.randrange(len(instances)))
            tickets.append(pool.send(*where, width=chance.randint(1, widest), **kinds))
        elif event < 0.8 and tickets:
            pool.finish(ticket := tickets.pop(chance.randrange(len(tickets))))
            committed.pop(ticket, None)
        elif event < 0.9 and busy:
            scheduler.commit(ticket := chance.choice(busy))
            committed[ticket] = ticket.instance
        elif event < 0.94 and busy:
            scheduler.retry(ticket := chance.choice(busy), pool.now)
            committed.pop(ticket, None)
        else:
            instance = chance.choice(chance.choice(pool.lanes).instances)
            instance.available, instance.declared = chance.random() < 0.7, chance.randint(1, 12)
            scheduler.refresh(pool.now)
        assert {*scheduler.running, *scheduler.waiting} == set(tickets)
        assert all(ticket.instance is instance for ticket, instance in committed.items())
        check_counts(pool)
        check_nothing_idles(pool, widest)
    while scheduler.running:
        pool.finish(next(iter(scheduler.running)))
    assert not scheduler.waiting
    check_counts(pool)
