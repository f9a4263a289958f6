"""The files of a site: those of `slurm/` and `sbatch/` with their example values replaced, and a configuration."""

import os
import pwd
import re
import secrets
import shutil
import ssl
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import llmflow
from llmflow.cluster.programs import run
from llmflow.config.values import Address
from llmflow.errors import OperatorError
from llmflow.installation.certificates import issue
from llmflow.installation.survey import Partition, Survey

RUN_DIR, STATE_DIR = Path("/run/llmflow"), Path("/var/lib/llmflow")
TOKEN_LIFE = 14 * 86400
TOKENS_PER_SLOT_SECOND = 30  # a guess, for the starting prices
JOBS_BY_DAY = 2


@dataclass(frozen=True)
class Choices:
    """Each text is safe unquoted in a script, a unit and HCL."""

    folder: Path
    state_dir: Path
    user: str
    account: str
    partition: Partition
    model: str
    weights: str
    gpus: int
    capacity: int
    host: str  # as clients name it
    listen: Address
    socket: Path | None
    slurmrestd: str | None


class File(NamedTuple):
    text: str
    mode: int = 0o644


def shipped_files() -> dict[str, Path]:
    package = Path(llmflow.__file__).parent
    home = package / "site_files" if (package / "site_files").is_dir() else package.parent  # a wheel, or a clone
    return {path.name: path for folder in ("slurm", "sbatch") for path in (home / folder).iterdir() if path.is_file()}


def site_files(choices: Choices, survey: Survey) -> dict[str, File]:
    values = _replacements(choices, survey)
    pattern = re.compile("|".join(map(re.escape, sorted(values, key=len, reverse=True))))
    files = {
        name: File(
            pattern.sub(lambda found: values[found[0]], path.read_text()), 0o755 if path.suffix == ".sh" else 0o644
        )
        for name, path in shipped_files().items()
        if choices.slurmrestd or not name.startswith("llmflow-token")
    }
    issued = issue([choices.host, choices.listen.host, "localhost", "127.0.0.1"])
    system = Path(ssl.get_default_verify_paths().cafile or os.devnull).read_text()
    files |= {
        "gateway.hcl": File(_configuration(choices, survey)),
        "client.toml": File(_client_file(choices, survey)),
        "ca.pem": File(issued.authority + system),
        "cert.pem": File(issued.certificate),
        "key.pem": File(issued.key, 0o600),
        "vllm.key": File(secrets.token_urlsafe(32) + "\n", 0o600),
    }
    if choices.slurmrestd:
        files["slurm.jwt"] = File(run("scontrol", "token", f"username={choices.user}", f"lifespan={TOKEN_LIFE}"), 0o600)
    return files


def write_site(choices: Choices, files: dict[str, File]) -> None:
    folder, owner = choices.folder, pwd.getpwnam(choices.user)
    if existing := [name for name in files if os.path.lexists(folder / name)]:
        raise OperatorError(
            f"{folder} has {', '.join(existing[:3])} already, and nothing was written. Name a new folder."
        )
    folders = {folder: 0o755, folder / "bin": 0o755, folder / "logs": 0o700}
    if os.geteuid() == 0:  # systemd makes these too; this is for a start by hand
        folders |= {choices.state_dir: 0o700, RUN_DIR: 0o755}
    try:
        for path, mode in folders.items():
            if not path.exists() or (path == folder and not any(folder.iterdir())):
                path.mkdir(parents=True, exist_ok=True)
                path.chmod(mode)
                os.chown(path, owner.pw_uid, -1)
        for name, (text, mode) in files.items():
            with os.fdopen(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                os.fchmod(file.fileno(), mode)
                os.fchown(file.fileno(), owner.pw_uid, -1)
                file.write(text)
        (folder / "bin/llmflow").symlink_to(_programs() / "llmflow")
    except OSError as error:
        raise OperatorError(f"Cannot write {error.filename or folder}: {error.strerror}. Run this as root.") from None


def _programs() -> Path:
    return Path(sys.executable).parent


def _replacements(choices: Choices, survey: Survey) -> dict[str, str]:
    partition, slurm_programs = choices.partition, Path(shutil.which("sbatch") or "/usr/bin/sbatch").parent
    cpus = max(1, min(8, partition.cpus * max(1, choices.gpus) // max(1, partition.gpus)))
    return {
        "/shared/llmflow": str(choices.folder),
        "/opt/llmflow/bin": str(_programs()),
        "/var/lib/llmflow": str(choices.state_dir),
        "Environment=SLURM_CONF=/etc/slurm/slurm.conf\n": (
            f"Environment=SLURM_CONF={conf}\n" if (conf := os.environ.get("SLURM_CONF")) else ""
        ),
        "PATH=/usr/local/bin:": f"PATH={slurm_programs}:/usr/local/bin:",
        "User=svc_llm": f"User={choices.user}",
        "user=svc_llm": f"user={choices.user}",
        "account=svc_llm": f"account={choices.account}",
        "partition=gpu": f"partition={partition.name}",
        "partition=service": f"partition={survey.for_scrontab().name}",
        "#SBATCH --gres=gpu:4\n": f"#SBATCH --gres=gpu:{choices.gpus}\n" if choices.gpus else "",
        "--tensor-parallel-size 4": f"--tensor-parallel-size {max(1, choices.gpus)}",
        "--cpus-per-task=8": f"--cpus-per-task={cpus}",
        "--time=1-00:00:00": f"--time={partition.minutes // 60}:{partition.minutes % 60:02}:00",
        "CAPACITY=64": f"CAPACITY={choices.capacity}",
        "meta-llama/Llama-3.3-70B-Instruct": choices.weights,
        "llama": choices.model,
        "10.0.0.2:8443": str(choices.listen),
        "127.0.0.1:8444": f"127.0.0.1:{choices.listen.port + 1}",
        "ListenStream=/run/llmflow/client.sock\n": f"ListenStream={choices.socket}\n" if choices.socket else "",
    }


def _attributes(indent: str, **values: object) -> str:
    given = {name: value for name, value in values.items() if value}
    return "".join(f'{indent}{name:{max(map(len, given))}} = "{value}"\n' for name, value in given.items())


def _client_file(choices: Choices, survey: Survey) -> str:
    url = f"https://{Address(choices.host, choices.listen.port)}"
    return "# Where the llmflow command finds the gateway. Everyone may read this.\n" + _attributes(
        "", url=url, ca_file="ca.pem", user=choices.user, socket=choices.socket, munge_socket=survey.munge_socket
    )


def _configuration(choices: Choices, survey: Survey) -> str:
    places = _attributes(
        "",
        listen=choices.listen,
        listen_socket=choices.socket,
        admin_listen=f"127.0.0.1:{choices.listen.port + 1}",
        state_dir=choices.state_dir,
    )
    access = _attributes(
        "  ",
        source="rest" if choices.slurmrestd else "commands",
        url=choices.slurmrestd,
        token_file=choices.slurmrestd and "slurm.jwt",
        cluster=survey.cluster,
        munge_socket=survey.munge_socket,
    )
    price = max(1, choices.gpus) * 1e6 / (choices.capacity * TOKENS_PER_SLOT_SECOND * 3600)
    return f"""\
{places}
tls {{
  cert_file = "cert.pem"
  key_file  = "key.pem"
}}

slurm {{
{access}
  # Who may run `llmflow scale`, besides {choices.user}.
  operators = []

  # Slurm's accounts, shares and users are the account tree.
  mirror {{}}
}}

pool "gpu" {{}}

model "{choices.model}" {{
  pool     = "gpu"
  key_file = "vllm.key"

  # GPU-hours for a million tokens. These starting prices assume {TOKENS_PER_SLOT_SECOND} tokens a second in every slot.
  cost {{
    input_per_mtok  = {price / 10:.6f}
    cached_per_mtok = {price / 100:.6f}
    output_per_mtok = {price:.6f}
  }}

  slurm {{
    accounts   = ["{choices.account}"]
    partitions = ["{choices.partition.name}"]
    users      = ["{choices.user}"]
    template   = "vllm.sbatch"
    work_dir   = "logs"

    # A request starts the model, and an idle hour stops it.
    launch {{
      min = 0
      max = {JOBS_BY_DAY}
    }}
  }}
}}
"""
