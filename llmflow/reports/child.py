"""Makes a report in a child process, so that the gateway neither stalls nor loads pandas."""

import signal

import anyio
import anyio.to_process
import trio

from llmflow.config.settings import Settings
from llmflow.errors import OperatorError, first_error
from llmflow.reports.orders import Order, Rendered

TIMEOUT = 900


async def produce_in_child(settings: Settings, order: Order) -> Rendered:
    with trio.move_on_after(TIMEOUT):
        try:
            return await anyio.to_process.run_sync(_produce, settings, order, cancellable=True)
        except (anyio.BrokenWorkerProcess, KeyboardInterrupt):  # the child's, while it was starting
            raise OperatorError(
                "The process that makes the report ended, perhaps for want of memory. Ask for a shorter period."
            ) from None
    raise OperatorError(f"The report was not ready in {TIMEOUT} s. Ask for a shorter period.")


def _produce(settings: Settings, order: Order) -> Rendered:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, where anyio would raise it again
    from llmflow.reports.producing import produce

    try:
        return trio.run(produce, settings, order)
    except ExceptionGroup as group:
        raise first_error(group) from None
