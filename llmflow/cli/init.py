"""`llmflow init`."""

import os
import pwd
import re
from pathlib import Path

import click

from llmflow.errors import OperatorError


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", default="llama", show_default=True, help="The first model's name, as clients will ask for it.")
@click.option("--weights", default="meta-llama/Llama-3.3-70B-Instruct", show_default=True, help="What vLLM loads.")
@click.option("--gpus", type=click.IntRange(0, 64), help="For each instance.  [default: a node's, 4 at most]")
@click.option("--capacity", type=click.IntRange(1, 4096), default=64, show_default=True, help="Slots of each instance.")
@click.option("--user", help="The Unix user of the gateway and its jobs.  [default: you, or for root svc_llm]")
@click.option("--account", help="The Slurm account of those jobs.  [default: that user's]")
@click.option("--partition", help="Their partition.  [default: one with GPUs]")
@click.option("--host", help="This node, as the others reach it.  [default: its address toward slurmctld]")
@click.option(
    "--port", type=click.IntRange(1, 65534), default=8443, show_default=True, help="The admin API gets the next."
)
@click.option("--slurmrestd", metavar="URL", help="Read Slurm there, rather than with its commands.")
@click.option("--state-dir", type=click.Path(path_type=Path), help="On a local disk.  [default: /var/lib/llmflow]")
def init(
    folder: Path,
    model: str,
    weights: str,
    gpus: int | None,
    capacity: int,
    user: str | None,
    account: str | None,
    partition: str | None,
    host: str | None,
    port: int,
    slurmrestd: str | None,
    state_dir: Path | None,
) -> None:
    """Write a working configuration and the site's files into FOLDER, which every node must see.

    It looks at the cluster, and changes nothing in Slurm or systemd.

    \b
    llmflow init /shared/llmflow --model qwen --weights Qwen/Qwen3-32B --gpus 2
    """
    from llmflow.cluster.programs import own_user
    from llmflow.config.values import Address
    from llmflow.installation import files, survey

    user = user or ("svc_llm" if os.geteuid() == 0 else own_user())
    folder, state_dir = Path(os.path.abspath(folder)), Path(os.path.abspath(state_dir or files.STATE_DIR))  # noqa: PTH100
    for text in filter(None, (folder, state_dir, model, weights, user, account, host, slurmrestd)):
        if not re.fullmatch(r"[A-Za-z0-9_/][A-Za-z0-9_./:@+-]*", str(text)):
            raise OperatorError(f'"{text}" would need quoting in the scripts. Use letters, digits and _ . / : @ + -')
    if slurmrestd and not slurmrestd.startswith(("http://", "https://")):
        raise OperatorError("Give --slurmrestd as a URL, such as http://slurm.example.org:6820.")
    try:
        pwd.getpwnam(user)
    except KeyError:
        raise OperatorError(
            f"There is no Unix user {user}. Create it on every node, or name one with --user."
        ) from None
    if os.geteuid() != 0 and user != own_user():
        raise OperatorError(f"Run this as {user} or as root, so that the secrets can be {user}'s.")

    found = survey.survey_cluster()
    engines, address = found.for_engines(partition), survey.address_toward(host or found.controller)
    choices = files.Choices(
        folder=folder,
        state_dir=state_dir,
        user=user,
        account=account or survey.default_account(user),
        partition=engines,
        model=model,
        weights=weights,
        gpus=min(4, engines.gpus) if gpus is None else gpus,
        capacity=capacity,
        host=host or address,
        listen=Address(address, port),
        socket=files.RUN_DIR / "client.sock" if os.geteuid() == 0 else None,
        slurmrestd=slurmrestd,
    )
    files.write_site(choices, files.site_files(choices, found))
    timer = " llmflow-token.timer" * bool(slurmrestd)
    click.echo(f"""\
Wrote {folder}, for the cluster {found.cluster}. The gateway will listen on https://{choices.listen}.
{model} will run as {user}, in the account {choices.account} and the partition {engines.name}, on {choices.gpus} GPUs.

Next:
  1. Edit {folder}/vllm.sbatch, so that it finds vllm.
  2. If Slurm lacks that account: {folder}/sacctmgr.sh
  3. cp {folder}/llmflow*.{{service,socket{",timer" * bool(slurmrestd)}}} /etc/systemd/system/
     systemctl enable --now llmflow.socket llmflow.service{timer}
     Or, to try it as {user}: llmflow serve -c {folder}/gateway.hcl
  4. As {user}: llmflow scale -c {folder}/gateway.hcl {model} 1 --wait
  5. As {user}: llmflow doctor -c {folder}/gateway.hcl
  6. Install {folder}/modulefile, and for day and night {folder}/scrontab.""")
