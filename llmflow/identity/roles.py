"""Who may do what. `Principal.may` decides everything, and listings are filtered by `Principal.scopes`. No I/O.

A role on an account covers all below it. Slurm's members and coordinators have theirs from the mirror.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account

Role = Literal["proxy_admin", "proxy_viewer", "finance_viewer", "org_admin", "team_admin", "member", "viewer"]
Provenance = Literal["proxy_admin", "org_admin", "slurm"]

UNSCOPED: tuple[Role, ...] = ("proxy_admin", "proxy_viewer", "finance_viewer")


class Action(Enum):
    """Each value finishes "You may not ..."."""

    ADMINISTER = "do what takes a proxy admin"
    AUDIT = "read the audit log or the metrics"
    OPERATE = "scale models or sync accounts, which is for the operators in the slurm block"
    APPOINT = "create users or appoint admins"
    MANAGE = "manage that account"
    SPEAK_FOR = "hold a key in another person's name"
    USE = "have a key of that account"
    SEE = "see that account"
    READ_KEYS = "see that account's keys and people"
    READ_USAGE = "see that account's usage"


_READS = frozenset({Action.SEE, Action.READ_KEYS, Action.READ_USAGE})
# A coordinator can add anyone to an account, so they get nothing that follows a person elsewhere.
_COORDINATES = _READS | {Action.MANAGE, Action.USE}
_POWERS: dict[str, frozenset[Action]] = {
    "proxy_admin": frozenset(Action),
    "proxy_viewer": _READS | {Action.AUDIT},
    "finance_viewer": frozenset({Action.READ_USAGE}),
    "operator": frozenset({Action.OPERATE}),
    "org_admin": _COORDINATES | {Action.SPEAK_FOR, Action.APPOINT},
    "team_admin": _COORDINATES | {Action.SPEAK_FOR},
    "coordinator": _COORDINATES,
    "member": frozenset({Action.SEE, Action.USE}),
    "viewer": _READS,
}


class Grant(NamedTuple):
    role: Role | Literal["operator", "coordinator"]
    account: Account | None
    provenance: Provenance

    def covers(self, account: Account | None) -> bool:
        if self.account is None or account is None:
            return self.account is None
        if self.role == "member" and self.provenance == "slurm":  # an association is for one account
            return account.id == self.account.id
        return account.is_within(self.account)


@dataclass(frozen=True)
class Principal:
    person: str | None  # None for the master key
    grants: tuple[Grant, ...]

    def may(self, action: Action, account: Account | None = None) -> bool:
        """With no account, whether they may do it everywhere."""
        return any(action in _POWERS[grant.role] and grant.covers(account) for grant in self.grants)

    def require(self, action: Action, account: Account | None = None) -> None:
        if not self.may(action, account):
            raise forbidden(action)

    def scopes(self, action: Action) -> list[Account] | None:
        """The accounts from which they may do it, or None for everywhere."""
        if self.may(action):
            return None
        return [grant.account for grant in self.grants if grant.account and action in _POWERS[grant.role]]

    def accounts(self, action: Action, everything: list[Account]) -> Iterator[Account]:
        """Those where they may do it, each once. `everything` are the organisations."""
        scopes = self.scopes(action)
        found = {account.id: account for top in (everything if scopes is None else scopes) for account in top.walk()}
        return (account for account in found.values() if scopes is None or self.may(action, account))

    def is_guest_of(self, account: Account) -> bool:
        """Whether a proxy admin made them a member there, whatever Slurm says."""
        return any(
            one.role == "member" and one.provenance == "proxy_admin" and one.covers(account) for one in self.grants
        )

    def is_placed_in(self, org: str, provenances: tuple[Provenance, ...]) -> bool:
        """Whether they work in that organisation. A role on the organisation itself is authority, not a place."""
        return any(
            grant.account
            and grant.account.org == org
            and (grant.account.team or grant.provenance == "slurm")
            and grant.provenance in provenances
            for grant in self.grants
        )


MASTER = Principal(None, (Grant("proxy_admin", None, "proxy_admin"),))


def forbidden(action: Action) -> Refusal:
    return Refusal(
        403,
        "forbidden",
        f"You may not {action.value}. Check the names that you gave; `llmflow whoami` shows your roles.",
    )


def action_to_grant(role: Role) -> Action:
    """What granting or removing a role takes, on the role's own scope."""
    return Action.ADMINISTER if role in UNSCOPED else Action.APPOINT if role.endswith("_admin") else Action.MANAGE
