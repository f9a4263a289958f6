"""The account tree. Depth 1 is an organisation, depth 2 a team, and anything deeper a project."""

from collections.abc import Collection, Iterator, Mapping

from llmflow.errors import Refusal, did_you_mean

SLURM = "slurm:"

Share = float | None
"""A weight among siblings. None is Slurm's `fairshare=parent`."""


def account_id(org: str | None, team: str | None, project: str | None) -> str:
    """Team names are global, so a team keeps its id, and its keys, when it moves to another organisation."""
    return f"project:{team}/{project}" if project else f"team:{team}" if team else f"org:{org}"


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
        self.closed = False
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

    def serves(self, member: str | None) -> bool:
        return member in self.member_shares and member not in self.suspended and not self.closed

    def check_use(self, person: str | None, as_member: bool) -> None:
        """Raises `Refusal` if Slurm would refuse a job. A guest, whom Slurm does not know, is no member."""
        if as_member and person not in self.member_shares:
            raise Refusal(
                403, "not_a_member", f"{person} is not in the Slurm account {self.name}. Ask its coordinator."
            )
        if self.closed or person in self.suspended:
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
        self._default_accounts = default_accounts or {}

    def resolve(self, reference: str) -> Account | None:
        return self.mirrored.get(reference[len(SLURM) :]) if reference.startswith(SLURM) else self.by_id.get(reference)

    def find_slurm(self, name: str | None, person: str | None) -> Account:
        """By its name in Slurm, or else the person's default account."""
        if account := self.mirrored.get((name or self._default_accounts.get(person or "", "")).lower()):
            return account
        own = [one.name for one in self.mirrored.values() if person in one.member_shares]
        problem = f'llmflow has no Slurm account "{name}".' if name else f"{person} has no default account in llmflow."
        remedy = f"Choose with -A among: {', '.join(own)}." if own else "A new account appears within minutes."
        raise Refusal(404, "account_not_found", f"{problem} {remedy}")

    def find(self, org: str | None, team: str | None, project: str | None) -> Account:
        if not (team or (org and not project)):
            raise Refusal(400, "missing_account", "Name an org, a team, or a team and one of its projects.")
        wanted = account_id(org, team, project)
        account = self.by_id.get(wanted)
        if account is None:
            kind, _, name = wanted.partition(":")
            known = [other.partition(":")[2] for other in self.by_id if other.startswith(kind)]
            remedy = did_you_mean(name, known) or " Declare it in the configuration, then reload."
            raise Refusal(404, "account_not_found", f'There is no {kind} "{name}".{remedy}')
        if org and account.org != org:
            raise Refusal(404, "account_not_found", f'"{team}" is a team of "{account.org}", not of "{org}".')
        return account
