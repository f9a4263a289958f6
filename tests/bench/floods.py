"""Floods, and the time to an owner's first token in them."""

import asyncio
import math
import random
import time
from contextlib import asynccontextmanager

from tests.bench.yardstick import Refused, percentile

PACE_MS = 50  # for each token, the first included
PATIENCE = 3


def owners_request(target, model="bench", **fields):
    return target.request(model, **{"stream": True, "max_tokens": 4, "seed": PACE_MS, "priority": 0} | fields)


def long_request(target, model="bench", **fields):
    """`priority` is for the control, which is the engine itself. llmflow drops it."""
    return target.request(model, **{"max_tokens": 1200, "seed": PACE_MS, "priority": 10} | fields)


class Flood:
    def __init__(self):
        self.ended = 0


@asynccontextmanager
async def flooding(port, requests, settle=1.5):
    """Send each request on a connection of its own, and hang up at the end of the block."""
    flood, transports = Flood(), []

    class Borrower(asyncio.Protocol):
        def data_received(self, data):
            flood.ended += b'"error"' in data or b"[DONE]" in data or b"content-length" in data

        def eof_received(self):
            flood.ended += 1

    try:
        for request in requests:
            transport, _ = await asyncio.get_running_loop().create_connection(Borrower, "127.0.0.1", port)
            transports.append(transport)
            transport.write(request)
        await asyncio.sleep(settle)
        yield flood
    finally:
        for transport in reversed(transports):
            transport.close()
        await asyncio.sleep(0.5)


async def first_token_p99(port, request, at_once, rounds, patience=PATIENCE, pause=None):
    """In ms, over `rounds` bursts of `at_once` requests. Infinite if one outlasts `patience`."""
    times, connections = [], [await asyncio.open_connection("127.0.0.1", port) for _ in range(at_once)]

    async def ask(reader, writer):
        sent_at = time.perf_counter()
        writer.write(request)
        if b" 200 " not in (status := await reader.readline()):
            raise Refused(status)
        await reader.readuntil(b'"content"')
        times.append((time.perf_counter() - sent_at) * 1000)
        await reader.readuntil(b"\r\n0\r\n\r\n")

    try:
        for _ in range(rounds):
            async with asyncio.timeout(patience):
                await asyncio.gather(*(ask(*connection) for connection in connections))
            await asyncio.sleep(pause or (0 if at_once == 1 else 0.3) + random.uniform(0, PACE_MS / 1000))
    except TimeoutError:
        return math.inf
    finally:
        for _, writer in connections:
            writer.close()
    return percentile(times, 0.99)
