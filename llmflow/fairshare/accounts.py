"""The account tree. Depth 1 is an organisation, depth 2 a team, and anything deeper a project."""

from collections.abc import Collection, Iterator, Mapping

from llmflow.errors import Refusal, did_you_mean

SLURM = "slurm:"

Share = float | None
"""A weight among siblings. None is Slurm's `fairshare=parent`."""


def account_id(org: str | None, team: str | None, project: str | None) -> str:
    """Team names are global, so a team keeps its id, and its keys, when it moves to another organisation."""
    return f"project:{team}/{project}" if project else f"team:{team}" if team else f"org:{org}"


def child_id(name: str, parent: "Account | None") -> str:
    org, team, *projects = (*parent.names, name) if parent else (name, "")
    return account_id(org, team, "/".join(projects))


class Account:
    def __init__(
        self,
        name: str,
        parent: "Account | None" = None,
        share: Share = 1,
        member_shares: Mapping[str, Share] | None = None,
    ) -> None:
        self.name = name
        self.parent = parent
        self.share = share
        self.member_shares = member_shares or {}  # someone who is not listed weighs 1
        self.mirrored = False  # it is also Slurm's account of this name, whose users are `member_shares`
        self.suspended: Collection[str] = ()
        self.coordinators: Collection[str] = ()
        self.closed = False
        self.lab: str | None = parent.lab if parent else None
        self.children: list[Account] = []
        self.names: tuple[str, ...] = (*parent.names, name) if parent else (name,)
        self.org = self.names[0]
        self.team = self.names[1] if parent else None
        self.project = "/".join(self.names[2:]) or None
        self.id = account_id(self.org, self.team, self.project)
        if parent:
            parent.children.append(self)

    def __repr__(self) -> str:
        return "/".join(self.names)

    @property
    def references(self) -> tuple[str, ...]:
        """What the store may call it. The first follows a Slurm account wherever it moves."""
        return (SLURM + self.name, self.id) if self.mirrored else (self.id,)

    def ancestors(self) -> Iterator["Account"]:
        """The nearest first."""
        account = self.parent
        while account:
            yield account
            account = account.parent

    def is_within(self, other: "Account") -> bool:
        return self.names[: len(other.names)] == other.names

    def admits(self, person: str | None) -> bool:
        return not self.closed and person not in self.suspended

    def serves(self, member: str | None) -> bool:
        return member in self.member_shares and self.admits(member)

    def check_use(self, person: str | None, as_member: bool) -> None:
        """Raises `Refusal` if Slurm would refuse a job. A guest, whom Slurm does not know, is no member."""
        if as_member and person not in self.member_shares:
            raise Refusal(
                403, "not_a_member", f"{person} is not in the Slurm account {self.name}. Ask its coordinator."
            )
        if not self.admits(person):
            who = "" if self.closed else f"{person} in "
            raise Refusal(
                403, "suspended", f"Slurm has suspended {who}the account {self.name}. Ask the cluster's admins."
            )

    def reference(self, person: str | None) -> str:
        """How a key names it. A member's key follows the Slurm account wherever it moves, and ends with membership."""
        return SLURM + self.name if self.mirrored and person in self.member_shares else self.id

    def walk(self) -> Iterator["Account"]:
        yield self
        for child in self.children:
            yield from child.walk()


class AccountTree:
    def __init__(self, orgs: list[Account], default_accounts: Mapping[str, str] | None = None) -> None:
        self.orgs = orgs
        self.by_id = {account.id: account for org in orgs for account in org.walk()}
        self.mirrored = {account.name: account for account in self.by_id.values() if account.mirrored}
        self.default_accounts = default_accounts or {}
        self.left_out: list[str] = []  # Slurm's accounts whose names are taken
        self._of_person: dict[str | None, list[Account]] = {}
        for account in self.mirrored.values():
            for person in {*account.member_shares, *account.coordinators}:
                self._of_person.setdefault(person, []).append(account)

    def add(self, name: str, parent: Account | None) -> None:
        """A new organisation has no share."""
        account = Account(name, parent, 1 if parent else 0)
        self.by_id[account.id] = account
        if parent is None:
            self.orgs.append(account)

    def check_below_slurm(self, account: Account, person: str | None, needs_association: bool) -> None:
        """An account that Slurm does not have is no way around what Slurm says of those above it."""
        above = next((one for one in account.ancestors() if one.mirrored), None)
        if above and not account.mirrored:
            above.check_use(person, as_member=False)
            own = (one for one in self.slurm_accounts_of(person) if one.org == account.org)
            if needs_association and not any(one.serves(person) for one in own):
                raise Refusal(
                    403, "not_a_member", f"{person} can use no Slurm account of {account.org}. Ask a coordinator."
                )

    def slurm_accounts_of(self, person: str | None) -> list[Account]:
        return self._of_person.get(person, [])

    def resolve(self, reference: str) -> Account | None:
        return self.mirrored.get(reference[len(SLURM) :]) if reference.startswith(SLURM) else self.by_id.get(reference)

    def find(self, org: str | None, team: str | None, project: str | None) -> Account:
        if not (team or (org and not project)):
            raise Refusal(400, "missing_account", "Name an org, a team, or a team and one of its projects.")
        wanted = account_id(org, team, project)
        account = self.by_id.get(wanted)
        if account is None:
            kind, _, name = wanted.partition(":")
            known = [other.partition(":")[2] for other in self.by_id if other.startswith(kind)]
            remedy = did_you_mean(name, known) or " `llmflow account list` shows them."
            raise Refusal(404, "account_not_found", f'There is no {kind} "{name}".{remedy}')
        if org and account.org != org:
            raise Refusal(404, "account_not_found", f'"{team}" is a team of "{account.org}", not of "{org}".')
        return account
