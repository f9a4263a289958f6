"""The scheduler alone, in µs: a request ends and the next is chosen, or one arrives and joins the queue."""

import random
import statistics
import time

from llmflow.fairshare.tickets import Ticket
from llmflow.service import collect_garbage_less
from tests.support.pools import Pool


def measure(orgs, accounts, waiting, different_shares):
    chance = random.Random(1)
    pool = Pool(shares={f"org{number}": 1 / orgs for number in range(orgs)})
    labs = [
        pool.account(f"org{number % orgs}/lab{number}", chance.randint(1, different_shares))
        for number in range(accounts)
    ]
    scheduler, arrivals, choices = pool.scheduler, [], []
    for step in range(-waiting - 64, 20_000):
        ticket, now = Ticket(pool.lanes[0], chance.choice(labs), "someone"), max(0, step) / 100
        oldest, started_at = next(iter(scheduler.running), None), time.perf_counter()
        scheduler.submit(ticket, now)
        if step >= 0:
            queued_at = time.perf_counter()
            scheduler.finish(oldest, now)
            choices.append(time.perf_counter() - queued_at)
            arrivals.append(queued_at - started_at)
    assert len(scheduler.running) == 64
    row = {"organisations": orgs, "accounts": accounts, "shares": different_shares, "waiting": len(scheduler.waiting)}
    return row | {
        name: round(statistics.mean(times) * 1e6) for name, times in (("choice", choices), ("arrival", arrivals))
    }


def run():
    collect_garbage_less()  # as the gateway does
    for sizes in ((2, 50, 100, 1), (2, 5000, 10_000, 1), (20, 5000, 10_000, 5), (20, 50_000, 100_000, 5)):
        yield measure(*sizes)
