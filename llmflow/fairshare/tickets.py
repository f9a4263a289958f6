"""A request as the scheduler sees it, and the lane of the model that it asks for."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from llmflow.fairshare.accounts import Account
from llmflow.fairshare.instances import Instance

if TYPE_CHECKING:
    from llmflow.fairshare.nodes import Node
    from llmflow.fairshare.scheduler import Scheduler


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


class Ticket:
    """Waits while `instance` is None. Subclasses are told when that changes."""

    leaf: "Node"
    number: int  # its place in the queue, which it keeps when it is reclaimed
    waiting_since: float

    instance: Instance | None = None
    preferred: Instance | None = None  # has the prompt cached
    avoided: Collection[Instance] = ()  # have failed it
    committed = False  # the client has seen part of the answer
    borrowed = False
    priority = 0
    slots = 0
    weight = 0.0
    started_at = 0.0
    waited = 0.0
    reclaims = 0
    reclaimed_in = 0  # the scheduler's round

    def __init__(
        self,
        lane: Lane,
        account: Account,
        member: str,
        width: int = 1,
        tokens: int = 0,
        size: int = 0,
        batch: bool = False,
        stream: bool = False,
    ) -> None:
        self.lane = lane
        self.account = account
        self.member = member  # a person, or a key that has no owner
        self.width = width
        self.tokens = tokens
        self.size = size
        self.batch = batch
        self.stream = stream

    def on_start(self) -> None:
        """It has its slots. Do not call the scheduler from here."""

    def on_reclaim(self, instance: Instance, now: float) -> None:
        """Its slots were taken and it waits again. Stop the engine's work before returning."""
