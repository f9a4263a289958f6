"""`llmflow serve` and `llmflow check-config`."""

from functools import partial
from pathlib import Path

import click

from llmflow.cli.shared import config_option, read_settings


@click.command()
@config_option
@click.option("--upstream", metavar="URL", help="Serve the models of this engine, with no configuration file.")
@click.option("--upstream-key-file", metavar="FILE", help="With --upstream: the file that holds its API key.")
@click.option("--listen", metavar="HOST:PORT", help="With --upstream: where to listen.  [default: 127.0.0.1:8080]")
@click.pass_context
def serve(
    context: click.Context,
    config: Path | None,
    upstream: str | None,
    upstream_key_file: str | None,
    listen: str | None,
) -> None:
    """Run the gateway. SIGHUP reloads the configuration, and SIGTERM drains.

    \b
    llmflow serve -c /etc/llmflow/gateway.hcl
    llmflow serve --upstream http://127.0.0.1:8000
    """
    if upstream and context.get_parameter_source("config") is click.core.ParameterSource.ENVIRONMENT:
        config = None
    if bool(config) == bool(upstream):
        raise click.UsageError("Give either -c FILE or --upstream URL.")
    if config and (upstream_key_file or listen):
        raise click.UsageError("With -c, set listen and key_file in the file.")
    import trio

    from llmflow import quickstart, service

    service.configure_logging()
    if upstream:
        discover = partial(quickstart.discover_settings, upstream, upstream_key_file, listen)
        trio.run(service.run_service, discover(), discover, quickstart.welcome)
    else:
        trio.run(service.run_service, read_settings(config), partial(read_settings, config))


@click.command("check-config")
@config_option
def check_config(config: Path | None) -> None:
    """List every mistake in a configuration, or in the files it names.

    \b
    llmflow check-config -c /etc/llmflow/gateway.hcl
    """
    if config is None:
        raise click.UsageError("Name the file with -c.")
    settings = read_settings(config)
    counts = {"organisation": len(settings.org), "pool": len(settings.pool), "model": len(settings.model)}
    summary = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    click.echo(f"{config} is valid: {summary}.")
