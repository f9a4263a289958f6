"""Keys that end with a job."""

import time
from contextlib import suppress
from functools import partial

import trio

from llmflow.audit.chain import append
from llmflow.audit.events import Event
from llmflow.cluster.polling import Poller
from llmflow.cluster.reading import Reader
from llmflow.cluster.sources.source import Job, SlurmError, Source
from llmflow.errors import Refusal
from llmflow.gateway.core import Gateway
from llmflow.identity.keys import Key, find_job_keys
from llmflow.store.database import Connection, StoreUnavailable

STORE_TIMEOUT = 30


async def confirm_job(job_id: int, person: str, source: Source, reader: Reader) -> Job:
    try:
        jobs = await reader.call(source.jobs, [job_id])
    except SlurmError:  # the poller logs the cause, which is for the operator
        message = "The gateway cannot ask Slurm about your job. Try again, and if this lasts, tell the operator."
        raise Refusal(503, "slurm_unavailable", message, retry_after=15) from None
    for job in jobs:
        if job.id == job_id and job.user == person and job.phase == "running":
            return job
    message = f"Slurm does not confirm that job {job_id} is yours and is running."
    message += " If it is, ask the operator to run `llmflow doctor`. Outside a job, unset SLURM_JOB_ID."
    raise Refusal(403, "job_not_confirmed", message)


def _revoke(key: Key, connection: Connection) -> None:
    if connection.execute(
        "UPDATE api_keys SET revoked_at = now() WHERE id = %s AND revoked_at IS NULL", [key.id]
    ).rowcount:
        append([Event("system", "key.ended_with_job", target=key.id, after={"job": key.job_id})], connection)


class JobKeys:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._keys: dict[Key, float] = {}  # when each became known

    async def load(self) -> None:
        for key in await self._gateway.database.run(find_job_keys, STORE_TIMEOUT):
            self.add(key)

    def add(self, key: Key) -> None:
        self._keys[key] = trio.current_time()

    async def keep_revoking(self, poller: Poller) -> None:
        while True:
            await poller.next_poll()
            for key, known_at in list(self._keys.items()):
                if poller.polled_at > known_at or poller.failure:
                    with suppress(StoreUnavailable):
                        if self._has_ended(key, poller):
                            with self._gateway.keyring.changing(key.id):
                                await self._gateway.database.run(partial(_revoke, key), STORE_TIMEOUT)
                            del self._keys[key]

    def _has_ended(self, key: Key, poller: Poller) -> bool:
        """While Slurm does not say, a key lasts until its job's time limit."""
        listing, job_id = poller.listing, key.job_id or 0
        if poller.failure or not listing or listing.may_hide(job_id, key.person or ""):
            return key.job_ends_at is not None and time.time() >= key.job_ends_at.timestamp()
        return job_id not in listing.started
