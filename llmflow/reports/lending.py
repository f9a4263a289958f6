"""Who lent to whom.

A request borrows if its organisation's reservation was full when it started. Its GPU time is put down to the
other holders of the same slots, in proportion to what each left idle in the quarter hour in which it ended.
Each borrower's time is divided in whole microseconds, so that all that is borrowed is lent.
"""

from collections import Counter

import numpy as np
import pandas as pd

from llmflow.fairshare.apportion import apportion
from llmflow.reports.capacity import ARENA_QUARTER, NOBODY


def loans(quarters: pd.DataFrame) -> Counter[tuple[str, str]]:
    """Microseconds by lender and borrower. `NOBODY` lends unreserved slots, and when no one else was idle."""
    found: Counter[tuple[str, str]] = Counter()
    arena = quarters.groupby(ARENA_QUARTER).ngroup().to_numpy()
    org, names = quarters["org"].factorize()
    idle = (quarters["guaranteed_us"] - quarters["in_share_us"]).clip(lower=0).to_numpy()
    borrowed = quarters["borrowed_us"].to_numpy()
    for number, borrower in enumerate(names):
        own = org == number
        total = int(borrowed[own].sum())
        if not total:
            continue
        others_idle = np.where(own, 0, idle)
        on_offer, wanted = np.bincount(arena, others_idle), np.bincount(arena, np.where(own, borrowed, 0))
        taken = np.divide(wanted, on_offer, out=np.zeros_like(wanted), where=on_offer > 0)
        weights = dict(zip(names, np.bincount(org, others_idle * taken[arena]), strict=True))
        weights[NOBODY] = weights.get(NOBODY, 0) + wanted[on_offer == 0].sum()
        groups = [(round(weight * 1000), 1) for weight in weights.values()]
        parts = apportion(total, groups, sum(weight for weight, _ in groups), total)
        found.update({(lender, borrower): sum(part) for lender, part in zip(weights, parts, strict=True) if sum(part)})
    return found
