import csv
import io
import json
import re
import tomllib
from datetime import datetime
from importlib import resources
from typing import get_args

import openpyxl
import pypdf
import pytest

from llmflow.cluster.accounting.figures import NoteCode
from llmflow.reports import sample
from llmflow.reports.rendering import render
from llmflow.reports.wording import Wording
from tests.support.reporting import FLUIDS, KWH, PARTNERS, Books, used

ALL = ("pdf", "xlsx", "csv", "json")
AWKWARD = ["=1+1", "<b>bold & co", "Łódź_Ελλάς_Институт", 'back\\slash,"quoted"', "#N/A", "NA"]


def files(books, report, **order):
    return render(report, books.order(**{"formats": ALL} | order)).files


def pages(pdf):
    return [" ".join(page.extract_text().split()) for page in pypdf.PdfReader(io.BytesIO(pdf)).pages]


def workbook(xlsx):
    return openpyxl.load_workbook(io.BytesIO(xlsx))


def rows(sheet):
    headings, *values = sheet.values
    return [dict(zip(headings, row, strict=True)) for row in values]


@pytest.fixture(scope="module")
def sampled(postgres, tmp_path_factory):
    with Books(postgres.new_database(), tmp_path_factory.mktemp("sample")) as books:
        books.configure(sample.PARTNERS + sample.SERVICE)
        sacct = sample.store_sample(books.settings, books.order().period, books.connection)
        yield books, books.report(sacct=sacct, sample=True)


def test_every_format_gives_the_same_figures(sampled):
    made = files(*sampled)
    partners = json.loads(made["json"])["partners"]
    book, first_page = workbook(made["xlsx"]), pages(made["pdf"])[0]
    in_csv = csv.DictReader(io.StringIO(made["csv"].decode()))
    for partner, in_book, line in zip(partners, rows(book["Partners"]), in_csv, strict=True):
        hours, cost = partner["occupied_gpu_hours"], partner["fluids_cost"]
        assert (in_book["Used (GPU-hours)"], in_book["Energy cost"]) == (hours, cost)
        assert (float(line["occupied_gpu_hours"]), float(line["slurm_kwh"])) == (hours, partner["slurm_kwh"])
        assert re.search(rf"{partner['name']} \S+ \S+ {hours:,.1f} .*? {cost:,.2f} Held", first_page)
    booked = sum(row["Energy cost (EUR)"] for row in rows(book["Chargeback"]))
    assert booked == pytest.approx(sum(partner["fluids_cost"] for partner in partners))
    assert {sheet.freeze_panes for sheet in book.worksheets[:-1]} == {"B2"}
    assert isinstance(rows(book["Days"])[0]["Day"], datetime)


def test_the_contents_and_the_page_numbers_are_right(sampled):
    texts = pages(files(*sampled, formats=("pdf",))["pdf"])
    for number, text in enumerate(texts, 1):
        assert f"Page {number} of {len(texts)}" in text
        assert "SAMPLE DATA" in text
    listed = dict(re.findall(r"(\d+) ?(Method|college|Chargeback)", texts[1]))
    assert len(listed) == 3
    assert all(f" {title} " in texts[int(number) - 1] for number, title in listed.items())
    assert "largest borrower was college" in texts[0]
    assert "largest lender was institute" in texts[0]


def test_french_has_its_own_words_and_numbers(sampled):
    made = files(*sampled, language="fr")
    assert re.search(r"mars 2026.* institute 31,25 % 2 790,0 .*Tenue", pages(made["pdf"])[0])
    assert rows(workbook(made["xlsx"])["Partenaires"])[0]["Garantie"] == "Tenue"


@pytest.mark.parametrize("kind", ["decision", "lending", "chargeback", "adoption"])
def test_a_limited_report_has_nothing_of_the_others(sampled, kind):
    books, report = sampled
    made = files(books, report.only(frozenset({"institute"})), kind=kind, formats=ALL[kind != "decision" :])
    texts = [made["json"].decode(), made["csv"].decode(), str([list(sheet.values) for sheet in workbook(made["xlsx"])])]
    for text in [*texts, *([" ".join(pages(made["pdf"]))] if "pdf" in made else [])]:
        assert "institute" in text
        assert not re.search(rf"university|college|physics|GL-7|{report.total.requests:,}".replace(",", ",?"), text)


def test_names_stay_text(books):
    books.configure(PARTNERS + FLUIDS)
    books.capacity()
    books.energy(KWH)
    books.store(*(used(name, 1, team=name, model=name, borrowed=True, unit="USD") for name in AWKWARD), used("bell\a"))
    made = files(books, books.report())
    assert set(AWKWARD) < {partner["name"] for partner in json.loads(made["json"])["partners"]}
    assert all(name in pages(made["pdf"])[1] for name in AWKWARD)
    book = workbook(made["xlsx"])
    assert set(AWKWARD) < {row["Partner"] for row in rows(book["Partners"])}
    assert {cell.data_type for sheet in book for row in sheet for cell in row} <= set("snbd")
    assert b"\n'=1+1," in made["csv"]


@pytest.mark.parametrize(("partners", "busy"), [(0, False), (2, False), (1, True), (12, True), (17, True)])
def test_page_one_has_every_partner_however_many(books, partners, busy):
    names = [f"{'long_' * 12}{number:02}" for number in range(partners)]
    books.configure("".join(f'org "{name}" {{ share = 0.05 }}\n' for name in names))
    if busy:
        books.capacity(slots=100)
        books.store(*(used(name, 1, borrowed=True) for name in names))
    texts = pages(files(books, books.report(), formats=("pdf", "xlsx"))["pdf"])
    assert all(name[-5:] in texts[0] for name in names)
    assert "Contents" in texts[1]
    assert ("No request was served" in texts[0]) != busy


def test_a_missed_guarantee_is_the_first_thing_said(books):
    books.capacity()
    books.store(used("b", 0.001, wait_us=10**7, latency_us=10**8), used("a", 1, borrowed=True))
    assert re.search("What stands out . The guarantee was missed for b", pages(files(books, books.report())["pdf"])[0])


def test_a_long_period_renders(books):
    books.capacity()
    books.store(used("a", 1), used("a", 2, "2025-07-01T00:00"))
    year = {"start": "2025-06", "end": "2026-06"}
    assert "1 June 2025 \u2013 31 May 2026" in pages(files(books, books.report(**year), **year)["pdf"])[0]


@pytest.mark.parametrize(
    ("value", "words"), [(None, "unknown"), (0, "0.0"), (0.000123, "0.00012"), (-1234.56, "\u22121,234.6")]
)
def test_a_small_figure_is_not_shown_as_zero(value, words):
    assert Wording("en").measure(value) == words


def test_the_languages_have_the_same_sentences_and_one_for_each_of_slurms_notes():
    def slots(language):
        words = tomllib.loads((resources.files("llmflow.reports") / f"words/{language}.toml").read_text("utf-8"))
        return {(table, key): set(re.findall(r"{\w+}", text)) for table in words for key, text in words[table].items()}

    assert slots("en") == slots("fr")
    assert {("note", code) for code in get_args(NoteCode)} <= slots("en").keys()
