import csv
import io
from datetime import UTC, datetime, timedelta
from itertools import combinations
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llmflow.cluster.accounting.figures import Usage
from llmflow.cluster.accounting.hostlists import expand
from llmflow.errors import OperatorError
from tests.support.accounting import captured, gpu_seconds, joules, notes
from tests.support.slurmrestd import RELEASES

DECEMBER = {"univ_a": 10_070 * 60, "inst_b": 960 * 60, "": 20_160 * 60}
JANUARY = ("2027-01-01", "2027-02-01")
HEADER = "JobID|Account|Start|End|ElapsedRaw|AllocTRES|ConsumedEnergyRaw|NodeList\n"

every_release = pytest.mark.parametrize("release", RELEASES)


def job(number=1, start="2026-12-05T10:00:01", end="2026-12-05T11:00:01", elapsed=3600, energy=5000, nodes="n1"):
    return f"{number}|a_physics|{start}|{end}|{elapsed}|gres/gpu=2,node=1|{energy}|{nodes}\n"


def rows_of(path):
    return {(row["JobID"], row["State"]): row for row in csv.DictReader(io.StringIO(path.read_text()), delimiter="|")}


@every_release
def test_december(read, release):
    usage = read(captured("sacct-december", release))
    assert gpu_seconds(usage) == DECEMBER
    assert joules(usage) == {"univ_a": 362_520_000, "inst_b": 37_440_000}
    assert list(usage.service_jobs.values()) == [usage.service] == [Usage(20_160 * 60, None, None, 1, 1)]
    assert notes(usage) == {"energy_missing": {"jobs": 1, "of": 8}, "sharing_unknown": {}}
    assert (usage.coverage.gpu_source, usage.coverage.jobs, usage.coverage.spans_period) == ("sacct", 8, True)


@every_release
def test_a_job_without_srun_has_its_batch_steps_energy_and_steps_are_never_added(read, release):
    path = captured("sacct-tres-energy", release)
    rows = {job: row for (job, _), row in rows_of(path).items()}
    usage = read(path, period=JANUARY)
    own = sum(int(rows[job]["ConsumedEnergyRaw"]) for job in ("1", "2.batch", "3.batch", "4.batch"))
    assert joules(usage) == {"univ_a": own, "inst_b": None}
    assert usage.partners["univ_a"].gpu_seconds == sum(int(rows[job]["ElapsedRaw"]) for job in "1124")
    assert (usage.service_jobs[12].joules, usage.service_jobs[6].joules) == (8000, None)


@every_release
def test_each_run_of_a_requeued_job_counts_and_the_services_jobs_have_the_gateways_ids(read, release):
    path = captured("sacct-X-D-tres-energy", release)
    seconds = {key: int(row["ElapsedRaw"]) for key, row in rows_of(path).items()}
    usage = read(path, period=JANUARY)
    finished = sum(seconds[job, "COMPLETED"] for job in "1124")
    assert usage.partners["univ_a"].gpu_seconds == finished + seconds["4", "REQUEUED"]
    assert usage.service_jobs[13].gpu_seconds == seconds["13+0", "RUNNING"] + seconds["13+1", "RUNNING"]
    assert usage.service_jobs.keys() == {6, 7, 10, 11, 12, 13, 15, 16, 18}
    assert sum(one.gpu_seconds for one in usage.service_jobs.values()) == usage.service.gpu_seconds
    assert "partial_period" in notes(usage)


@every_release
def test_without_tres_the_gpus_are_unknown(read, release):
    usage = read(captured("sacct-X-energy", release), period=JANUARY)
    assert set(gpu_seconds(usage).values()) == {None}
    assert joules(usage) == {"univ_a": 6000, "inst_b": None}
    assert "no_gpus" in notes(usage)


@every_release
def test_the_energy_of_a_job_that_sacct_cut_is_left_out(read, release):
    usage = read(captured("sacct-T-one-day", release), period=("2026-12-10", "2026-12-11"))
    assert gpu_seconds(usage) == {"univ_a": 2 * 86400 + 5400, "inst_b": 0, "": 2 * 86400}
    assert joules(usage)["univ_a"] == 3_240_000
    assert notes(usage)["energy_clipped"] == {"jobs": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (captured("sacct-X"), "sacct-X.txt has no Start column. Make it with: sacct -a"),
        (captured("sacct-default"), "no Start column"),
        (captured("sacct-energy-with-contain"), "no header with an Account column"),
        (captured("sreport-P-hours"), "no JobID column"),
        (captured("absent"), "cannot be read: No such file"),
        (b"", "The sacct upload is empty"),
        ((HEADER + job()).encode("utf-16"), "not UTF-8"),
        ("JobID|Account|Start|End|ConsumedEnergy\n", "ConsumedEnergy is rounded"),
        (HEADER + job(energy="6K"), "'6K' on line 2"),
        (HEADER + job(energy="2.07E+08"), "'2.07E\\+08' on line 2"),
        (HEADER + job(energy="6.000"), "'6.000' on line 2"),
        (HEADER + job(elapsed=-5), "'-5' on line 2"),
        (HEADER + job() + job(2, start="05/12/2026 10:00"), "'05/12/2026 10:00' on line 3"),
        (HEADER + job(end="2026-12-01T00:00:00"), "not after the job's start"),
        (HEADER + job()[:40], "4 fields on line 2, and 8 in its header"),
        (HEADER + job().replace("gres/gpu=2,node=1", "billing=1+"), "a whole list of resources"),
        (HEADER + job("1.0"), "only steps"),
    ],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(OperatorError, match=cause):
        read(content)


def saved(text, change=list, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows(change(line.split("|")) for line in text.splitlines())
    return output.getvalue()


def in_fixed_columns(text):
    rows = [line.split("|") for line in text.splitlines()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "".join(" ".join(map(str.rjust, row, widths)) + " \n" for row in rows)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "December\n\n" + text.replace("\n", "\n\n") + "||||||\n",
        lambda text: text.replace("\n", "|\n").replace("|", "| "),
        lambda text: text + text,
        lambda text: (
            text.replace("T0", " 0").replace("207360000\n", "207,360,000\n").replace("|86400|", "|8.6400E+04|")
        ),
        str.upper,
        saved,
        lambda text: saved(text, reversed, delimiter=";", quoting=csv.QUOTE_ALL),
        lambda text: saved(text, delimiter="\t"),
        lambda text: "JobName|" + text.replace("\n", '\n"a|b\xe9|').removesuffix('"a|b\xe9|'),
        lambda text: ("JobName|" + text.replace("\n", "\n\xe9|").removesuffix("\xe9|")).encode("latin-1"),
        in_fixed_columns,
    ],
)
def test_other_ways_to_save_a_file_change_nothing(read, rewrite):
    path = captured("sacct-december")
    assert read(rewrite(path.read_text())) == read(path)


def test_a_job_across_the_periods_edge_is_prorated_in_the_configured_zone(read):
    text = HEADER + job(start="2026-11-30T23:00:00", end="2026-12-01T03:00:00", elapsed=14400, energy=4000)
    paris = read(text, zone=ZoneInfo("Europe/Paris"))
    assert paris.partners["univ_a"] == Usage(2 * 3 * 3600, 3000, 0, 1, 0)
    assert (paris.coverage.prorated, notes(paris)["zone_assumed"]) == (1, {"zone": "Europe/Paris"})
    absolute = read(text.replace(":00:00", ":00:00Z"), zone=ZoneInfo("Europe/Paris"))
    assert absolute.partners["univ_a"].joules == 4000
    assert "zone_assumed" not in notes(absolute)


def test_neither_suspension_nor_summer_time_is_charged(read):
    autumn = job(1, "2026-10-25T02:50:00", "2026-10-25T02:10:00", elapsed=1200)
    suspended = job(2, "2026-10-05T10:00:00", "2026-10-05T20:00:00", elapsed=60)
    usage = read(HEADER + autumn + suspended, period=("2026-10-01", "2026-11-01"), zone=ZoneInfo("Europe/Paris"))
    assert usage.partners["univ_a"].gpu_seconds == 2 * 1260


@pytest.mark.parametrize("energy", ["", 0, 18446744073709551614, 10**12])
def test_energy_that_cannot_be_true_is_unknown(read, energy):
    usage = read(HEADER + job(energy=energy) + job(2, nodes="n2").replace("a_physics", "inst_b"))
    assert joules(usage) == {"univ_a": None, "inst_b": 5000}


def test_a_file_of_another_month_gives_no_figures(read):
    usage = read(captured("sacct-december"), period=("2026-11-01", "2026-12-01"))
    assert (usage.partners, notes(usage)) == ({}, {"outside_period": {"jobs": 8}})


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("llmflow.cluster.accounting.sacct.MAX_RUNS", 7)
    with pytest.raises(OperatorError, match="more than 7 jobs"):
        read(captured("sacct-december"))


@example([(0, 9, 1, 0), (1, 1, 1, 0), (5, 1, 1, 0), (9, 1, 1, 0)])
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9), st.integers(1, 4), st.integers(0, 2)), min_size=1))
def test_the_jobs_that_shared_a_node_are_flagged_and_days_add_up(read, jobs):
    first, text, held = datetime(2026, 12, 1, 0, 30, tzinfo=UTC), HEADER, []
    for number, (hour, hours, node, more) in enumerate(jobs):
        start, end = (int((first + timedelta(hours=one)).timestamp()) for one in (hour, hour + hours))
        text += job(number, start, end, hours * 3600, hours * 1000, f"n[{node}-{node + more}]")
        held.append({(one, when) for one in range(node, node + more + 1) for when in range(hour, hour + hours)})
    shared = {one for pair in combinations(range(len(jobs)), 2) if held[pair[0]] & held[pair[1]] for one in pair}
    usage = read(text)
    assert usage.partners["univ_a"].shared_joules == sum(jobs[number][1] * 1000 for number in shared)
    assert ("shared_nodes" in notes(usage)) == bool(shared)
    days = [read(text, period=(f"2026-12-0{day}", f"2026-12-0{day + 1}")).partners.get("univ_a") for day in (1, 2, 3)]
    assert sum(day.joules for day in days if day) == usage.partners["univ_a"].joules
    assert sum(day.gpu_seconds for day in days if day) == usage.partners["univ_a"].gpu_seconds


def test_hostlists():
    assert expand("gpu[08-10,7],r[1-2]n[1,3],big") == "gpu08 gpu09 gpu10 gpu7 r1n1 r1n3 r2n1 r2n3 big".split()  # noqa: SIM905
    for wrong in ("gpu[01-+", "n[a-b]", "n[1-999999999]", "n[1-999][1-999]"):
        with pytest.raises(ValueError, match=r"\w"):
            expand(wrong)
