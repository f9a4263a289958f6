"""What a key may do, and whom its request is charged to. It is worked out once, and kept until anything changes."""

import base64
import hmac
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import unquote

from llmflow.config.access import Network, parse_network
from llmflow.config.credentials import cache_salt_key
from llmflow.config.settings import Settings
from llmflow.dialects.rebuilding import ModelRules
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import SLURM, Account, AccountTree, account_id
from llmflow.identity.account_rules import AccountRow
from llmflow.identity.directory import Directory
from llmflow.identity.keyring import MAX_VALID
from llmflow.identity.keys import Key, member
from llmflow.identity.networks import check_networks, client_address
from llmflow.identity.roles import Action
from llmflow.ledger.records import Series
from llmflow.wire.calls import Call

if TYPE_CHECKING:
    from llmflow.gateway.site import Route

MAX_TAGS = 16
# A display name is its owner's to choose, so Open WebUI's X-OpenWebUI-User-Name names nobody.
END_USER_HEADERS = (b"x-llmflow-user", b"x-openwebui-user-email")

_Said = tuple[bytes | None, bytes | None, bytes | None]  # a request's project, tags and end user


class Caller:
    __slots__ = (
        "_series",
        "account",
        "batch",
        "key",
        "member",
        "models",
        "networks",
        "person",
        "salt",
        "tags",
        "watched",
    )

    def __init__(self, key: Key, account: Account, person: str | None, tags: tuple[str, ...]) -> None:
        self.key = key
        self.account = account
        self.person = person
        self.tags = tags
        self.member = member(person, key.id)
        self.batch = key.request_class == "batch"
        self.salt = b""
        self.models: Mapping[str, ModelRules] = {}  # by name and alias
        self.networks: list[list[Network]] = []
        self.watched = False  # each request's time and address must be checked
        self._series: dict[tuple[Route, bool], Series] = {}

    def series(self, route: "Route", batch: bool) -> Series:
        series = self._series.get((route, batch))
        if series is None:
            account, request_class = self.account, "batch" if batch else "interactive"
            who = (account.org, account.team, account.project, self.person, self.key.id)
            what = (route.name, route.pool, request_class, route.unit)
            series = self._series[route, batch] = Series(*who, *what, account.lab, self.tags)
        return series


class Callers:
    def __init__(
        self, settings: Settings, accounts: AccountTree, directory: Directory, models: Mapping[str, ModelRules]
    ) -> None:
        self._settings = settings
        self._accounts = accounts
        self._directory = directory
        self._models = models
        self._salt_key = cache_salt_key(settings).encode()
        self._project_header = settings.attribution.project_header.lower().encode()
        self._tags_header = settings.tags.header.lower().encode()
        self._known: dict[Key | tuple[Key, _Said], Caller] = {}

    def forget(self) -> None:
        self._known.clear()

    def admit(self, key: Key, call: Call) -> Caller:
        """Raises `Refusal`."""
        headers = call.request.headers
        if self._project_header in headers or self._tags_header in headers or key.front_end:
            end_user = next(filter(None, map(headers.get, END_USER_HEADERS)), None) if key.front_end else None
            said = (headers.get(self._project_header), headers.get(self._tags_header), end_user)
            caller = self._known.get((key, said)) or self._work_out((key, said), key, said)
        else:
            caller = self._known.get(key) or self._work_out(key, key, (None, None, None))
        if caller.watched:
            _check_expiry(key)
            address = client_address(call.peer[0], call.request.fields, self._settings.trusted_proxies)
            check_networks(address, *caller.networks)
        return caller

    def _work_out(self, name: Key | tuple[Key, _Said], key: Key, said: _Said) -> Caller:
        project, tags, end_user = (unquote(value.decode(errors="replace")).strip() if value else "" for value in said)
        _check_expiry(key)
        own = self._accounts.resolve(key.account)
        if own is None:
            gone = key.account.replace(SLURM, "Slurm account ").replace(":", " ", 1)
            raise Refusal(403, "account_removed", f"This key's {gone} no longer exists. Ask for a new key.")
        own.check_use(key.person, as_member=key.account.startswith(SLURM))
        self._accounts.check_below_slurm(own, key.person, key.needs_association)
        person, account = self._end_user(end_user, own) if end_user else (key.person, own)
        account = self._project(project, own, person) if project else self._default_project(account, person)
        self._accounts.check_below_slurm(account, person, needs_association=False)
        if self._directory.is_closed(account) or any(map(self._directory.is_disabled, (person, key.person))):
            raise Refusal(403, "disabled", "This key's account or person is disabled. Ask your admin.")

        caller = Caller(key, account, person, self._tags(tags, key))
        # Naming a project never sheds the rules of the key's own account.
        rules: list[Key | AccountRow] = [key, *self._directory.rows_above(account), *self._directory.rows_above(own)]
        caller.models = allowed_models(self._models, (rule.models for rule in rules))
        networks = [self._settings.routes.inference.allow, *(list(map(parse_network, rule.cidrs)) for rule in rules)]
        caller.networks = list(filter(None, networks))
        caller.watched = bool(caller.networks or key.expires_at)
        caller.salt = self._salt(caller)
        if len(self._known) >= MAX_VALID:
            self._known.clear()
        if sum(map(len, filter(None, said))) <= 1024:
            self._known[name] = caller
        return caller

    def _may_use(self, person: str | None, account: Account) -> bool:
        """A mirrored account takes an association with it."""
        if account.mirrored:
            return account.serves(person)
        return not person or self._directory.principal(person, self._accounts).may(Action.USE, account)

    def _project(self, path: str, own: Account, person: str | None) -> Account:
        """By its path in the key's team, or by its name in Slurm. Every refusal is the same."""
        account = self._accounts.by_id.get(account_id(None, own.team, path)) or self._accounts.mirrored.get(
            path.lower()
        )
        if account and account.project and account.is_within(own):
            allowed = account is own or self._may_use(person, account)
            if allowed and not self._directory.is_closed(account):
                return account
        raise Refusal(
            403, "project", "That project is not allowed for this key. Check its name, and that you are in it."
        )

    def _default_project(self, account: Account, person: str | None) -> Account:
        default = self._settings.attribution.default_project
        if default and account.team and not account.project:
            project = self._accounts.by_id.get(account_id(None, account.team, default))
            if project and not self._directory.is_closed(project) and (not project.mirrored or project.serves(person)):
                return project
        return account

    def _end_user(self, name: str, own: Account) -> tuple[str, Account]:
        """The person, and their own account within the key's, which is charged."""
        for person in dict.fromkeys([name, name.lower()]):
            grants = self._directory.principal(person, self._accounts).grants
            places = [
                grant.account
                for grant in grants
                if grant.account and grant.role in ("member", "team_admin") and grant.account.is_within(own)
            ]
            places = [place for place in places if place.admits(person)]
            if places:
                default = self._accounts.default_accounts.get(person)
                return person, next((place for place in places if place.name == default), places[0])
        raise Refusal(403, "end_user", f"{name[:128]!r} is not among the people of {own}. Ask its admin to add you.")

    def _tags(self, listed: str, key: Key) -> tuple[str, ...]:
        tags, allowed = set(listed.replace(",", " ").split()), self._settings.tags.allowed
        if len(tags) > MAX_TAGS or not tags <= {*allowed, *key.tags}:
            remedy = f"Choose up to {MAX_TAGS} among: {', '.join(allowed)}." if allowed else "This gateway allows none."
            raise Refusal(
                400, "tag_not_allowed", f"{self._settings.tags.header} has a tag that is not allowed. {remedy}"
            )
        return tuple(sorted({*tags, *key.tags}))

    def _salt(self, caller: Caller) -> bytes:
        """Stable for a scope, or nothing would be cached, and unguessable, or a client could borrow another's."""
        account, key = caller.account, caller.key
        scope = {
            "org": account_id(account.org, None, None),
            "team": account_id(account.org, account.team, None),
            "key": f"key:{key.id}/{caller.person}" if key.front_end else f"key:{key.id}",
        }.get(self._settings.cache_isolation)
        if scope is None:
            return b""
        return base64.urlsafe_b64encode(hmac.digest(self._salt_key, scope.encode(), "sha256")).rstrip(b"=")


def allowed_models(models: Mapping[str, ModelRules], lists: Iterable[list[str]]) -> Mapping[str, ModelRules]:
    """Those that are in every list that is not empty, under all their names."""
    for listed in filter(None, lists):
        allowed = {models[name].name for name in listed if name in models}
        models = {name: model for name, model in models.items() if model.name in allowed}
    return models


def _check_expiry(key: Key) -> None:
    if key.expires_at and time.time() >= key.expires_at.timestamp():
        message = f"This key expired, or was replaced, at {key.expires_at:%Y-%m-%d %H:%M %Z}. Get a new one."
        raise Refusal(401, "expired_api_key", message)
