"""psycopg's blocking connections, used from trio in threads and under deadlines.

No PostgreSQL or TCP setting frees a thread whose server has stopped answering. Shutting its socket does.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row

from llmflow.errors import OperatorError

Connection = psycopg.Connection[DictRow]
Result = TypeVar("Result")

CONNECTIONS = 8


class StoreUnavailable(OperatorError):
    """The work may or may not have been committed."""

    def __init__(self, cause: object) -> None:
        first_line = str(cause).partition("\n")[0]
        super().__init__(f"PostgreSQL is unavailable: {first_line}")


class Database:
    def __init__(self, dsn: str) -> None:
        try:
            named = conninfo_to_dict(dsn)
        except psycopg.ProgrammingError:  # its message would quote the password
            raise OperatorError(
                "dsn_file does not hold a connection string, such as postgresql://USER:PASSWORD@HOST/DATABASE."
            ) from None
        self._parameters: dict[str, Any] = {"connect_timeout": 5, "application_name": "llmflow", **named}
        self._idle: list[Connection] = []
        self._limiter = trio.CapacityLimiter(CONNECTIONS)
        self._closed = False

    async def run(self, work: Callable[[Connection], Result], timeout: float) -> Result:
        """Call `work` in a thread, as one transaction."""
        with trio.move_on_after(timeout):
            async with self._limiter:
                call = _Call()
                try:
                    return await trio.to_thread.run_sync(self._transact, call, work, timeout, abandon_on_cancel=True)
                except trio.Cancelled:
                    call.abandon()
                    raise
                except psycopg.OperationalError as error:
                    raise StoreUnavailable(error) from None
        raise StoreUnavailable(f"no answer within {timeout:g} s")

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close()

    def _transact(self, call: "_Call", work: Callable[[Connection], Result], timeout: float) -> Result:
        while True:
            try:
                connection, reused = self._idle.pop(), True
            except IndexError:
                connection, reused = psycopg.connect(**self._parameters, row_factory=dict_row), False
            try:
                call.watch(connection)
                try:
                    # The server gives up when we do, or it would hold our locks. This also finds a
                    # connection that died while idle, before any work could have been done on it.
                    connection.execute(_BEGIN, {"limit": f"{timeout * 1000:.0f}"})
                except psycopg.OperationalError:
                    if reused and not call.abandoned:
                        continue
                    raise
                result = work(connection)
                connection.commit()
                return result
            finally:
                call.unwatch()
                if connection.info.transaction_status.name == "IDLE" and not (call.abandoned or self._closed):
                    self._idle.append(connection)
                else:
                    connection.close()


_BEGIN = """
SELECT set_config('statement_timeout', %(limit)s, true),
       set_config('idle_in_transaction_session_timeout', %(limit)s, true),
       set_config('timezone', 'UTC', true)
"""


class _Call:
    """Lets the event loop cut the connection that a thread is blocked on."""

    def __init__(self) -> None:
        self.abandoned = False
        self._socket: socket.socket | None = None

    def watch(self, connection: Connection) -> None:
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        if self.abandoned:
            self.abandon()

    def unwatch(self) -> None:
        if self._socket:
            self._socket.close()

    def abandon(self) -> None:
        self.abandoned = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
