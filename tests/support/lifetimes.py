"""Lets a test open things as it goes, without nesting a block for each."""

import trio


class Lifetimes:
    """Each context manager lives in a task of its own, since it may hold a nursery. The last is closed first."""

    def __init__(self, nursery):
        self._nursery = nursery
        self._open = []

    async def enter(self, manager):
        stop, stopped = trio.Event(), trio.Event()

        async def hold(task_status):
            async with manager as value:
                task_status.started(value)
                await stop.wait()
            stopped.set()

        value = await self._nursery.start(hold)
        self._open.append((value, stop, stopped))
        return value

    async def close(self, only=None):
        for value, stop, stopped in reversed(self._open):
            if only in (None, value):
                stop.set()
                await stopped.wait()


async def until(condition, timeout=30):
    """For what happens across real sockets, where the virtual clock cannot go."""
    with trio.fail_after(timeout):
        while not (result := condition()):
            await trio.sleep(0.005)
    return result
