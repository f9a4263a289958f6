"""An owner's p99 time to first token in ms, while 500 long requests flood 64 slots that are shared 26 to 6.

The control sends the same requests straight to the engine, the flood at priority 10 and the owner at 0.
"""

import asyncio
import math
import tempfile
from contextlib import ExitStack, contextmanager

from tests.bench.floods import PACE_MS, PATIENCE, first_token_p99, flooding, long_request, owners_request
from tests.bench.yardstick import Target
from tests.support.processes import GatewayProcess, simulated_engine, stand_in_engine
from tests.support.sites import ACCOUNTS, model, site

FLOOD = 500


class Scene:
    def __init__(self, gateway, engine_port):
        self.gateway = gateway
        self.engine = Target("engine", engine_port)

    def person(self, team, user="someone"):
        return Target("llmflow", self.gateway.port, self.gateway.new_key(team, user=user))

    def row(self, title, flooders, owner, at_once=1, flood_fields=None, prompt_bytes=400):
        async def measure(flooders, owner):
            request = owners_request(owner, max_tokens=1 if at_once == 1 else 4, prompt_bytes=prompt_bytes // at_once)
            probe = (
                owner.port,
                request,
                at_once,
                100 if at_once == 1 else 15,
            )
            requests = [
                long_request(flooders[number % len(flooders)], **(flood_fields(number) if flood_fields else {}))
                for number in range(FLOOD)
            ]
            await first_token_p99(*probe[:2], 1, 1)  # a key's first use asks PostgreSQL
            idle = await first_token_p99(*probe) if owner is not self.engine else None
            async with flooding(owner.port, requests) as flood:
                flooded = await first_token_p99(*probe)
                assert not flood.ended, f"{flood.ended} of the flood were cut or refused"
            return idle, flooded

        idle, flooded = asyncio.run(measure(flooders, owner))
        _, control = asyncio.run(measure([self.engine], self.engine))
        return {
            "flood, then owner": title,
            "idle": round(idle),
            "flooded": f"{flooded:.0f}",
            "ratio": f"{flooded / idle:.2f}",
            "priorities only": f"over {PATIENCE * 1000}" if control == math.inf else f"{control:.0f}",
        }


@contextmanager
def scene(*engines, configure=site):
    with ExitStack() as stack:
        ports = [stack.enter_context(engine) for engine in engines or [stand_in_engine("--slots", 64)]]
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        yield Scene(stack.enter_context(GatewayProcess(folder, configure(*urls, name="bench"))), ports[0])


def streamed(_):
    return {"stream": True}


def both_ways(scene, title, flooders, owner, burst, fields=lambda _: {}, **owners):
    yield scene.row(f"{title}, one at a time", flooders, owner, 1, fields, **owners)
    if burst > 1:
        yield scene.row(f"{title}, burst of {burst}", flooders, owner, burst, fields, **owners)
    yield scene.row(
        f"{title}, streamed flood", flooders, owner, 1, lambda number: fields(number) | streamed(number), **owners
    )


def run():
    with scene() as pool:
        nlp, vision, chem = (pool.person(team) for team in ("a-nlp", "a-vision", "b-chem"))
        yield from both_ways(pool, "26, then 6", [nlp], chem, 12)
        yield from both_ways(pool, "6, then 26", [chem], nlp, 52)
        yield from both_ways(pool, "a lab, then the lab next door", [nlp], vision, 26)
        yield pool.row("a person, then a colleague", [nlp], pool.person("a-nlp", "colleague"))

    labs = [f"lab{number}" for number in range(FLOOD)]
    accounts = ACCOUNTS.replace('team "a-vision" {}', "\n".join(f'team "{lab}" {{}}' for lab in labs))
    with scene(configure=lambda url, name: site(url, name=name, accounts=accounts)) as pool:
        yield from both_ways(pool, "500 accounts, then 6", list(map(pool.person, labs)), pool.person("b-chem"), 12)

    def two_models(first, second, name):
        half = "capacity = 32"
        return site(first, name=name, capacity=0, upstream=half, extra=model("other", second, upstream=half))

    halves = stand_in_engine("--slots", 32), stand_in_engine("--slots", 32, "--model", "other")
    with scene(*halves, configure=two_models) as pool:
        yield from both_ways(pool, "one model of two, then 6", [pool.person("a-nlp")], pool.person("b-chem"), 6)

    def long_prompt(number):
        return {"messages": [{"role": "user", "content": f"Paper {number}. " * 1600}], "max_tokens": 1000}

    with scene(simulated_engine("--kv-tokens", 100_000, "--step", PACE_MS / 1000)) as pool:
        yield from both_ways(
            pool,
            "KV cache full, then 6",
            [pool.person("a-nlp")],
            pool.person("b-chem"),
            12,
            long_prompt,
            prompt_bytes=24_000,
        )
