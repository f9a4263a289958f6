"""The request path, for every API. `serve` reads top to bottom as its steps."""

import os

import trio
from starlette.types import Receive, Scope, Send

from llmflow.dialects.dialect import Dialect
from llmflow.dialects.rebuilding import find_model
from llmflow.errors import Refusal
from llmflow.gateway.affinity import prefix_marks
from llmflow.gateway.exchange import CLIENT_LEFT, Exchange, Reclaimed
from llmflow.gateway.intake import Intake
from llmflow.gateway.metrics import Tallies
from llmflow.gateway.relay import EngineFailure, relay
from llmflow.gateway.reply import KEEP_ALIVE, Answer, Reply
from llmflow.gateway.site import Site
from llmflow.gateway.upstreams import Upstream
from llmflow.ledger.ledger import Ledger


class RequestPath:
    def __init__(self, site: Site, ledger: Ledger, tallies: Tallies) -> None:
        self.site = site  # a reload replaces it, so it is read again after every wait
        self.exchanges: set[Exchange] = set()
        self._ledger = ledger
        self._tallies = tallies
        self._intake = Intake()

    async def serve(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, received_at = os.urandom(16).hex(), trio.current_time()
        reply = Reply(dialect, send, [(b"x-request-id", request_id.encode())])
        try:
            exchange = await self._admit(dialect, scope, receive, reply)
            arrived_at = trio.current_time()
            exchange.lane.scheduler.submit(exchange, arrived_at)
        except Refusal as refusal:
            await reply.finish(self._refuse(refusal, dialect))
            return

        self.exchanges.add(exchange)
        if exchange.stream:
            reply.keep_alive_at = arrived_at + KEEP_ALIVE
        status = CLIENT_LEFT
        try:
            try:
                answer = await self._get_answer(exchange, reply)
            except Refusal as refusal:
                answer = self._refuse(refusal, dialect)
            status = answer.status
        finally:
            # Once, however it ended, and before the answer's last byte.
            now = trio.current_time()
            self.exchanges.remove(exchange)
            record = exchange.record(request_id, status, arrived_at, now)
            self._ledger.write(record)
            if status == 200 and exchange.instance:
                exchange.instance.answered(record.completion_tokens, record.slot_us / 1e6)
            exchange.lane.scheduler.finish(exchange, now)
            self._tallies.count(record, arrived_at - received_at)
        await reply.finish(answer)

    async def _admit(self, dialect: Dialect, scope: Scope, receive: Receive, reply: Reply) -> Exchange:
        key, site = scope["principal"], self.site
        limit = site.settings.limits.max_body_bytes
        request = await self._intake.read(dialect, scope, receive, site.caller(key), site.rules, limit)
        site = self.site
        route = site.routes[find_model(request.model, site.rules).name]
        reply.headers.append((b"x-llmflow-model", route.name.encode()))
        if request.dropped:
            reply.headers.append((b"x-llmflow-dropped", request.dropped.encode()))
        if self._ledger.full:
            message = "Usage cannot be recorded at the moment, so no new request is taken. Tell the operator."
            raise Refusal(503, "accounting_unavailable", message, retry_after=30)
        batch = _asks_for_batch(scope) or route.batch or key.request_class == "batch"
        exchange = Exchange(dialect, request, route, site.caller(key), batch)
        if len(route.upstreams) > 1:
            exchange.marks = prefix_marks(request, exchange.caller.salt)
            exchange.preferred = route.affinity.holder(exchange.marks)
        return exchange

    async def _get_answer(self, exchange: Exchange, reply: Reply) -> Answer:
        failed: list[Upstream] = []
        while True:
            upstream = exchange.instance or await self._wait_for_slots(exchange, reply)
            if isinstance(exchange.interruption, Refusal):
                raise exchange.interruption
            exchange.interruption = None
            reply.slot_headers = [
                (b"x-llmflow-borrowed", b"true" if exchange.borrowed else b"false"),
                (b"x-llmflow-wait-ms", b"%d" % (exchange.waited * 1000)),
            ]
            if exchange.marks:
                exchange.route.affinity.remember(exchange.marks, upstream)
            settings, reclaims = self.site.settings, exchange.reclaims
            try:
                return await relay(exchange, upstream, reply, settings.limits)
            except Reclaimed:
                pass
            except EngineFailure as failure:
                if exchange.reclaims != reclaims:  # it lost these slots before it could hear of the failure
                    continue
                now = trio.current_time()
                failed.append(upstream)
                delivered = exchange.committed and exchange.stream
                if not delivered:
                    exchange.discard_attempt(upstream, now)
                    exchange.lane.scheduler.commit(exchange)  # what follows may set off reclaiming
                upstream.failed(str(failure), failure.certain, settings.health.cooldown, now)
                others = any(other not in failed for other in exchange.lane.usable)
                if delivered or not others or len(failed) > settings.limits.retries:
                    if isinstance(failure.answer, Refusal):
                        raise failure.answer from None
                    return failure.answer
                upstream.retries += 1
                exchange.avoided = failed
                exchange.lane.scheduler.retry(exchange, now)

    async def _wait_for_slots(self, exchange: Exchange, reply: Reply) -> Upstream:
        waits = self.site.settings.fairshare
        patience = waits.batch_wait if exchange.batch else waits.interactive_wait
        reply.slot_headers = []
        while exchange.instance is None:
            if isinstance(exchange.interruption, Refusal):
                raise exchange.interruption
            now, give_up_at = trio.current_time(), exchange.waiting_since + patience - exchange.waited
            if now >= give_up_at:
                message = f"{exchange.route.name} had no slot for this request within {patience:g} s. Try again."
                raise Refusal(429, "queue_timeout", message, retry_after=30)
            if now >= reply.keep_alive_at:
                await reply.keep_alive(now)
                continue
            exchange.wakeup = trio.Event()
            with trio.move_on_at(min(give_up_at, reply.keep_alive_at)):
                await exchange.wakeup.wait()
        return exchange.instance

    def _refuse(self, refusal: Refusal, dialect: Dialect) -> Answer:
        self._tallies.denied[refusal.code] += 1
        return Answer.refusing(refusal, dialect)


def _asks_for_batch(scope: Scope) -> bool:
    """A client may lower its class. Asking for `interactive` raises nothing."""
    asked = scope["named_headers"].get(b"x-llmflow-class")
    if asked is not None and asked.lower() not in (b"batch", b"interactive"):
        raise Refusal(400, "invalid_class", 'X-Llmflow-Class must be "interactive" or "batch".')
    return asked is not None and asked.lower() == b"batch"
