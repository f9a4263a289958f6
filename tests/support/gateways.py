"""A whole gateway in the test's own process, on real sockets and a real PostgreSQL."""

import json
from contextlib import asynccontextmanager

import httpx
import trio

from llmflow.app import open_app
from llmflow.config.loading import parse_settings
from tests.support.lifetimes import until

HELLO = [{"role": "user", "content": "Hello"}]
_RECORDS = "SELECT * FROM usage_records JOIN usage_series ON usage_series.id = series ORDER BY ended_at"


def settings_for(folder, dsn, configuration):
    (folder / "dsn").touch(0o600)
    (folder / "dsn").write_text(dsn)
    store = "" if "store {" in configuration else 'store { dsn_file = "dsn" }'
    top = 'listen = "127.0.0.1:0"\nadmin_listen = "127.0.0.1:0"\nstate_dir = "state"'
    return parse_settings(f"{top}\n{store}\n{configuration}", folder / "gateway.hcl")


@asynccontextmanager
async def open_gateway(folder, dsn, configuration, verify=False):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
    async with (
        open_app(settings_for(folder, dsn, configuration)) as app,
        httpx.AsyncClient(base_url=app.url, trust_env=False, timeout=60, verify=verify, limits=limits) as client,
    ):
        gateway = RunningGateway(app, client, folder, dsn)
        if "a" in app.gateway.site.settings.org:
            gateway.key = await gateway.new_key("a-nlp", user="alice")
        yield gateway


class RunningGateway:
    def __init__(self, app, client, folder, dsn):
        self.app = app
        self.core = app.gateway
        self.client = client
        self.folder = folder
        self.port = int(app.url.rpartition(":")[2])
        self.key = ""  # alice's, in the team a-nlp
        self._dsn = dsn

    @property
    def scheduler(self):
        return next(iter(self.core.site.schedulers.values()))

    def reload(self, configuration):
        self.app.reload(settings_for(self.folder, self._dsn, configuration))

    async def admin(self, method, path, **options):
        headers = {"authorization": f"Bearer {self.core.master_key}"}
        return await self.client.request(method, self.app.admin_url + path, headers=headers, **options)

    async def new_key(self, team, **fields):
        return (await self.admin("POST", "/admin/keys", json={"team": team, **fields})).raise_for_status().json()["key"]

    async def post(self, path, key=None, headers=None, **options):
        headers = {"authorization": f"Bearer {key or self.key}", **(headers or {})}
        return await self.client.post(path, headers=headers, **options)

    async def chat(self, key=None, headers=None, **fields):
        return await self.post("/v1/chat/completions", key, headers, json={"model": "m", "messages": HELLO, **fields})

    async def open_chat(self, key=None, **fields):
        """Send a request and return the bare connection, for a test to read as it likes, or to close."""
        body = json.dumps({"model": "m", "messages": HELLO, **fields})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key or self.key}\r\n"
        stream = await trio.open_tcp_stream("127.0.0.1", self.port)
        await stream.send_all(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        return stream

    async def records(self):
        """All of them, oldest first, once no request is under way."""
        await until(lambda: not self.core.path.exchanges)
        await self.core.ledger.flush()
        return await self.core.database.run(lambda connection: connection.execute(_RECORDS).fetchall(), 30)


async def read_until(stream, marker):
    received = b""
    with trio.fail_after(30):
        while marker not in received:
            data = await stream.receive_some()
            assert data, received
            received += data
    return received


def tokens(record):
    return record["prompt_tokens"], record["cached_tokens"], record["completion_tokens"]


def error_code(response):
    return response.status_code, response.json()["error"]["code"]
