"""Instances follow jobs, through a whole gateway."""

import time

import pytest
import trio

from llmflow.simulator.server import SimulatorOptions, open_simulator
from tests.support.gateways import error_code, read_until
from tests.support.lifetimes import until
from tests.support.processes import free_port
from tests.support.sites import ACCOUNTS
from tests.support.slurmrestd import claim, polls, slots


@pytest.fixture
def start(start_gateway, cluster_site):
    return lambda jobs="": start_gateway(cluster_site(jobs, extra=ACCOUNTS))


async def test_capacity_and_reservations_follow_the_jobs_and_are_stored(slurm, start, start_simulator):
    gateway = await start()
    await polls(gateway)
    refused = await gateway.chat()
    assert (error_code(refused), refused.headers["retry-after"]) == ((503, "model_stopped"), "900")
    jobs = [slurm.add_job(claim(await start_simulator()), tres_alloc_str="gres/gpu=4,gres/gpu:h100=4") for _ in "12"]
    await slots(gateway, 64)
    assert (gateway.scheduler.tree.reserved, (await gateway.chat()).status_code) == ({"a": 52, "b": 12}, 200)
    await gateway.core.history.flush()
    jobs[0]["job_state"] = ["CANCELLED", "COMPLETING"]
    await slots(gateway, 32)
    await gateway.core.history.flush()

    def rows(query):
        return gateway.core.database.run(lambda db: [tuple(row.values()) for row in db.execute(query)], 10)

    assert (await rows("SELECT capacity, gpus, reserved FROM capacity_history ORDER BY since"))[-2:] == [
        (64, 8, {"a": 52, "b": 12}),
        (32, 4, {"a": 26, "b": 6}),
    ]
    assert await rows("SELECT job_id, gpus, node FROM instance_history ORDER BY 1") == [
        (101, 4, "gpu01"),
        (102, 4, "gpu01"),
    ]
    [record] = await gateway.records()
    assert record["gpu_us"] == round(record["slot_us"] * 4 / 32)


async def test_an_impostor_is_never_contacted_and_is_counted_once(slurm, start):
    contacted = []
    async with trio.open_nursery() as nursery:
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(trio.serve_listeners, lambda stream: contacted.append(stream) or stream.aclose(), [listener])
        slurm.add_job(f"llmflow:m:{listener.socket.getsockname()[1]}", user_name="dave")
        gateway = await start()
        await polls(gateway, 5)
        nursery.cancel_scope.cancel()
    metrics = (await gateway.admin("GET", "/metrics")).text
    assert not contacted
    assert 'llmflow_slurm_rejected_jobs_total{model="m",reason="user"} 1.0' in metrics


async def test_a_job_is_admitted_only_once_it_serves_the_model(slurm, start, start_simulator):
    other, gateway = await start_simulator(model="other"), await start()
    job = slurm.add_job(claim(other))
    await until(lambda: gateway.app.slurm.fleets["m"].discovery.not_ready == {101: 'it does not serve "m"'})
    assert error_code(await gateway.chat()) == (503, "model_starting")
    job["name"] = claim(await start_simulator())
    await slots(gateway, 32)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "renamed"},
        {"account": "b"},
        {"job_state": ["RUNNING", "STOPPED"]},
        {"start_time": 1, "end_time": "soon"},
    ],
)
async def test_a_drained_job_finishes_its_requests_and_gets_no_more(slurm, start, start_simulator, change):
    simulator, gateway = await start_simulator(), await start()
    job = slurm.add_job(claim(simulator))
    await slots(gateway, 32)
    simulator.hung = True
    async with await gateway.open_chat() as under_way:
        await until(lambda: simulator.engine.waiting)
        job |= {name: int(time.time()) + 200 if value == "soon" else value for name, value in change.items()}
        await slots(gateway, 0)
        assert (await gateway.chat()).status_code == 503
        simulator.hung = False
        assert (await read_until(under_way, b"choices")).startswith(b"HTTP/1.1 200")


async def test_waiters_are_told_when_the_last_job_goes(slurm, start, start_simulator):
    simulator, gateway = await start_simulator(), await start()
    slurm.add_job(claim(simulator, 1))
    await slots(gateway, 1)
    async with await gateway.open_chat(max_tokens=30_000), await gateway.open_chat() as waiting:
        await until(lambda: gateway.scheduler.waiting)
        slurm.add_job("llmflow-day", "PENDING", start_time=int(time.time()) + 7200)
        await polls(gateway)
        slurm.jobs[0]["job_state"] = ["CANCELLED"]
        assert b"retry-after: 72" in await read_until(waiting, b"stopped until")


async def test_an_outage_or_private_data_drops_nobody(slurm, start, start_simulator):
    gateway = await start('users = ["svc_llm", "colleague"]')
    slurm.add_job(claim(await start_simulator()), user_name="colleague")
    await slots(gateway, 32)
    good, slurm.token = slurm.token, "another"
    await polls(gateway)
    slurm.jobs, slurm.token = [], good
    await polls(gateway)
    assert (await gateway.chat()).status_code == 200
    slurm.add_job("so the view is whole", user_name="bob")
    await slots(gateway, 0)


async def test_a_port_that_went_silent_is_not_trusted_again_while_slurm_is_away(slurm, start):
    port, gateway = free_port(), await start()
    slurm.add_job(f"llmflow:m:{port}:32")
    async with open_simulator(SimulatorOptions(model="m"), port):
        await slots(gateway, 32)
        good, slurm.token = slurm.token, "another"
        await polls(gateway)
    await slots(gateway, 0)
    async with open_simulator(SimulatorOptions(model="m"), port):
        await polls(gateway, 5)
        assert gateway.scheduler.capacity == 0
        slurm.token = good
        await slots(gateway, 32)


async def test_two_jobs_on_one_port_are_one_instance_and_a_reload_keeps_it(slurm, start, cluster_site, start_simulator):
    simulator, gateway = await start_simulator(), await start()
    slurm.add_job(claim(simulator))
    slurm.add_job(claim(simulator))
    await slots(gateway, 32)
    [before] = gateway.core.site.upstreams()
    gateway.reload(cluster_site("instance_capacity = 1", extra=ACCOUNTS))
    await polls(gateway)
    assert (list(gateway.core.site.upstreams()), (await gateway.chat()).status_code) == ([before], 200)
    gateway.reload(cluster_site('users = ["another"]', extra=ACCOUNTS))
    await slots(gateway, 0)
    gateway.reload(ACCOUNTS)
    assert error_code(await gateway.chat()) == (404, "model_not_found")
