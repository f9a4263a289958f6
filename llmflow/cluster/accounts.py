"""From Slurm's associations to the mirror, and the difference between two mirrors. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from llmflow.cluster.sources.source import PARENT_SHARE, Association, SlurmError
from llmflow.config.mirror import Mirror, SlurmAccount
from llmflow.fairshare.accounts import Share

ALWAYS_ALLOWED = 3  # removals, however small the tree


def build_mirror(
    associations: Collection[Association], cluster: str | None, coordinators: Mapping[str, set[str]] | None = None
) -> Mirror:
    clusters = sorted({one.cluster for one in associations})
    if clusters and (cluster not in clusters if cluster else len(clusters) > 1):
        raise SlurmError(f'slurmdbd serves {", ".join(clusters)}. Name one in the slurm block: cluster = "NAME"')
    associations = [one for one in associations if cluster in (None, one.cluster)]
    # Nobody can remove root's own association, so it is missing only from a partial answer.
    if not any(one.user == "root" for one in associations):
        raise SlurmError(
            "Slurm shows only part of its accounts, as it does with PrivateData. "
            "For the user that llmflow reads Slurm as, run: sacctmgr modify user NAME set AdminLevel=Operator"
        )
    own = {one.account: one for one in associations if not one.user}
    mirror = Mirror({name: SlurmAccount(one.parent, _share(one)) for name, one in own.items()})
    memberships: defaultdict[tuple[str, str], list[Association]] = defaultdict(list)
    for one in associations:
        if one.user and one.account in own:
            memberships[one.account, one.user].append(one)
    lines = {name: list(_ancestry(name, own)) for name in own}
    for name, account in mirror.accounts.items():
        account.closed = any(ancestor.no_group_jobs for ancestor in lines[name])
        account.coordinators = (coordinators or {}).get(name, set())
    for (name, user), by_partition in sorted(memberships.items()):
        account = mirror.accounts[name]
        account.members[user] = _share(max(by_partition, key=lambda one: one.share))
        if all(_is_suspended([one, *lines[name]]) for one in by_partition):
            account.suspended.add(user)
        if any(one.is_default for one in by_partition):
            mirror.default_accounts[user] = name
    return mirror


def _share(association: Association) -> Share:
    return None if association.share == PARENT_SHARE else association.share


def _ancestry(name: str, own: dict[str, Association]) -> Iterator[Association]:
    for _ in own:
        if name not in own:
            return
        yield own[name]
        name = own[name].parent


def _is_suspended(line: list[Association]) -> bool:
    """The nearest Max limit applies."""
    return line[0].no_group_jobs or next((one.no_jobs for one in line if one.no_jobs is not None), False)


class Difference(NamedTuple):
    lines: list[str]
    removed: int  # accounts and memberships that could be used, and no longer can
    before: int

    def is_too_large(self, max_removed: float) -> bool:
        return self.removed > max(ALWAYS_ALLOWED, max_removed * self.before)


def difference(old: Mirror, new: Mirror) -> Difference:
    before, after = dict(_facts(old)), dict(_facts(new))
    lines = [f"- {subject}" for subject in before if subject not in after]
    for subject, fact in after.items():
        if subject not in before:
            lines.append(f"+ {subject}: {fact}")
        elif before[subject] != fact:
            lines.append(f"~ {subject}: {before[subject]} -> {fact}")
    usable = set(_usable(old))
    return Difference(lines, len(usable - set(_usable(new))), len(usable))


def _facts(mirror: Mirror) -> Iterator[tuple[str, str]]:
    def share(value: Share) -> str:
        return "share parent" if value is None else f"share {value:.0f}"

    for name, account in sorted(mirror.accounts.items()):
        if account.parent:
            yield f"account {name}", f"under {account.parent}, {share(account.share)}{', suspended' * account.closed}"
        yield from ((f"coordinator {user} of {name}", "may manage it") for user in sorted(account.coordinators))
        for user, value in account.members.items():
            default = ", default" * (mirror.default_accounts.get(user) == name)
            yield f"user {user} in {name}", f"{share(value)}{default}{', suspended' * (user in account.suspended)}"


def _usable(mirror: Mirror) -> Iterator[tuple[str, str]]:
    for name, account in mirror.accounts.items():
        if not account.closed:
            yield name, ""
            yield from ((name, user) for user in account.members.keys() - account.suspended)
