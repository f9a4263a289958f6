"""Starts and stops jobs. Whatever the source, this takes Slurm's commands: only sbatch reads #SBATCH lines."""

import os
import re
from pathlib import Path

from llmflow.cluster.programs import run
from llmflow.cluster.sources.source import CLAIM_PREFIX, Job, SlurmError
from llmflow.config.slurm import ModelJobs

TAIL_BYTES, TAIL_LINES = 8192, 20


def log_path(rules: ModelJobs, job: int | str) -> Path:
    assert rules.template
    return (rules.work_dir or rules.template.parent) / f"llmflow-{job}.log"


def submit(model: str, rules: ModelJobs) -> int:
    """The comment makes the job count for its model from the start, whatever the template calls it."""
    log = log_path(rules, "%j")
    options = [f"--comment={CLAIM_PREFIX}{model}", f"--chdir={log.parent}", f"--output={log}", "--no-requeue"]
    printed = run("sbatch", "--parsable", *options, str(rules.template))
    if not (found := re.search(r"(?m)^\d+", printed)):
        raise SlurmError(f"sbatch printed no job id, but: {printed.strip()[:200]}")
    return int(found[0])


def cancel(job: Job) -> None:
    if "CronJob=Yes" in run("scontrol", "show", "job", str(job.id)):
        raise SlurmError(f"Job {job.id} is a scrontab entry, which scancel would disable for good. It is left to end.")
    # The id of an array's pending tasks is also that of the whole array.
    run("scancel", *(["--state=PENDING"] if job.states == ("PENDING",) else []), job.array_task or str(job.id))


def log_tail(path: Path, secret: str | None) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            text = file.read(TAIL_BYTES).decode(errors="replace")
    except OSError as error:
        return f"({path} cannot be read: {error.strerror}. Is work_dir shared with the nodes, and writable?)"
    lines = (text.replace(secret, "[key]") if secret else text).splitlines()[-TAIL_LINES:]
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)
