"""What `llmflow init` finds out about the cluster, for whatever it was not told."""

import re
import socket
from typing import NamedTuple

from llmflow.cluster.programs import run, settings_of
from llmflow.errors import OperatorError, did_you_mean

DAY_MINUTES = 24 * 60


class Partition(NamedTuple):
    name: str
    is_default: bool
    gpus: int  # of a node
    cpus: int
    minutes: int  # its time limit, or a day if that is less


class Survey(NamedTuple):
    cluster: str
    munge_socket: str | None
    controller: str
    partitions: list[Partition]

    def for_engines(self, name: str | None) -> Partition:
        if name is None:
            return max(self.partitions, key=lambda one: (one.gpus > 0, one.is_default, one.minutes))
        by_name = {one.name: one for one in self.partitions}
        if name not in by_name:
            raise OperatorError(f'Slurm has no partition "{name}".{did_you_mean(name, by_name)}')
        return by_name[name]

    def for_scrontab(self) -> Partition:
        return min(self.partitions, key=lambda one: (one.gpus > 0, not one.is_default))


def survey_cluster() -> Survey:
    config = settings_of("scontrol", "show", "config")
    lines = run("sinfo", "--noheader", "--format=%P|%G|%c|%l").splitlines()
    if not lines:
        raise OperatorError("sinfo shows no partition. Run this on a login node of the cluster.")
    munge = re.search(r"socket=([^,]+)", config.get("AuthInfo", ""))
    controller = re.findall(r"[^()]+", config.get("SlurmctldHost[0]", "localhost"))[-1]  # NAME or NAME(ADDRESS)
    partitions = [_partition(*line.split("|")) for line in lines]
    return Survey(config["ClusterName"], munge[1] if munge else None, controller, partitions)


def _partition(name: str, gres: str, cpus: str, limit: str) -> Partition:
    gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)", gres)))
    clock = re.fullmatch(r"(?:(\d+):)?(\d+):\d+", limit)
    minutes = int(clock[1] or 0) * 60 + int(clock[2]) if clock else DAY_MINUTES
    return Partition(name.rstrip("*"), name.endswith("*"), gpus, int(cpus.rstrip("+")), minutes)


def default_account(user: str) -> str:
    return run("sacctmgr", "--noheader", "--parsable2", "show", "user", user, "format=DefaultAccount").strip() or user


def address_toward(host: str) -> str:
    """This machine's own address on the network that leads there. No packet is sent."""
    try:
        family, *_, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise OperatorError(f"Cannot find a route to {host} ({error}). Give this node's address with --host.") from None
