"""Which of a model's instances a request runs on."""

from collections.abc import Iterable

from llmflow.fairshare.instances import EngineLoad, Instance
from llmflow.fairshare.tickets import Lane, Ticket

HEADROOM = 0.03
KV_FOR_STREAMS = 0.94


def measure_lane(lane: Lane, capacity: int) -> None:
    """Derive a lane's figures from its usable instances, within a scheduler of `capacity` slots."""
    lane.slots = min(capacity, sum(instance.limit for instance in lane.usable))
    lane.widest = max((instance.limit for instance in lane.usable), default=1)
    lane.headroom = max(1, round(HEADROOM * lane.slots)) if lane.slots > 1 else 0
    # Whoever fills a model, by its slots or by its cache, weighs as much as the whole capacity.
    lane.slot_weight = capacity / lane.slots if lane.slots else 1
    known = bool(lane.usable) and all(instance.kv_per_token for instance in lane.usable)
    lane.token_weight = capacity / sum(1 / instance.kv_per_token for instance in lane.usable) if known else 0


def choose_instance(ticket: Ticket, leave_kv_room: bool) -> Instance | None:
    """The instance that has the prompt cached unless it is overloaded, or else the least loaded with room."""
    kv_limit = KV_FOR_STREAMS if leave_kv_room else 1
    with_room = []
    for instance in ticket.lane.usable:
        if not instance.running or (
            instance.running + ticket.slots <= instance.limit
            and (instance.tokens + ticket.tokens) * instance.kv_per_token <= kv_limit
        ):
            with_room.append(instance)
    if len(with_room) <= 1:
        return with_room[0] if with_room else None
    least, preferred = least_loaded(ticket, with_room), ticket.preferred
    if preferred and preferred in with_room and preferred not in ticket.avoided:
        even_load = least.running * preferred.limit / least.limit
        if preferred.running <= 1.5 * even_load + 4:
            return preferred
    return least


def count_as_waiting(tickets: Iterable[Ticket], load: EngineLoad, now: float) -> None:
    """While an engine reports a queue, the requests that overflowed into it are waiting, and are not to be billed.

    It takes them in order, so the youngest are the ones. With a full cache its queue may be preempted streams instead.
    """
    queued = load.waiting
    for ticket in sorted(tickets, key=lambda one: (one.priority, one.number), reverse=True):
        if not ticket.committed and queued > 0:
            queued -= ticket.slots
            if ticket.overflowed and (ticket.stream or load.kv_usage < KV_FOR_STREAMS):
                ticket.waited += now - ticket.started_at
                ticket.started_at = now


def least_loaded(ticket: Ticket, instances: Iterable[Instance]) -> Instance:
    """Equal loads take turns."""
    return min(instances, key=lambda one: (one in ticket.avoided, one.running / one.limit, one.last_ticket))
