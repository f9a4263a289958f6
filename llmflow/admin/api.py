"""The admin app: its routes, who may call them, and the shape of its errors."""

from functools import partial
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmflow.admin import accounts, allowlists, audit, keys, models, reports, rotation, usage, users
from llmflow.admin.authentication import Authentication, by_key, by_login
from llmflow.admin.authorization import authorize, needs, scoped
from llmflow.admin.services import Services
from llmflow.cluster.sources.source import SlurmError
from llmflow.errors import Refusal
from llmflow.gateway.client_app import health_response, refusal_response
from llmflow.gateway.core import Gateway
from llmflow.identity.roles import Action
from llmflow.store.database import StoreUnavailable

_SAFETY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'none'; frame-ancestors 'none'"),
]


def create_admin_apps(gateway: Gateway, services: Services) -> tuple[ASGIApp, ASGIApp]:
    """One API behind two doors: for keys on the admin listener, and for Slurm logins on the researchers'."""
    api = create_api(gateway, services)
    return (
        _Hardened(Authentication(api, gateway, by_key)),
        _Hardened(Authentication(api, gateway, partial(by_login, services.slurm.logins))),
    )


def create_api(gateway: Gateway, services: Services) -> FastAPI:
    api = FastAPI(
        title="llmflow admin API",
        version=version("llmflow"),
        docs_url=None,
        redoc_url=None,
        dependencies=[Depends(authorize)],
    )
    api.state.slurm, api.state.reports = services.slurm, services.reports
    for module in (users, accounts, keys, rotation, allowlists, usage, reports, models, audit):
        api.include_router(module.router)
    for kind in (Refusal, StoreUnavailable, SlurmError, RequestValidationError, HTTPException):
        api.add_exception_handler(kind, _error_response)

    registry = CollectorRegistry()
    for collector in services.collectors:
        registry.register(collector)
    ProcessCollector(registry=registry)

    @api.get("/healthz")
    @scoped
    async def healthz() -> Response:
        """200 while requests are taken. Needs no key."""
        return health_response(gateway.trouble())

    @api.get("/metrics")
    @needs(Action.AUDIT)
    async def metrics() -> Response:
        """Prometheus metrics. The metrics token opens this route too."""
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    return api


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, StoreUnavailable):
        error = Refusal(503, "store_unavailable", str(error), retry_after=5)
    elif isinstance(error, SlurmError):
        error = Refusal(503, "slurm_unavailable", str(error), retry_after=15)
    elif isinstance(error, RequestValidationError):
        places = {".".join(map(str, one["loc"][1:] or one["loc"])): one["msg"] for one in error.errors()}
        problems = (f"{place}: {problem.removeprefix('Value error, ')}" for place, problem in places.items())
        error = Refusal(400, "invalid_request", "; ".join(problems).encode(errors="replace").decode() + ".")
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, "invalid_request", f"{error.detail}. /openapi.json describes the API.")
    assert isinstance(error, Refusal)
    return refusal_response(error)


class _Hardened:
    """Tells browsers to neither keep, guess at nor frame an answer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SAFETY_HEADERS]
            await send(message)

        if scope["type"] == "http":
            # `curl -d` calls its JSON a form. No cookie is accepted, so taking every body for JSON is safe.
            others = (header for header in scope["headers"] if header[0] != b"content-type")
            scope["headers"] = [*others, (b"content-type", b"application/json")]
        await self._app(scope, receive, send_with_headers)
