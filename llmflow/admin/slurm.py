"""Routes for the models' jobs, and for the mirror of Slurm's accounts."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from llmflow.admin.authorization import Caller, open_to
from llmflow.cluster.fleet import Fleet, State
from llmflow.cluster.supervisor import Supervisor
from llmflow.config.slurm import MAX_JOBS
from llmflow.config.values import ModelName
from llmflow.dialects.rebuilding import find_model
from llmflow.errors import Refusal
from llmflow.gateway.core import Gateway
from llmflow.gateway.site import Route


class Jobs(BaseModel):
    """For operators only."""

    wanted: int
    settled: bool = Field(description="Whether exactly that many serve, and no other is left.")
    states: dict[int, str]
    failure: str | None
    log_tail: str | None


class ModelInfo(BaseModel):
    model: str
    aliases: list[str]
    state: State
    instances: int
    slots: int
    running: int
    waiting: int
    jobs: Jobs | None


class Models(BaseModel):
    models: list[ModelInfo]


class Named(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    model: ModelName


class Scale(Named):
    jobs: Annotated[int, Field(ge=0, le=MAX_JOBS)]


class SyncOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    dry_run: bool = False
    force: bool = False


class SyncResult(BaseModel):
    changes: list[str]
    stopped: str | None = Field(description="Why the changes are not applied unless they are forced.")


def _jobs(fleet: Fleet) -> Jobs:
    scaler, states = fleet.scaler, fleet.scaler.job_states()
    return Jobs(
        wanted=scaler.wanted,
        settled=len(states) == len(fleet.discovery.members) == scaler.wanted,
        states=states,
        failure=fleet.discovery.poller.failure or (scaler.failure.message if scaler.failure else None),
        log_tail=scaler.failure.log_tail if scaler.failure else None,
    )


def router(gateway: Gateway, slurm: Supervisor) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    def find(name: str) -> Route:
        return gateway.site.routes[find_model(name, gateway.site.rules).name]

    def describe(route: Route, for_operator: bool) -> ModelInfo:
        fleet, up = slurm.fleets.get(route.name), [one for one in route.upstreams if one.available]
        return ModelInfo(
            model=route.name,
            aliases=gateway.site.settings.model[route.name].aliases,
            state=fleet.state if fleet else "up" if up else "stopped",
            instances=len(up),
            slots=route.lane.slots if up else 0,
            running=sum(upstream.running for upstream in route.upstreams),
            waiting=route.lane.waiting,
            jobs=_jobs(fleet) if fleet and for_operator else None,
        )

    @routes.get("/models")
    @open_to("people")
    async def list_models(caller: Caller) -> Models:
        """Each model's state and load. Operators also get its jobs."""
        return Models(models=[describe(route, caller.operator) for route in gateway.site.routes.values()])

    @routes.post("/models/wake")
    @open_to("people")
    async def wake_model(wanted: Named, caller: Caller) -> ModelInfo:
        """Start a sleeping model, as a request for it would. For the members of any account."""
        route, accounts = find(wanted.model), gateway.site.accounts.mirrored.values()
        if not (caller.operator or any(account.serves(caller.person) for account in accounts)):
            raise Refusal(403, "not_a_member", f"{caller.person} has no Slurm account that may use llmflow.")
        if fleet := slurm.fleets.get(route.name):
            fleet.scaler.wake()
        return describe(route, caller.operator)

    @routes.post("/models/scale")
    @open_to("operators")
    async def scale_model(wanted: Scale) -> ModelInfo:
        """Set a model's number of jobs, which is also the most that demand may start."""
        name = find(wanted.model).name
        if name not in slurm.fleets:
            raise Refusal(409, "not_scalable", f"The instances of {name} are not jobs. Give it a slurm block.")
        await slurm.fleets[name].scaler.scale(wanted.jobs)
        return describe(find(name), for_operator=True)

    @routes.post("/slurm/sync")
    @open_to("operators")
    async def sync_accounts(options: SyncOptions) -> SyncResult:
        """Mirror Slurm's accounts now."""
        sync = await slurm.mirroring.sync(options.dry_run, options.force)
        return SyncResult(changes=sync.changes, stopped=sync.stopped or None)

    return routes
