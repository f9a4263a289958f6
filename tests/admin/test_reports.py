"""The reports through the admin API, on what the gateway has just served."""

import time

from tests.support.captures import CAPTURES
from tests.support.gateways import error_code


async def test_a_download_holds_only_its_readers_organisations_and_is_audited(staffed):
    for key in (None, await staffed.new_key("b-chem")):
        await staffed.chat(key)
    since = time.strftime("%F", time.gmtime(time.time() - 86400))
    for name, partners in (("finance", ["a", "b"]), ("other_admin", ["b"])):
        answer = await staffed.call(name, "GET", f"/admin/decision?format=json&from={since}")
        assert sorted(partner["name"] for partner in answer.json()["partners"]) == partners
    assert "a-nlp" not in answer.text
    entries = (await staffed.admin("GET", "/admin/audit?limit=200")).json()
    assert [entry["actor"] for entry in entries if entry["action"] == "GET /admin/decision"] == [
        "finance",
        "other_admin",
    ]


async def test_an_upload_gives_slurms_figures_or_says_what_is_wrong_with_it(staffed, monkeypatch):
    staffed.reload(staffed.configuration + 'slurm { accounts = { univ_a = "a", inst_b = "b" } }')
    path = "/admin/decision?format=json&month=2026-12"
    report = (CAPTURES / "slurm/22.05.8/sreport-P-seconds.txt").read_bytes() + b"\n" * 100_000
    partners = (await staffed.admin("POST", path, content=report)).json()["partners"]
    assert {partner["name"]: round(partner["slurm_gpu_hours"] * 60) for partner in partners} == {"a": 10_070, "b": 960}
    assert (await staffed.admin("POST", path, content=b"not a report")).status_code == 400
    monkeypatch.setattr("llmflow.admin.authentication.MAX_UPLOAD_BYTES", len(report) - 1)
    assert error_code(await staffed.admin("POST", path, content=report)) == (413, "body_too_large")
