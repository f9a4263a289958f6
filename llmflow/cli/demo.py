"""`llmflow demo`."""

import click


@click.command()
@click.option("--once", is_flag=True, help="Send the sample traffic, show the result, and exit.")
def demo(once: bool) -> None:
    """Run a gateway in front of a simulated engine, with traffic from two institutions.

    Everything is on loopback, and is deleted when it stops.
    """
    import logging

    import trio

    from llmflow.demo import run_demo
    from llmflow.service import configure_logging

    configure_logging(logging.WARNING)
    trio.run(run_demo, once)
