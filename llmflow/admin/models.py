"""Routes for the models' jobs, and for the mirror of Slurm's accounts."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from llmflow.admin.authorization import needs, scoped
from llmflow.admin.calls import Call, Slurm
from llmflow.admin.shapes import Body
from llmflow.cluster.fleet import Fleet, State
from llmflow.cluster.supervisor import Supervisor
from llmflow.config.slurm import MAX_JOBS
from llmflow.config.values import ModelName
from llmflow.dialects.rebuilding import ModelRules, find_model
from llmflow.errors import Refusal
from llmflow.gateway.callers import allowed_models
from llmflow.gateway.site import Route
from llmflow.identity.roles import Action, forbidden

router = APIRouter(prefix="/admin")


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


class ModelStates(BaseModel):
    models: list[ModelInfo]


class Named(Body):
    model: ModelName


class Scale(Named):
    jobs: Annotated[int, Field(ge=0, le=MAX_JOBS)]


class SyncOptions(Body):
    dry_run: bool = False
    force: bool = False


class SyncResult(BaseModel):
    changes: list[str]
    stopped: str | None = Field(description="Why the changes are not applied unless they are forced.")
    left_out: list[str] = Field(description="Slurm's accounts whose names other organisations' teams have.")


def _jobs(fleet: Fleet) -> Jobs:
    scaler, states = fleet.scaler, fleet.scaler.job_states()
    return Jobs(
        wanted=scaler.wanted,
        settled=len(states) == len(fleet.discovery.members) == scaler.wanted,
        states=states,
        failure=fleet.discovery.poller.failure or (scaler.failure.message if scaler.failure else None),
        log_tail=scaler.failure.log_tail if scaler.failure else None,
    )


def _find(call: Call, name: str) -> Route:
    site = call.gateway.site
    return site.routes[find_model(name, site.rules).name]


def _describe(call: Call, slurm: Supervisor, route: Route) -> ModelInfo:
    fleet, up = slurm.fleets.get(route.name), [one for one in route.upstreams if one.available]
    sees_jobs = call.principal.may(Action.OPERATE)
    return ModelInfo(
        model=route.name,
        aliases=call.gateway.site.settings.model[route.name].aliases,
        state=fleet.state if fleet else "up" if up else "stopped",
        instances=len(up),
        slots=route.lane.slots if up else 0,
        running=sum(upstream.running for upstream in route.upstreams),
        waiting=route.lane.waiting,
        jobs=_jobs(fleet) if fleet and sees_jobs else None,
    )


def _usable(call: Call) -> dict[str, ModelRules]:
    """The models that one of the caller's accounts may use, by name and alias."""
    caller, gateway = call.principal, call.gateway
    scopes = caller.scopes(Action.SEE)
    if scopes is None or caller.may(Action.OPERATE):
        return gateway.site.rules
    lists = ([row.models for row in gateway.directory.rows_above(account)] for account in scopes)
    return {name: model for listed in lists for name, model in allowed_models(gateway.site.rules, listed).items()}


@router.get("/models")
@scoped
async def list_models(call: Call, slurm: Slurm) -> ModelStates:
    """Each model's state and load. Operators also get its jobs."""
    usable, routes = _usable(call), call.gateway.site.routes
    return ModelStates(models=[_describe(call, slurm, route) for name, route in routes.items() if name in usable])


@router.post("/models/wake")
@scoped
async def wake_model(call: Call, slurm: Slurm, wanted: Named) -> ModelInfo:
    """Start a sleeping model, as a request for it would. For those who may have a key."""
    call.audited = True  # it is polled, and a real waking has its own entry
    caller = call.principal
    scopes = caller.scopes(Action.USE)
    if not (scopes is None or caller.may(Action.OPERATE) or any(one.admits(caller.person) for one in scopes)):
        raise forbidden(Action.USE)
    route = _find(call, find_model(wanted.model, _usable(call)).name)
    if fleet := slurm.fleets.get(route.name):
        fleet.scaler.wake()
    return _describe(call, slurm, route)


@router.post("/models/scale")
@needs(Action.OPERATE)
async def scale_model(call: Call, slurm: Slurm, wanted: Scale) -> ModelInfo:
    """Set a model's number of jobs, which is also the most that demand may start."""
    name = _find(call, wanted.model).name
    if name not in slurm.fleets:
        raise Refusal(409, "not_scalable", f"The instances of {name} are not jobs. Give it a slurm block.")
    await slurm.fleets[name].scaler.scale(wanted.jobs)
    return _describe(call, slurm, _find(call, name))


@router.post("/slurm/sync")
@needs(Action.OPERATE)
async def sync_accounts(call: Call, slurm: Slurm, options: SyncOptions) -> SyncResult:
    """Mirror Slurm's accounts now."""
    cluster, call.audited = call.gateway.site.settings.slurm, options.dry_run
    if not (cluster and cluster.mirror):
        raise Refusal(
            409, "no_mirror", "Slurm's accounts are not mirrored. Add to the top-level slurm block: mirror {}"
        )
    sync = await slurm.mirroring.sync(options.dry_run, options.force)
    return SyncResult(changes=sync.changes, stopped=sync.stopped or None, left_out=call.gateway.site.accounts.left_out)
