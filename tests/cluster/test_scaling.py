"""Scaling through a whole gateway, with sbatch and scancel acting on the stand-in's jobs."""

import time

import pytest
import trio

from llmflow.cluster.sources.source import SlurmError
from tests.support.gateways import error_code, read_until
from tests.support.lifetimes import until
from tests.support.sites import ACCOUNTS
from tests.support.slurmrestd import claim, polls, slots


@pytest.fixture
def start(slurm, start_gateway, cluster_site, monkeypatch):
    def cancel(job):
        next(one for one in slurm.jobs if one["job_id"] == job.id)["job_state"] = ["CANCELLED"]

    monkeypatch.setattr("llmflow.cluster.submitting.cancel", cancel)
    monkeypatch.setattr("llmflow.cluster.submitting.submit", lambda *_: slurm.add_job("llmflow:m", "PENDING")["job_id"])
    return lambda more="": start_gateway(cluster_site(f'template = "m.sbatch"\n{more}', extra=ACCOUNTS))


def states(slurm):
    return [job["job_state"][0] for job in slurm.jobs]


def serve(job, simulator, slots=32):
    job |= {"job_state": ["RUNNING"], "comment": claim(simulator, slots)}


async def scale(gateway, jobs):
    return await gateway.admin("POST", "/admin/models/scale", json={"model": "m", "jobs": jobs})


async def test_pending_jobs_count_and_are_the_first_to_go(slurm, start, start_simulator):
    gateway = await start()
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(scale, gateway, 2)
    serve(slurm.jobs[1], await start_simulator())
    await slots(gateway, 32)
    assert (await scale(gateway, 1)).json()["jobs"]["states"]["102"] == "is serving"
    slurm.jobs[1]["job_state"] = ["FAILED"]
    await polls(gateway, 5)
    assert states(slurm) == ["CANCELLED", "FAILED"]  # without a launch block, nothing is replaced


async def test_a_job_is_cancelled_only_once_it_is_drained_and_can_be_taken_back(slurm, start, start_simulator):
    simulator, gateway = await start_simulator(), await start()
    slurm.add_job(claim(simulator))
    await slots(gateway, 32)
    simulator.hung = True
    async with await gateway.open_chat() as under_way:
        await until(lambda: simulator.engine.waiting)
        for count in (0, 1, 0):
            await scale(gateway, count)
            await slots(gateway, 32 * count)
        await polls(gateway)
        assert states(slurm) == ["RUNNING"]
        simulator.hung = False
        await read_until(under_way, b"choices")
    await until(lambda: states(slurm) == ["CANCELLED"])


async def test_demand_wakes_and_grows_a_model_up_to_the_ceiling_and_idleness_stops_it(slurm, start, start_simulator):
    gateway = await start('launch {\nmax = 3\ngrow_after = "50ms"\nidle_after = "2s"\n}')
    await scale(gateway, 2)
    await until(lambda: states(slurm) == ["CANCELLED"] * 2)
    slurm.jobs.clear()
    await polls(gateway)
    assert (await gateway.admin("GET", "/admin/models")).json()["models"][0]["state"] == "asleep"
    refused = await gateway.chat()
    assert (error_code(refused), int(refused.headers["retry-after"]) >= 10) == ((503, "model_starting"), True)
    serve(await until(lambda: slurm.jobs and slurm.jobs[0]), await start_simulator(), 1)
    await slots(gateway, 1)
    streams = [await gateway.open_chat(max_tokens=30_000) for _ in range(4)]
    serve(await until(lambda: slurm.jobs[1:] and slurm.jobs[1]), await start_simulator(), 1)
    await slots(gateway, 2)
    await polls(gateway, 8)
    assert states(slurm) == ["RUNNING"] * 2
    for stream in streams:
        await stream.aclose()


async def test_the_night_stays_quiet_across_a_restart(slurm, start, lifetimes):
    gateway = await start("launch { min = 1 }")
    await until(lambda: states(slurm) == ["PENDING"])
    assert error_code(await scale(gateway, 2)) == (400, "above_max")
    await scale(gateway, 0)
    await lifetimes.close(gateway)
    gateway = await start("launch { min = 1 }")
    await polls(gateway)
    assert error_code(await gateway.chat()) == (503, "model_stopped")
    await polls(gateway)
    assert states(slurm) == ["CANCELLED"]


async def test_a_successor_starts_ahead_of_the_time_limit_and_then_takes_over(slurm, start, start_simulator):
    old = slurm.add_job(claim(await start_simulator()))
    gateway = await start("launch { min = 1 }")
    await slots(gateway, 32)
    old |= {"end_time": int(time.time()) + 1000}
    await polls(gateway)
    old |= {"start_time": 1}  # so that it is a day-long job, near its end
    await until(lambda: states(slurm) == ["RUNNING", "PENDING"])
    await slots(gateway, 32)
    serve(slurm.jobs[1], await start_simulator(), 16)
    await until(lambda: states(slurm) == ["CANCELLED", "RUNNING"])
    await slots(gateway, 16)


async def test_a_failed_job_is_replaced_after_a_pause_and_its_log_is_shown(slurm, start, tmp_path, caplog):
    (tmp_path / "llmflow-101.log").write_text("loading\n" * 5000 + "CUDA out of memory\x1b\n")
    gateway = await start('launch {\nmin = 1\nback_off = "1s"\n}')
    await until(lambda: slurm.jobs)
    await polls(gateway)
    slurm.jobs[0]["job_state"], failed_at = ["FAILED"], trio.current_time()
    await until(lambda: states(slurm) == ["FAILED", "PENDING"])
    assert trio.current_time() - failed_at >= 1
    [model] = (await gateway.admin("GET", "/admin/models")).json()["models"]
    assert model["jobs"]["log_tail"].splitlines() == ["loading"] * 19 + ["CUDA out of memory"]
    assert "Job 101 ended (FAILED)" in model["jobs"]["failure"]
    assert "CUDA out of memory" in caplog.text


async def test_a_job_that_never_answers_is_cancelled(slurm, start):
    slurm.add_job("llmflow:m")
    await start('launch {\nmin = 1\nstart_timeout = "100ms"\n}')
    await until(lambda: states(slurm) == ["CANCELLED"])


async def test_a_template_of_the_wrong_account_is_not_submitted_again_and_again(slurm, start, monkeypatch):
    gateway = await start("launch {}")
    monkeypatch.setattr(
        "llmflow.cluster.submitting.submit", lambda *_: slurm.add_job("llmflow:m", account="b")["job_id"]
    )
    await scale(gateway, 1)
    await polls(gateway, 8)
    assert states(slurm) == ["CANCELLED"]
    assert "not all trusted" in (await gateway.admin("GET", "/admin/models")).text


async def test_scale_reports_slurms_refusal_and_submits_nothing_blind(slurm, start, monkeypatch):
    def refuse(*_):
        raise SlurmError("sbatch failed: Invalid partition")

    gateway = await start()
    good, slurm.token = slurm.token, "another"
    assert error_code(await scale(gateway, 1)) == (503, "slurm_unavailable")
    monkeypatch.setattr("llmflow.cluster.submitting.submit", refuse)
    slurm.token = good
    await polls(gateway)
    assert "Invalid partition" in (await scale(gateway, 1)).text
    assert not slurm.jobs
