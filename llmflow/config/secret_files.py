"""Reads a secret from a file that at most one user besides root can read or change.

The rule does not depend on who asks, so that `check-config` as root agrees with the service. It admits
0600, root:USER 0640 where the group is that user's own, and systemd's credentials, which are root's with
an ACL for the unit's user. The messages continue a sentence that starts with the attribute's name.
"""

import grp
import os
import pwd
import shlex
import struct
from pathlib import Path

MAX_SECRET_BYTES = 8192

_READ_OR_WRITE = 0o6
# linux/posix_acl_xattr.h: a version of four bytes, then a tag, permissions and an id for each entry.
_ACL_ENTRY = struct.Struct("<HHI")
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP = 0x02, 0x04, 0x08


def read_secret(path: Path) -> str:
    # A path is quoted back only once it has opened: people do paste the secret itself in its place.
    try:
        with path.open(encoding="utf-8-sig") as file:
            require_private(path)
            content = file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise ValueError(f"must be the path of a file that holds the secret ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ValueError("names a file that is not text; make one with: openssl rand -hex 32") from None
    return one_line(content)


def one_line(content: str) -> str:
    secret = content.strip()
    if not secret or not secret.isprintable() or len(content) > MAX_SECRET_BYTES:
        raise ValueError("must name a file or a field that holds the secret on one line, and nothing else")
    return secret


def require_private(path: Path) -> None:
    users = _users_with_access(path)
    if users is None or len(users - {0}) > 1:
        raise ValueError(f"names a file that other users can read or change. Run: chmod 600 {shlex.quote(str(path))}")


def _users_with_access(path: Path) -> set[int] | None:
    """None stands for many."""
    status = path.stat()
    if status.st_mode & _READ_OR_WRITE:
        return None
    mask = status.st_mode >> 3 & _READ_OR_WRITE  # with an ACL, the group's bits limit all of its entries
    users = {status.st_uid}
    for tag, permissions, number in _acl(path) or [(_OWNING_GROUP, mask, 0)]:
        if permissions & mask and tag in (_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP):
            user = number if tag == _NAMED_USER else _only_member(number if tag == _NAMED_GROUP else status.st_gid)
            if user is None:
                return None
            users.add(user)
    return users


def _acl(path: Path) -> list[tuple[int, int, int]]:
    try:
        return list(_ACL_ENTRY.iter_unpack(os.getxattr(path, "system.posix_acl_access")[4:]))
    except OSError:
        return []


def _only_member(gid: int) -> int | None:
    """A directory service may not list who has a group as their primary one, so go by the name."""
    try:
        group = grp.getgrgid(gid)
        user = pwd.getpwnam(group.gr_name)
    except KeyError:
        return None
    return user.pw_uid if user.pw_gid == gid and set(group.gr_mem) <= {user.pw_name} else None
