"""The real gateway and a real PostgreSQL, in front of the simulator, with two institutions to share it."""

import signal
import socket
import tempfile
import time
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import trio
from click import echo, style

from llmflow.app import App
from llmflow.config.loading import load_settings, parse_settings
from llmflow.ledger.periods import last_month
from llmflow.quickstart import how_to_call
from llmflow.reports import sample
from llmflow.reports.child import produce_in_child
from llmflow.reports.orders import Order
from llmflow.service import run_service
from llmflow.simulator.server import SimulatorOptions, open_simulator
from llmflow.store.opening import open_store
from llmflow.tables import as_table, sshare_rows

SLOTS = 16
FLOOD = 32
SAMPLE_REPORT = "llmflow-sample-report.pdf"
_CONFIGURATION = """\
listen       = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:{admin_port}"
state_dir    = "state"

org "university" {{
  share = 0.8125
  team "physics" {{}}
  team "linguistics" {{}}
}}
org "institute" {{
  share = 0.1875
  team "chemistry" {{}}
}}

pool "gpu" {{ capacity = {slots} }}

model "simulated" {{
  pool = "gpu"
  cost {{
    input_per_mtok  = 0.02
    output_per_mtok = 0.20
  }}
  upstream "simulator" {{
    base_url = "{engine}"
    gpus     = 4
  }}
}}
"""


async def run_demo(once: bool) -> None:
    echo("Starting llmflow and its embedded PostgreSQL.")
    echo(f"The engine is a simulator of vLLM with {SLOTS} slots: no model runs, and no GPU is used.")
    with tempfile.TemporaryDirectory(prefix="llmflow-demo-") as folder:
        async with open_simulator(SimulatorOptions(slots=SLOTS, step=0.02)) as simulator:
            config = Path(folder, "gateway.hcl")
            ports = {"port": _if_free(8080), "admin_port": _if_free(8081)}
            await trio.Path(config).write_text(_CONFIGURATION.format(slots=SLOTS, engine=simulator.url, **ports))
            reload = partial(load_settings, config)
            await run_service(reload(), reload, partial(_show, config, once))


def _if_free(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port


async def _show(config: Path, once: bool, app: App) -> None:
    async with httpx.AsyncClient(trust_env=False, timeout=60, verify=False) as client:
        tour = _Tour(app, client)
        try:
            await tour.guarantee()
            await tour.usage()
            key = await tour.new_key("chemistry", "you")
            await _write_sample_report(config.parent)
        except* Exception:  # Ctrl-C ends the requests, and can catch the report's process as it starts
            if not app.gateway.draining:
                raise
    if app.gateway.draining:  # Ctrl-C
        return
    if once:
        signal.raise_signal(signal.SIGTERM)
        return
    _heading(f"llmflow is serving on {app.url}. Ctrl-C stops it.")
    echo(how_to_call(app.url, key, "simulated"))
    echo(f"Its configuration is {config}, which the other commands take with -c.")


async def _write_sample_report(folder: Path) -> None:
    """From a store of its own, so that nothing made up appears in the demo's usage."""
    _heading("A steering committee gets a report each month. This one is of sample data.")
    settings = parse_settings(f'state_dir = "sample"\n{sample.PARTNERS}{sample.SERVICE}', folder / "sample.hcl")
    month = last_month(datetime.now(UTC), settings.zone)
    async with open_store(None, settings.state_dir) as database:
        sacct = await database.run(partial(sample.store_sample, settings, month), 60)
        made = await produce_in_child(settings, Order("decision", month, ("pdf",), "en", sacct=sacct, sample=True))
    path = await trio.Path(SAMPLE_REPORT).absolute()
    try:
        await path.write_bytes(made.files["pdf"])
    except OSError as error:
        echo(f"Cannot write {path}: {error.strerror}. Run the demo in a folder that you can write to.")
    else:
        echo(f"It is in {path}")


class _Tour:
    def __init__(self, app: App, client: httpx.AsyncClient) -> None:
        self._app = app
        self._client = client

    async def guarantee(self) -> None:
        alice, bob = await self.new_key("physics", "alice"), await self.new_key("linguistics", "bob")
        carol = await self.new_key("chemistry", "carol")
        await self._first_token(carol)  # the first request also opens the connections
        idle = await self._first_token(carol)
        answers: list[int] = []
        _heading(f"The university sends {FLOOD} long requests, and borrows the institute's idle slots.")
        async with trio.open_nursery() as nursery:
            for number in range(FLOOD):
                nursery.start_soon(self._ask, bob if number % 4 == 3 else alice, answers)
            await trio.sleep(0.6)
            [pool] = (await self._admin("GET", "/admin/fairshare"))["pools"]
            columns = ["Account", "User", "RawShares", "Reserved", "Running", "Borrowing", "Waiting"]
            echo(as_table(columns, sshare_rows(pool)), nl=False)
            _heading("The institute comes back, and llmflow takes a slot back for it.")
            flooded = await self._first_token(carol)
            echo(f"Its first token takes {flooded * 1000:.0f} ms, against {idle * 1000:.0f} ms on the idle pool.")
        echo(f"The university still gets all of its {len(answers)} answers, and is billed once for each.")

    async def usage(self) -> None:
        _heading("Usage, as PostgreSQL has it. The prices are made up.")
        rows = (await self._admin("GET", "/admin/spend?group_by=org,team,user"))["rows"]
        hours = ["gpu_hours", "occupied_gpu_hours"]
        rows = [row | {name: round(Decimal(row[name]), 6) for name in hours} for row in rows]
        echo(
            as_table(["org", "team", "user", "requests", "prompt_tokens", "completion_tokens", *hours], rows), nl=False
        )

    async def new_key(self, team: str, user: str) -> str:
        return str((await self._admin("POST", "/admin/keys", {"team": team, "user": user}))["key"])

    async def _admin(self, method: str, path: str, body: object = None) -> Any:
        headers = {"authorization": f"Bearer {self._app.gateway.master_key}"}
        response = await self._client.request(method, self._app.admin_url + path, headers=headers, json=body)
        return response.raise_for_status().json()

    def _chat(self, key: str, **fields: object) -> httpx.Request:
        body = {"model": "simulated", "messages": [{"role": "user", "content": "Summarise this paper."}], **fields}
        url = f"{self._app.url}/v1/chat/completions"
        return self._client.build_request("POST", url, json=body, headers={"authorization": f"Bearer {key}"})

    async def _ask(self, key: str, answers: list[int]) -> None:
        answers.append((await self._client.send(self._chat(key, max_tokens=80))).raise_for_status().status_code)

    async def _first_token(self, key: str) -> float:
        started_at = time.perf_counter()
        response = (await self._client.send(self._chat(key, stream=True), stream=True)).raise_for_status()
        arrivals = [time.perf_counter() async for _ in response.aiter_bytes()]
        return arrivals[0] - started_at


def _heading(text: str) -> None:
    echo("\n" + style(text, bold=True))
