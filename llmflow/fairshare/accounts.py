"""The account tree. Depth 1 is an organisation, depth 2 a team, and anything deeper a project."""

from collections.abc import Iterator, Mapping

from llmflow.errors import Refusal, did_you_mean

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

    def walk(self) -> Iterator["Account"]:
        yield self
        for child in self.children:
            yield from child.walk()


class AccountTree:
    def __init__(self, orgs: list[Account]) -> None:
        self.orgs = orgs
        self.by_id = {account.id: account for org in orgs for account in org.walk()}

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
