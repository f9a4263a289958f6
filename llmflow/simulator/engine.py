"""vLLM's scheduler, one step at a time (vllm/v1/core/sched/scheduler.py).

Each step gives every running sequence one token, then admits waiters in (priority, arrival) order while
there are slots and KV blocks. A waiter never displaces a running sequence. Only a sequence that cannot grow
preempts, and the victim is the largest (priority, arrival). Whole prompt blocks are cached under their salt,
shared while in use, and evicted oldest first. Unlike vLLM, a prompt of any length is read in one step.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Generation:
    """One sequence. `on_token` is called after each token, the last included."""

    prompt: Sequence[int]
    max_tokens: int
    on_token: Callable[["Generation"], None]
    priority: int = 0
    salt: str | None = None
    generated: int = 0
    cached_tokens: int = 0
    arrival: int = 0
    prompt_blocks: list[int] = field(default_factory=list)  # hashes, each covering all before it
    own_blocks: int = 0

    @property
    def finished(self) -> bool:
        return self.generated >= self.max_tokens

    def __lt__(self, other: "Generation") -> bool:
        return (self.priority, self.arrival) < (other.priority, other.arrival)


class Engine:
    def __init__(self, slots: int, kv_blocks: int, block_size: int = 16) -> None:
        self.slots = slots
        self.kv_blocks = kv_blocks
        self.block_size = block_size
        self.running: list[Generation] = []
        self.waiting: list[Generation] = []
        self.prompt_tokens = self.generation_tokens = self.cached_tokens = self.preemptions = 0
        self._arrivals = itertools.count()
        self._own_blocks = 0
        self._users: dict[int, int] = {}  # of each prompt block in use
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def used_blocks(self) -> int:
        return len(self._users) + self._own_blocks

    def add(self, generation: Generation) -> None:
        generation.arrival = next(self._arrivals)
        block = hash(generation.salt)
        # The last token is always computed, so it never completes a cached block.
        for end in range(self.block_size, len(generation.prompt), self.block_size):
            block = hash((block, *generation.prompt[end - self.block_size : end]))
            generation.prompt_blocks.append(block)
        heapq.heappush(self.waiting, generation)

    def abort(self, generation: Generation) -> None:
        if generation in self.running:
            self._stop(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)
            heapq.heapify(self.waiting)

    def step(self) -> None:
        preemptions = self.preemptions
        for generation in list(self.running):
            self._grow(generation)
        while self.preemptions == preemptions and self.waiting and self._fits(self.waiting[0]):
            self._start(heapq.heappop(self.waiting))
        while self._evictable and self.used_blocks + len(self._evictable) > self.kv_blocks:
            self._evictable.popitem(last=False)
        for generation in list(self.running):
            if not generation.generated:
                self.prompt_tokens += len(generation.prompt)
                self.cached_tokens += generation.cached_tokens
            generation.generated += 1
            self.generation_tokens += generation.max_tokens > 0
            if generation.finished:
                self._stop(generation)
            generation.on_token(generation)

    def _own_blocks_needed(self, generation: Generation) -> int:
        tokens = len(generation.prompt) + generation.generated
        return max(1, -(-tokens // self.block_size) - len(generation.prompt_blocks))

    def _grow(self, generation: Generation) -> None:
        while generation.own_blocks and generation.own_blocks < self._own_blocks_needed(generation):
            if self.used_blocks < self.kv_blocks:
                generation.own_blocks += 1
                self._own_blocks += 1
            else:
                victim = max(self.running)
                self._stop(victim)
                heapq.heappush(self.waiting, victim)
                self.preemptions += 1

    def _fits(self, generation: Generation) -> bool:
        if len(self.running) >= self.slots:
            return False
        unshared = sum(block not in self._users for block in generation.prompt_blocks)
        return self.used_blocks + unshared + self._own_blocks_needed(generation) <= self.kv_blocks

    def _start(self, generation: Generation) -> None:
        if not generation.generated:
            hits = itertools.takewhile(
                lambda one: one in self._users or one in self._evictable, generation.prompt_blocks
            )
            generation.cached_tokens = self.block_size * len(list(hits))
        for block in generation.prompt_blocks:
            self._evictable.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        generation.own_blocks = self._own_blocks_needed(generation)
        self._own_blocks += generation.own_blocks
        self.running.append(generation)

    def _stop(self, generation: Generation) -> None:
        self.running.remove(generation)
        self._own_blocks -= generation.own_blocks
        generation.own_blocks = 0
        for block in reversed(generation.prompt_blocks):  # so that a prefix's tail is evicted first
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self._evictable[block] = None
