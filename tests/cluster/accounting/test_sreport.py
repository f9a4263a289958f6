from itertools import count
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmflow.errors import OperatorError
from tests.support.accounting import captured, gpu_seconds, joules, notes, sreport

EXACT = {"univ_a": 10_070 * 60, "inst_b": 960 * 60, "": 20_160 * 60}
IN_HOURS = EXACT | {"univ_a": 168 * 3600}
CAPTURES = dict.fromkeys(["P-seconds", "P-minutes"], EXACT) | dict.fromkeys(
    ["P-hours", "P-hourper", "P-several-tres", "P-tree-hours", "fixed-hours", "fixed-tree-hours", "p-trailing-hours"],
    IN_HOURS,
)


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("name", CAPTURES)
def test_captures(read, name, tree):
    usage = read(sreport=captured(f"sreport-{name}"), tree=tree)
    assert gpu_seconds(usage) == CAPTURES[name]
    assert set(joules(usage).values()) == {None}
    assert list(notes(usage)) == ([] if name == "P-seconds" else ["rounded"])


@pytest.mark.parametrize("name", CAPTURES)
def test_a_lab_that_is_mapped_apart_from_its_institution_counts_once(read, name):
    mapping = 'accounts = { univ_a = "x", A_Physics = "y", a_lattice = "x", b_robotics = "y" }'
    usage = read(sreport=captured(f"sreport-{name}"), tree=False, orgs='org "x" {}\norg "y" {}', cluster=mapping)
    physics = 106 * 3600
    assert gpu_seconds(usage) == {"x": CAPTURES[name]["univ_a"] - physics, "y": physics + 960 * 60, "": 20_160 * 60}


def test_an_empty_month_is_zero(read):
    usage = read(sreport=captured("sreport-P-empty"), period=("2026-11-01", "2026-12-01"))
    assert gpu_seconds(usage) == {"univ_a": 0, "inst_b": 0, "": 0}


def test_what_private_data_hides_is_unknown(read):
    usage = read(sreport=captured("sreport-private-data"))
    assert gpu_seconds(usage) == {"univ_a": None, "inst_b": None, "": 20_160 * 60}
    assert notes(usage)["hidden"] == {"program": "sreport"}


def test_one_labs_report_is_not_its_institutions_unless_it_is_mapped(read):
    options = {"period": ("2026-12-20", "2026-12-21"), "zone": ZoneInfo("Europe/Paris")}
    path = captured("sreport-one-account-cet")
    assert gpu_seconds(read(sreport=path, **options))["inst_b"] is None
    mapped = read(sreport=path, cluster='accounts = { b_robotics = "inst_b" }', **options)
    assert gpu_seconds(mapped) == {"univ_a": None, "inst_b": 6 * 3600, "": None}


HOURS = captured("sreport-P-hours").read_text()
TWO_CLUSTERS = HOURS + "other|root|||gres/gpu|1\nother|univ_a|||gres/gpu|1\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (captured("sreport-P-no-tres"), "counts CPUs and not GPUs"),
        (captured("sreport-P-empty"), "is for 2026-11-01 00:00 to 2026-12-01 00:00, and the report for 2026-12-01"),
        (HOURS[HOURS.index("Cluster|") :], "its unit is unknown"),
        (HOURS.replace("2026-12-01T00:00:00", "01/12/2026"), "lacks the line that gives its period"),
        (HOURS.replace("TRES Hours", "Percentage of Total"), "is in percent"),
        (HOURS.replace("gres/gpu", "gres/gpu:h100"), "no row for gres/gpu"),
        (HOURS + HOURS[HOURS.index("Cluster|") :], '"root" a second time on line 23'),
        (HOURS.replace("lab|b_robotics|||gres/gpu|16\n", ""), "line 8 that does not follow its account's"),
        (HOURS.replace("|520", "|400"), "nesting cannot be worked out"),
        (HOURS.replace("|96", "|9.6"), "'9.6' on line 18"),
        (TWO_CLUSTERS, "second cluster, 'other', on line 22"),
    ],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(OperatorError, match=cause):
        read(sreport=content)


def test_the_configured_cluster_is_picked(read):
    assert gpu_seconds(read(sreport=TWO_CLUSTERS, cluster='cluster = "lab"')) == IN_HOURS


def test_a_cut_name_is_completed_unless_that_is_ambiguous(read):
    text = sreport([("root", "", 9), ("long_name_of_a+", "", 9), ("long_name_of_a+", "bob", 9)])
    assert gpu_seconds(read(sreport=text, cluster='accounts = { long_name_of_a_lab = "inst_b" }'))["inst_b"] == 9
    with pytest.raises(OperatorError, match="cut short, and may be long_name_of_a_lab or long_name_of_a_team"):
        read(sreport=text, cluster='accounts = { long_name_of_a_lab = "inst_b", long_name_of_a_team = "univ_a" }')


people = st.lists(st.one_of(st.integers(1, 9000), st.integers(1, 10**6)), max_size=4)
accounts = st.recursive(
    st.tuples(people.filter(bool), st.just([])),
    lambda inner: st.tuples(people, st.lists(inner, min_size=1, max_size=3)),
)


@settings(max_examples=150)
@given(st.lists(accounts, min_size=1, max_size=4), st.sampled_from([("Seconds", 1), ("Hours", 3600)]), st.booleans())
def test_each_partner_gets_exactly_its_own_row_in_any_tree(read, tops, unit, indented):
    numbers = count()

    def rows(name, account, depth):
        own, children = account
        inner = [
            rows(f"o{n}" if not depth else f"lab{next(numbers)}", one, depth + 1) for n, one in enumerate(children)
        ]
        total, margin = sum(own) + sum(child[0][2] for child in inner), " " * indented
        members = [(margin * (depth + 1) + name, f"u{number}", used) for number, used in enumerate(own)]
        return [(margin * depth + name, "", total), *members, *(row for child in inner for row in child)]

    printed = [(name, login, (used + unit[1] // 2) // unit[1]) for name, login, used in rows("root", ([], tops), 0)]
    orgs = "".join(f'org "o{number}" {{}}\n' for number in range(len(tops)))
    expected = {name.strip(): used * unit[1] for name, login, used in printed if name.strip()[0] == "o" and not login}
    found = gpu_seconds(read(sreport=sreport(printed, unit[0]), tree=False, orgs=orgs))
    assert {name: found[name] for name in expected} == expected
    if indented or unit[0] == "Seconds":  # otherwise rounding can hide that a small lab is inside a partner
        assert found == expected | {"": 0}
