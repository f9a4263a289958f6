"""What several commands have in common: their options, and finding the configuration."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from llmflow.config.settings import Settings

config_option = click.option(
    "-c",
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="LLMFLOW_CONFIG",
    show_envvar=True,
    help="The configuration file.",
)
parsable2_option = click.option("-P", "--parsable2", is_flag=True, help="Separate the fields with |, as Slurm does.")
json_option = click.option("--json", "as_json_text", is_flag=True, help="Print JSON.")


def read_settings(config: Path | None) -> "Settings":
    """Without a file, those of a gateway that `serve --upstream` started."""
    from llmflow.config.loading import load_settings
    from llmflow.config.settings import Settings

    return load_settings(config) if config else Settings()
