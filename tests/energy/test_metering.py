import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import trio

from llmflow.cluster.sources.commands import CommandSource
from llmflow.cluster.sources.rest import RestSource
from llmflow.cluster.sources.source import SlurmError
from llmflow.energy.allocations import read_allocation
from llmflow.energy.dcgm import COUNTER
from llmflow.energy.metering import Metering
from llmflow.energy.metrics import EnergyCollector
from llmflow.energy.reading import read_energy
from llmflow.store.database import StoreUnavailable
from tests.cluster.conftest import cluster_site, slurm  # noqa: F401
from tests.support.lifetimes import until
from tests.support.sites import site

OFTEN = 'fluids {\ninterval = "20ms"\nsettle = "20ms"\n}'


keep_metering = Metering.run


@pytest.fixture(autouse=True)
def _only_the_tests_own_metering(monkeypatch):
    monkeypatch.setattr(Metering, "run", lambda _: trio.sleep_forever())


@pytest.fixture
def exporter():
    """At each reading, GPU n has drawn 1000**n millijoules more."""
    state = SimpleNamespace(readings=0, status=200, text=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.readings += 1
            lines = (f'{COUNTER}{{gpu="{n}",UUID="GPU-{n}"}} {state.readings * 1000**n}\n' for n in range(3))
            status = state.status if self.path == "/metrics" else 404
            self.wfile.write(f"HTTP/1.0 {status} -\r\nlocation: /\r\n\r\n{state.text or ''.join(lines)}".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a reading that is cancelled hangs up
        state.port, state.url = server.server_port, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield state
        server.shutdown()


async def stored(gateway, *group_by):
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    period = today - timedelta(days=1), today + timedelta(days=2)
    settings = gateway.core.site.settings
    return await gateway.core.database.run(lambda db: read_energy(db, settings, *period, UTC, group_by), 30)


def samples(metering):
    found = (sample for family in EnergyCollector(metering).collect() for sample in family.samples)
    return {(sample.name.removeprefix("llmflow_energy_"), *sample.labels.values()): sample.value for sample in found}


async def rounds(metering, count):
    for _ in range(count):
        await trio.sleep(0.002)  # a round takes at least a millisecond
        await metering.measure()


async def test_a_static_instance_is_active_only_while_it_serves(start_gateway, start_simulator, exporter, monkeypatch):
    engine = await start_simulator()
    gateway = await start_gateway(site(engine.url))
    metering = Metering(gateway.core, gateway.app.slurm)
    await rounds(metering, 2)
    assert (samples(metering), metering.meter.cells) == ({}, {})

    gateway.reload(site(engine.url, upstream=f'dcgm_url = "{exporter.url}"\ndcgm_gpus = [1]'))
    await rounds(metering, 5)
    assert samples(metering)["joules_total", "m", "active"] == 0
    (await gateway.chat()).raise_for_status()
    await rounds(metering, 5)
    await gateway.records()

    async def fail(*_):
        raise StoreUnavailable("it is down")

    with monkeypatch.context() as outage:
        outage.setattr(gateway.core.database, "run", fail)
        with pytest.raises(StoreUnavailable):
            await metering.flush()
    await metering.flush()
    energy = await stored(gateway)
    assert energy.total.millijoules == 8 * 1000
    assert samples(metering)["joules_total", "m", "active"] >= 1
    assert samples(metering)["scrapes_total", "ok"] == 10


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": 302}, "it answers 302"),
        ({"text": "DCGM_FI_DEV_GPU_TEMP 30\n"}, f"it does not give {COUNTER}"),
        ({"text": "#" * (9 << 20)}, "its answer is over 8 MiB"),
        ({"text": f'{COUNTER}{{gpu="0",UUID="GPU-0"}} 1\n'}, "it does not show GPU 1"),
    ],
    ids=["redirect", "no counter", "too long", "no such GPU"],
)
async def test_a_faulty_exporter_is_named_once(start_gateway, start_simulator, exporter, caplog, fault, cause):
    engine = await start_simulator()
    gateway = await start_gateway(site(engine.url))
    metering = Metering(gateway.core, gateway.app.slurm)
    vars(exporter).update(fault)
    gateway.reload(site(engine.url, upstream=f'dcgm_url = "{exporter.url}/metrics"\ndcgm_gpus = [1]'))
    await rounds(metering, 3)
    assert caplog.text.count(cause) == 1
    assert samples(metering)["exporter_up", f"{exporter.url}/metrics"] == 0
    await metering.flush()
    assert (await stored(gateway)).total.millijoules is None


async def test_a_job_is_metered_from_its_start_on_its_own_gpus(start_gateway, cluster_site, slurm, exporter, nursery):  # noqa: F811
    gateway = await start_gateway(cluster_site(extra=OFTEN))
    metering = Metering(gateway.core, gateway.app.slurm)
    nursery.start_soon(keep_metering, metering)
    job = slurm.add_job("llmflow:m", nodes="gpu01", gres_detail=["gpu:h100:1(IDX:1)"])
    gateway.reload(cluster_site(f"dcgm_port = {exporter.port}", extra=OFTEN))
    await until(lambda: metering.meter.millijoules["m", "idle"] >= 3000)
    slurm.jobs.clear()
    await until(lambda: not metering.troubles)
    await metering.flush()
    energy = await stored(gateway)
    assert energy.jobs[job["job_id"]].millijoules == metering.meter.millijoules["m", "idle"] < 1000**2
    assert energy.total.millijoules % 1000 == 0


def test_an_allocation_from_slurmrestd(slurm, tmp_path):  # noqa: F811
    source, detail = RestSource(slurm.url, tmp_path / "slurm.jwt"), ["gpu:h100:3(IDX:0,2-3),nic:1(IDX:1)", "gpu(IDX:7)"]
    job = slurm.add_job("llmflow:m", nodes="gpu[09-10]", gres_detail=detail)
    assert read_allocation(source, job["job_id"]) == {"gpu09": [0, 2, 3], "gpu10": [7]}
    for job["gres_detail"] in ([], detail[:1], ["shard:2(2/8,0/8)"] * 2):
        with pytest.raises(SlurmError, match="does not say which"):
            read_allocation(source, job["job_id"])


def test_an_allocation_from_scontrol_has_a_jobs_components_and_not_its_arrays_other_tasks(monkeypatch):
    def shown(head, nodes, indexes):
        return f"JobId={head} JobName=x\n     Nodes={nodes} CPU_IDs=0-3 Mem=0 GRES=gpu:1(IDX:{indexes})\n\n"

    text = shown("13 HetJobId=13 HetJobOffset=0", "n[1-2]", 0) + shown("14 HetJobId=13 HetJobOffset=1", "n2", "4-5")
    monkeypatch.setattr("llmflow.energy.allocations.run", lambda *_: text + shown("130 ArrayJobId=13", "n3", 1))
    assert read_allocation(CommandSource(), 13) == {"n1": [0], "n2": [0, 4, 5]}
