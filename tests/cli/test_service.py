"""`llmflow serve` as a real process, on its embedded PostgreSQL."""

import csv
import json
import os
import re
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psycopg
import pytest

from tests.support.gateways import HELLO
from tests.support.processes import LLMFLOW, GatewayProcess, running, stand_in_engine, wait_until
from tests.support.sites import site


@pytest.fixture(scope="module")
def engine():
    with stand_in_engine("--model", "m") as port:
        yield f"http://127.0.0.1:{port}"


def client(url, key):
    return httpx.Client(base_url=url, headers={"x-api-key": key}, trust_env=False, verify=False, timeout=60)


def chat(**fields):
    return {"url": "/v1/chat/completions", "json": {"model": "m", "messages": HELLO, **fields}}


def test_every_answer_given_before_a_sigkill_is_stored_once(engine, tmp_path):
    answered = []

    def ask(stream):
        with client(gateway.url, key) as caller, suppress(httpx.TransportError):
            while True:
                answered.append(caller.post(**chat(stream=stream)).raise_for_status().headers["x-request-id"])

    with GatewayProcess(tmp_path, site(engine)) as gateway:
        key = gateway.new_key("a-nlp")
        for enough in (300, 1500):
            with ThreadPoolExecutor(8) as threads:
                calls = [threads.submit(ask, number % 2 == 0) for number in range(8)]
                wait_until(lambda: len(answered) >= enough)  # noqa: B023
                gateway.stop(signal.SIGKILL)
            assert [call.result() for call in calls] == [None] * 8
            gateway.start()
        [row] = gateway.spend()
        folder = os.open(gateway.state_dir / "postgres", os.O_RDONLY)
        with psycopg.connect(f"host=/proc/self/fd/{folder} user=llmflow dbname=postgres") as connection:
            stored = [one.hex for [one] in connection.execute("SELECT id FROM usage_records")]
        os.close(folder)
    assert set(answered) <= set(stored)
    assert len(set(stored)) == len(stored) == row["requests"] + row["unserved_requests"] <= len(answered) + 2 * 8


def test_signals_and_systemds_notifications(engine, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "WATCHDOG_USEC": "3000000"}

        def notified(start):
            return next(
                message for message in iter(lambda: systemd.recv(999).decode(), "") if message.startswith(start)
            )

        with GatewayProcess(tmp_path, site(engine), env) as gateway:
            notified("READY=1")
            notified("WATCHDOG=1")
            with (
                client(gateway.url, gateway.new_key("a-nlp")) as caller,
                caller.stream("POST", **chat(stream=True, max_tokens=150, seed=20)) as under_way,
            ):
                gateway.write(site(engine, settings='aliases = ["new"]'))
                gateway.process.send_signal(signal.SIGHUP)
                assert "MONOTONIC_USEC=" in notified("RELOADING=1")
                assert "failed" not in notified("READY=1")

                gateway.write("mistake = 1")
                gateway.process.send_signal(signal.SIGHUP)
                assert "failed" in notified("READY=1")
                assert "gateway.hcl:4:1: Unknown attribute" in gateway.log
                assert caller.post(**chat(model="new")).status_code == 200

                gateway.process.send_signal(signal.SIGTERM)
                notified("STOPPING=1")
                assert under_way.read().count(b'"content"') == 150
            assert gateway.process.wait(60) == 0
    assert not list((gateway.state_dir / "spool").iterdir())
    assert not (gateway.state_dir / "postgres/data/postmaster.pid").exists()


def test_an_admins_commands(engine, tmp_path):
    with GatewayProcess(tmp_path, site(engine)) as gateway:
        assert stat.S_IMODE((gateway.state_dir / "master.key").stat().st_mode) == 0o600
        assert "Another llmflow is running" in gateway.run("serve").stderr
        key = gateway.run("key", "create", "--team", "b-chem", "--user", "carol").stdout.strip()
        with client(gateway.url, key) as caller:
            assert caller.post(**chat()).status_code == 200
            [listed] = json.loads(gateway.run("key", "list", "--org", "b", "--json").stdout)
            assert gateway.run("key", "revoke", listed["id"]).returncode == 0
            assert caller.post(**chat()).status_code == 401
        shares = list(csv.DictReader(gateway.run("share", "--parsable2").stdout.splitlines(), delimiter="|"))
        reserved = {row["Account"]: row["Reserved"] for row in shares}
        assert (reserved["root"], reserved[" a"], reserved[" b"], shares[-1]["User"]) == ("64", "52", "12", "carol")
        while_running = gateway.run("export", "--group-by", "user").stdout
    assert while_running.splitlines()[1].startswith("carol,1,100,0,16,0.0000052,")
    assert gateway.run("export", "--group-by", "user").stdout == while_running


def test_serve_upstream_finds_the_models_and_prints_a_key_that_works(engine, tmp_path):
    command = [*LLMFLOW, "serve", "--upstream", f"{engine}/v1", "--listen", "127.0.0.1:0"]
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with running(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        line = next(line for line in process.stdout if "curl" in line)
        url, key, body = re.search(r"curl (\S+) .*Bearer (\S+)' -d '(.*)'", line).groups()
        with client(url, key) as caller:
            assert caller.post(url, content=body).json()["model"] == "m"


def test_the_demo_shows_the_guarantee_and_both_institutions_usage():
    done = subprocess.run([*LLMFLOW, "demo", "--once"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert "simulator" in done.stdout
    assert re.search(r"institute +chemistry +carol +3 ", done.stdout)
    assert re.search(r"university +physics +alice +24 +\d+ +1920 ", done.stdout)
