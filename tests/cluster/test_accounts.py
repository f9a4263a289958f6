"""From associations to the account tree, beside what the configuration declares."""

import pytest

from llmflow.cluster.accounts import build_mirror, difference
from llmflow.cluster.sources.source import PARENT_SHARE, Association, SlurmError
from llmflow.config.loading import parse_settings
from llmflow.config.sharing import account_tree


def account(name, parent, share=1, **limits):
    return Association("lab", name, "", parent, share, **limits)


def user(name, where, **limits):
    return Association("lab", where, name, "", 1, **limits)


BASE = [
    *(account("root", ""), user("root", "root"), account("svc", "root"), user("svc", "svc")),
    *(account("uni", "root", 26), account("physics", "uni", 3), account("lattice", "physics")),
    *(account("inst", "root", 6), account("robots", "inst"), user("alice", "physics"), user("dave", "robots")),
]


@pytest.fixture
def tree(tmp_path):
    def build(associations=BASE, configured="", options=""):
        text = f"""
        slurm {{
          source = "commands"
          mirror {{ {options} }}
        }}
        pool "gpu" {{}}
        model "m" {{
          pool = "gpu"
          slurm {{
            accounts = ["svc"]
            partitions = ["gpu"]
          }}
        }}
        {configured}
        """
        return account_tree(parse_settings(text, tmp_path / "g.hcl"), build_mirror(associations, None))

    return build


def shares(tree):
    return {org.name: pytest.approx(org.share) for org in tree.orgs}


def test_the_service_account_and_root_get_no_share(tree):
    assert shares(tree()) == {"uni": 26 / 32, "inst": 6 / 32}
    assert (tree().by_id["project:physics/lattice"].name, tree().mirrored["physics"].share) == ("lattice", 3)
    assert shares(tree(options='exclude = ["uni"]')) == {"inst": 1}
    assert shares(tree(options='root = "uni"')) == {"physics": 1}


def test_an_organisation_with_the_parents_share_weighs_what_is_in_it(tree):
    associations = [
        *BASE,
        account("guests", "root", PARENT_SHARE),
        account("x", "guests", 8),
        account("none", "root", 0),
    ]
    assert shares(tree(associations)) == {"uni": 0.65, "inst": 0.15, "guests": 0.2, "none": 0}


def test_configured_accounts_keep_their_shares_and_slurms_divide_the_rest(tree):
    configured = 'org "partner" { share = 0.2 }\norg "uni" {\nteam "visitors" {}\nteam "physics" { share = 9 }\n}'
    merged = tree(configured=configured)
    assert shares(merged) == {"partner": 0.2, "uni": 0.65, "inst": 0.15}
    assert {team.name: team.share for team in merged.by_id["org:uni"].children} == {"visitors": 1, "physics": 9}
    assert merged.mirrored["physics"].serves("alice")


def test_slurms_users_never_enter_another_organisations_team_of_the_same_name(tree):
    merged = tree(configured='org "partner" {\nteam "physics" {}\n}')
    assert (merged.by_id["team:physics"].org, merged.by_id["team:physics"].serves("alice")) == ("partner", False)


@pytest.mark.parametrize(
    ("more", "served"),
    [
        ([user("bob", "lattice")], True),
        ([user("bob", "lattice", no_jobs=True)], False),
        ([user("bob", "lattice", no_group_jobs=True)], False),
        ([user("bob", "lattice", no_jobs=True), user("bob", "lattice")], True),  # in one partition of two
        ([account("uni", "root", no_jobs=True), user("bob", "lattice")], False),
        ([account("uni", "root", no_jobs=True), user("bob", "lattice", no_jobs=False)], True),
        ([account("uni", "root", no_group_jobs=True), user("bob", "lattice", no_jobs=False)], False),
    ],
)
def test_a_suspension_follows_slurms_inheritance(tree, more, served):
    assert tree([*BASE, *more]).mirrored["lattice"].serves("bob") is served


def test_several_clusters_need_a_choice():
    both = [*BASE, Association("other", "root", "root", "", 1)]
    with pytest.raises(SlurmError, match="lab, other"):
        build_mirror(both, None)
    assert build_mirror(both, "lab") == build_mirror(BASE, None)


def test_the_difference_names_each_change_and_counts_suspensions_as_losses():
    old = build_mirror(BASE, None)
    found = difference(old, build_mirror([*BASE[:-1], account("inst", "root", 7), user("erin", "robots")], None))
    assert found.lines == [
        "- user dave in robots",
        "~ account inst: under root, share 6 -> under root, share 7",
        "+ user erin in robots: share 1",
    ]
    assert not found.is_too_large(0.01)
    assert difference(old, build_mirror([*BASE, account("uni", "root", no_group_jobs=True)], None)).is_too_large(0.25)
