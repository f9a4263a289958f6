"""Finds the jobs that ran on a node at the same time as another. Slurm gives each of them all of its energy."""

from array import array
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from llmflow.cluster.accounting.hostlists import expand
from llmflow.cluster.accounting.sacct import Numbers

MAX_NAMES = 20_000_000  # in all the distinct lists together


def shared_a_node(
    hostlists: list[str], hostlist: NDArray[np.int32], start: Numbers, end: Numbers
) -> NDArray[np.bool_] | None:
    """For each run. None if the lists cannot be read, as when fixed columns have cut them."""
    lists_of: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))
    names = 0
    for place, text in enumerate(hostlists):
        try:
            hosts = [] if text.lower() == "none assigned" else expand(text)
        except ValueError:
            return None
        names += len(hosts)
        if text.endswith("+") or names > MAX_NAMES:
            return None
        for host in set(hosts):
            lists_of[host].append(place)

    lasting = np.flatnonzero(end > start)
    by_list = lasting[np.argsort(hostlist[lasting], kind="stable")]
    counts = np.bincount(hostlist[lasting], minlength=len(hostlists))
    firsts = np.cumsum(counts) - counts
    shared = np.zeros(len(start), bool)
    for places in map(np.asarray, lists_of.values()):
        # The runs of each of the node's lists lie together in `by_list`.
        sizes = counts[places]
        here = by_list[np.repeat(firsts[places] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())]
        here = here[np.argsort(start[here])]
        starts, ends = start[here], end[here]
        shared[here[1:][starts[1:] < np.maximum.accumulate(ends)[:-1]]] = True
        shared[here[:-1][starts[1:] < ends[:-1]]] = True
    return shared
