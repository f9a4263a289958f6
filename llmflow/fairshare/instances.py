"""An engine instance as the scheduler sees it: its slots, its KV cache, and what its metrics teach of both.

Slots. A queue that stands in the engine while its cache has room means that it runs all it can, so that
number becomes the limit. The limit is then tested upward, less and less often while the tests fail.

KV cache. Each request comes with an estimate of its tokens. The share of the cache that one estimated token
takes starts from the cache's size, and then follows the measured usage: at once upward, and slowly downward,
as when prompts share a prefix.
"""

import math
from typing import NamedTuple

FIRST_GUESS = 256  # vLLM's usual max_num_seqs
KV_USABLE = 0.95
STANDING_SAMPLES = 3
FIRST_HOLD, LONGEST_HOLD = 5.0, 300.0
KV_MEMORY, LONGEST_SAMPLE = 20.0, 2.0


class EngineLoad(NamedTuple):
    running: int
    waiting: int
    kv_usage: float = 0
    kv_tokens: int = 0  # the cache's size, or 0 when unknown
    newcomers: int = 0  # sequences sent so lately that they may only be waiting for the next step


class Instance:
    def __init__(self, declared: int | None = None) -> None:
        self.declared = declared
        self.available = True
        self.limit = declared or FIRST_GUESS  # set by the scheduler
        self.running = 0
        self.tokens = 0
        self.last_ticket = 0
        self.learned: int | None = None
        self.kv_per_token = 0.0
        self._standing: list[int] = []
        self._hold = FIRST_HOLD
        self._test_at = 0.0
        self._step = 0  # the last increase of `learned`, while it is being tested
        self._observed_at = 0.0
        self._observed_tokens = 0

    def observe(self, load: EngineLoad, now: float) -> None:
        self._learn_slots(load, now)
        self._learn_kv(load, now)
        self._observed_at, self._observed_tokens = now, self.tokens

    def forget(self) -> None:
        """Without fresh metrics, nothing that they once said may hold requests back."""
        if self.learned and self.learned < (self.declared or FIRST_GUESS):
            self.learned = None
        self.kv_per_token = 0
        self._standing.clear()
        self._step = 0

    def _learn_slots(self, load: EngineLoad, now: float) -> None:
        if load.waiting > load.newcomers and load.running and load.kv_usage < 0.9:
            self._standing = [*self._standing[1 - STANDING_SAMPLES :], load.running]
            failed_test = self._step and self.learned == self.limit
            if failed_test or len(self._standing) == STANDING_SAMPLES:
                if failed_test:
                    self._hold = min(4 * self._hold, LONGEST_HOLD)
                self.learned, self._step, self._test_at = max(self._standing), 0, now + self._hold
            return
        self._standing.clear()
        at_limit = load.running >= self.limit - max(1, self.limit // 16)
        if at_limit and not load.waiting and now >= self._test_at and (self.learned or 0) <= self.limit:
            if self._step >= 8:
                self._hold = FIRST_HOLD
            self._step = min(2 * self._step, self.limit) or 1
            self.learned = self.limit + self._step
        else:
            self._step = 0

    def _learn_kv(self, load: EngineLoad, now: float) -> None:
        by_size = 1 / (KV_USABLE * load.kv_tokens) if load.kv_tokens else 0
        self.kv_per_token = self.kv_per_token or by_size
        fewest, most = sorted((self.tokens, self._observed_tokens))
        if not (load.running and most):
            self.kv_per_token = by_size or self.kv_per_token
            return
        # The sample is of some moment between two counts of tokens, and moves the figure only if both agree.
        used = load.kv_usage / KV_USABLE * (load.running + load.waiting) / load.running
        at_least, at_most = used / most, used / fewest if fewest else self.kv_per_token
        if load.kv_usage < 0.5:  # in a nearly empty cache, rounding up to whole blocks is most of the usage
            at_least = min(at_least, by_size)
        kept = math.exp(-min(now - self._observed_at, LONGEST_SAMPLE) / KV_MEMORY)
        self.kv_per_token = max(at_least, min(self.kv_per_token, at_most + (self.kv_per_token - at_most) * kept))
