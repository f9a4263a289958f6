"""llmflow on real Slurm, as its users meet it. `scripts/cluster test` runs these."""

import json
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from llmflow.vouching import purpose
from tests.support.gateways import HELLO
from tests.support.processes import wait_until

pytestmark = pytest.mark.slurm


@pytest.fixture
def elsewhere(site):
    """The environment of another node, which has munge and not the gateway's socket."""
    path = site.folder / "elsewhere.toml"
    path.write_text(re.sub(r"(?m)^socket .*", "", (site.folder / "client.toml").read_text()))
    path.chmod(0o644)
    return {"LLMFLOW_CLIENT": str(path)}


@contextmanager
def under_load(site):
    """Six clients, of which half stream. Each of their requests must get its whole answer."""
    key, stop = site.run("alice", "llmflow key create"), threading.Event()

    def keep_asking(stream):
        answered, body = 0, {"model": "m", "messages": HELLO, "max_tokens": 100, "stream": stream}
        with site.client(key) as client:
            while not stop.is_set():
                text = client.post("/v1/chat/completions", json=body).text
                assert '"finish_reason":"length"' in text, f"{text[-300:]}\n{site.log}"
                answered += 1
        return answered

    with ThreadPoolExecutor(6) as threads:
        calls = [threads.submit(keep_asking, number % 2 == 0) for number in range(6)]
        try:
            yield
        finally:
            stop.set()
    assert all(call.result() for call in calls)


def test_a_researcher_goes_from_login_to_an_answer(site, elsewhere):
    ask = """curl -sS --noproxy '*' $OPENAI_BASE_URL/chat/completions -H @<(echo "x-api-key: $OPENAI_API_KEY") -d"""
    line = (
        f"""eval "$(llmflow env)"; llmflow models --wait m; {ask} '{json.dumps({"model": "m", "messages": HELLO})}'"""
    )
    for environment in (elsewhere, {}):
        assert "simulator" in site.run("dave", line, **environment)
    assert len(json.loads(site.run("dave", "llmflow key list --json"))) == 1
    assert re.search(r"inst_b +b_robotics +m +2 ", site.run("dave", "llmflow usage", **elsewhere))


def test_a_user_gets_a_key_for_their_own_account_and_none_for_anothers(site, elsewhere):
    for environment in (elsewhere, {}):
        assert site.chat(site.run("bob", "llmflow key create -A a_lattice", **environment)).status_code == 200
        for user, line, words in (
            ("bob", "key create -A b_robotics", "bob is not in the Slurm account b_robotics"),
            ("labrest", "key create", "no default account"),
            ("bob", "scale m 0", "for the operators"),
        ):
            refused = site.run(user, f"llmflow {line}", check=False, **environment)
            assert (refused.returncode, refused.stdout, words in refused.stderr) == (1, "", True), refused.stderr


def test_a_munge_credential_is_good_for_one_request_only(site):
    def status(options, made_for="/admin/keys", uses=1):
        line = f"printf %s '{purpose('GET', made_for, b'').decode()}' | munge -S {os.environ['MUNGE_SOCKET']} {options}"
        headers = {"authorization": f"Munge {site.run('bob', line)}"}
        with site.client("") as client:
            return [client.get("/admin/keys", headers=headers).status_code for _ in range(uses)]

    assert status("--restrict-uid=svc_llm", uses=2) == [200, 401]
    assert status("") == status("--restrict-uid=alice") == status("--restrict-uid=svc_llm", "/admin/spend") == [401]


def test_a_jobs_key_is_charged_to_the_job_and_ends_with_it(site, elsewhere):
    work = "bash -c 'echo $OPENAI_API_KEY >key.new; mv key.new key; sleep 300'"
    job = site.run("bob", f"sbatch --parsable -A a_lattice {site.folder}/researcher.sbatch {work}", **elsewhere)
    wait_until((site.scratch / "bob/key").exists)
    key = (site.scratch / "bob/key").read_text().strip()
    assert site.chat(key).status_code == 200
    assert f"{job}|a_lattice|1|" in site.run("bob", "llmflow usage -P --group-by job,project")
    assert "does not confirm" in site.run("alice", "llmflow env", check=False, SLURM_JOB_ID=job).stderr
    site.run("bob", f"scancel {job}")
    wait_until(lambda: site.chat(key).status_code == 401)


def test_an_impostor_is_never_contacted(site):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        name = f"llmflow:m:{trap.getsockname()[1]}"
        forging = f"x|{name}|svc_llm|svc_llm|gpu|RUNNING\n9|{name}"
        job = site.run("dave", f"sbatch --parsable -J {name} --comment '{forging}' --wrap 'sleep 300'")
        wait_until(lambda: f"Job {job} of 'dave' claims m" in site.log)
        wait_until(lambda: site.run("root", f"squeue -h -j {job} -o %T") == "RUNNING")
        for _ in range(3):  # each waits for a new poll
            site.run("svc_llm", "llmflow scale m 1")
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    site.run("dave", f"scancel {job}")


def test_a_change_in_sacctmgr_moves_the_reservations_and_suspends_a_user(site):
    def reserved():
        rows = [line.split("|") for line in site.run("svc_llm", f"llmflow share -P -c {site.config}").splitlines()]
        return {row[2].strip(): row[6] for row in rows if row[2] in (" univ_a", " inst_b", " svc_llm")}

    key = site.run("carol", "llmflow key create")
    assert reserved() == {"univ_a": "52", "inst_b": "12"}
    try:
        site.run("root", "sacctmgr -i modify account inst_b set fairshare=26")
        for limit, lifted in (
            ("MaxJobs=0", "MaxJobs=-1"),
            ("GrpSubmit=0", "GrpSubmit=-1"),
            ("GrpTRES=cpu=0", "GrpTRES=cpu=-1"),
        ):
            site.run("root", f"sacctmgr -i modify user carol set {limit}")
            site.run("svc_llm", "llmflow slurm sync")
            assert site.chat(key).json()["error"]["code"] == "suspended", limit
            site.run("root", f"sacctmgr -i modify user carol set {lifted}")
            site.run("svc_llm", "llmflow slurm sync")
            assert site.chat(key).status_code == 200
        assert reserved() == {"univ_a": "32", "inst_b": "32"}
    finally:
        site.run("root", "sacctmgr -i modify account inst_b set fairshare=6")


def test_doctor_finds_only_what_this_cluster_lacks_and_the_engine_is_closed(site):
    site.run("root", f"{site.folder}/sacctmgr.sh")  # though the account exists
    report = site.run("svc_llm", f"llmflow doctor -c {site.config}")
    assert set(re.findall(r"(?m)^(?:warning|problem) +(\S+):", report)) == {"energy"}, report
    assert "asks for its key" in report
    port = site.run("root", f"squeue -h -j {site.jobs()[0]} -o %k").split(":")[2]
    assert httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).status_code == 401
    with site.edited("vllm.sbatch", (r"\S+/engine.sh", "")):
        broken = site.run("svc_llm", f"llmflow doctor -c {site.config}", check=False)
    assert (broken.returncode, "add --scheduling-policy priority" in broken.stdout) == (1, True)


def test_scaling_from_2_to_1_to_2_under_load_fails_no_request(site, elsewhere):
    with under_load(site):
        for count in (2, 2, 1, 2, 1):
            site.run("svc_llm", f"llmflow scale m {count} --wait", **elsewhere)
            assert len(site.jobs()) == count


def test_a_time_limit_handover_under_load_fails_no_request(site):
    [old] = site.jobs()
    with under_load(site):
        # Its successor is then due 90 s after its start, and Slurm's signal 180 s after it at the earliest.
        site.run("root", f"scontrol update JobId={old} TimeLimit=6")
        wait_until(lambda: old not in site.jobs(), timeout=170)
    assert len(site.jobs()) == 1
    assert f"cancelled job {old}" in site.log


def test_the_night_is_quiet_and_a_failed_job_shows_its_log(site):
    site.run("svc_llm", "llmflow scale m 0 --wait")
    assert site.chat(site.run("alice", "llmflow key create")).json()["error"]["code"] == "model_stopped"
    with site.edited("vllm.sbatch", ("meta-llama/\\S+", "missing-weights")):
        failed = site.run("svc_llm", "llmflow scale m 1 --wait", check=False)
    assert (failed.returncode, "| There are no such weights." in failed.stderr) == (1, True), failed.stderr
    with site.edited("vllm.sbatch", ("LLMFLOW_MODEL=m", "LLMFLOW_MODEL=other")):
        assert "LLMFLOW_MODEL=other" in site.run("svc_llm", "llmflow scale m 1 --wait", check=False).stderr
    site.run("svc_llm", "llmflow scale m 1 --wait")
