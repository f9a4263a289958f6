"""The request path, for every API. `serve` reads top to bottom as its steps."""

from collections.abc import Callable
from time import perf_counter

import trio

from llmflow.dialects.dialect import Dialect
from llmflow.dialects.rebuilding import Request, find_model
from llmflow.errors import Refusal
from llmflow.fairshare.tickets import Lane
from llmflow.gateway.affinity import prefix_marks
from llmflow.gateway.callers import Caller
from llmflow.gateway.exchange import CLIENT_LEFT, Exchange, Reclaimed
from llmflow.gateway.intake import Intake
from llmflow.gateway.metrics import Tallies
from llmflow.gateway.reading import EngineFailure
from llmflow.gateway.relay import relay
from llmflow.gateway.reply import KEEP_ALIVE, Answer, Reply
from llmflow.gateway.site import Site
from llmflow.gateway.upstreams import Upstream
from llmflow.identity.keys import Key
from llmflow.ledger.ledger import Ledger
from llmflow.wire.calls import Call
from llmflow.wire.client import Stale


class RequestPath:
    def __init__(self, site: Site, ledger: Ledger, tallies: Tallies) -> None:
        self.site = site  # a reload replaces it, so it is read again after every wait
        self.exchanges: set[Exchange] = set()
        self.wakers: dict[str, Callable[[], Refusal]] = {}  # for each model that can be left with no instance
        self._ledger = ledger
        self._tallies = tallies
        self._intake = Intake()

    async def serve(self, dialect: Dialect, key: Key, call: Call) -> None:
        received_at, site, reply = perf_counter(), self.site, Reply(call, dialect)
        try:
            caller = site.callers.admit(key, call)
            request = await self._intake.read(dialect, call, caller, site.max_body_bytes)
            if site is not self.site:
                caller = self.site.callers.admit(key, call)
                find_model(request.model, caller.models)
            exchange = self._admit(dialect, request, caller, call)
            exchange.lane.scheduler.submit(exchange, exchange.arrived_at)
        except Refusal as refusal:
            reply.finish(self._refuse(refusal, dialect))
            return

        overhead, answer = perf_counter() - received_at, None
        self.exchanges.add(exchange)
        if exchange.stream:
            reply.keep_alive_at = exchange.arrived_at + KEEP_ALIVE
        try:
            while answer is None:
                upstream = exchange.instance or await self._wait_for_slots(exchange, reply)
                reclaims = exchange.reclaims
                try:
                    answer = await relay(exchange, upstream, reply, self.site.limits)
                except (Reclaimed, Stale):
                    pass
                except EngineFailure as failure:
                    if exchange.reclaims == reclaims:  # or it lost these slots before it could hear of the failure
                        answer = self._retry_or_give_up(exchange, upstream, failure)
        except Refusal as refusal:
            reply.headers = exchange.describe()
            answer = self._refuse(refusal, dialect)
        finally:
            # Once, however it ended. The record comes before the answer's last byte, and the rest after.
            now = trio.current_time()
            record = exchange.record(answer.status if answer else CLIENT_LEFT, now)
            self._ledger.write(record)
            if answer:
                reply.finish(answer)
            self.exchanges.remove(exchange)
            exchange.interruption = None  # its traceback leads back to the exchange
            if record.status == 200 and exchange.instance:
                exchange.instance.answered(record.completion_tokens, record.slot_us, now)
            exchange.lane.scheduler.finish(exchange, now)
            self._tallies.count(record, overhead)

    def turn_waiters_away(self, lane: Lane, why: Callable[[], Refusal]) -> None:
        for exchange in self.exchanges:
            if exchange.lane is lane and exchange.instance is None:
                exchange.interrupt(why())

    def _admit(self, dialect: Dialect, request: Request, caller: Caller, call: Call) -> Exchange:
        if self._ledger.full:
            message = "Usage cannot be recorded at the moment, so no new request is taken. Tell the operator."
            raise Refusal(503, "accounting_unavailable", message, retry_after=30)
        route, asked = self.site.routes[request.model], call.request.headers.get(b"x-llmflow-class")
        if not route.upstreams:
            raise self.wakers[route.name]()
        batch = (asked is not None and _is_batch(asked)) or route.batch or caller.batch
        exchange = Exchange(
            route.lane,
            caller.account,
            caller.member,
            request.width,
            request.kv_estimate,
            len(request.rest),
            batch,
            request.demand.stream,
            dialect=dialect,
            request=request,
            route=route,
            caller=caller,
            arrived_at=trio.current_time(),
        )
        if route.affinity:
            exchange.marks = prefix_marks(request, caller.salt)
            exchange.preferred = route.affinity.holder(exchange.marks)
        return exchange

    async def _wait_for_slots(self, exchange: Exchange, reply: Reply) -> Upstream:
        waits = self.site.settings.fairshare
        patience = waits.batch_wait if exchange.batch else waits.interactive_wait
        while exchange.instance is None:
            if isinstance(exchange.interruption, Refusal):
                raise exchange.interruption
            now, give_up_at = trio.current_time(), exchange.waiting_since + patience - exchange.waited
            if now >= give_up_at:
                message = f"{exchange.route.name} had no slot for this request within {patience:g} s. Try again."
                raise Refusal(429, "queue_timeout", message, retry_after=30)
            if now >= reply.keep_alive_at:
                reply.headers = exchange.describe()
                await reply.keep_alive(now)
                continue
            exchange.wakeup = trio.Event()
            with trio.move_on_at(min(give_up_at, reply.keep_alive_at)):
                await exchange.wakeup.wait()
        return exchange.instance

    def _retry_or_give_up(self, exchange: Exchange, upstream: Upstream, failure: EngineFailure) -> Answer | None:
        """Returns None if the exchange is to try another instance."""
        now, settings = trio.current_time(), self.site.settings
        exchange.avoided = failed = [*exchange.avoided, upstream]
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
        exchange.lane.scheduler.retry(exchange, now)
        return None

    def _refuse(self, refusal: Refusal, dialect: Dialect) -> Answer:
        self._tallies.denied[refusal.code] += 1
        return Answer.refusing(refusal, dialect)


def _is_batch(asked: bytes) -> bool:
    """A client may lower its class. Asking for `interactive` raises nothing."""
    if asked.lower() not in (b"batch", b"interactive"):
        raise Refusal(400, "invalid_class", 'X-Llmflow-Class must be "interactive" or "batch".')
    return asked.lower() == b"batch"
