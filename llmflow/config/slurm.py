"""The two `slurm` blocks: the cluster's at the top level, and a model's."""

from typing import Annotated, Literal

from pydantic import Field

from llmflow.config.section import Part, Section, Slots
from llmflow.config.values import BaseUrl, Duration, FilePath, RenewedSecretFile, matching

MAX_JOBS = 1000

SlurmName = Annotated[str, matching(r"[^\s,|]{1,128}", "one name, with no space or comma")]
SlurmNames = Annotated[list[SlurmName], Field(min_length=1)]


class SlurmAccess(Section):
    source: Literal["rest", "commands", "pyslurm"] = "rest"
    """How Slurm is read: from slurmrestd, with squeue and sacctmgr, or with the `pyslurm` extra."""
    url: BaseUrl | None = None
    """Where slurmrestd listens."""
    token_file: RenewedSecretFile | None = None
    """Its JWT, as `scontrol token` prints it. The file is read for each call."""
    user_name: SlurmName | None = None
    """The token's user. Read from the token when left out."""
    api_version: Annotated[str, matching(r"v0\.0\.\d{1,3}", 'a version, such as "v0.0.42"')] | None = None
    """Found when left out."""
    ca_file: FilePath | None = None
    """The authority of slurmrestd's certificate, if the system does not trust it."""


class Mirroring(Section):
    """Makes Slurm's accounts, shares and users the account tree, beside any `org` blocks."""

    interval: Duration = 60
    """Between two syncs."""
    root: SlurmName = "root"
    """The account whose children are the organisations."""
    exclude: list[SlurmName] = []
    """Accounts to leave out, with all below them. A model's `accounts` are left out unless they have sub-accounts."""
    max_removed: Part = 0.25
    """A sync stops if it would take away more than this part of the accounts and memberships, and more than 3."""


class Cluster(SlurmAccess):
    """The cluster. With this block, its users can call the gateway by their Slurm login."""

    cluster: SlurmName | None = None
    """Which one, where slurmdbd serves several."""
    munge_socket: FilePath | None = None
    """munged's socket, if it is not in the usual place."""
    operators: list[SlurmName] = []
    """The users who may run `llmflow scale`, besides the gateway's own."""
    accounts: dict[str, str] = {}
    """For the reports: the organisation of each Slurm account, where neither the mirror nor the name says."""
    sacct_file: FilePath | None = None
    """For the reports: read this in place of running sacct."""
    sreport_file: FilePath | None = None
    """For the reports: read this in place of running sreport."""
    mirror: Mirroring | None = None


class Launch(Section):
    """Lets llmflow start and stop the model's jobs by itself."""

    min: Annotated[int, Field(ge=0, le=MAX_JOBS)] = 0
    """The jobs that stay when the model is idle, unless `llmflow scale` asked for fewer."""
    max: Annotated[int, Field(ge=1, le=MAX_JOBS)] = 1
    """The most jobs, successors apart."""
    idle_after: Duration = 3600
    """How long without a request makes the model idle."""
    grow_after: Duration = 60
    """How long requests must have been waiting for another job to start."""
    lead: Duration = 1200
    """How long before a job drains its successor is submitted. Half of its time limit at most."""
    start_timeout: Duration = 1800
    """A job that runs this long without answering has failed."""
    back_off: Duration = 30
    """The wait after a failed job. It doubles with each failure in a row, up to 64 times."""


class ModelJobs(SlurmAccess):
    """Finds the model's instances among Slurm's jobs. How to reach Slurm may be said once, at the top level."""

    accounts: SlurmNames
    """A job is trusted only in one of these accounts,"""
    partitions: SlurmNames
    """in one of these partitions,"""
    users: SlurmNames | None = None
    """and of one of these users. The user that llmflow reads Slurm as, when left out."""
    interval: Duration = 15
    """Between two polls."""
    stale_after: Duration = 300
    """After this long without a poll, no instance is admitted. Those that are in stay."""
    instance_capacity: Slots = 8
    """The slots of a job that does not say."""
    max_instance_capacity: Slots = 4096
    """The most slots that a job is believed to have."""
    scheme: Literal["http", "https"] = "http"
    """What the jobs speak."""
    drain_before: Duration = 300
    """How long before its time limit a job gets no new request. A quarter of that limit at most."""
    template: FilePath | None = None
    """The sbatch script that `llmflow scale` and `launch` submit."""
    work_dir: FilePath | None = None
    """Where those jobs run and write their logs. The template's folder when left out."""
    drain_timeout: Duration = 600
    """How long a job that is scaled away may finish its requests."""
    dcgm_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port of the DCGM exporter on the jobs' nodes, usually 9400, for their energy."""
    launch: Launch | None = None

    def access(self, cluster: Cluster | None) -> SlurmAccess:
        """Its own settings over the cluster's. A `url` of its own means slurmrestd."""
        names = set(SlurmAccess.model_fields)
        inherited = {name: getattr(cluster, name) for name in names if cluster and not (self.url and name == "source")}
        return SlurmAccess.model_construct(
            **inherited | {name: getattr(self, name) for name in names & self.model_fields_set}
        )
