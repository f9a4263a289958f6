"""llmflow's order against the one that real Slurm printed for the same tree and usage."""

import csv

import pytest

from llmflow.fairshare.accounts import Account, AccountTree
from llmflow.fairshare.instances import Instance
from llmflow.fairshare.scheduler import Policy, Scheduler
from llmflow.fairshare.standing import standings
from llmflow.fairshare.tickets import Lane, Ticket
from tests.support.captures import CAPTURES

every_release = pytest.mark.parametrize(
    "path", sorted(CAPTURES.glob("slurm/*/sshare.txt")), ids=lambda path: path.parent.name
)


def load(path):
    """The users' rows by (account, user), and a one-slot scheduler with their tree and usage."""
    _, *rows = csv.DictReader(path.read_text().splitlines(), delimiter="|")
    accounts, parents, users = {}, [None], {}
    for row in rows:
        name = row["Account"].strip()
        depth, share = len(row["Account"]) - len(name), None if row["RawShares"] == "parent" else int(row["RawShares"])
        if name not in accounts:  # the root user is an organisation to llmflow
            accounts[name] = Account(name, parents[depth - 1], share)
            parents[depth:] = [accounts[name]]
        if row["User"]:
            accounts[name].member_shares = {**accounts[name].member_shares, row["User"]: share}
            users[name, row["User"]] = row
    orgs = [account for account in accounts.values() if not account.parent]
    scheduler = Scheduler(Policy({org.name: org.share / 100 for org in orgs}), [Lane([Instance(1)])], 0)
    for (name, user), row in users.items():
        scheduler.tree.charge(scheduler.tree.leaf(accounts[name], user), float(row["NormUsage"]), 0)
    return users, accounts, scheduler, AccountTree(orgs)


@every_release
def test_fairshare_and_level_fairshare_are_sshares(path):
    users, _, scheduler, tree = load(path)
    ours = {(row.account, row.user): row for row in standings(scheduler, tree, 0) if row.user}
    assert {key: f"{row.fairshare:.6f}" for key, row in ours.items()} == {key: users[key]["FairShare"] for key in users}
    for key, row in users.items():
        assert ours[key].level_fairshare == (pytest.approx(float(row["LevelFS"]), rel=1e-3) if row["LevelFS"] else None)


@every_release
def test_waiters_are_served_in_sshares_order(path):
    users, accounts, scheduler, _ = load(path)
    [lane] = scheduler.lanes
    scheduler.submit(holder := Ticket(lane, accounts["root"], "root"), 0)
    scheduler.commit(holder)
    for name, user in sorted(users):
        scheduler.submit(Ticket(lane, accounts[name], user), 0)
    ranks = []
    while scheduler.waiting:
        scheduler.finish(holder, 0)
        [holder] = scheduler.running
        ranks.append(float(users[holder.account.name, holder.member]["FairShare"]))
    assert ranks == sorted((float(row["FairShare"]) for row in users.values()), reverse=True)
