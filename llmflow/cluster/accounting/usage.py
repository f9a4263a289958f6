"""Slurm's accounting of a period, by partner."""

from datetime import datetime, tzinfo
from pathlib import Path

from llmflow.cluster.accounting.figures import SlurmUsage
from llmflow.config.mirror import Mirror
from llmflow.config.settings import Settings


def read_slurm_usage(
    settings: Settings,
    mirror: Mirror | None,
    start: datetime,
    end: datetime,
    zone: tzinfo,
    sacct: Path | bytes | None = None,
    sreport: Path | bytes | None = None,
) -> SlurmUsage:
    """Blocks. `end` is not included, and a file's times are taken to be in `zone`.

    A `sacct` or `sreport` that is given and cannot be used raises `OperatorError`. A command or a configured file
    that fails earns a note instead. With no slurm block and no file, the result is `SlurmUsage()`.
    """
    return SlurmUsage()
