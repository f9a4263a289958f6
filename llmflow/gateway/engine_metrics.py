"""Picks the few figures that llmflow needs out of vLLM's /metrics, which is mostly histograms."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from llmflow.fairshare.instances import EngineLoad

_SAMPLE = re.compile(
    r"\nvllm:(num_requests_running|num_requests_waiting|kv_cache_usage_perc|cache_config_info"
    r"|generation_tokens_total|prompt_tokens_total)(\{.*\})? ([0-9.eE+]+)"
)
_KV_TOKENS = re.compile(r'\bkv_cache_size_tokens="([0-9]{1,12})"')


class EngineMetrics(NamedTuple):
    load: EngineLoad
    work_done: float | None  # changes whenever the engine computes; None if it has no token counters


def parse_engine_metrics(text: str) -> EngineMetrics | None:
    """A data-parallel server has one sample of each for every rank."""
    samples: defaultdict[str, list[float]] = defaultdict(list)
    for name, labels, value in _SAMPLE.findall("\n" + text):
        size = _KV_TOKENS.search(labels)
        try:
            number = float(size[1] if size else value)
        except ValueError:
            return None
        if math.isfinite(number) and (size or name != "cache_config_info"):
            samples[name].append(number)
    if not samples["num_requests_running"]:
        return None
    usages = samples["kv_cache_usage_perc"]
    load = EngineLoad(
        running=int(sum(samples["num_requests_running"])),
        waiting=int(sum(samples["num_requests_waiting"])),
        kv_usage=min(1, sum(usages) / len(usages)) if usages else 0,
        kv_tokens=int(sum(samples["cache_config_info"])),
    )
    counters = samples["generation_tokens_total"] + samples["prompt_tokens_total"]
    # A long prompt moves only the cache, until its first token.
    return EngineMetrics(load, sum(counters) + load.kv_usage if counters else None)
