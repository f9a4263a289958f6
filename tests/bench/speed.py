"""llmflow against vllm-router in front of one stand-in engine, with keys, fair share, metrics and PostgreSQL on."""

import asyncio
import statistics
import subprocess
import tempfile
import time

from tests.bench import yardstick
from tests.support.processes import ROOT, GatewayProcess, free_port, is_healthy, running, stand_in_engine, wait_until
from tests.support.sites import site

REPEATS = 3


def measure(test, *arguments):
    """The median of each figure over a few runs."""
    runs = [asyncio.run(yardstick.measure(yardstick.parse([test, *map(str, arguments)]))) for _ in range(REPEATS)]
    return {
        name: {figure: statistics.median(run[name][figure] for run in runs) for figure in figures}
        for name, figures in runs[0].items()
    }


def compared(title, results, figure):
    ours, theirs = results["llmflow"][figure], results["router"][figure]
    return {"measure": title, "llmflow": f"{ours:,}", "vllm-router": f"{theirs:,}", "ratio": f"{ours / theirs:.2f}"}


def alone(title, value):
    return {"measure": title, "llmflow": value, "vllm-router": "", "ratio": ""}


def run():
    router_port = free_port()
    with tempfile.TemporaryDirectory() as folder, stand_in_engine() as port:
        engine = f"http://127.0.0.1:{port}"
        command = [ROOT / ".lab/router/bin/vllm-router", "--host", "127.0.0.1", "--port", router_port]
        command += ["--worker-urls", engine, "--policy", "round_robin", "--log-level", "error"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        with (
            GatewayProcess(folder, site(engine, name="bench", capacity=4096)) as gateway,
            running(command, stdout=subprocess.DEVNULL) as router,
        ):
            wait_until(lambda: is_healthy(f"http://127.0.0.1:{router_port}"))
            ours = f"llmflow={gateway.port},{gateway.new_key('a-nlp', user='alice')},{gateway.process.pid}"
            both = [ours, f"router={router_port},none,{router.pid}"]

            idle, before = yardstick.Target.parse(ours), time.monotonic()
            cpu = idle.cpu_seconds()
            time.sleep(10)
            yield alone("idle: CPU, % of a core", f"{(idle.cpu_seconds() - cpu) / (time.monotonic() - before):.1%}")
            yield alone("idle: memory, MB", f"{gateway.memory('VmRSS'):.0f}")
            for title, size, rounds in (("400 B", 400, 3000), ("200 kB", 200_000, 500)):
                results = measure("latency", f"direct={port}", *both, "--prompt-bytes", size, "--rounds", rounds)
                yield compared(f"added latency at {title}: p50, µs", results, "added_p50_us")
                yield compared(f"added latency at {title}: p99, µs", results, "added_p99_us")
            results = measure("rate", *both)
            yield compared("64 clients: requests a second", results, "per_second")
            yield compared("64 clients: CPU per request, µs", results, "cpu_us_per_request")
            results = measure("streams", *both, "--clients", 256)
            yield compared("256 streams: CPU per token, µs", results, "cpu_us_per_token")
            yield compared("256 streams: token delay p50, ms", results, "token_delay_p50_ms")
            results = measure("streams", *both, "--clients", 1000, "--tokens", 100, "--pace", 50)
            yield compared("1,000 streams: token delay p99, ms", results, "token_delay_p99_ms")
            yield alone("peak memory over all of this, MB", f"{gateway.memory():.0f}")
            yield alone("requests stored", f"{gateway.spend()[0]['requests']:,}")
