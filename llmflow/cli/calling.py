"""Calls the running gateway's API: with the master key if there is a configuration, else by a token or by login.

It uses http.client, since importing httpx would take most of the time that these commands have.
"""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from llmflow.cli.client_file import VARIABLE, ClientFile, find_client_file
from llmflow.cli.shared import read_settings
from llmflow.config.secret_files import read_secret
from llmflow.errors import OperatorError, Refusal

if TYPE_CHECKING:
    from http.client import HTTPConnection

TIMEOUT = 180
TOKEN_VARIABLE, URL_VARIABLE = "LLMFLOW_TOKEN_FILE", "LLMFLOW_ADMIN_URL"


class Answer(NamedTuple):
    file_name: str
    body: bytes


class Unreachable(OperatorError):
    pass


def call_gateway(
    config: Path | None, method: str, path: str, body: object = None, query: Mapping[str, object] | None = None
) -> Any:
    """Raises `Refusal` with the gateway's own words, or `OperatorError`."""
    return json.loads(_call(config, method, path, b"" if body is None else json.dumps(body).encode(), query).body)


def is_remote(config: Path | None) -> bool:
    """Whether the caller is known by a token or a login, rather than by the gateway's own files."""
    return config is None and bool(os.environ.get(TOKEN_VARIABLE) or find_client_file())


def download(path: str, query: Mapping[str, object]) -> Answer:
    return _call(None, "GET", path, b"", query)


def _call(config: Path | None, method: str, path: str, content: bytes, query: Mapping[str, object] | None) -> Answer:
    target = f"{path}?{urlencode(query)}" if query else path
    if config is None and (token_file := os.environ.get(TOKEN_VARIABLE)):
        return _call_by_token(Path(token_file), method, target, content)
    if config is None and (client := find_client_file()):
        return call_by_login(client, method, target, content)
    return _call_by_master_key(config, method, target, content)


def call_with_key(client: ClientFile, key: str, path: str) -> Answer:
    return _exchange(_connect(client), f"Bearer {key}", "GET", path, b"")


def _call_by_token(token_file: Path, method: str, target: str, content: bytes) -> Answer:
    if not (url := os.environ.get(URL_VARIABLE)):
        raise OperatorError(f"With {TOKEN_VARIABLE}, set {URL_VARIABLE} to the gateway's admin_listen, as a URL.")
    try:
        token = read_secret(token_file)
    except ValueError as error:
        raise OperatorError(f"{TOKEN_VARIABLE} {error}") from None
    return _exchange(_connect(ClientFile(url, "")), f"Bearer {token}", method, target, content)


def _call_by_master_key(config: Path | None, method: str, target: str, content: bytes) -> Answer:
    from llmflow.config.credentials import master_key
    from llmflow.state import ADMIN_SOCKET, short_path

    settings = read_settings(config)
    try:
        with short_path(settings.state_dir) as folder:
            connection = _connect_unix(str(folder / ADMIN_SOCKET))
    except PermissionError:
        raise OperatorError(f"You may not enter {settings.state_dir}. Run this as the gateway's user.") from None
    except OSError:
        remedy = "Start it." if config else f"Name its configuration with -c, or on a cluster set {VARIABLE}."
        raise Unreachable(f"No gateway is running on {settings.state_dir}. {remedy}") from None
    return _exchange(connection, f"Bearer {master_key(settings)}", method, target, content)


def call_by_login(client: ClientFile, method: str, target: str, content: bytes) -> Answer:
    from llmflow.vouching import MUNGE, PEER, purpose

    if client.socket and Path(client.socket).is_socket():
        try:
            return _exchange(_connect_unix(client.socket), PEER, method, target, content)
        except OSError:  # on a shared file system, it can be seen from the other nodes
            pass
    connection = _connect(client)
    credential = _munge(client, purpose(method, target, content))
    return _exchange(connection, f"{MUNGE} {credential}", method, target, content)


def _munge(client: ClientFile, payload: bytes) -> str:
    import subprocess

    from llmflow.vouching import CREDENTIAL_LIFE

    command = ["munge", f"--restrict-uid={client.user}", f"--ttl={CREDENTIAL_LIFE}"]
    command += [f"--socket={client.munge_socket}"] if client.munge_socket else []
    try:
        done = subprocess.run(command, input=payload, capture_output=True)
    except OSError:
        raise OperatorError(
            "This machine has no munge to prove who you are. Run this on a node of the cluster."
        ) from None
    if done.returncode:
        raise OperatorError(f"munge cannot prove who you are: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode().strip()


def _connect_unix(path: str) -> "HTTPConnection":
    import socket
    from http.client import HTTPConnection

    connection = HTTPConnection("llmflow")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(TIMEOUT)
    try:
        connection.sock.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def _connect(client: ClientFile) -> "HTTPConnection":
    import ssl
    from http.client import HTTPConnection, HTTPSConnection, InvalidURL

    try:
        scheme, address, *_ = urlsplit(client.url)
        if scheme == "https":
            context = ssl.create_default_context(cafile=client.ca_file)
            connection: HTTPConnection = HTTPSConnection(address, timeout=TIMEOUT, context=context)
        else:
            connection = HTTPConnection(address, timeout=TIMEOUT)
        connection.connect()
    except (OSError, ValueError, InvalidURL) as error:
        raise Unreachable(
            f"Cannot reach llmflow at {client.url} ({error}). If this lasts, tell the operator."
        ) from None
    return connection


def _exchange(connection: "HTTPConnection", authorization: str, method: str, target: str, content: bytes) -> Answer:
    from http.client import HTTPException

    try:
        with closing(connection):
            connection.request(method, target, content, {"authorization": authorization.encode()})
            response = connection.getresponse()
            answer = Answer(Path(response.headers.get_filename("")).name, response.read())
        if response.status >= 400:
            error = json.loads(answer.body)["error"]
            raise Refusal(response.status, error["code"], error["message"])
    except (OSError, HTTPException, ValueError, KeyError, TypeError) as problem:
        raise Unreachable(f"The gateway gave no usable answer ({problem!r}). Its log may say why.") from None
    return answer
