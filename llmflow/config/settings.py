"""The blocks and attributes of the configuration."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from llmflow.config.access import AccessSettings
from llmflow.config.auditing import AuditingSettings
from llmflow.config.energy import EnergySettings
from llmflow.config.mail import MailSettings
from llmflow.config.reporting import ReportingSettings
from llmflow.config.section import MAX_SLOTS, Part, Positive, Section, Slots
from llmflow.config.slurm import Cluster, ModelJobs
from llmflow.config.values import (
    Address,
    BaseUrl,
    Duration,
    FilePath,
    HostName,
    ListenAddress,
    ModelName,
    Name,
    SecretFile,
    StrongSecretFile,
    matching,
)
from llmflow.state import default_state_dir

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
GPU_HOURS = "gpu_hours"


def _capacity(value: Any) -> int | str:
    if value == "auto" or (type(value) is int and 0 <= value <= MAX_SLOTS):
        return value  # type: ignore[no-any-return]
    raise ValueError(f'must be a whole number of slots from 0 to {MAX_SLOTS}, or "auto"')


Price = Annotated[float, Field(ge=0, le=1_000_000)]
CostCenter = Annotated[
    str,
    matching(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,31}", "1 to 32 letters, digits and _ . / -, with a letter or digit first"),
]
RequestClass = Literal["interactive", "batch"]


class Tls(Section):
    """Serves both listeners over HTTPS. A reload reads the files again."""

    cert_file: FilePath
    """The certificate in PEM, followed by any intermediates."""
    key_file: FilePath
    """Its private key in PEM, with no passphrase."""


class Team(Section):
    """A lab, or below it a project. Team names are unique across organisations; projects nest freely."""

    share: Annotated[float, Field(ge=0, le=1_000_000)] = 1
    """Its weight among its siblings. Each person who works directly in the parent weighs 1."""
    lab: Name | None = None
    """A label for reports, which several teams may share. It gives no share and no role."""
    cost_center: CostCenter | None = None
    """The ledger code that it is charged to, in place of its parent's."""
    project: dict[Name, "Team"] = {}


class Lab(Section):
    """The teams that have this name as their `lab`."""

    cost_center: CostCenter
    """The ledger code of those that have none of their own."""


class Org(Section):
    """An institution: the top level of the account tree."""

    share: Part = 0
    """The fraction of every pool that is reserved for it. The fractions add up to 1 at most, and mirrored
    organisations divide the rest."""
    cost_center: CostCenter | None = None
    """The ledger code that it is charged to."""
    team: dict[Name, Team] = {}
    lab: dict[Name, Lab] = {}


class Pool(Section):
    """GPUs that are shared out together."""

    capacity: Annotated[int | Literal["auto"], PlainValidator(_capacity)] = 0
    """The sequences it runs at once, on top of what its upstreams declare. `"auto"` learns the number."""
    shares: dict[str, Part] | None = None
    """Fractions by organisation, in place of their `share`. One that is left out has none here."""
    borrow: Literal["all", "shareholders", "spare"] = "all"
    """For organisations with no share: `all` serves them last, `spare` also lets any shareholder
    take their slots back, and `shareholders` refuses them."""


class Cost(Section):
    """Prices for a million tokens. A model without them has no cost in the reports, rather than 0."""

    input_per_mtok: Price = 0
    """For prompt tokens."""
    output_per_mtok: Price = 0
    """For generated tokens."""
    cached_per_mtok: Price | None = None
    """For prompt tokens that the prefix cache served. The input price when left out."""
    unit: Annotated[str, matching(r"[A-Za-z0-9_]{1,16}", "1 to 16 letters, digits and _")] = GPU_HOURS
    """GPU-hours, or a currency such as `"EUR"`. Units are never added together."""
    price_date: Annotated[str, matching(r"\d{4}-\d\d-\d\d", 'a date, such as "2027-01-31"')] | None = None
    """The day the prices were read. Required with a currency."""


class Upstream(Section):
    """One vLLM instance at a fixed address."""

    base_url: BaseUrl
    """Where it listens, such as `"http://10.0.0.11:8000"`."""
    key_file: SecretFile | None = None
    """Its API key, in place of the model's."""
    capacity: Slots | None = None
    """The sequences it runs at once. When a model's upstreams all say, it has reservations of its own."""
    gpus: Annotated[float, Field(gt=0, le=4096)] | None = None
    """The GPUs it holds. Occupied GPU-hours are unknown without it."""
    dcgm_url: BaseUrl | None = None
    """The metrics of the DCGM exporter on its node, for its energy."""
    dcgm_gpus: list[Annotated[int, Field(ge=0)]] | None = None
    """The indexes of its own GPUs there. All of them when left out."""


class Model(Section):
    """A model, under the name that clients ask for."""

    pool: str
    """The pool that it runs in."""
    upstream_model: ModelName | None = None
    """The name that vLLM serves it under. The block's label when left out."""
    aliases: list[ModelName] = []
    """Other names that clients may ask for. Usage is recorded under the label."""
    request_class: RequestClass = Field("interactive", alias="class")
    """`batch` puts all its requests behind interactive ones."""
    key_file: SecretFile | None = None
    """The API key of its upstreams."""
    extra_fields: list[str] = []
    """Top-level request fields to pass on besides the standard ones."""
    media_domains: list[HostName] = []
    """Hosts that the engine may fetch images, audio and video from. Otherwise only `data:` URLs pass."""
    max_width: Slots = 128
    """The most sequences in one request: choices times prompts."""
    cost: Cost | None = None
    upstream: dict[Name, Upstream] = {}
    slurm: ModelJobs | None = None


class Store(Section):
    """Where keys and usage are kept. Changing it takes a restart."""

    kind: Literal["postgres"] = "postgres"
    """The only kind."""
    dsn_file: SecretFile | None = None
    """The connection string of an outside PostgreSQL, 14 or newer. Without it llmflow runs its own."""
    spool_dir: FilePath | None = None
    """Where usage records wait for PostgreSQL, on a local disk. `spool` under `state_dir` when left out."""
    spool_max_bytes: Annotated[int, Field(ge=KIB)] = 256 * MIB
    """With this much waiting, new requests are refused. A record takes about 450 bytes."""


class FairShare(Section):
    """The order in which borrowers are served, and how long they may wait."""

    half_life: Duration = 168 * 3600
    """Past usage counts half as much after this long."""
    interactive_wait: Duration = 300
    """How long an interactive request may wait in the queue."""
    batch_wait: Duration = 3600
    """How long a batch request may wait in the queue."""
    max_waiting: Positive = 10_000
    """The most requests that one account may have waiting."""
    max_waiting_bytes: Positive = 256 * MIB
    """The most bytes of requests that one account may have waiting."""


class Limits(Section):
    """Sizes and deadlines."""

    max_body_bytes: Annotated[int, Field(ge=KIB, le=GIB)] = 32 * MIB
    """The largest request body."""
    max_header_bytes: Annotated[int, Field(ge=KIB, le=MIB)] = 64 * KIB
    """The largest request line and headers."""
    max_response_bytes: Annotated[int, Field(ge=KIB, le=GIB)] = 128 * MIB
    """The largest answer that is not streamed, and the largest event of one that is."""
    read_header_timeout: Duration = 10
    """For a client to send its headers."""
    read_timeout: Duration = 300
    """For a client to send its body."""
    idle_timeout: Duration = 120
    """For a client to send its next request on an open connection."""
    write_timeout: Duration = 30
    """How long a client may read nothing of its answer."""
    connect_timeout: Duration = 5
    """For an engine to accept a connection."""
    first_token_timeout: Duration = 300
    """For an engine to begin a stream."""
    token_timeout: Duration = 120
    """Between two events of a stream."""
    max_request_duration: Duration = 3600
    """For an engine to finish an answer. Time in the queue does not count."""
    drain_timeout: Duration = 75
    """How long SIGTERM lets requests finish. Keep it below systemd's `TimeoutStopSec`."""
    retries: Annotated[int, Field(ge=0, le=10)] = 2
    """How many other instances are tried when one fails before the client has seen anything."""


class Health(Section):
    """How instances are watched."""

    path: Annotated[str, matching(r"/[!-~]*", 'a path, such as "/health"')] = "/health"
    """Answers 200 on a working instance."""
    interval: Duration = 5
    """Between two checks. A busy instance's metrics are read every second, or this often if sooner."""
    timeout: Duration = 5
    """For one check."""
    cooldown: Duration = 10
    """How long an instance gets no requests after failing them."""
    stall_timeout: Duration = 30
    """An instance that has requests and shows no progress for this long is tested with one token."""


class Settings(AccessSettings, ReportingSettings, AuditingSettings, EnergySettings, MailSettings):
    """Attributes outside any block."""

    listen: ListenAddress = Address("127.0.0.1", 8080)
    """Where researchers connect. Changing it takes a restart."""
    listen_socket: FilePath | None = None
    """A Unix socket that serves the same, and knows its callers without munge. Changing it takes a restart."""
    admin_listen: ListenAddress = Address("127.0.0.1", 8081)
    """Where the admin API and the metrics are served. Changing it takes a restart."""
    state_dir: FilePath = Field(default_factory=default_state_dir)
    """For generated secrets, the spool and the embedded PostgreSQL. `~/.local/state/llmflow` when left
    out. Changing it takes a restart."""
    master_key_file: StrongSecretFile | None = None
    """The key of the admin API. Generated as `master.key` in `state_dir` when left out."""
    metrics_token_file: SecretFile | None = None
    """A token that opens `/metrics` and nothing else."""
    cache_isolation: Literal["org", "team", "key", "none"] = "org"
    """Who shares an engine's prefix cache and media cache."""
    cache_salt_key_file: StrongSecretFile | None = None
    """The key that cache salts derive from. Generated as `cache-salt.key` in `state_dir` when left out."""
    key_cache_ttl: Duration = 30
    """How soon a key that was revoked behind this gateway's back, in the database, stops working."""
    auth_failures_per_minute: Annotated[int, Field(ge=0)] = 60
    """Wrong keys that one network may try before it gets 429 for them; 0 for no limit."""
    tls: Tls | None = None
    slurm: Cluster | None = None
    org: dict[Name, Org] = {}
    pool: dict[Name, Pool] = {}
    model: dict[ModelName, Model] = {}
    store: Store = Store()
    fairshare: FairShare = FairShare()
    limits: Limits = Limits()
    health: Health = Health()

    @property
    def spool_dir(self) -> FilePath:
        return self.store.spool_dir or self.state_dir / "spool"
