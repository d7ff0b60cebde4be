"""Pauses a busy socket to ActiveMQ or Artemis briefly, so that each read brings more messages."""

import asyncio

_MIN_PREFETCH_TO_PAUSE = 200  # With this many prefetched, a short pause leaves no worker idle.


class ReadCoalescer:
    """Pauses reading while messages arrive in a burst.

    The broker writes messages one by one, and waking the event loop for each costs more than
    handling it.
    """

    def __init__(self) -> None:
        self.prefetch = 0
        """The subscription's current prefetch. With a small one, reading never pauses."""
        self._loop = asyncio.get_running_loop()
        self._burst_ends_at = 0.0

    def after_read(
        self,
        socket: asyncio.Transport,
        size: int,
        *,
        pause_seconds: float = 0.001,
        large_read_bytes: int = 64 * 1024,
    ) -> None:
        """Pause for `pause_seconds`, if the previous read was less than that long ago.

        Call it after a read of `size` bytes that brought messages. A read of `large_read_bytes` is
        efficient already, so no pause follows it.
        """
        if self.prefetch < _MIN_PREFETCH_TO_PAUSE or size >= large_read_bytes:
            return
        now = self._loop.time()
        if now < self._burst_ends_at and not socket.is_closing():
            socket.pause_reading()
            self._loop.call_later(pause_seconds, _resume_reading, socket)
            # Allow for the pause itself, and for a timer that fires late.
            self._burst_ends_at = now + 3 * pause_seconds
        else:
            self._burst_ends_at = now + pause_seconds


def _resume_reading(socket: asyncio.Transport) -> None:
    if not socket.is_closing():
        socket.resume_reading()
