"""How many jobs each model should have. It is stored, so that a restart at night does not wake the models."""

from dataclasses import dataclass

from llmflow.audit.chain import append
from llmflow.audit.events import Event
from llmflow.store.database import Connection


@dataclass(frozen=True)
class Target:
    wanted: int
    ceiling: int | None  # None until `llmflow scale` sets one
    settled: bool  # the last `llmflow scale` has been carried out


def read_targets(connection: Connection) -> dict[str, Target]:
    rows = connection.execute("SELECT model, wanted, ceiling, settled FROM model_targets")
    return {row.pop("model"): Target(**row) for row in rows}


def store_target(model: str, before: Target, target: Target, connection: Connection) -> None:
    connection.execute(
        "INSERT INTO model_targets VALUES (%s, %s, %s, %s) ON CONFLICT (model) DO UPDATE"
        " SET wanted = excluded.wanted, ceiling = excluded.ceiling, settled = excluded.settled",
        [model, target.wanted, target.ceiling, target.settled],
    )
    if (before.wanted, before.ceiling) != (target.wanted, target.ceiling):
        append([Event("system", "slurm.scaled", target=model, before=before, after=target)], connection)
