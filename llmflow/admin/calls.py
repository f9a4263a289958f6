"""One call to the admin API: who makes it, and the changes that it commits together with their audit entries."""

import re
import secrets
from collections.abc import Callable, Collection
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

import msgspec
import trio
from fastapi import Depends, Request
from starlette.types import Receive, Scope

from llmflow.audit.chain import append
from llmflow.audit.events import Event
from llmflow.cluster.supervisor import Supervisor
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account
from llmflow.gateway.core import Gateway
from llmflow.identity import account_rules, keys, people
from llmflow.identity.networks import client_address
from llmflow.identity.roles import Action, Principal, forbidden
from llmflow.store.database import Connection, StoreUnavailable

TIMEOUT = 10
MAX_BODY_BYTES = 64 << 10
NOBODY = Principal("", ())

State = TypeVar("State")
Result = TypeVar("Result")

_SECRET = re.compile(r"llm[fa]-[\w-]{30,}")
_PLAIN_TOKEN = re.compile(rb"[\w.-]{1,128}")


class AdminCall:
    def __init__(self, gateway: Gateway, scope: Scope, receive: Receive) -> None:
        self.gateway = gateway
        self.principal = NOBODY
        self.body = b""
        self.audited = scope["method"] in ("GET", "HEAD", "OPTIONS")
        peer = scope["client"][0] if scope.get("client") else "local"
        self.address = client_address(peer, scope["headers"], gateway.site.settings.trusted_proxies)
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        self.request_id = _hidden(given.decode()) if _PLAIN_TOKEN.fullmatch(given) else secrets.token_hex(16)
        self.target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode("latin-1")
        self._scope = scope
        self._unread: Request | None = Request(scope, receive)

    async def read_body(self, limit: int = MAX_BODY_BYTES) -> bytes:
        if self._unread:
            request, self._unread, body = self._unread, None, bytearray()
            async with aclosing(request.stream()) as pieces:
                async for piece in pieces:
                    body += piece
                    if len(body) > limit:
                        raise Refusal(413, "body_too_large", f"The body is larger than the limit of {limit} bytes.")
            self.body = bytes(body)
        return self.body

    def account(
        self, action: Action, org: str | None = None, team: str | None = None, project: str | None = None
    ) -> Account:
        """The account, if the caller may do that there. To most callers, one that does not exist is just forbidden."""
        try:
            account = self.gateway.site.accounts.find(org, team, project)
        except Refusal as refusal:
            if refusal.status == 404 and not self.principal.may(Action.SEE):
                if project and team:  # it may be a typing mistake in their own team
                    self.account(action, org, team)
                    raise Refusal(404, "account_not_found", f'"{team}" has no project "{project}".') from None
                raise forbidden(action) from None
            raise
        self.principal.require(action, account)
        return account

    async def read(self, query: Callable[[Connection], Result]) -> Result:
        return await self.gateway.database.run(query, TIMEOUT)

    async def change_user(self, name: str, work: Callable[[Connection], Result]) -> Result:
        def read(connection: Connection) -> people.User | None:
            return next(iter(people.read_users(name, connection)), None)

        return await self._commit(read, lambda _, connection: work(connection), self.gateway.user_changed, name)

    async def change_account(
        self, reference: str, work: Callable[[account_rules.AccountRow, Connection], account_rules.AccountRow]
    ) -> None:
        """`work` returns the row as it should be."""

        def read(connection: Connection) -> account_rules.AccountRow | None:
            return next(iter(account_rules.read_accounts(reference, connection)), None)

        def put(before: account_rules.AccountRow | None, connection: Connection) -> None:
            account_rules.put_account(work(before or account_rules.AccountRow(reference), connection), connection)

        await self._commit(read, put, self.gateway.account_changed, reference)

    async def change_key(
        self, key_id: str, work: Callable[[keys.Key | None, Connection], Result], *also: str
    ) -> Result:
        """`also` are actions that the gateway's own changes of this kind are audited as."""
        with self.gateway.keyring.changing(key_id):
            return await self._commit(partial(keys.find_key, key_id), work, None, key_id, also)

    def event(self, status: int, before: object = None, after: object = None) -> Event:
        route, body = self._scope.get("route"), None
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            body = msgspec.json.decode(_hidden(self.body[:MAX_BODY_BYTES].decode()))
        roles = (f"{grant.role}:{grant.account}" if grant.account else grant.role for grant in self.principal.grants)
        return Event(
            "admin",
            f"{self._scope['method']} {route.path if route else '?'}",
            "master key" if self.principal.person is None else self.principal.person,
            tuple(roles),
            _hidden(unquote(self.target)),
            status,
            self.address,
            self.request_id,
            _without_digests(msgspec.to_builtins(before)),
            _without_digests(msgspec.to_builtins(after)),
            body,
        )

    async def _commit(
        self,
        read: Callable[[Connection], State | None],
        work: Callable[[State | None, Connection], Result],
        remember: Callable[[State], None] | None,
        subject: str,
        also: Collection[str] = (),
    ) -> Result:
        def transaction(connection: Connection) -> tuple[Result, State | None]:
            before = read(connection)
            result = work(before, connection)
            after = read(connection)
            event = self.event(self._scope["route"].status_code or 200, before, after)
            if subject not in event.target:
                event = msgspec.structs.replace(event, target=f"{event.target} {subject}")
            append([event, *(msgspec.structs.replace(event, action=name, target=subject) for name in also)], connection)
            return result, after

        with trio.move_on_after(TIMEOUT):
            async with self.gateway.changing:
                with trio.CancelScope(shield=True):  # a caller who leaves must not part the memory from the store
                    try:
                        result, after = await self.gateway.database.run(transaction, TIMEOUT)
                    except StoreUnavailable:
                        self.gateway.doubt_directory()
                        raise
                    self.audited = True
                    if remember and after:
                        remember(after)
                    return result
        raise StoreUnavailable("earlier changes are still waiting for it")


def _hidden(text: str) -> str:
    """People do paste a secret where its id belongs."""
    return _SECRET.sub("[secret]", text)


def _without_digests(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_digests(one) for name, one in value.items() if "digest" not in name and one is not None}
    return list(map(_without_digests, value)) if isinstance(value, list) else value


async def _of_request(request: Request) -> AdminCall:
    return request.scope["admin_call"]  # type: ignore[no-any-return]


async def _supervisor(request: Request) -> Supervisor:
    return request.app.state.slurm  # type: ignore[no-any-return]


Call = Annotated[AdminCall, Depends(_of_request)]
Slurm = Annotated[Supervisor, Depends(_supervisor)]
