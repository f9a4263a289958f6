"""One model's jobs as a whole: their discovery, their scaling, and what a client is told when there are none."""

import time
from datetime import datetime
from typing import Literal

import trio

from llmflow.cluster.discovery import Discovery
from llmflow.cluster.scaling import Scaler
from llmflow.cluster.targets import Target
from llmflow.errors import Refusal
from llmflow.gateway.core import Gateway

TICK = 1.0
MORNING_ENTRY = "llmflow-day"  # the job name of the scrontab entry that scales up
STOPPED_RETRY = 900

State = Literal["up", "starting", "asleep", "stopped"]


class Fleet:
    def __init__(self, model: str, gateway: Gateway, target: Target | None) -> None:
        self.model = model
        self.discovery = Discovery(model, gateway)
        self.scaler = Scaler(self.discovery, gateway, target)
        self._gateway = gateway

    @property
    def state(self) -> State:
        if self._gateway.site.routes[self.model].upstreams:
            return "up"
        if self.scaler.is_starting or not self.discovery.poller.outcomes.total():
            return "starting"
        return "asleep" if self.scaler.can_wake else "stopped"

    def wake(self) -> Refusal:
        """Start the model if that is allowed, and say when to come back."""
        self.scaler.wake()
        if self.state != "stopped":
            seconds = self.scaler.seconds_to_start() if self.discovery.poller.outcomes.total() else 5
            message = (
                f"{self.model} is starting. Try again in about {seconds} s, or run: llmflow models --wait {self.model}"
            )
            if self.scaler.failures_in_a_row:
                message += ". Its last start failed: if this lasts, tell the operator."
            return Refusal(503, "model_starting", message, retry_after=seconds)
        if morning := self._next_morning():
            when = datetime.fromtimestamp(morning).astimezone().strftime("%a %H:%M %Z")
            message = f"{self.model} is stopped until {when}. Try again then."
            return Refusal(503, "model_stopped", message, retry_after=round(morning - time.time()) + 60)
        message = f"{self.model} has no running job, and a request does not start one now. Try again later."
        return Refusal(503, "model_stopped", message, retry_after=STOPPED_RETRY)

    def _next_morning(self) -> int | None:
        listing, users = self.discovery.poller.listing, self.discovery.rules.users
        jobs = [job for job in listing.jobs if job.user in (users or [listing.caller or ""])] if listing else []
        return min((job.start for job in jobs if job.name == MORNING_ENTRY and job.start > time.time()), default=None)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.discovery.keep_admitting)
            while True:
                await self.scaler.step()
                route = self._gateway.site.routes[self.model]
                if route.lane.waiting and not route.upstreams:
                    self._gateway.path.turn_waiters_away(route.lane, self.wake)
                with trio.move_on_after(TICK):
                    await self.discovery.poller.next_poll()
