"""The state directory: generated secrets, locks and sockets that only llmflow's own user can reach."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmflow.errors import OperatorError

ADMIN_SOCKET = "admin.sock"
MASTER_KEY = "master.key"
CACHE_SALT_KEY = "cache-salt.key"


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "llmflow"


def make_private_directory(path: Path) -> None:
    """Create a directory for this user alone, or check that nobody else can plant files in it."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OperatorError(f"Cannot create {path}: {error.strerror}. Choose another directory.") from None
    status = path.stat()
    if status.st_uid != os.geteuid():
        raise OperatorError(f"{path} belongs to another user (uid {status.st_uid}). Run llmflow as that user.")
    if status.st_mode & 0o022:
        raise OperatorError(f"Other users can write to {path}. Run: chmod 700 {path}")


def generated_secret(path: Path) -> str:
    """The secret kept in `path`, made on first use."""
    if not path.exists():
        # Linked into place once whole, so that a crash cannot leave an empty secret.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_urlsafe(32) + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    secret = path.read_text().strip()
    if not secret:
        raise OperatorError(f"{path} is empty. Delete it, and llmflow will generate a new secret.")
    return secret


@contextmanager
def opened(path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    """Take the exclusive lock if it is free. The kernel releases it however its holder ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def claimed(state_dir: Path) -> Iterator[None]:
    """Be the only gateway on this state directory."""
    make_private_directory(state_dir)
    with opened(state_dir / "gateway.lock") as lock:
        if not try_lock(lock):
            raise OperatorError(
                f"Another llmflow is running on {state_dir}. Stop it, or give this one its own state_dir."
            )
        yield


@contextmanager
def short_path(directory: Path) -> Iterator[Path]:
    """Another name for a directory, since the path of a Unix socket may not exceed 107 bytes.

    Its last component is a descriptor. A child that inherits it can use the name too, even one that
    may not pass through the directory's parents.
    """
    with opened(directory, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        yield Path(f"/proc/self/fd/{descriptor}")
