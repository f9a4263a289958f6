"""The rules that span several settings.

They read the file's raw values and pass over those of the wrong type, so that their findings can be
listed in the same run as the type errors.
"""

import importlib.util
from collections.abc import Iterable, Iterator
from typing import Any

from llmflow.config.settings import GPU_HOURS
from llmflow.dialects.rebuilding import RESERVED_FIELDS
from llmflow.errors import did_you_mean

Place = tuple[str | int, ...]
Findings = Iterator[tuple[Place, str]]
Values = dict[str, Any]

_EXPORT_NEEDS = {"file": ("path",), "s3": ("endpoint", "bucket", "access_key_file", "secret_key_file")}
_ONLY_FOR_S3 = {*_EXPORT_NEEDS["s3"], "region", "path_style", "ca_file", "lock_mode", "retention"}


def inconsistencies(values: Values) -> Findings:
    orgs, pools, models = (values.get(name, {}) for name in ("org", "pool", "model"))
    cluster = values.get("slurm", {})
    yield from _too_much_shared({("org", name, "share"): org.get("share") for name, org in orgs.items()})
    teams = ((team, ("org", name, "team", team)) for name, org in orgs.items() for team in org.get("team", {}))
    yield from _repeated(teams, 'Another organisation has a team "{}". Team names are global: rename one.')
    for name, pool in pools.items():
        yield from _pool_shares(
            ("pool", name, "shares"), _typed(pool, "shares", dict), None if "mirror" in cluster else orgs
        )
    names = [(name, ("model", name)) for name in models]
    aliases = [
        (alias, ("model", name, "aliases"))
        for name, model in models.items()
        for alias in _typed(model, "aliases", list)
    ]
    yield from _repeated([*names, *aliases], '"{}" already names a model. Choose another alias.')
    for name, model in models.items():
        yield from _model(("model", name), model, pools)
        if "slurm" in model:
            yield from _jobs(("model", name, "slurm"), model["slurm"], cluster)
    if "mirror" in cluster:
        yield from _slurm_access(("slurm",), cluster)
    yield from _auditing(values)
    listen = values.get("listen")
    if isinstance(listen, str) and listen == values.get("admin_listen") and not listen.endswith(":0"):
        yield ("admin_listen",), "admin_listen is the same as listen. Give it a port of its own."


def _typed(section: Values, name: str, kind: type) -> Any:
    value = section.get(name)
    return value if isinstance(value, kind) else kind()


def _repeated(named: Iterable[tuple[Any, Place]], message: str) -> Findings:
    seen = set()
    for name, place in named:
        if str(name) in seen:
            yield place, message.format(name)
        seen.add(str(name))


def _too_much_shared(shares: dict[Place, Any]) -> Findings:
    fractions = {place: share for place, share in shares.items() if type(share) in (int, float) and share <= 1}
    total = sum(fractions.values())
    if total > 1 + 1e-9:
        yield (
            list(fractions)[-1],
            f"The shares add up to {total:g}. They are fractions: keep the sum within 1.",
        )


def _pool_shares(place: Place, shares: Values, orgs: Values | None) -> Findings:
    yield from _too_much_shared({(*place, name): share for name, share in shares.items()})
    if orgs is not None:
        for name in shares.keys() - orgs.keys():
            yield place, f'There is no org "{name}".{did_you_mean(name, orgs)}'


def _model(place: Place, model: Values, pools: Values) -> Findings:
    upstreams = model.get("upstream", {})
    if not upstreams and "slurm" not in model:
        yield (
            place,
            'This model has no instance. Add a slurm block, or: upstream "NAME" { base_url = "http://HOST:PORT" }',
        )
    undeclared = [name for name, upstream in upstreams.items() if "capacity" not in upstream]
    pool = model.get("pool")
    if undeclared and "slurm" in model:
        yield (*place, "upstream", undeclared[0]), "Beside Slurm's jobs, which have theirs, this needs a capacity."
    elif undeclared and len(undeclared) < len(upstreams):
        yield (
            (*place, "upstream", undeclared[0]),
            "Give a capacity to all of a model's upstreams, or to none.",
        )
    elif undeclared and isinstance(pool, str) and pool in pools and pools[pool].get("capacity", 0) == 0:
        yield ("pool", pool), f'This pool has no slots for "{place[1]}". Set capacity to a number or "auto".'
    if isinstance(pool, str) and pool not in pools:
        remedy = did_you_mean(pool, pools) or f' Add: pool "{pool}" {{ capacity = "auto" }}'
        yield (*place, "pool"), f'There is no pool "{pool}".{remedy}'
    for field in _typed(model, "extra_fields", list):
        if isinstance(field, str) and field in RESERVED_FIELDS:
            reason = "would let a client change its priority, its cache scope or its bill"
            yield (*place, "extra_fields"), f'"{field}" {reason}. Remove it.'
    cost = model.get("cost", {})
    if cost.get("unit", GPU_HOURS) != GPU_HOURS and "price_date" not in cost:
        yield (*place, "cost"), 'Prices in a currency need their date, such as: price_date = "2027-01-31"'


def _jobs(place: Place, jobs: Values, cluster: Values) -> Findings:
    yield from _slurm_access(place, cluster | ({"source": "rest"} if "url" in jobs else {}) | jobs)
    if (launch := jobs.get("launch")) is not None:
        if "template" not in jobs:
            yield (*place, "launch"), 'To launch jobs, the slurm block needs: template = "FILE.sbatch"'
        if _typed(launch, "min", int) > (_typed(launch, "max", int) or 1):
            yield (*place, "launch", "min"), "min is above max, which is 1 when left out. Raise max."


def _slurm_access(place: Place, access: Values) -> Findings:
    source = access.get("source", "rest")
    if source == "rest" and (missing := [name for name in ("url", "token_file") if name not in access]):
        yield place, f'To read slurmrestd, give {" and ".join(missing)}. Without it, set: source = "commands"'
    if source == "pyslurm" and not importlib.util.find_spec("pyslurm"):
        yield place, 'pyslurm is not installed. Install the "pyslurm" extra, on Slurm 25.11, or choose another source.'


def _auditing(values: Values) -> Findings:
    exports = values.get("export", {})
    for name, export in exports.items():
        yield from _export(("export", name), export)
    anchor = values.get("audit", {}).get("anchor")
    if isinstance(anchor, str) and anchor not in exports:
        remedy = did_you_mean(anchor, exports) or f' Add an export "{anchor}" block.'
        yield ("audit", "anchor"), f'There is no export "{anchor}".{remedy}'
    if "key_rotation" in values and "vault" not in values:
        yield ("key_rotation",), "Rotated keys are delivered through Vault. Add a vault block."


def _export(place: Place, export: Values) -> Findings:
    kind = _typed(export, "kind", str)
    if kind not in _EXPORT_NEEDS:
        return
    if missing := [name for name in _EXPORT_NEEDS[kind] if name not in export]:
        yield place, f'An export of kind "{kind}" needs {" and ".join(missing)}.'
    for name in export.keys() & (_ONLY_FOR_S3 if kind == "file" else {"path"}):
        yield (*place, name), f'{name} means nothing to an export of kind "{kind}". Remove it.'
    if kind == "s3" and "lock_mode" in export and "retention" not in export:
        yield (*place, "lock_mode"), 'A lock needs its length, such as: retention = "365d"'
    if kind == "s3" and not importlib.util.find_spec("boto3"):
        yield (*place, "kind"), 'boto3 is not installed. Install the "s3" extra: pip install "llmflow[s3]"'
