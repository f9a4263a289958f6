"""Polls of slurmrestd on a cluster with 50,000 jobs, and the worst token delay of 32 streams meanwhile."""

import asyncio
import functools
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.yardstick import Client, Target
from tests.support.processes import GatewayProcess, free_port, running, stand_in_engine, wait_until
from tests.support.sites import site
from tests.support.slurmrestd import open_slurmrestd, token

JOBS, JOB_BYTES = 50_000, 8000

_POLLED = """
model "jobs" {{
  pool = "gpu"
  slurm {{
    url = "http://127.0.0.1:{port}"
    token_file = "slurm.jwt"
    accounts = ["svc_llm"]
    partitions = ["gpu"]
    interval = "1ms"
  }}
}}
"""


def serve(port, ready):
    with open_slurmrestd(port=port) as slurm:
        example = slurm.add_job("someone's", "PENDING", user_name="bob")
        # The captures are trimmed, so fields that llmflow does not read bring a job back to its real size.
        example |= {f"field_{n:03}": {"set": True, "infinite": False, "number": n} for n in range(JOB_BYTES // 66)}
        slurm.jobs += [example | {"job_id": 1000 + number} for number in range(JOBS)]
        slurm.answer = functools.partial(_cached, slurm.answer, {})
        slurm.answer("/slurm/v0.0.45/jobs", {"x-slurm-user-token": token(), "x-slurm-user-name": "svc_llm"})
        Path(ready).touch()
        time.sleep(300)


def _cached(answer, known, path, headers):
    return known.get(path) or known.setdefault(path, answer(path, headers))


def polls(gateway, outcome="ok"):
    found = re.search(rf'polls_total{{outcome="{outcome}"}} (\d+)', gateway.admin("GET", "/metrics").text)
    return int(found[1]) if found else 0


async def while_streaming(target, wait):
    arrivals, started_at = [], time.monotonic()
    waiting = asyncio.ensure_future(asyncio.to_thread(wait))

    async def stream(client):
        while not waiting.done():
            await client.call(target.request("bench", stream=True, max_tokens=10, seed=20), arrivals)
        client.close()

    await asyncio.gather(waiting, *(stream(Client(target)) for _ in range(32)))
    return {"seconds": round(time.monotonic() - started_at, 1), "delay, ms": max(b - a for a, b in arrivals) // 10**6}


def run():
    rest_port = free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in_engine() as port,
        running([sys.executable, "-m", __name__, rest_port, f"{folder}/ready"]),
        GatewayProcess(folder, site(f"http://127.0.0.1:{port}", name="bench")) as gateway,
    ):
        Path(folder, "slurm.jwt").touch(0o600)
        Path(folder, "slurm.jwt").write_text(token())
        wait_until(Path(folder, "ready").exists, 200)
        target = Target("llmflow", gateway.port, gateway.new_key("a-nlp"))
        gateway.write(site(f"http://127.0.0.1:{port}", name="bench", extra=_POLLED.format(port=rest_port)))
        gateway.process.send_signal(signal.SIGHUP)

        def until_polls(count):
            while polls(gateway) < count:
                assert not polls(gateway, "error"), gateway.log
                time.sleep(0.25)

        for title, count in (("the first poll, of 400 MB", 1), ("ten later ones, with their rests", 11)):
            yield {"measure": title} | asyncio.run(while_streaming(target, functools.partial(until_polls, count)))


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
