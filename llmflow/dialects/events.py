"""Splits a stream of server-sent events, in time linear in its length however it is cut into reads."""


class EventSplitter:
    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, without the blank lines that end them."""
        if self.unfinished:
            searched = len(self.unfinished) - 1
            self.unfinished += data
            if self.unfinished.find(b"\n\n", searched) < 0:
                return []
            data = bytes(self.unfinished)
            self.unfinished.clear()
        events = data.split(b"\n\n")
        self.unfinished += events.pop()
        return events
