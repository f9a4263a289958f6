"""The world-readable file that tells the commands on any node where the gateway is. It holds no secret."""

import os
import tomllib
from pathlib import Path
from typing import NamedTuple

from llmflow.errors import OperatorError, did_you_mean

VARIABLE = "LLMFLOW_CLIENT"
USUAL_PLACE = Path("/etc/llmflow/client.toml")


class ClientFile(NamedTuple):
    url: str
    user: str  # the gateway's, who alone can decode our credentials
    ca_file: str | None = None
    socket: str | None = None  # `listen_socket`, which exists only on the gateway's host
    munge_socket: str | None = None


def find_client_file() -> ClientFile | None:
    if named := os.environ.get(VARIABLE):
        return read_client_file(Path(named))
    return read_client_file(USUAL_PLACE) if USUAL_PLACE.exists() else None


def read_client_file(path: Path) -> ClientFile:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OperatorError(f"Cannot read {path}: {error.strerror}. {VARIABLE} names llmflow's client file.") from None
    except ValueError as error:
        raise OperatorError(f'{path} is not UTF-8 TOML ({error}). Its lines look like: url = "https://..."') from None
    for name, value in values.items():
        if name not in ClientFile._fields:
            raise OperatorError(f'{path} has an unknown setting "{name}".{did_you_mean(name, ClientFile._fields)}')
        if not isinstance(value, str):
            raise OperatorError(f"In {path}, {name} must be text in double quotes.")
    if not (values.get("url", "").startswith(("http://", "https://")) and values.get("user")):
        raise OperatorError(f'{path} needs the gateway\'s url = "https://HOST:PORT" and its Unix user = "NAME".')
    values["url"] = values["url"].rstrip("/").removesuffix("/v1")
    if "ca_file" in values:
        values["ca_file"] = str((path.parent / values["ca_file"]).absolute())
    return ClientFile(**values)
