"""A session's subscription: its window, its deliveries and their acknowledgements."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from brokerdlq.brokers import activemq
from brokerdlq.brokers.openwire import commands as wire
from brokerdlq.brokers.openwire.connection import (
    COUNT_AS_DELIVERED,
    COUNT_AS_UNDELIVERED,
    OpenWireConnection,
    OpenWireRefusedError,
)
from brokerdlq.brokers.openwire.messages import MISSHAPEN, read_message, wire_destination
from brokerdlq.core.destination import Destination
from brokerdlq.core.errors import BrokerError, ConfigError, NoSuchQueueError
from brokerdlq.core.message import Message
from brokerdlq.core.ports import Receiver, Subscription, Tag

_MAX_COUNTED_RETURNS = 3
# ActiveMQ takes these for a Java client's defaults, and replaces them with its policy's prefetch.
_JAVA_PREFETCHES = (100, 1000, 32767)


@dataclass(slots=True, eq=False)
class _JmsConsumer:
    """One JMS consumer. A subscription to a topic has a second, for its private retry queue."""

    id: wire.ConsumerId
    destination: wire.WireDestination
    reported_destination: str | None
    """The `destination` of its messages, unless each has its own, as under a wildcard."""
    unsettled: dict[int, tuple[wire.MessageId, str, int]] = field(default_factory=dict)
    """Each delivery's wire id, text id and delivery count, by its number in order of arrival."""
    ids: set[str] = field(default_factory=set)
    has_duplicate_ids: bool = False
    """Two unsettled messages had one id, so a range of ids might cover the wrong ones."""
    arrived: int = 0
    has_credit: bool = True
    """False while Artemis has a prefetch of 0 from us, under which acks draw no more messages."""
    renewal: asyncio.Task[None] | None = None
    """The task that gives Artemis credit again, kept so that it is not garbage-collected."""


class OpenWireSubscriber:
    """Receives a subscription's messages, and acknowledges them.

    A topic's two JMS consumers each have the whole window, so together they may get more than the
    subscription's `prefetch`. The surplus waits here until earlier deliveries are settled.
    A tag is a pair: a `_JmsConsumer`, and the delivery's number in its order of arrival.
    """

    def __init__(
        self, connection: OpenWireConnection, subscription: Subscription, receive: Receiver
    ) -> None:
        self.return_queue = activemq.return_queue_of(subscription)
        self._connection = connection
        self._subscription = subscription
        self._receive = receive
        self._sources: list[_JmsConsumer] = []
        self._window = 0
        self._ceiling = subscription.prefetch
        self._handed_over = 0
        self._surplus: deque[tuple[Tag, Message]] = deque()

    async def start(self, window: int) -> None:
        wanted = self._subscription
        self._resize(window)
        selector = activemq.selector_of(wanted)
        if wanted.destination.kind == "queue":
            await self._subscribe(wanted.destination, selector)
            return
        await self._subscribe(self.return_queue, None)
        name = (wanted.name or wanted.consumer) if wanted.durable else None
        await self._subscribe(wanted.destination, selector, name)

    async def set_window(self, size: int) -> None:
        self._resize(size)
        await self._send_window(self._sources)
        await self._connection.await_reading()

    def ack(self, tags: Iterable[Tag], transaction: wire.TransactionId | None = None) -> None:
        """Send one range ack for each run of consecutive tags, so none covers a held delivery.

        In a transaction, the deliveries stay unsettled until the caller reports them `settled`.
        """
        numbers: dict[_JmsConsumer, set[int]] = {}
        for source, number in tags:
            if number in source.unsettled:
                numbers.setdefault(source, set()).add(number)
        for source, chosen in numbers.items():
            for first, last in _runs(sorted(chosen), singly=source.has_duplicate_ids):
                self._connection.tell(_ack(source, wire.STANDARD_ACK, first, last, transaction))
            if transaction is None:
                self._forget(source, chosen)

    def settled(self, tags: Iterable[Tag]) -> None:
        """Take note that the transaction which acknowledged these deliveries has committed."""
        for source, number in tags:
            if number in source.unsettled:
                self._forget(source, [number])

    async def surrender(self, tag: Tag) -> None:
        source, number = tag
        await self._connection.ask(_ack(source, wire.POISON_ACK, number, number, None))
        self.settled([tag])

    def last_delivered(self) -> int:
        """The value for `RemoveInfo` that says whether unsettled messages count as delivered.

        The count is how the next consumer knows to look for a message's history. But Artemis
        dead-letters a message at its 10th delivery, and ActiveMQ's Java client after its 7th, so
        restarts must not run it up on a message that only waits its turn. One value covers all
        the messages, so the one with the highest count decides.
        """
        counts = (count for source in self._sources for _, _, count in source.unsettled.values())
        returned_often = max(counts, default=0) > _MAX_COUNTED_RETURNS
        return COUNT_AS_UNDELIVERED if returned_often else COUNT_AS_DELIVERED

    async def _subscribe(
        self, destination: Destination, selector: str | None, durable_name: str | None = None
    ) -> None:
        connection, wanted = self._connection, self._subscription
        is_queue = destination.kind == "queue"
        source = _JmsConsumer(
            connection.new_consumer_id(),
            wire_destination(destination),
            str(wanted.destination) if is_queue else None,
        )
        self._sources.append(source)
        connection.receivers[source.id.value] = lambda batch: self._on_dispatches(source, batch)
        info = wire.ConsumerInfo(
            source.id,
            False,
            source.destination,
            self._prefetch_for(source),
            selector=selector,
            subscription_name=durable_name,
            exclusive=wanted.exclusive and is_queue,
            priority=activemq.priority_of(wanted),
        )
        try:
            await connection.ask(info)
        except OpenWireRefusedError as refusal:
            self._sources.remove(source)
            connection.receivers.pop(source.id.value, None)
            if "InvalidSelector" in refusal.java_class or "Invalid filter" in str(refusal):
                raise ConfigError(
                    f'consumer "{wanted.consumer}": the broker cannot read the selector '
                    f"{(wanted.selector or '').strip()[:200]!r}; "
                    "write a JMS selector, such as region = 'EU'"
                ) from None
            kind = NoSuchQueueError if refusal.is_about_missing_queue else BrokerError
            raise refusal.to_error(f"a subscription to {destination}", kind) from None

    def _resize(self, window: int) -> None:
        self._window, self._ceiling = window, max(self._ceiling, window)
        self._connection.coalescer.prefetch = window

    def _prefetch_for(self, source: _JmsConsumer) -> int:
        if not self._connection.is_artemis:
            # Asking for one more keeps ActiveMQ from replacing the number with its policy's.
            return self._window + (self._window in _JAVA_PREFETCHES)
        # Artemis takes the number as credit for further messages, and adds one for each ack.
        # Once it is given 0, though, acks add nothing.
        credit = max(self._window - len(source.unsettled), 0)
        source.has_credit = credit > 0
        return credit

    async def _send_window(self, sources: list[_JmsConsumer]) -> None:
        connection = self._connection
        if connection.is_artemis and any(len(each.unsettled) < self._window for each in sources):
            # Artemis adds an ack's credit only once the ack is on disk. Wait for that, or the
            # credit would be added on top of the new number.
            await connection.await_reading()
        for source in sources:
            prefetch = self._prefetch_for(source)
            connection.tell(wire.ConsumerControl(source.destination, False, source.id, prefetch))

    async def _renew_credit(self, source: _JmsConsumer) -> None:
        with suppress(BrokerError):  # The session reports a lost connection.
            await self._send_window([source])

    def _on_dispatches(self, source: _JmsConsumer, dispatches: list[wire.MessageDispatch]) -> None:
        batch = []
        unsettled, ids = source.unsettled, source.ids
        for dispatch in dispatches:
            if dispatch.message is None:
                continue
            try:
                message = read_message(dispatch, source.reported_destination)
            except MISSHAPEN:
                self._connection.abort("the broker sent a message with a malformed id or address")
                return
            source.arrived = number = source.arrived + 1
            unsettled[number] = dispatch.message.id, message.id, message.delivery_count
            if message.id in ids:
                source.has_duplicate_ids = True
            ids.add(message.id)
            batch.append(((source, number), message))
        if self._surplus or self._handed_over + len(batch) > self._ceiling:
            self._surplus += batch
            self._release_surplus()
        elif batch:
            self._handed_over += len(batch)
            self._receive(batch)

    def _forget(self, source: _JmsConsumer, numbers: Iterable[int]) -> None:
        for number in numbers:
            source.ids.discard(source.unsettled.pop(number)[1])
            self._handed_over -= 1
        if not source.has_credit and len(source.unsettled) < self._window:
            source.has_credit = True
            source.renewal = asyncio.create_task(self._renew_credit(source))
        if self._surplus:  # The caller of `ack` does not expect deliveries before it returns.
            asyncio.get_running_loop().call_soon(self._release_surplus)

    def _release_surplus(self) -> None:
        room = min(self._ceiling - self._handed_over, len(self._surplus))
        if room > 0 and self._connection.receivers:
            self._handed_over += room
            self._receive([self._surplus.popleft() for _ in range(room)])


def _runs(numbers: list[int], *, singly: bool) -> list[list[int]]:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1 and not singly:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return runs


def _ack(
    source: _JmsConsumer, kind: int, first: int, last: int, transaction: wire.TransactionId | None
) -> wire.MessageAck:
    first_id, last_id = source.unsettled[first][0], source.unsettled[last][0]
    count = last - first + 1
    return wire.MessageAck(
        source.destination, transaction, source.id, kind, first_id, last_id, count
    )
