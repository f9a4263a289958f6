"""Who is calling, by their Unix login: munge vouches for it on any node, and the kernel on this one."""

import os
import pwd
import re
import subprocess
from pathlib import Path

import trio

from llmflow.errors import Refusal

TIMEOUT = 10
AT_ONCE = 4
MAX_CREDENTIAL_BYTES = 2048
_MUNGED_IS_DOWN = 6  # unmunge's exit status, EMUNGE_SOCKET


def _invalid(problem: str) -> Refusal:
    return Refusal(401, "invalid_login", f"Your login is not accepted: {problem}.")


class Logins:
    def __init__(self) -> None:
        self._limiter = trio.CapacityLimiter(AT_ONCE)

    async def by_munge(self, credential: bytes, expected_purpose: bytes, socket: Path | None) -> str:
        """munged itself refuses a credential that has expired, or that it has decoded before."""
        if len(credential) > MAX_CREDENTIAL_BYTES or not re.fullmatch(rb"MUNGE:[A-Za-z0-9+/=]+:", credential):
            raise _invalid("this is not a munge credential")
        done = await self._unmunge(credential, socket)
        metadata, _, payload = done.stdout.partition(b"\n\n")
        fields = dict(re.findall(rb"(?m)^(\w+): +(.*)$", metadata))
        if done.returncode:
            problem = (fields.get(b"STATUS") or done.stderr).decode(errors="replace").strip()
            raise _invalid(f"munge says {problem[:200]!r}. Check the node's clock, and the user in the client file")
        # Without the restriction, whoever saw the credential could have used it elsewhere first.
        if _uid(fields.get(b"UID_RESTRICTION")) != os.geteuid() or payload != expected_purpose:
            raise _invalid("the credential was made for something else")
        return await self.by_uid(_uid(fields.get(b"UID")))

    async def by_uid(self, uid: int | None) -> str:
        if uid is None:
            raise _invalid("the connection does not say whose it is")
        try:
            return (await trio.to_thread.run_sync(pwd.getpwuid, uid, limiter=self._limiter)).pw_name  # it may ask LDAP
        except KeyError:
            raise _invalid(f"the gateway's host knows no user with the uid {uid}") from None

    async def _unmunge(self, credential: bytes, socket: Path | None) -> subprocess.CompletedProcess[bytes]:
        command = ["unmunge", *([f"--socket={socket}"] if socket else [])]
        with trio.move_on_after(TIMEOUT):
            try:
                async with self._limiter:
                    done = await trio.run_process(
                        command, stdin=credential, capture_stdout=True, capture_stderr=True, check=False
                    )
            except OSError:
                pass
            else:
                if done.returncode != _MUNGED_IS_DOWN:
                    return done
        message = "The gateway cannot use munge to check your login. Tell the operator."
        raise Refusal(503, "munge_unavailable", message, retry_after=10)


def _uid(field: bytes | None) -> int | None:
    """unmunge prints NAME (UID)."""
    found = re.search(rb"\((\d+)\)\Z", field or b"")
    return int(found[1]) if found else None
