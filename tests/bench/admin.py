"""The admin API with 100,000 keys, 5,000 accounts and 5,000 people, in ms: the median of five calls."""

import os
import statistics
import tempfile
import time

import httpx
import psycopg

from tests.support.processes import GatewayProcess, stand_in_engine
from tests.support.sites import site

_FILL = """
INSERT INTO accounts (reference, name, parent) SELECT 'team:t' || n, 't' || n, 'org:a' FROM generate_series(1, 5000) n;
INSERT INTO users (name) SELECT 'p' || n FROM generate_series(1, 5000) n;
INSERT INTO role_bindings SELECT 'p' || n, 'member', 'team:t' || n, 'proxy_admin' FROM generate_series(1, 5000) n;
INSERT INTO api_keys (id, digest, account, person, name, class)
SELECT 'k' || md5(n::text), sha256(n::text::bytea), 'team:t' || n % 5000 + 1, 'p' || n % 5000 + 1, '', 'interactive'
FROM generate_series(1, 100000) n;
ANALYZE
"""
_LISTINGS = ["keys", "keys?team=t77", "teams", "accounts", "users", "allowlists", "fairshare", "spend", "audit"]


def milliseconds(call):
    times = []
    for _ in range(5):
        started_at = time.perf_counter()
        call().raise_for_status()
        times.append(time.perf_counter() - started_at)
    return round(statistics.median(times) * 1000)


def run():
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in_engine() as port,
        GatewayProcess(folder, site(f"http://127.0.0.1:{port}", name="bench")) as gateway,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        home = os.open(gateway.state_dir / "postgres", os.O_RDONLY)
        with psycopg.connect(f"host=/proc/self/fd/{home} user=llmflow dbname=postgres") as connection:
            connection.execute(_FILL)
        gateway.stop()
        gateway.start()
        gateway.admin("PUT", "/admin/users/p1/roles", json={"role": "proxy_admin"})
        gateway.admin("PUT", "/admin/users/p2/roles", json={"role": "org_admin", "org": "a"})
        callers = {"proxy admin": "p1", "admin of all 5,000": "p2", "member": "p77"}
        tokens = {
            title: gateway.admin("POST", f"/admin/users/{name}/tokens").json()["token"]
            for title, name in callers.items()
        }

        def timed(title, method, path, **options):
            headers = {"authorization": f"Bearer {tokens[title]}"}
            return milliseconds(
                lambda: client.request(method, f"{gateway.admin_url}/admin/{path}", headers=headers, **options)
            )

        for path in _LISTINGS:
            allowed = list(callers)[: 1 if path == "audit" else None]
            yield {"call": f"GET {path}"} | {
                title: timed(title, "GET", path) if title in allowed else None for title in callers
            }
        for method, path, body in (
            ("POST", "keys", {"team": "t77"}),
            ("PUT", "teams/t77/models", {"models": ["bench"]}),
        ):
            allowed = list(callers)[: None if method == "POST" else 2]
            yield {"call": f"{method} {path}"} | {
                title: timed(title, method, path, json=body) if title in allowed else None for title in callers
            }
