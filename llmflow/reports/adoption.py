"""How many people use the service. It gives counts alone, and hides those small enough to point at someone."""

from datetime import timedelta
from typing import Any

import pandas as pd

from llmflow.ledger.periods import Period
from llmflow.reports.figures import OTHER_MODELS, Adoption, Cell
from llmflow.reports.usage import day_of

_THURSDAY = 3  # the first day of 1970


def adoption(activity: pd.DataFrame, period: Period, fewest: int) -> Adoption:
    """A key with no person counts among the requests, and as no one."""

    def count(by: Any) -> dict[Any, tuple[int, int]]:
        counts = activity.groupby(by, observed=True).agg(people=("person", "nunique"), requests=("requests", "sum"))
        return {key: (people, requests) for key, people, requests in counts.itertuples()}

    def cell(name: object, people: int = 0, requests: int = 0) -> Cell:
        return Cell(str(name), None, None, True) if 0 < people < fewest else Cell(str(name), people, requests)

    def whole(name: str, rows: pd.DataFrame) -> Cell:
        """Its requests are shown, since the usage has them anyway."""
        found = cell(name, int(rows["person"].nunique()))
        found.requests = int(rows["requests"].sum())
        return found

    days = period.days()
    mondays = sorted({day - timedelta(days=day.weekday()) for day in days})
    by_day = {day_of(day): counts for day, counts in count("day").items()}
    by_week = {
        day_of(day): counts for day, counts in count(activity["day"] - (activity["day"] + _THURSDAY) % 7).items()
    }
    by_model = sorted(count("model").items(), key=lambda item: (-item[1][1], item[0]))
    models = [cell(name, *counts) for name, counts in by_model]
    hidden = [model.name for model in models if model.suppressed]
    others = [whole(OTHER_MODELS, activity[activity["model"].isin(hidden)])] if hidden else []
    return Adoption(
        whole("", activity),
        [cell(day, *by_day.get(day, ())) for day in days],
        [cell(monday, *by_week.get(monday, ())) for monday in mondays],
        [model for model in models if not model.suppressed] + others,
    )
