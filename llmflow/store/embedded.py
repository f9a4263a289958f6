"""A private PostgreSQL under the state directory, reached only by a Unix socket in a 0700 folder.

Any number of processes may use it at once. The first starts it, the last one out stops it, and one that
finds it running, as after a crash, adopts it.
"""

import fcntl
import os
import pwd
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

from llmflow.errors import OperatorError
from llmflow.state import make_private_directory, opened, short_path, try_lock
from llmflow.store.binaries import find_binaries, reachable_by_others

START_TIMEOUT = 300
_SETTINGS = """
listen_addresses = ''
unix_socket_permissions = 0700
max_connections = 40
logging_collector = on
log_filename = '%a.log'
log_truncate_on_rotation = on
log_checkpoints = off
jit = off
work_mem = 32MB
"""


class EmbeddedServer:
    """Its methods block."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._home = state_dir / "postgres"
        self._resources = ExitStack()

    def open(self) -> str:
        """Make sure that it runs, and return its connection string."""
        make_private_directory(self._state_dir)
        with ExitStack() as resources, self._turn():
            self._home.mkdir(mode=0o700, exist_ok=True)
            self._home.chmod(0o700)
            self._run_as = self._owner()
            self._short_home = resources.enter_context(short_path(self._home))
            self._users = resources.enter_context(opened(self._state_dir / "postgres-users.lock"))
            fcntl.flock(self._users, fcntl.LOCK_SH)
            self._start()
            self._resources = resources.pop_all()
        return self._dsn

    def revive(self) -> None:
        with self._turn():
            self._start()

    def close(self) -> None:
        with self._turn(), self._resources:
            if try_lock(self._users) and self._is_listening():
                self._call("pg_ctl", "stop", "--mode=fast", "--timeout=10")

    def has_process(self) -> bool:
        """Cheaper than connecting, which makes the server fork."""
        try:
            pid = int((self._home / "data/postmaster.pid").read_text().partition("\n")[0])
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (OSError, ValueError):
            return self._is_listening()

    def _is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(self._short_home / ".s.PGSQL.5432"))
            except BlockingIOError:
                pass  # its backlog is full, so it is there
            except OSError:
                return False
        return True

    @property
    def _dsn(self) -> str:
        return f"host={self._short_home} port=5432 user=llmflow dbname=postgres"

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with opened(self._state_dir / "postgres-control.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _owner(self) -> dict[str, Any]:
        """PostgreSQL refuses to run as root, so root lends the folder to another user."""
        if os.geteuid() != 0:
            return {}
        if self._home.stat().st_uid == 0:
            for name in ("nobody", "postgres", "llmflow"):  # the last that exists
                with suppress(KeyError):
                    user = pwd.getpwnam(name)
            os.chown(self._home, user.pw_uid, user.pw_gid)
        status = self._home.stat()
        return {"user": status.st_uid, "group": status.st_gid, "extra_groups": []}

    def _start(self) -> None:
        if not (self._home / "data").exists():
            self._create()
        if self._is_listening():
            self._wait_for_recovery()
        else:
            log = self._short_home / "start.log"
            self._call("pg_ctl", "start", f"--timeout={START_TIMEOUT}", "-l", log, "-o", f"-k {self._short_home}")

    def _create(self) -> None:
        """Under another name until it is whole, so that an interrupted first start is simply done again."""
        draft = self._home / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        options = ["--username=llmflow", "--auth-local=trust", "--auth-host=reject", "--encoding=UTF8"]
        self._call("initdb", *options, "--locale=C", "--data-checksums", data="draft")
        with (draft / "postgresql.conf").open("a") as settings:
            settings.write(_SETTINGS)
        draft.rename(self._home / "data")

    def _wait_for_recovery(self) -> None:
        for _ in range(50):
            try:
                return psycopg.connect(self._dsn, connect_timeout=5).close()
            except psycopg.errors.ConnectionTimeout:
                break
            except psycopg.OperationalError:
                time.sleep(0.2)
        return None  # whoever connects next reports the cause

    def _call(self, program: str, *arguments: str | Path, data: str = "data") -> None:
        made_by = self._home / data / "PG_VERSION"
        folder = find_binaries(int(made_by.read_text()) if made_by.exists() else None)
        if self._run_as:
            folder = reachable_by_others(folder)
        done = subprocess.run(
            [folder / program, "-D", self._short_home / data, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd="/",
            env={name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ},
            pass_fds=[int(self._short_home.name)],
            start_new_session=True,
            **self._run_as,
        )
        if done.returncode:
            raise OperatorError(
                f"The embedded PostgreSQL failed in {program}: {' '.join(done.stdout.split())} "
                f"Its logs are {self._home}/start.log and {self._home}/data/log/."
            )
