import json

import pytest
from click.testing import CliRunner

from llmflow.cli import main
from llmflow.ledger.spool import Spool, encode_line
from llmflow.state import make_private_directory
from tests.support.reporting import PARTNERS, used


@pytest.fixture
def run(books, monkeypatch):
    monkeypatch.chdir(books.folder)
    return lambda line: CliRunner().invoke(main, [*line.split(), "-c", "gateway.hcl"])


def test_json_goes_to_standard_output_and_has_what_a_stopped_gateway_left_in_its_spool(run, books):
    make_private_directory(books.settings.spool_dir)
    spool = Spool(books.settings.spool_dir)
    spool.append(encode_line(used("a", 2)))
    spool.seal()
    a, *_ = json.loads(run("report --month 2026-03 --format json").stdout)["partners"]
    assert (a["name"], a["occupied_gpu_hours"], a["gpu_hours"], a["slurm_gpu_hours"]) == ("a", 2, 0.000004, None)


def test_a_file_is_named_for_its_month_or_says_its_format(run, books):
    last = json.loads(run("report --month --format json").stdout)["month"]
    assert run("report --month").stdout == f"Wrote llmflow-decision-{last}.pdf.\n"
    assert (books.folder / f"llmflow-decision-{last}.pdf").read_bytes().startswith(b"%PDF")
    closed = run("report --month 2026-03 --close -o march.xlsx")
    assert (books.folder / "march.xlsx").read_bytes().startswith(b"PK")
    assert books.report().closed.sha256 in closed.stderr


def test_a_part_is_csv(run, books):
    books.store(used("a", 2))
    assert run("report --month 2026-03 --kind chargeback").stdout.splitlines()[1] == "2026-03,a,GL-A,0.000004,2,,,,,,,"


def test_export_has_the_days_of_the_time_zone(run, books):
    books.configure(f'timezone = "Asia/Kathmandu"\n{PARTNERS}')
    books.store(*(used("a", 1, f"2026-{when}") for when in ("02-28T18:14", "02-28T18:15", "03-31T18:15")))
    lines = run("export --from 2026-03 --to 2026-04 --group-by day").stdout.splitlines()
    assert [line[:12] for line in lines[1:]] == ["2026-03-01,1"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("report --month March", "such as 2027-01"),
        ("report --month 2999-01", "has not begun"),
        ("report --month 2026-03 --from 2026-03-01", "either"),
        ("report --kind lending --format pdf", "as csv"),
        ("report -o nowhere/report.pdf", "no folder nowhere"),
        ("report --sacct gateway.hcl", "sacct"),
    ],
)
def test_a_mistake_gets_its_remedy_and_no_file(run, books, line, words):
    result = run(line)
    assert result.exit_code == 1
    assert words in result.stderr
    assert not list(books.folder.glob("*.pdf"))
