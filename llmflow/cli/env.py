"""`llmflow env`."""

import os
import shlex
import zlib
from contextlib import suppress

import click

from llmflow.cli.calling import call_gateway, call_with_key
from llmflow.cli.client_file import VARIABLE, ClientFile, find_client_file
from llmflow.errors import OperatorError, Refusal


@click.command()
@click.option("-A", "--account", help="The Slurm account to charge.  [default: yours, or in a job the job's]")
def env(account: str | None) -> None:
    """Print the variables that OpenAI's and Anthropic's clients read, with a key of yours.

    Inside a job, the key is charged to the job's account and ends with the job. Elsewhere it is kept in
    ~/.local/state/llmflow-keys, and used again until you revoke it.

    \b
    eval "$(llmflow env)"
    """
    client = find_client_file()
    if client is None:
        raise OperatorError(
            f"This machine does not know where llmflow is. Try `module load llmflow`, or set {VARIABLE}."
        )
    job = os.environ.get("SLURM_JOB_ID", "")
    key = _new_key(account, job=int(job)) if job.isdecimal() else _kept_key(client, account)
    variables = {
        "OPENAI_BASE_URL": f"{client.url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": client.url,
        "ANTHROPIC_AUTH_TOKEN": key,
    }
    if client.ca_file:  # these replace the system's authorities, so `llmflow init` puts those in the file too
        names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
        variables |= dict.fromkeys(names, client.ca_file)
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")


def _new_key(account: str | None, **more: int) -> str:
    body = {"account": account, "name": "llmflow env", **more}
    return str(call_gateway(None, "POST", "/admin/keys", body)["key"])


def _kept_key(client: ClientFile, account: str | None) -> str:
    from llmflow.state import default_state_dir, make_private_directory

    folder = default_state_dir().with_name("llmflow-keys")
    path = folder / f"{zlib.crc32(f'{client.url} {account}'.encode()):08x}"
    with suppress(OSError, ValueError, Refusal):
        make_private_directory(folder)
        call_with_key(client, key := path.read_text(), "/v1/models")
        return key
    key = _new_key(account)
    with suppress(OSError):  # a full home folder only means a new key the next time
        path.touch(0o600)
        path.write_text(key)
    return key
