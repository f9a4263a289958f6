"""How 64 slots that are shared 26 to 6 are used when clients saturate them, and whether the bills are right.

The control sends straight to the engine: at priority 0 within the reservation, and beyond it at 10 for the
institution that has used less of its share and 20 for the other.
"""

import asyncio
import json
import random
import re
import time
from collections import Counter

from tests.bench.floods import first_token_p99, owners_request
from tests.bench.guarantee import FLOOD, scene
from tests.bench.yardstick import Client

RESERVED = {"a": 52, "b": 12}
WARM_UP, SECONDS, PACE_MS = 5, 30, 20


async def saturate(engine, targets, **fields):
    """The percentage of the slot time that went to "a", and of the slots that were busy."""
    used, in_flight, lengths, busy = Counter(), Counter(), random.Random(1), []

    async def keep_asking(org, target):
        client = Client(target)
        try:
            while True:
                tokens = lengths.randint(25, 75)
                least_used = min(RESERVED, key=lambda name: used[name] / RESERVED[name])
                priority = 0 if in_flight[org] < RESERVED[org] else 10 if org == least_used else 20
                in_flight[org] += not priority
                await client.call(target.request("bench", max_tokens=tokens, seed=PACE_MS, priority=priority, **fields))
                in_flight[org] -= not priority
                used[org] += tokens
        finally:
            client.close()

    tasks = [asyncio.create_task(keep_asking(*pair)) for _ in range(128) for pair in targets.items()]
    await asyncio.sleep(WARM_UP)
    before, ends_at = used.copy(), time.monotonic() + SECONDS
    reader, writer = await asyncio.open_connection("127.0.0.1", engine.port)
    while time.monotonic() < ends_at:
        writer.write(b"GET /metrics HTTP/1.1\r\n\r\n")
        busy.append(int(re.search(rb"running\S+ (\d+)", await reader.read(4096))[1]))
        await asyncio.sleep(0.05)
    writer.close()
    assert all(task.cancel() for task in reversed(tasks)), "a client was refused"
    await asyncio.sleep(0.5)
    used -= before
    return f"{100 * used['a'] / used.total():.2f}", f"{100 * sum(busy) / len(busy) / 64:.1f}"


async def flood_to_its_end(borrower, owner):
    """The borrowers' tokens, while the owner keeps taking its whole reservation back."""

    async def ask(tokens):
        answer = await (client := Client(borrower)).call(borrower.request("bench", max_tokens=tokens, seed=PACE_MS))
        client.close()
        assert json.loads(answer)["choices"][0]["message"]["content"] == " tok" * tokens
        return tokens

    flood = asyncio.gather(*(ask(100 + number % 50) for number in range(FLOOD)))
    while not flood.done():
        await first_token_p99(owner.port, owners_request(owner), RESERVED["b"], 1, pause=0.5)
    return sum(await flood)


def run():
    def row(title, ours, control=""):
        return {"measure": title, "llmflow": ours, "priorities only": control}

    with scene() as pool:
        people, engine = {"a": pool.person("a-nlp"), "b": pool.person("b-chem")}, pool.engine
        tokens = asyncio.run(flood_to_its_end(people["a"], people["b"]))
        bill, _ = pool.gateway.spend()
        assert (bill["requests"], bill["completion_tokens"]) == (FLOOD, tokens), bill
        yield row(f"{FLOOD} borrowers under an owner's bursts: right answers and bills", str(bill["requests"]))

    for kind, fields in (("not streamed", {}), ("streamed", {"stream": True})):
        with scene() as pool:
            people, engine = {"a": pool.person("a-nlp"), "b": pool.person("b-chem")}, pool.engine
            ours, _ = asyncio.run(saturate(engine, people, **fields))
            control, _ = asyncio.run(saturate(engine, dict.fromkeys(people, engine), **fields))
            yield row(f"both saturating, {kind}: % of slot time for the share of 81.25", ours, control)
            _, busy = asyncio.run(saturate(engine, {"b": people["b"]}, **fields))
            yield row(f"the smaller alone, {kind}: % of slots busy", busy)
