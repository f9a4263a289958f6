"""Users, roles and the rules on accounts, in memory: a request reads them without the store."""

from collections.abc import Iterator

from llmflow.config.sharing import Made
from llmflow.fairshare.accounts import Account, AccountTree
from llmflow.identity.account_rules import AccountRow
from llmflow.identity.people import User
from llmflow.identity.roles import Grant, Principal


class Directory:
    def __init__(self) -> None:
        self.users: dict[str, User] = {}
        self.accounts: dict[str, AccountRow] = {}
        self._token_owners: dict[str, str] = {}

    def put_user(self, user: User) -> None:
        for token in self.users[user.name].tokens if user.name in self.users else ():
            del self._token_owners[token.digest]
        self._token_owners |= {token.digest: user.name for token in user.tokens}
        self.users[user.name] = user

    def token_owner(self, digest: bytes) -> str | None:
        return self._token_owners.get(digest.hex())

    def is_disabled(self, person: str | None) -> bool:
        return person in self.users and self.users[person].disabled

    def made_accounts(self) -> list[Made]:
        return [Made(row.reference, row.name, row.parent) for row in self.accounts.values() if row.name]

    def row(self, account: Account) -> AccountRow:
        """The account's own rules. It keeps the row that it had before Slurm had the account too."""
        known = (self.accounts[reference] for reference in account.references if reference in self.accounts)
        return next(known, None) or AccountRow(account.references[0])

    def rows_above(self, account: Account) -> Iterator[AccountRow]:
        """Its own rules and its ancestors', which all apply."""
        return map(self.row, (account, *account.ancestors()))

    def is_closed(self, account: Account) -> bool:
        return any(row.disabled_by for row in self.rows_above(account))

    def principal(self, person: str, tree: AccountTree) -> Principal:
        """With their roles even if they are disabled. A role on an account that is gone gives nothing."""
        grants = []
        for binding in self.users[person].bindings if person in self.users else ():
            if (account := tree.resolve(binding.account)) or not binding.account:
                grants.append(Grant(binding.role, account, binding.provenance))
        for account in tree.slurm_accounts_of(person):
            if person in account.member_shares:
                grants.append(Grant("member", account, "slurm"))
            if person in account.coordinators and person not in account.suspended:
                grants.append(Grant("coordinator", account, "slurm"))
        # What an organisation's own admins gave lasts only while the person is in that organisation.
        standing = Principal(person, tuple(one for one in grants if not one.account or one.account.admits(person)))
        kept = (
            grant
            for grant in grants
            if grant.provenance != "org_admin"
            or (grant.account and standing.is_placed_in(grant.account.org, ("proxy_admin", "slurm")))
        )
        return Principal(person, tuple(kept))
