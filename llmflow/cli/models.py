"""`llmflow models` and `llmflow scale`."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from llmflow.cli.calling import Unreachable, call_gateway
from llmflow.cli.shared import config_option, json_option
from llmflow.errors import OperatorError

PAUSE = 2
RESTART_PATIENCE = 120

_timeout_option = click.option(
    "--timeout", type=click.IntRange(1), default=3600, show_default=True, help="Seconds until --wait gives up."
)


@click.command()
@config_option
@click.option("--wait", "wanted", metavar="MODEL", help="Wake this model if it sleeps, and return once it is up.")
@_timeout_option
@json_option
def models(config: Path | None, wanted: str | None, timeout: int, as_json_text: bool) -> None:
    """Show the models: up, starting, asleep (a request starts it) or stopped. Operators also see their jobs.

    \b
    llmflow models --wait llama
    """
    from llmflow.tables import as_table

    if wanted:
        told = ""
        for model in _watch(lambda: call_gateway(config, "POST", "/admin/models/wake", {"model": wanted}), timeout):
            if model["state"] != told:
                click.echo(f"{wanted} is {(told := model['state'])}.", err=True)
            if told == "up":
                return
    found = call_gateway(config, "GET", "/admin/models")["models"]
    if as_json_text:
        click.echo(json.dumps(found))
        return
    rows = [model | {"aliases": ",".join(model["aliases"])} for model in found]
    click.echo(as_table(["model", "state", "instances", "slots", "running", "waiting", "aliases"], rows), nl=False)
    for model in found:
        if model["jobs"]:
            click.echo(f"\n{_jobs_text(model)}")


@click.command()
@config_option
@click.argument("model")
@click.argument("jobs", metavar="N", type=click.IntRange(0))
@click.option("--wait", is_flag=True, help="Return once exactly N jobs serve.")
@_timeout_option
def scale(config: Path | None, model: str, jobs: int, wait: bool, timeout: int) -> None:
    """Give a model N jobs: submit the missing, and drain and then cancel the rest. For operators.

    Pending jobs count, so running it twice changes nothing. Demand never starts more than N.

    \b
    llmflow scale llama 0
    """

    def ask() -> Any:
        return call_gateway(config, "POST", "/admin/models/scale", {"model": model, "jobs": jobs})

    def look() -> Any:
        return next(one for one in call_gateway(config, "GET", "/admin/models")["models"] if one["model"] == name)

    first = next(_watch(ask, RESTART_PATIENCE))
    name, told = first["model"], _jobs_text(first)
    click.echo(told)
    for now in _watch(look, timeout) if wait else ():
        if now["jobs"]["failure"]:
            raise OperatorError(_jobs_text(now))
        if told != (told := _jobs_text(now)):
            click.echo(told)
        if now["jobs"]["settled"]:
            return


def _watch(read: Callable[[], Any], timeout: float) -> Iterator[Any]:
    """It outlasts a restart of the gateway: a scrontab entry gets no second try."""
    started_at = heard_at = time.monotonic()
    complained = False
    while True:
        try:
            yield read()
            heard_at, complained = time.monotonic(), False
        except Unreachable as error:
            if time.monotonic() - heard_at >= min(timeout, RESTART_PATIENCE):
                raise
            if not complained:
                click.echo(f"{error} Trying again for a while.", err=True)
                complained = True
        if time.monotonic() - started_at >= timeout + PAUSE:
            raise OperatorError(f"Gave up after {timeout} s. `llmflow models` shows how things stand.")
        time.sleep(PAUSE)


def _jobs_text(model: dict[str, Any]) -> str:
    jobs = model["jobs"]
    lines = [f"{model['model']}: {jobs['wanted']} wanted."]
    lines += [f"  Job {number} {state}." for number, state in jobs["states"].items()]
    if jobs["failure"]:
        lines += [f"  {jobs['failure']}", *(f"  | {line}" for line in (jobs["log_tail"] or "").splitlines())]
    return "\n".join(lines)
