"""What `llmflow doctor` looks at. Each finding that is not `ok` says what to do."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Literal, NamedTuple

import httpx
import trio

from llmflow.cluster.accounts import build_mirror
from llmflow.cluster.claims import instance_url, judge
from llmflow.cluster.programs import run, settings_of
from llmflow.cluster.reading import Reader, source_of
from llmflow.cluster.sources.rest import RestSource, token_claims
from llmflow.cluster.sources.source import Job, SlurmError, Source
from llmflow.config.settings import Model, Settings
from llmflow.config.slurm import ModelJobs
from llmflow.errors import OperatorError
from llmflow.installation.certificates import expiry
from llmflow.wire.client import system_trust

DAY = 86400
MAX_SKEW = 30


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str


Findings = Iterator[Finding]


def _judged(
    subject: str, fine: object, good: str, bad: str, level: Literal["warning", "problem"] = "problem"
) -> Finding:
    return Finding("ok", subject, good) if fine else Finding(level, subject, bad)


def examine(settings: Settings) -> Findings:
    """A check that cannot be made is a finding too, and the others go on."""
    checks: list[tuple[str, Callable[[], Findings]]] = [("TLS", partial(_tls, settings))]
    accesses = [model.slurm.access(settings.slurm) for model in settings.model.values() if model.slurm]
    mirrored = [settings.slurm] if settings.slurm and settings.slurm.mirror else []
    sources = dict.fromkeys(map(source_of, [*accesses, *mirrored]))
    for source in sources:
        if isinstance(source, RestSource):
            checks.append(("token", partial(_token, source)))
        checks.append(("PrivateData", partial(_private_data, source)))
    if sources:
        checks += [("slurm.conf", _slurm_conf), ("clocks", _controller_clock)]
    if settings.slurm:
        checks += [("munge", partial(_munge, settings)), ("accounts", partial(_accounts, settings))]
    checks += [(name, partial(_model, name, model, settings)) for name, model in settings.model.items()]
    for subject, check in checks:
        try:
            yield from check()
        except OperatorError as error:
            yield Finding("problem", subject, str(error))


def _tls(settings: Settings) -> Findings:
    if settings.tls:
        ends = expiry(settings.tls.cert_file.read_bytes())
        days, fix = (ends.timestamp() - time.time()) / DAY, f"Replace {settings.tls.cert_file}, and reload."
        text = f"The certificate is valid until {ends:%Y-%m-%d}."
        yield _judged("TLS", days > 30, text, f"{text} {fix}", "warning" if days > 0 else "problem")
    else:
        local = settings.listen.is_loopback and settings.admin_listen.is_loopback
        yield _judged(
            "TLS", local, "It listens on loopback only.", "Keys cross the network in the clear. Add a tls block."
        )


def _token(source: RestSource) -> Findings:
    fix = f"Enable llmflow-token.timer, or write a new one to {source.token_file}: scontrol token lifespan=SECONDS"
    if isinstance(expires := token_claims(source.token()).get("exp"), int):
        days = (expires - time.time()) / DAY
        when = time.strftime("%F %R", time.localtime(expires))
        text = f"Slurm's token {'expires' if days > 0 else 'expired'} at {when}."
        yield _judged("token", days > 7, text, f"{text} {fix}", "warning" if days > 0 else "problem")


def _private_data(source: Source) -> Findings:
    caller = source.caller() or ""
    hidden = settings_of("scontrol", "show", "config").get("PrivateData", "none").lower()
    level = run("sacctmgr", "--noheader", "--parsable2", "show", "user", caller, "format=AdminLevel").strip()
    yield _judged(
        "PrivateData",
        "jobs" not in hidden or level in ("Operator", "Administrator"),
        f"{caller} sees all jobs.",
        f"{caller} sees only its own jobs, so jobs get no keys. "
        f"Run: sacctmgr modify user {caller} set AdminLevel=Operator",
    )


def _slurm_conf() -> Findings:
    config = {name: value.lower() for name, value in settings_of("scontrol", "show", "config").items()}
    yield _judged(
        "associations",
        "associations" in config.get("AccountingStorageEnforce", ""),
        "Slurm enforces associations.",
        "Any user can run a job under any account. In slurm.conf, set AccountingStorageEnforce=associations,limits",
    )
    measured = not re.search(r"none|null|^$", config.get("AcctGatherEnergyType", ""))
    for subject, fine, good, bad, line in (
        (
            "GPU-hours",
            "gres/gpu" in config.get("AccountingStorageTRES", ""),
            "Slurm records GPUs.",
            "Slurm records no GPUs.",
            "AccountingStorageTRES=gres/gpu",
        ),
        (
            "energy",
            measured,
            "Slurm measures energy.",
            "Slurm measures no energy.",
            "AcctGatherEnergyType to your nodes' plugin",
        ),
        (
            "energy",
            "contain" in config.get("PrologFlags", ""),
            "It covers jobs without srun.",
            "Jobs without srun get no energy.",
            "PrologFlags=Contain",
        ),
        (
            "scrontab",
            "enable" in config.get("ScronParameters", ""),
            "It is enabled.",
            "It is disabled.",
            "ScronParameters=enable",
        ),
    ):
        yield _judged(subject, fine, good, f"{bad} In slurm.conf, set {line}", "warning")


def _clock(whose: str, seconds: float) -> Finding:
    skew = abs(seconds - time.time())
    bad = f"The clock of {whose} is {skew:.0f} s from this one, which upsets logins and draining. Run NTP on both."
    return _judged("clocks", skew <= MAX_SKEW, f"That of {whose} agrees.", bad)


def _controller_clock() -> Findings:
    if found := re.search(r"output at .*\((\d+)\)", run("sdiag")):
        yield _clock("slurmctld", int(found[1]))


def _munge(settings: Settings) -> Findings:
    socket = settings.slurm.munge_socket if settings.slurm else None
    try:
        run("munge", "--no-input", *([f"--socket={socket}"] if socket else []))
    except SlurmError as error:
        raise OperatorError(f"{error} Start munged, or set munge_socket in the slurm block.") from None
    yield Finding("ok", "munge", "It answers.")


def _accounts(settings: Settings) -> Findings:
    if settings.slurm and settings.slurm.mirror:
        mirror = build_mirror(trio.run(Reader().call, source_of(settings.slurm).associations), settings.slurm.cluster)
        root = settings.slurm.mirror.root
        bad = f'Slurm has no account "{root}". Correct root in the mirror block.'
        yield _judged("accounts", root in mirror.accounts, f"Slurm shows its {len(mirror.accounts)} accounts.", bad)


def _model(name: str, model: Model, settings: Settings) -> Findings:
    if not model.cost:
        yield Finding("warning", name, "It has no prices, so its cost is unknown. Add a cost block.")
    for label, upstream in model.upstream.items():
        yield from _engine(name, label, upstream.base_url)
    if model.upstream:
        text = (
            "vLLM does not show its scheduling policy. Make sure that its upstreams have --scheduling-policy priority."
        )
        yield Finding("warning", name, text)
    if model.slurm:
        yield from _jobs(name, model.slurm, source_of(model.slurm.access(settings.slurm)))


def _jobs(name: str, rules: ModelJobs, source: Source) -> Findings:
    users = rules.users or [source.caller() or ""]
    verdict = judge(trio.run(Reader().call, source.listing, users, None).jobs, name, rules, users)
    yield Finding("ok", name, f"Slurm's jobs can be read, and {len(verdict.trusted)} are its own.")
    for job, reason in verdict.rejected:
        text = f"Job {job.id} of {job.user!r} claims it, but its {reason} is not allowed. If it is yours, correct that."
        yield Finding("warning", name, text)
    for job, port, *_ in verdict.trusted:
        if job.phase == "running" and port:
            if url := instance_url(rules.scheme, trio.run(Reader().call, source.address, job.node), port):
                yield from _engine(name, f"job {job.id}", url)
            yield from _job_script(name, job)
    if rules.template:
        run("sbatch", "--test-only", str(rules.template))
        yield _priority(name, str(rules.template), rules.template.read_text(errors="replace"))


def _job_script(name: str, job: Job) -> Findings:
    with suppress(SlurmError):  # only its owner and Slurm's operators may read it
        yield _priority(name, f"The script of job {job.id}", run("scontrol", "write", "batch_script", str(job.id), "-"))


def _priority(name: str, whose: str, script: str) -> Finding:
    commands = re.sub(r"(?m)^\s*#.*", "", script)
    fine = re.search(r"--scheduling[-_]policy[ =]+priority|/engine\.sh\b", commands)
    bad = f"{whose} starts vLLM without priorities. Run it through engine.sh, or add --scheduling-policy priority."
    return _judged(name, fine, f"{whose} gives vLLM priority scheduling.", bad)


def _engine(name: str, label: str, url: str) -> Findings:
    """An empty request with no key runs nothing, and shows whether a real one would."""
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=10, verify=system_trust()) as client:
            answers = {path: client.post(path, json={}) for path in ("/v1/completions", "/invocations", "/tokenize")}
    except httpx.HTTPError as error:
        yield Finding(
            "problem", name, f"{label} cannot be reached at {url} ({error}). Look at its log, and the firewall."
        )
        return
    opened = [path for path, answer in answers.items() if answer.status_code not in (401, 403, 404)]
    fix = "Set VLLM_API_KEY, and add --middleware llmflow_guard.RequireKey as engine.sh does."
    yield _judged(
        name, not opened, f"{label} asks for its key.", f"{label} serves {', '.join(opened)} to anyone. {fix}"
    )
    with suppress(ValueError):
        yield _clock(label, parsedate_to_datetime(answers["/tokenize"].headers.get("date", "")).timestamp())
