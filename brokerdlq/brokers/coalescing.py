"""Reads a stream of small messages from ActiveMQ or Artemis in fewer, larger reads."""

import asyncio

_MIN_PREFETCH = 200  # From this size on, a short pause in reading leaves no worker idle.


class ReadCoalescer:
    """Pauses reading for a moment during a stream, so that the next read takes many messages.

    The broker writes messages one by one, and waking for each costs more than handling it.
    """

    def __init__(self) -> None:
        self.prefetch = 0
        """The subscription's current prefetch. With a small one, reading never pauses."""
        self._loop = asyncio.get_running_loop()
        self._last_read_at = 0.0

    def after_read(
        self,
        socket: asyncio.Transport,
        size: int,
        *,
        pause_seconds: float = 0.001,
        full_read_size: int = 64 * 1024,
    ) -> None:
        """Call this after a read of `size` bytes that brought messages."""
        if self.prefetch < _MIN_PREFETCH or size >= full_read_size or socket.is_closing():
            return
        now = self._loop.time()
        if now - self._last_read_at < pause_seconds:
            socket.pause_reading()
            self._loop.call_later(pause_seconds, _resume_reading, socket)
            # A read that comes right after the pause counts as part of the same stream.
            now += 2 * pause_seconds
        self._last_read_at = now


def _resume_reading(socket: asyncio.Transport) -> None:
    if not socket.is_closing():
        socket.resume_reading()
