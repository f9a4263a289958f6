"""A request as the scheduler sees it, and the lane of the model that it asks for."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import msgspec

from llmflow.fairshare.accounts import Account
from llmflow.fairshare.instances import Instance

if TYPE_CHECKING:
    from llmflow.fairshare.nodes import Node
    from llmflow.fairshare.scheduler import Scheduler

_UNTIL_SUBMITTED: Any = None


class Lane:
    """One model's instances. A request runs on these, and takes slots back from these alone."""

    scheduler: "Scheduler"

    def __init__(self, instances: list[Instance]) -> None:
        self.instances = instances
        self.usable: list[Instance] = []
        self.slots = self.widest = self.headroom = 0
        # What a sequence and a token weigh against a reservation, in slots.
        self.slot_weight, self.token_weight = 1.0, 0.0
        self.waiting = 0
        self.batch: dict[Account, dict[Ticket, None]] = {}  # reclaimable, youngest last
        self.spare: dict[Ticket, None] = {}  # likewise, of the accounts that live on spare slots


class Ticket(msgspec.Struct, eq=False, gc=False):
    """Waits while `instance` is None. Subclasses are told when that changes.

    It is not garbage-collected, which makes its fields faster: leave no cycle through it once it is finished.
    """

    lane: Lane
    account: Account
    member: str  # a person, or a key that has no owner
    width: int = 1
    tokens: int = 0
    size: int = 0
    batch: bool = False
    stream: bool = False
    preferred: Instance | None = None  # has the prompt cached
    avoided: Collection[Instance] = ()  # have failed it

    # The scheduler's.
    leaf: "Node" = _UNTIL_SUBMITTED
    number: int = 0  # its place in the queue, which it keeps when it is reclaimed
    instance: Instance | None = None
    committed: bool = False  # the client has seen part of the answer
    borrowed: bool = False
    overflowed: bool = False  # it was sent to an engine that was full
    priority: int = 0
    slots: int = 0
    weight: float = 0.0
    waiting_since: float = 0.0
    started_at: float = 0.0
    waited: float = 0.0
    reclaims: int = 0
    reclaimed_in: int = 0  # the scheduler's round

    def on_start(self) -> None:
        """It has its slots. Do not call the scheduler from here."""

    def on_reclaim(self, instance: Instance, now: float) -> None:
        """Its slots were taken and it waits again. Stop the engine's work before returning."""
