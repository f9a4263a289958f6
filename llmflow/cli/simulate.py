"""`llmflow simulate`."""

import math
import re
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmflow.cli.shared import config_option, read_settings
from llmflow.errors import OperatorError, did_you_mean

if TYPE_CHECKING:
    from llmflow.config.settings import Settings
    from llmflow.fairshare.accounts import AccountTree
    from llmflow.fairshare.tickets import Lane
    from llmflow.simulator.rehearsal import Load

MAX_REQUESTS = 3_000_000


@click.command()
@config_option
@click.option("--model", help="The model that the clients call.  [default: the first]")
@click.option(
    "--load",
    "loads",
    multiple=True,
    metavar="ACCOUNT=CLIENTS[@MINUTE]",
    help="Clients of an org, a team or a TEAM/PROJECT, each sending one request after another from that minute on. "
    "May be repeated.  [default: every org has twice as many clients as there are slots]",
)
@click.option("--share", "shares", multiple=True, metavar="ORG=FRACTION", help="Try this share. May be repeated.")
@click.option("--capacity", type=click.IntRange(1, 1 << 20), help="Try this many slots.")
@click.option("--minutes", type=click.IntRange(1), default=30, show_default=True, help="How long to simulate.")
@click.option("--request-seconds", type=click.IntRange(1), default=30, show_default=True, help="A request's length.")
@click.option("--stream", is_flag=True, help="The clients stream, so a running request cannot be reclaimed.")
def simulate(
    config: Path | None,
    model: str | None,
    loads: tuple[str, ...],
    shares: tuple[str, ...],
    capacity: int | None,
    minutes: int,
    request_seconds: int,
    stream: bool,
) -> None:
    """Show what a configuration's shares would do, by running the real scheduler on a virtual clock.

    \b
    llmflow simulate -c gateway.hcl --share a=0.7 --share b=0.3
    llmflow simulate -c gateway.hcl --load lab-nlp=500 --load lab-chem=10@5 --stream
    """
    from llmflow.cluster.reading import read_mirror_now
    from llmflow.config.sharing import account_tree
    from llmflow.simulator.rehearsal import Load, Rehearsal
    from llmflow.tables import as_table

    if config is None:
        raise click.UsageError("Name the configuration with -c.")
    settings = read_settings(config)
    accounts = account_tree(settings, read_mirror_now(settings))
    if not (settings.model and accounts.orgs):
        raise OperatorError(f"There is nothing to simulate: {config} needs an org and a model.")
    model = model or next(iter(settings.model))
    lane = _lane(settings, accounts, model, shares, capacity)
    slots, seconds = lane.slots, minutes * 60
    crowd = min(2 * slots, slots + settings.fairshare.max_waiting // 2)
    clients = [_load(text, accounts, minutes) for text in loads] or [Load(org, crowd) for org in accounts.orgs]
    if slots * seconds / request_seconds + sum(load.clients for load in clients) > MAX_REQUESTS:
        raise OperatorError(f"That is over {MAX_REQUESTS:,} requests. Lower --minutes, --capacity or --load.")
    Rehearsal(lane, request_seconds, stream).run(clients, seconds)

    click.echo(f"{model}: {slots} slots for {minutes} minutes, requests of about {request_seconds} s. Simulated.\n")
    rows = [_row(load, lane, seconds) for load in clients]
    click.echo(as_table(list(rows[0]), rows))
    busy, lost = (sum(getattr(load, name) for load in clients) for name in ("slot_seconds", "discarded_seconds"))
    click.echo(f"Slots busy: {(busy + lost) / slots / seconds:.1%}. Lost to reclaiming: {lost / slots / seconds:.1%}.")
    for load in clients:
        if load.refused:
            click.echo(f"Clients of {load.account} were refused, and gave up: {load.refused}")


def _lane(
    settings: "Settings", accounts: "AccountTree", model: str, shares: tuple[str, ...], capacity: int | None
) -> "Lane":
    from llmflow.config import sharing
    from llmflow.fairshare.instances import Instance
    from llmflow.fairshare.scheduler import Scheduler
    from llmflow.fairshare.tickets import Lane

    if model not in settings.model:
        raise OperatorError(f'There is no model "{model}".{did_you_mean(model, settings.model)}')
    [arena] = (arena for arena, models in sharing.arenas(settings).items() if model in models)
    policy = sharing.policy(settings, arena, accounts)
    tried = dict(policy.shares)
    for text in shares:
        found = re.fullmatch(r"(.+)=([0-9]*\.?[0-9]+)(%?)", text)
        if not found:
            raise OperatorError(f'Write --share as ORG=FRACTION, such as a=0.75, and not "{text}".')
        if found[1] not in (names := [org.name for org in accounts.orgs]):
            raise OperatorError(f'There is no org "{found[1]}".{did_you_mean(found[1], names)}')
        tried[found[1]] = float(found[2]) / (100 if found[3] else 1)
    if sum(tried.values()) > 1 + 1e-9:
        raise OperatorError(f"The shares would add up to {sum(tried.values()):g}. Lower another with --share too.")
    declared = [upstream.capacity for upstream in settings.model[model].upstream.values()]
    if not (capacity or policy.capacity or (all(declared) and not settings.model[model].slurm)):
        raise OperatorError(f"The capacity of {model} is known only while it runs. Give one with --capacity.")
    lane = Lane([Instance(slots) for slots in ([capacity] if capacity else declared)])
    Scheduler(replace(policy, shares=tried, capacity=capacity or policy.capacity), [lane], 0)
    return lane


def _load(text: str, accounts: "AccountTree", minutes: int) -> "Load":
    from llmflow.simulator.rehearsal import Load

    found = re.fullmatch(r"(.+)=([0-9]{1,9})(?:@([0-9]{1,9}))?", text)
    if not found or int(found[3] or 0) >= minutes:
        raise OperatorError(f'Write --load as lab=100, or as lab=100@5 to start within --minutes, and not "{text}".')
    by_name = {account.id.partition(":")[2]: account for account in accounts.by_id.values()}
    by_name |= {repr(account): account for account in accounts.by_id.values()}
    if found[1] not in by_name:
        raise OperatorError(f'There is no account "{found[1]}".{did_you_mean(found[1], by_name)}')
    return Load(by_name[found[1]], int(found[2]), int(found[3] or 0) * 60)


def _row(load: "Load", lane: "Lane", seconds: float) -> dict[str, Any]:
    waits = sorted(load.waits)

    def wait(fraction: float) -> Decimal | None:
        return round(Decimal(waits[math.ceil(fraction * len(waits)) - 1]), 1) if waits else None

    return {
        "Account": repr(load.account),
        "Clients": load.clients,
        "OrgReserved": lane.scheduler.tree.reserved.get(load.account.org, 0),
        "MeanSlots": round(Decimal(load.slot_seconds / (seconds - load.start)), 1),
        "SlotTime%": round(Decimal(100 * load.slot_seconds / lane.slots / seconds), 2),
        "Answers": load.answers,
        "WaitP50(s)": wait(0.5),
        "WaitP99(s)": wait(0.99),
        "Reclaimed": load.reclaims,
    }
