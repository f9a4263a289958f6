"""Runs Slurm's commands, in an environment that neither changes their output nor hands our own to a job."""

import os
import pwd
import subprocess
from collections.abc import Sequence
from typing import IO

from llmflow.cluster.sources.source import SlurmError

TIMEOUT = 120
_KEPT = ("PATH", "HOME", "LD_LIBRARY_PATH", "MODULEPATH", "SLURM_CONF", "SLURM_CONF_SERVER")


def own_user() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def run(*command: str, **variables: str) -> str:
    """Blocks, and returns what the command printed."""
    return _complete(command, variables, subprocess.PIPE, TIMEOUT).decode(errors="replace")


def run_into(file: IO[bytes], timeout: int, *command: str, **variables: str) -> None:
    """For output that is too large to hold. It is added to the file."""
    _complete(command, variables, file, timeout)


def _complete(command: Sequence[str], variables: dict[str, str], output: IO[bytes] | int, timeout: int) -> bytes:
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    environment = {**kept, "USER": own_user(), "LANG": "C.UTF-8", **variables}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env=environment,
            timeout=timeout,
            cwd="/",
        )
    except OSError as error:
        raise SlurmError(f"Cannot run {command[0]} ({error.strerror}). Put Slurm's commands on PATH.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {timeout} s. Is Slurm up?") from None
    printed, complaint = done.stdout or b"", " ".join(done.stderr.decode(errors="replace").split())[:500]
    # sacctmgr exits with 0 after losing its connection.
    if "permission denied" in complaint.lower() and command[0] == "sacctmgr":
        complaint += f". With PrivateData, run: sacctmgr modify user {own_user()} set AdminLevel=Operator"
    if done.returncode or (not printed and "error" in complaint.lower()):
        raise SlurmError(f"{command[0]} failed: {complaint or printed.decode(errors='replace').strip()[:500]}")
    return printed


def settings_of(*command: str) -> dict[str, str]:
    """The NAME = VALUE lines of `scontrol show config` or `sacctmgr show config`."""
    lines = (line.partition("=") for line in run(*command).splitlines())
    return {name.strip(): value.strip() for name, equals, value in lines if equals}
