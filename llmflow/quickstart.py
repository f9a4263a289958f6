"""`serve --upstream`: one engine, one account and a key, with no configuration file."""

import getpass
import json
import shlex
from functools import partial
from typing import Any

import click
import httpx
from pydantic import TypeAdapter, ValidationError

from llmflow.app import App
from llmflow.config.settings import Settings, Upstream
from llmflow.config.values import ListenAddress
from llmflow.errors import OperatorError
from llmflow.fairshare.accounts import account_id
from llmflow.identity.keys import create_key
from llmflow.wire.client import system_trust

ACCOUNT = "default"
_OPTIONS = {"base_url": "--upstream", "key_file": "--upstream-key-file"}


def discover_settings(url: str, key_file: str | None, listen: str | None) -> Settings:
    described = {"base_url": url if "://" in url else f"http://{url}", "key_file": key_file}
    try:
        upstream = Upstream.model_validate(described)
        address = TypeAdapter(ListenAddress).validate_python(listen) if listen else Settings().listen
    except ValidationError as invalid:
        error = invalid.errors()[0]
        option = _OPTIONS[str(error["loc"][0])] if error["loc"] else "--listen"
        raise OperatorError(f"{option} {error['ctx']['error']}.") from None
    values: dict[str, Any] = {
        "listen": str(address),
        "admin_listen": f"127.0.0.1:{address.port and address.port % 65535 + 1}",
        "org": {ACCOUNT: {"share": 1, "team": {ACCOUNT: {}}}},
        "pool": {ACCOUNT: {"capacity": "auto"}},
        "model": {name: {"pool": ACCOUNT, "upstream": {"engine": described}} for name in _served_models(upstream)},
    }
    try:
        return Settings.model_validate(values)
    except ValidationError:
        raise OperatorError(
            "The engine's model names must be ASCII with no space. Give vLLM a --served-model-name."
        ) from None


def _served_models(upstream: Upstream) -> list[str]:
    url = f"{upstream.base_url}/v1/models"
    headers = {"authorization": f"Bearer {upstream.key_file.value}"} if upstream.key_file else {}
    try:
        response = httpx.get(url, headers=headers, trust_env=False, timeout=10, verify=system_trust())
    except httpx.HTTPError as error:
        raise OperatorError(f"Cannot reach {url} ({error}). Has the engine finished starting?") from None
    if response.status_code in (401, 403):
        raise OperatorError(f"{url} wants its API key. Put the key in a file, and give --upstream-key-file.")
    try:
        if names := [str(model["id"]) for model in response.json()["data"]]:
            return names
    except (ValueError, KeyError, TypeError):
        pass
    raise OperatorError(f"{url} answered {response.status_code} and listed no models. Is it a vLLM server?")


async def welcome(app: App) -> None:
    create = partial(
        create_key,
        account=account_id(ACCOUNT, ACCOUNT, None),
        person=getpass.getuser(),
        name="printed at start",
        request_class="interactive",
    )
    _, secret = await app.gateway.database.run(create, timeout=10)
    models = list(app.gateway.site.routes)
    click.echo(f"\nModels: {', '.join(models)}\n{how_to_call(app.url, secret, models[0])}")
    click.echo("Earlier keys still work. See also: llmflow key list, llmflow export")


def how_to_call(url: str, secret: str, model: str) -> str:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}]})
    return (
        f"Your key, shown only now: {secret}\n\n"
        f"  curl {url}/v1/chat/completions -H 'Authorization: Bearer {secret}' -d {shlex.quote(body)}\n"
    )
