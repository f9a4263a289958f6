"""The gateway as a process: signals, systemd's notifications and watchdog, logs and limits."""

import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from llmflow.app import App, open_app
from llmflow.config.settings import Settings
from llmflow.errors import OperatorError

log = logging.getLogger(__name__)

_SYSLOG_LEVELS = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


async def run_service(
    settings: Settings,
    reload: Callable[[], Settings],
    when_ready: Callable[[App], Awaitable[None]] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, then drain. A second one cuts the drain short. SIGHUP reloads."""
    raise_open_file_limit()
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with open_app(settings) as app, trio.open_nursery() as nursery:
            nursery.start_soon(_feed_watchdog)
            collect_garbage_less()
            log.info("Serving on %s, and the admin API on %s.", app.url, app.admin_url)
            if not (app.tls or (settings.listen.is_loopback and settings.admin_listen.is_loopback)):
                log.warning("Keys and prompts cross the network in the clear. Add a tls block.")
            notify(f"READY=1\nSTATUS=Serving on {app.url}")
            if when_ready:
                nursery.start_soon(when_ready, app)

            async def drain(timeout: float) -> None:
                await app.drain(timeout)
                nursery.cancel_scope.cancel()

            async for number in signals:
                if app.gateway.draining:
                    if number != signal.SIGHUP:
                        nursery.start_soon(drain, 0)
                elif number == signal.SIGHUP:
                    await _reload(app, reload)
                else:
                    notify("STOPPING=1\nSTATUS=Draining")
                    log.info("Stopping once %d requests have finished.", len(app.gateway.path.exchanges))
                    app.gateway.draining = True
                    nursery.start_soon(drain, app.gateway.site.settings.limits.drain_timeout)
    log.info("Stopped.")


async def _reload(app: App, reload: Callable[[], Settings]) -> None:
    notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
    try:
        app.reload(await trio.to_thread.run_sync(reload))
    except (OperatorError, OSError) as error:
        log.error("Keeping the old configuration, because the new one is wrong:\n%s", error)
        notify(f"READY=1\nSTATUS=Serving on {app.url}; the last reload failed")
    else:
        log.info("Reloaded the configuration.")
        notify(f"READY=1\nSTATUS=Serving on {app.url}")


def notify(message: str) -> None:
    """sd_notify(3): one datagram, to an abstract socket if its name starts with @."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, suppress(OSError):
            systemd.sendto(message.encode(), socket.MSG_DONTWAIT, address.replace("@", "\0", address[0] == "@"))


async def _feed_watchdog() -> None:
    """From the event loop, so that a stuck loop is what goes unfed."""
    period = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
    while period and int(os.environ.get("WATCHDOG_PID", os.getpid())) == os.getpid():
        notify("WATCHDOG=1")
        await trio.sleep(period / 3)


def collect_garbage_less() -> None:
    """What exists by now lives for ever, and collecting it again and again would delay tokens."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


def raise_open_file_limit() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _JournalFormatter(logging.Formatter):
    """The journal adds the time itself, and reads each line's priority from its first bytes."""

    def format(self, record: logging.LogRecord) -> str:
        level = _SYSLOG_LEVELS.get(record.levelno, 2)
        return "\n".join(f"<{level}>{line}" for line in super().format(record).splitlines())


def configure_logging(level: int = logging.INFO) -> None:
    stderr = os.fstat(sys.stderr.fileno())
    in_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    handler = logging.StreamHandler()
    for_people = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JournalFormatter() if in_journal else for_people)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("llmflow").setLevel(level)
