"""A slurmrestd that starts from one release's captures, and whose jobs and accounts a test can change."""

import base64
import copy
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.captures import CAPTURES
from tests.support.lifetimes import until

RELEASES = {"22.05.8": 38, "24.11.5": 42, "25.11.7": 44, "26.05.5": 45}


def token(user="svc_llm", expires=2**31):
    return (
        f"head.{base64.urlsafe_b64encode(json.dumps({'sun': user, 'exp': expires}).encode()).decode().strip('=')}.mark"
    )


def captured(release, name):
    [rows] = (
        value for key, value in json.loads((CAPTURES / "slurm" / release / name).read_text()).items() if key != "errors"
    )
    return rows


class Slurmrestd:
    def __init__(self, release):
        self.release = release
        self.jobs = captured(release, "jobs.json")
        self.associations = captured(release, "associations.json")
        self.token = token()
        self.asked = []
        self.url = ""
        self._example = next(job for job in self.jobs if job["job_id"] == 6)
        self._next_id = 100

    def add_job(self, name, state="RUNNING", minutes=600, **fields):
        self._next_id += 1
        times = {"start_time": int(time.time()), "end_time": int(time.time() + 60 * minutes)}
        job = (
            copy.deepcopy(self._example)
            | times
            | {"job_id": self._next_id, "name": name, "job_state": [state]}
            | fields
        )
        self.jobs.append(job)
        return job

    def association(self, account, user=""):
        return next(one for one in self.associations if (one["account"], one["user"] or "") == (account, user))

    def answer(self, path, headers):
        """The bytes of a whole reply."""
        self.asked.append(path)
        version = RELEASES[self.release]
        if headers["x-slurm-user-token"] != self.token:
            return self._replay("slurmdb-token-expired" if "slurmdb" in path else "jobs-token-expired")
        if version < 40 and not headers["x-slurm-user-name"]:
            return self._replay("jobs-token-missing")
        match re.sub(rf"^/slurm(db)?/v0\.0\.{version}/", "", path).split("/"):
            case ["", "openapi", "v3"]:
                body = {"paths": {f"/slurm/v0.0.{number}/jobs": {} for number in range(version - 2, version + 1)}}
            case ["jobs"]:
                body = {"jobs": self.jobs}
            case ["jobs", "state", ""] if version >= 40:
                body = {"jobs": [{"job_id": str(job["job_id"]), "state": job["job_state"]} for job in self.jobs]}
            case ["job", number]:
                body = {"jobs": [job for job in self.jobs if job["job_id"] == int(number)]}
                if not body["jobs"]:
                    return self._replay("job-unknown-id")
            case ["node", name]:
                body = {"nodes": [node for node in captured(self.release, "nodes.json") if node["name"] == name]}
            case ["associations"]:
                body = {"associations": self.associations}
            case [listing] if listing.startswith("accounts"):
                asked = version < 40 or "WithCoordinators=true" in listing
                body = {"accounts": [{"name": "a_physics", "coordinators": [{"name": "alice"}] * asked}]}
            case _:
                return self._replay("unknown-api-version")
        return b"HTTP/1.1 200 OK\r\nConnection: Close\r\n\r\n" + json.dumps(body).encode()

    def _replay(self, name):
        text = (CAPTURES / "slurm" / self.release / f"{name}.http").read_bytes()
        return re.sub(rb"Content-Length: \d+\r?\n", b"", text)


@contextmanager
def open_slurmrestd(release="26.05.5", port=0):
    slurm = Slurmrestd(release)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(slurm.answer(self.path, self.headers))

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.handle_error = lambda *_: None  # a poll that is cancelled hangs up
        slurm.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield slurm
        finally:
            server.shutdown()


def claim(engine, slots=32):
    return f"llmflow:m:{engine.url.rpartition(':')[2]}:{slots}"


async def polls(gateway, count=3):
    [poller] = gateway.app.slurm.pollers.values()
    goal = poller.outcomes.total() + count
    await until(lambda: poller.outcomes.total() >= goal)


async def slots(gateway, count):
    await until(lambda: gateway.scheduler.capacity == count)
