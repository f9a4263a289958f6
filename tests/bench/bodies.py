"""Large and bad bodies, in ms: the time to their answer, and the worst token delay of 32 streams meanwhile."""

import asyncio
import socket
import tempfile
import time
from contextlib import suppress

from tests.bench.yardstick import Client, Target
from tests.support.processes import GatewayProcess, stand_in_engine
from tests.support.sites import site

MIB = 1 << 20


def chat(messages):
    return b'{"model":"bench","max_tokens":1,"messages":%b}' % messages


BODIES = {
    "none": (200, lambda: chat(b'[{"role":"user","content":"Hello"}]')),
    "33 MiB": (413, lambda: chat(b'"%b"' % (b"x" * 33 * MIB))),
    "nested 200,000 deep": (400, lambda: chat(b"[" * 200_000 + b"]" * 200_000)),
    "30 MiB of [": (400, lambda: chat(b"[" * 30 * MIB)),
    "30 MiB, its JSON cut short": (400, lambda: chat(b"[%b" % (b'{"role":"user"},' * (30 * MIB // 16)))),
    "30 MiB, its last byte not UTF-8": (400, lambda: chat(b'"%b\xff"' % (b"x" * 30 * MIB))),
    "500 kB of tiny media parts": (400, lambda: chat(b'[{"content":[%b{}]}]' % (b'{"uuid":1},' * 45_000))),
}


def send(target, body):
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {target.key}\r\n"
    head += f"content-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", target.port)) as connection:
        started_at = time.perf_counter()
        with suppress(OSError):
            connection.sendall(head.encode())
            connection.sendall(body)
        return int(connection.recv(12)[9:]), time.perf_counter() - started_at


async def among_streams(target, body):
    arrivals, clients = [], [Client(target) for _ in range(32)]
    request = target.request("bench", stream=True, max_tokens=100, seed=20)
    streams = asyncio.gather(*(client.call(request, arrivals) for client in clients))
    await asyncio.sleep(0.3)
    status, seconds = await asyncio.to_thread(send, target, body)
    await streams
    for client in clients:
        client.close()
    return status, seconds, max(received - sent for sent, received in arrivals)


def run():
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in_engine() as port,
        GatewayProcess(folder, site(f"http://127.0.0.1:{port}", name="bench")) as gateway,
    ):
        target = Target("llmflow", gateway.port, gateway.new_key("a-nlp"))
        for title, (expected, build) in BODIES.items():
            status, seconds, delay = asyncio.run(among_streams(target, build()))
            assert status == expected, (title, status)
            yield {"bad body": title, "status": status, "answer": round(seconds * 1000), "delay": round(delay / 1e6)}
