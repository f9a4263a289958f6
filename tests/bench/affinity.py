"""Prefix cache hits on 4 simulated instances: 1,500 questions on 80 papers, a third of which fit in one cache."""

import asyncio
import json
import random
import tempfile
from contextlib import ExitStack

from tests.bench.yardstick import Client, Target
from tests.support.processes import GatewayProcess, simulated_engine
from tests.support.sites import site

PAPERS, QUESTIONS, CLIENTS = 80, 1500, 16


async def ask_about_papers(targets):
    """Each question goes to the target with the fewest under way."""
    chance, questions = random.Random(1), iter(range(QUESTIONS))
    load, totals = [0] * len(targets), {"prompt": 0, "cached": 0}

    async def keep_asking():
        clients = list(map(Client, targets))
        for question in questions:
            paper = {"role": "system", "content": f"Text of paper {chance.randrange(PAPERS):03}. " * 420}
            messages = [paper, {"role": "user", "content": f"Question {question}?"}]
            least = min(range(len(targets)), key=lambda index: (load[index], chance.random()))
            load[least] += 1
            answer = await clients[least].call(targets[least].request("bench", messages=messages))
            load[least] -= 1
            usage = json.loads(answer)["usage"]
            totals["prompt"] += usage["prompt_tokens"]
            totals["cached"] += usage["prompt_tokens_details"]["cached_tokens"]
        for client in clients:
            client.close()

    await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
    return totals["cached"] / totals["prompt"]


def hits(through_llmflow):
    with ExitStack() as stack:
        ports = [stack.enter_context(simulated_engine("--kv-tokens", 56_000, "--step", 0.005)) for _ in range(4)]
        targets = [Target("engine", port) for port in ports]
        if through_llmflow:
            configuration = site(*(f"http://127.0.0.1:{port}" for port in ports), name="bench")
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            gateway = stack.enter_context(GatewayProcess(folder, configuration))
            targets = [Target("llmflow", gateway.port, gateway.new_key("a-nlp"))]
        return asyncio.run(ask_about_papers(targets))


def run():
    ours, control = hits(through_llmflow=True), hits(through_llmflow=False)
    yield {"llmflow": f"{ours:.1%}", "least loaded": f"{control:.1%}", "ratio": f"{ours / control:.2f}"}
