"""llmflow and its neighbours as real processes on loopback, for the tests and the benchmarks."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from llmflow.store.embedded import EmbeddedServer

ROOT = Path(__file__).parents[2]
LLMFLOW = [sys.executable, "-m", "llmflow"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def is_healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False, verify=False).status_code == 200
    except httpx.HTTPError:
        return False


@contextmanager
def running(command, **options):
    """A process in a group of its own, which is ended with the block."""
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **{"cwd": ROOT} | options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def stand_in_engine(*flags, module="tests.bench.engine"):
    port = free_port()
    with running([sys.executable, "-m", module, "--port", port, *flags]):
        wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}"))
        yield port


def simulated_engine(*flags):
    return stand_in_engine(*flags, module="tests.support.simulated")


@contextmanager
def real_vllm(folder, *arguments):
    """Its URL. Without arguments it serves a small chat model as "m", with 4 slots and the key "lab-key"."""
    port, chat = free_port(), "HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name m --max-model-len 1024"
    model, *flags = arguments or f"{chat} --max-num-seqs 4 --enable-auto-tool-choice --tool-call-parser hermes".split()
    url, log = f"http://127.0.0.1:{port}", Path(folder, f"vllm-{port}.log")
    with (
        log.open("w") as output,
        running([ROOT / "scripts/lab", "serve", model, port, *flags], stdout=output, stderr=output) as process,
    ):
        wait_until(lambda: process.poll() is not None or is_healthy(url), timeout=900)
        assert process.poll() is None, log.read_text()[-3000:]
        yield url


class GatewayProcess:
    """`llmflow serve` on free ports, with its state and its log in `folder`."""

    def __init__(self, folder, configuration, env=None):
        self.folder = Path(folder)
        self.config = self.folder / "gateway.hcl"
        self.state_dir = self.folder / "state"
        self.env = os.environ | (env or {})
        self.write(configuration)

    def write(self, configuration):
        self.config.write_text(
            f'listen = "127.0.0.1:0"\nadmin_listen = "127.0.0.1:0"\nstate_dir = "state"\n{configuration}'
        )

    @property
    def log(self):
        return (self.folder / "gateway.log").read_text()

    def start(self):
        with (self.folder / "gateway.log").open("w") as log:
            self.process = subprocess.Popen([*LLMFLOW, "serve", "-c", self.config], stderr=log, env=self.env)

        def serving():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving on (\S+), and the admin API on (\S+)\.", self.log)

        self.url, self.admin_url = wait_until(serving).groups()
        self.port = int(self.url.rpartition(":")[2])

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(100)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGTERM)
        self.stop(signal.SIGINT)
        if (self.state_dir / "postgres/data/postmaster.pid").exists():  # the gateway was killed
            orphan = EmbeddedServer(self.state_dir)
            orphan.open()
            orphan.close()

    def admin(self, method, path, **options):
        headers = {"authorization": f"Bearer {(self.state_dir / 'master.key').read_text().strip()}"}
        options |= {"headers": headers, "trust_env": False, "verify": False, "timeout": 60}
        return httpx.request(method, self.admin_url + path, **options)

    def new_key(self, team, **fields):
        return self.admin("POST", "/admin/keys", json={"team": team, **fields}).raise_for_status().json()["key"]

    def spend(self, group_by="org"):
        # From an early date, so that a run may cross the start of a month.
        params = {"group_by": group_by, "from": time.strftime("%F", time.gmtime(time.time() - 86400))}
        return self.admin("GET", "/admin/spend", params=params).raise_for_status().json()["rows"]

    def run(self, *arguments):
        return subprocess.run([*LLMFLOW, *arguments, "-c", self.config], capture_output=True, text=True, timeout=60)

    def memory(self, field="VmHWM"):
        """In MB: the peak of its resident memory, unless another field is named."""
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024
