"""Runs Slurm's commands, in an environment that neither changes their output nor hands our own to a job."""

import os
import pwd
import subprocess

from llmflow.cluster.sources.source import SlurmError

TIMEOUT = 120
_KEPT = ("PATH", "HOME", "LD_LIBRARY_PATH", "MODULEPATH", "SLURM_CONF", "SLURM_CONF_SERVER")


def own_user() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def run(*command: str, **variables: str) -> str:
    """Blocks, and returns what the command printed."""
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    environment = {**kept, "USER": own_user(), "LANG": "C.UTF-8", **variables}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=TIMEOUT, cwd="/"
        )
    except OSError as error:
        raise SlurmError(f"Cannot run {command[0]} ({error.strerror}). Put Slurm's commands on PATH.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {TIMEOUT} s. Is Slurm up?") from None
    complaint = " ".join(done.stderr.decode(errors="replace").split())[:500]
    # sacctmgr exits with 0 after losing its connection.
    if done.returncode or (not done.stdout and "error" in complaint.lower()):
        raise SlurmError(f"{command[0]} failed: {complaint or done.stdout.decode(errors='replace').strip()[:500]}")
    return done.stdout.decode(errors="replace")


def settings_of(*command: str) -> dict[str, str]:
    """The NAME = VALUE lines of `scontrol show config` or `sacctmgr show config`."""
    lines = (line.partition("=") for line in run(*command).splitlines())
    return {name.strip(): value.strip() for name, equals, value in lines if equals}
