import email
import email.policy
import json
import subprocess
import sys

import pytest
import trio
from aiosmtpd.controller import Controller

from llmflow.config.loading import ConfigError
from llmflow.errors import OperatorError, Refusal
from llmflow.exports.exports import Exports
from llmflow.reports import delivery
from llmflow.reports.service import Reports
from tests.support.processes import free_port
from tests.support.reporting import at, used
from tests.support.sites import site

DUE = at("2026-04-02")
DELIVERY = """
export "out" {{
  kind = "file"
  path = "out"
}}
decision_report {{
  destination = "out"
  formats     = ["pdf", "csv"]
  mail_to     = ["finance@example.org"]
}}
alerts {{
  smtp {{
    server = "127.0.0.1:{port}"
    from   = "llmflow@example.org"
    tls    = "none"
  }}
}}
"""


class Relay:
    def __init__(self):
        self.port, self.messages, self.answer = free_port(), [], "250 OK"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        if self.answer.startswith("250"):
            self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return self.answer


@pytest.fixture
def relay():
    relay = Relay()
    controller = Controller(relay, "127.0.0.1", relay.port, server_hostname="relay", ready_timeout=30)
    controller.start()
    yield relay
    controller.stop()


@pytest.fixture
def start(start_gateway, start_simulator, tmp_path):
    async def start(extra=""):
        (tmp_path / "out").mkdir()
        return await start_gateway(site((await start_simulator()).url, upstream="gpus = 2", extra=extra))

    return start


def reports_of(gateway):
    return Reports(gateway.core, Exports(lambda: gateway.core.site.settings))


async def test_a_report_has_the_last_request_and_only_the_partners_asked_for(start, books):
    gateway = await start()
    await gateway.chat()
    await gateway.chat(await gateway.new_key("b-chem"))
    since = (await gateway.records())[0]["ended_at"].date().isoformat()
    reports, own = reports_of(gateway), {"start": since, "orgs": frozenset("b")}
    data, name = await reports.render("decision", "json", **own)
    [b] = json.loads(data)["partners"]
    assert (name[-5:], b["name"], b["requests"], b["guaranteed_gpu_hours"] > 0) == (".json", "b", 1, True)
    [row] = json.loads((await reports.render("fluids", "json", group_by="model", **own))[0])["rows"]
    assert (row["model"], row["gpu_hours"], row["kwh"]) == ("m", b["gpu_hours"], None)
    with pytest.raises(Refusal, match="sacct") as refused:
        await reports.render("decision", "pdf", sacct=b"what")
    assert refused.value.status == 400


async def test_a_third_report_at_once_is_refused(start):
    reports, outcomes = reports_of(await start()), []

    async def ask():
        try:
            outcomes.append((await reports.render("chargeback", "csv"))[1][-4:])
        except Refusal as refusal:
            outcomes.append(refusal.status)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(ask)
    assert outcomes == [429, ".csv", ".csv"]


def test_the_gateways_process_loads_no_library_of_the_reports():
    program = "import sys, llmflow.demo, llmflow.reports.service; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "llmflow.reports.child" in loaded
    assert not {"pandas", "numpy", "reportlab", "openpyxl"} & set(loaded)


async def test_a_month_is_delivered_once_through_failures_and_restarts(start, books, relay):
    gateway = await start(DELIVERY.format(port=relay.port))
    folder = books.folder / "out/decision/2026-03"

    await reports_of(gateway).deliver(DUE)  # no gateway ran in March
    books.store(used("a", 1))
    await reports_of(gateway).deliver(at("2026-04-01T23:59"))
    assert not folder.exists()

    relay.answer = "451 Try later"
    with pytest.raises(OperatorError, match="451"):
        await reports_of(gateway).deliver(DUE)
    exported = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert exported.keys() == {"decision-2026-03.pdf", "decision-2026-03.csv"}

    relay.answer = "250 OK"
    books.store(used("a", 1))
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(reports_of(gateway).deliver, DUE)
    await reports_of(gateway).deliver(DUE)
    [message] = relay.messages
    assert (message["To"], message["Subject"]) == ("finance@example.org", "Shared inference: March 2026")
    assert {part.get_filename(): part.get_payload(decode=True) for part in message.iter_attachments()} == exported
    assert [after["step"] for after in books.audited("report.delivered")] == ["pdf", "csv", "mail"]


async def test_a_file_too_large_to_mail_is_named_instead(start, books, relay, monkeypatch):
    monkeypatch.setattr(delivery, "MOST_ATTACHED", 5000)
    gateway = await start(DELIVERY.format(port=relay.port))
    books.store(used("a", 1))
    await reports_of(gateway).deliver(DUE)
    [message] = relay.messages
    assert [part.get_filename() for part in message.iter_attachments()] == ["decision-2026-03.csv"]
    assert "decision/2026-03/decision-2026-03.pdf is too large" in message.get_body().get_content()


@pytest.mark.parametrize(("action", "people"), [("drop", ["cy"]), ("anonymise", [None, None, "cy"])])
async def test_retention_takes_the_old_records_and_keeps_the_totals(start, books, action, people):
    gateway = await start()
    days = {"ann": "03-01", "bea": "03-02", "cy": "03-04"}
    books.store(*(used("a", 1, f"2026-{day}T00:00", person=name) for name, day in days.items()))
    before = await trio.to_thread.run_sync(books.report)
    await reports_of(gateway).expire(DUE)
    assert len(await gateway.records()) == 3
    gateway.reload(site("http://127.0.0.1:1", extra=f'retention {{\nrecords = "30d"\naction = "{action}"\n}}'))
    await reports_of(gateway).expire(DUE)
    records = await gateway.records()
    assert [(one["person"], bool(one["key_id"]), one["org"]) for one in records] == [
        (name, bool(name), "a") for name in people
    ]
    assert await trio.to_thread.run_sync(books.report) == before


@pytest.mark.parametrize(
    ("configuration", "words"),
    [
        ('timezone = "Europe/Pari"', 'the nearest is "Europe/Paris"'),
        ('retention { records = "1h" }', "a day or more"),
        ('decision_report { destination = "out" }', 'block: export "out"'),
        (DELIVERY.partition("alerts")[0].format(), "needs a relay"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(books, configuration, words):
    with pytest.raises(ConfigError, match=words):
        books.configure(configuration)
