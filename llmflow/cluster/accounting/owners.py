"""Says whose a Slurm job is: the service's, a partner's, or nobody's that is known. No I/O but a token's file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from llmflow.cluster.accounting.table import AccountingError
from llmflow.cluster.reading import source_of
from llmflow.cluster.sources.source import SlurmError
from llmflow.config.mirror import Mirror
from llmflow.config.settings import Settings
from llmflow.config.sharing import account_tree
from llmflow.config.slurm import ModelJobs


class Owner(NamedTuple):
    kind: Literal["partner", "service", "unmapped"]
    name: str = ""  # of the organisation, or of the account


SERVICE = Owner("service")


def may_be(printed: str, name: str) -> bool:
    """sacct's and sreport's fixed columns cut a long name, and end it with a +."""
    return printed == name or (printed.endswith("+") and name.startswith(printed[:-1]))


def lineage(account: str, parents: Mapping[str, str]) -> Iterator[str]:
    """The account, then those above it."""
    for _ in range(len(parents) + 1):
        yield account
        if not (account := parents.get(account, "")):
            return


class Owners:
    """Slurm's account names are in lower case, and so are all those that it is given."""

    def __init__(self, settings: Settings, mirror: Mirror | None, parents: Mapping[str, str]) -> None:
        tree = account_tree(settings, mirror)
        self.partners = [org.name for org in tree.orgs]
        self.mixed: set[str] = set()  # accounts in which the service's jobs could not be told from a partner's
        self.parents = parents
        by_name = {name.lower(): name for name in self.partners}
        stated = settings.slurm.accounts if settings.slurm else {}
        # An account that is mapped to a name that no organisation has stays unmapped, where the report shows it.
        self._anchors = by_name | {account.lower(): by_name.get(org.lower(), "") for account, org in stated.items()}
        namesakes = defaultdict[str, set[str]](set)
        for account in tree.by_id.values():
            namesakes[account.name.lower()].add(account.org)
        self._namesakes = {name: orgs.pop() for name, orgs in namesakes.items() if len(orgs) == 1}
        self._serving = defaultdict[str, list[ModelJobs]](list)
        for rules in filter(None, (model.slurm for model in settings.model.values())):
            for name in rules.accounts:
                self._serving[name.lower()].append(rules)
        self._cluster = settings.slurm
        self._found: dict[tuple[str, str | None], Owner] = {}

    def serves(self, printed: str) -> bool:
        """Whether the service may have jobs in this account."""
        return any(may_be(printed.strip().lower(), name) for name in self._serving)

    def stands_apart(self, printed: str) -> bool:
        """Whether this account decides whose its jobs are, whatever is above it."""
        return any(name in self._anchors or name in self._serving for name in self._meanings(printed))

    def of(self, account: str, user: str | None) -> Owner:
        """`user` is None where it is not known."""
        if (account, user) not in self._found:
            names = self._meanings(account)
            owners = {self._owner(name, user) for name in names}
            if len(owners) > 1 and any(owner.kind != "unmapped" for owner in owners):
                raise AccountingError(
                    f'The account "{account}" is cut short, and may be {" or ".join(names[:3])}. Make the file with -P.'
                )
            self._found[account, user] = owners.pop() if len(owners) == 1 else Owner("unmapped", account)
        return self._found[account, user]

    def heads(self, accounts: Iterable[str]) -> set[str]:
        """The partners that these accounts stand for themselves, as opposed to being somewhere below."""
        return {self._anchors[name] for name in accounts if name in self._anchors}

    @property
    def located(self) -> set[str]:
        """The partners that are known to have an account in Slurm."""
        stated = self._cluster.accounts if self._cluster else ()
        return self.heads([*self.parents, *map(str.lower, stated)])

    def _meanings(self, printed: str) -> list[str]:
        if not printed.endswith("+"):
            return [printed]
        known = {*self._anchors, *self._namesakes, *self._serving, *self.parents} - {printed}
        return sorted(name for name in known if may_be(printed, name) and not name.endswith("+")) or [printed]

    def _owner(self, account: str, user: str | None) -> Owner:
        if account in self._serving and self._is_service(account, user):
            return SERVICE
        line = list(lineage(account, self.parents))
        found = (table[name] for table in (self._anchors, self._namesakes) for name in line if name in table)
        partner = next(found, "")
        return Owner("partner", partner) if partner else Owner("unmapped", account)

    def _is_service(self, account: str, user: str | None) -> bool:
        """An account that stands for a partner holds other people's jobs too, so there the user decides."""
        rules = self._serving[account]
        a_partners = account in self._anchors or account in self._namesakes or account in self.parents.values()
        if user is None:
            if a_partners:
                self.mixed.add(account)
            return not a_partners
        if not a_partners and not all(one.users for one in rules):
            return True
        return any(may_be(user, name) for one in rules for name in one.users or self._reader(one))

    def _reader(self, rules: ModelJobs) -> list[str]:
        with suppress(SlurmError):
            return [source_of(rules.access(self._cluster)).caller() or ""]
        return []
