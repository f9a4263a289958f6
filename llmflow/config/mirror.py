"""Slurm's account tree as llmflow keeps it. As JSON, this is what the store holds."""

import msgspec

from llmflow.fairshare.accounts import Share


class SlurmAccount(msgspec.Struct):
    parent: str
    share: Share
    members: dict[str, Share] = {}
    suspended: set[str] = set()  # of the members
    coordinators: set[str] = set()
    closed: bool = False  # to everyone


class Mirror(msgspec.Struct):
    accounts: dict[str, SlurmAccount] = {}
    default_accounts: dict[str, str] = {}
