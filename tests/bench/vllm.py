"""An owner's time to first token in ms on real vLLM, on a CPU, with its 4 slots full of long borrowers."""

import asyncio
import statistics
import tempfile
from pathlib import Path

from tests.bench.floods import first_token_p99, flooding, long_request, owners_request
from tests.bench.yardstick import Target
from tests.support.processes import GatewayProcess, real_vllm
from tests.support.sites import site


async def measure(borrower, owner, rounds):
    async def median():
        request = owners_request(owner, "m", max_tokens=1, messages=[{"role": "user", "content": "Name a colour."}])
        times = [await first_token_p99(owner.port, request, 1, 1, patience=600, pause=2) for _ in range(rounds)]
        return statistics.median(times)

    await median()  # the first requests are slow
    idle = await median()
    essay = {"messages": [{"role": "user", "content": "Write an essay."}], "max_tokens": 400, "ignore_eos": True}
    async with flooding(owner.port, [long_request(borrower, "m", **essay)] * 4, settle=4):
        flooded = await median()
    return {"idle": round(idle), "flooded": round(flooded), "ratio": f"{flooded / idle:.2f}"}


def run():
    with tempfile.TemporaryDirectory() as folder, real_vllm(folder) as url:
        Path(folder, "vllm.key").touch(0o600)
        Path(folder, "vllm.key").write_text("lab-key")
        with GatewayProcess(folder, site(url, capacity=4, settings='key_file = "vllm.key"')) as gateway:
            borrower, owner = (Target(team, gateway.port, gateway.new_key(team)) for team in ("b-chem", "a-nlp"))
            yield {"through": "llmflow (median of 7)", **asyncio.run(measure(borrower, owner, 7))}
        engine = Target("engine", int(url.rpartition(":")[2]), "lab-key")
        yield {"through": "priorities only (once)", **asyncio.run(measure(engine, engine, 1))}
