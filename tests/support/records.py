import uuid
from datetime import UTC, datetime

from llmflow.ledger.records import Record, Series


def record(when="2027-01-15T12:00", org="a", team="a-nlp", person="alice", unit="gpu_hours", **fields):
    series = Series(org, team, None, person, f"key-of-{person}", "m", "gpu", "interactive", unit)
    ended_us = int(datetime.fromisoformat(when).replace(tzinfo=UTC).timestamp()) * 10**6
    usual = {"instance": "e0", "status": 200, "prompt_tokens": 100, "completion_tokens": 10, "cost_nano": 4000}
    return Record(uuid.uuid4().hex, series, "/v1/completions", 1, False, ended_us=ended_us, **usual | fields)
