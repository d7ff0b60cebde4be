"""Consuming: from SUBSCRIBE frames to batches of messages, in order."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from brokerdlq.brokers import activemq
from brokerdlq.brokers.activemq import SELECTED, return_queue_of, selector_digest_of
from brokerdlq.brokers.stomp.bodies import TRANSFORMATION
from brokerdlq.brokers.stomp.browser import MapBodyFetcher
from brokerdlq.brokers.stomp.capabilities import BrokerCapabilities
from brokerdlq.brokers.stomp.codec import (
    MAX_HEADER_BYTES,
    FrameHeaders,
    StompFrame,
    ack_frames,
    escaped,
    path_of,
    read_message,
)
from brokerdlq.brokers.stomp.connection import (
    ClosedByBrokerError,
    StompConnection,
    StompRefusedError,
)
from brokerdlq.brokers.stomp.window import QueueWindow
from brokerdlq.core.destination import Destination
from brokerdlq.core.errors import BrokerError, ConfigError
from brokerdlq.core.message import Message, may_hide_body
from brokerdlq.core.ports import Outgoing, Receiver, Subscription, Tag

log = logging.getLogger(__name__)

_QUEUE, _TOPIC = "q", "t"  # These are the ids of the subscriptions whose window is fixed.
_ACTIVEMQ_DLQ = Destination("queue", "ActiveMQ.DLQ")
_EARLY_SECONDS = 5  # A drop this soon after subscribing is blamed on an unreadable ObjectMessage.
_MAX_EARLY_DROPS = 2


def check_subscription(subscription: Subscription) -> None:
    """Raise `ConfigError` for a subscription that ActiveMQ cannot serve over STOMP."""
    activemq.check_source(subscription)
    place = f'consumer "{subscription.consumer}"'
    for name, selector in selector_headers(subscription).items():
        if len(f"{name}:{escaped(selector)}".encode(errors="replace")) > MAX_HEADER_BYTES:
            raise ConfigError(
                f"{place}: the selector does not fit the {MAX_HEADER_BYTES} bytes that ActiveMQ "
                "takes in a STOMP header; shorten it"
            )


class StompSubscriber:
    """Subscribes for one consumer, and passes on its messages in the order that they arrive.

    A topic's consumer also subscribes to a queue of its own, through which its retries come back.
    """

    def __init__(
        self,
        connection: StompConnection,
        map_fetcher: MapBodyFetcher,
        subscription: Subscription,
        receive: Receiver,
    ) -> None:
        self.return_queue = return_queue_of(subscription)
        self.selector_digest = selector_digest_of(subscription)
        self._connection = connection
        self._map_fetcher = map_fetcher
        self._subscription = subscription
        self._receive = receive
        self._destination = str(subscription.destination)
        self._awaiting_bodies: list[tuple[str, Message]] = []
        self._hidden: list[Message] = []
        self._fetching: asyncio.Task[None] | None = None
        self._not_persistent: set[Tag] = set()
        """The unsettled messages that have a hidden body and are not persistent."""
        self._window: QueueWindow | None = None
        """None for a topic or an exclusive consumer, which has its full window from the start."""

    async def start(self, capabilities: BrokerCapabilities) -> None:
        wanted = self._subscription
        self._connection.on_messages = self._on_frames
        options = selector_headers(wanted)
        if priority := activemq.priority_of(wanted):
            options["activemq.priority"] = str(priority)
        if wanted.destination.kind == "queue" and not wanted.exclusive:
            headers = _subscribe_headers(wanted.destination) | options
            self._window = QueueWindow(self._connection, headers, wanted.prefetch)
            first = wanted.prefetch if wanted.first_prefetch is None else wanted.first_prefetch
            self._connection.coalescer.prefetch = first
            with self._explaining_refusal(wanted.destination):
                await self._window.open(first)
            return
        self._connection.coalescer.prefetch = wanted.prefetch
        queue = {"activemq.exclusive": "true"} if wanted.exclusive else {}
        if wanted.destination.kind == "queue":
            await self._subscribe(_QUEUE, wanted.destination, wanted.prefetch, queue | options)
            return
        if wanted.durable:
            options["activemq.subscriptionName"] = wanted.name or wanted.consumer
            if await self._may_transform(capabilities):
                options["transformation"] = TRANSFORMATION
        retries = max(1, wanted.prefetch // 4)
        await self._subscribe(_QUEUE, self.return_queue, retries, queue)
        await self._subscribe(
            _TOPIC, wanted.destination, max(1, wanted.prefetch - retries), options
        )

    def stop(self) -> None:
        self._connection.on_messages = lambda frames: None
        if self._window:
            self._window.close()
        if self._fetching:
            self._fetching.cancel()

    async def widen(self, prefetch: int) -> None:
        if self._window:
            self._connection.coalescer.prefetch = prefetch
            await self._window.widen(prefetch)

    def narrow(self, prefetch: int) -> None:
        if self._window:
            self._connection.coalescer.prefetch = prefetch
            self._window.narrow(prefetch)

    def ack(self, tags: Sequence[Tag]) -> None:
        if self._not_persistent:
            self._not_persistent.difference_update(tags)
        if self._window:
            self._window.ack(tags)
        else:
            self._connection.write(ack_frames(tags))

    def settled(self, tags: Sequence[Tag]) -> None:
        """Note that a move or a NACK has settled these."""
        self._not_persistent.difference_update(tags)
        if self._window:
            self._window.settled(tags)

    def nack_risk(self, tag: Tag) -> str | None:
        """Why a NACK would not put this message safely in the broker's own dead-letter queue."""
        source = self._subscription.destination
        if source.kind == "topic":
            # ActiveMQ keeps a topic's message for only the first durable subscriber that NACKs it.
            return "ActiveMQ may discard one that came from a topic"
        if source == _ACTIVEMQ_DLQ:
            return "ActiveMQ would discard one that is already in its own dead-letter queue"
        if tag in self._not_persistent:
            return "ActiveMQ would discard one that is not persistent"
        return None

    async def _subscribe(
        self, id: str, source: Destination, window: int, options: FrameHeaders
    ) -> None:
        headers = _subscribe_headers(source) | {"id": id, "activemq.prefetchSize": str(window)}
        with self._explaining_refusal(source):
            await self._connection.request("SUBSCRIBE", headers | options)

    @contextmanager
    def _explaining_refusal(self, source: Destination) -> Iterator[None]:
        try:
            yield
        except StompRefusedError as refusal:
            if "InvalidSelector" in refusal.java_error:
                selector = (self._subscription.selector or "").strip()
                raise ConfigError(
                    f'consumer "{self._subscription.consumer}": ActiveMQ cannot read the selector '
                    f"{selector[:200]!r}; write a JMS selector, such as region = 'EU'"
                ) from None
            raise refusal.to_error(f"a subscription to {source}") from None

    async def _may_transform(self, capabilities: BrokerCapabilities) -> bool:
        """Whether a durable subscription should have the transformation, which shows map bodies.

        A topic cannot be browsed, so there is no other way to see them. But ActiveMQ then drops the
        connection at an ObjectMessage that it cannot read, so after repeated drops we do without.
        A subscription that is not durable never has it, since each drop would lose messages.
        """
        topic, drops = self._subscription.destination, capabilities.early_drops
        if drops.get(topic, 0) >= _MAX_EARLY_DROPS:
            del drops[topic]
            log.warning(
                "ActiveMQ keeps dropping the subscription to %s, as it does at an ObjectMessage "
                "that it cannot read; until the next connection, MapMessages stay hidden too; %s",
                topic,
                self._connection.endpoint.use_openwire,
            )
            return False
        if not await self._map_fetcher.has_transformation():
            return False
        deadline = time.monotonic() + _EARLY_SECONDS

        def count_early_drop(ended: asyncio.Future[BrokerError]) -> None:
            early = isinstance(ended.result(), ClosedByBrokerError) and time.monotonic() < deadline
            drops[topic] = drops.get(topic, 0) + 1 if early else 0

        self._connection.ended.add_done_callback(count_early_drop)
        return True

    def _on_frames(self, frames: list[StompFrame]) -> None:
        if self._window and not (frames := self._window.admit(frames)):
            return
        batch, hidden = [], []
        for _, headers, body in frames:
            tag, queued = headers["ack"], headers["subscription"] != _TOPIC
            message = read_message(headers, body)
            if queued:
                message.destination = self._destination
                if not message.body and may_hide_body(message):
                    hidden.append(message)
                    if not message.persistent:
                        self._not_persistent.add(tag)
            batch.append((tag, message))
        if not hidden and not self._fetching:
            self._receive(batch)
            return
        self._awaiting_bodies += batch
        self._hidden += hidden
        self._fetching = self._fetching or asyncio.create_task(self._fetch_and_deliver())

    async def _fetch_and_deliver(self) -> None:
        """Fetch the missing bodies. Later messages wait behind them, to keep the order."""
        try:
            while self._awaiting_bodies:
                batch, hidden = self._awaiting_bodies, self._hidden
                self._awaiting_bodies, self._hidden = [], []
                await self._map_fetcher.fetch_bodies(self.return_queue, hidden)
                self._receive(batch)
        except Exception as error:
            # Passing the batch on without its bodies would get a healthy MapMessage dead-lettered.
            self._connection.abort(f"could not fetch a message's body: {error}")
        finally:
            self._fetching = None


def _subscribe_headers(source: Destination) -> FrameHeaders:
    return {"destination": path_of(source, wildcards=True), "ack": "client-individual"}


def selector_headers(subscription: Subscription) -> FrameHeaders:
    """The consumer's selector as SUBSCRIBE headers."""
    if not (selector := activemq.selector_of(subscription)):
        return {}
    if subscription.destination.kind == "queue":
        return {"selector": selector}
    # ActiveMQ adds a prefix to the `selector` header. A durable subscription that a Java client
    # made would then seem to have changed its selector, and ActiveMQ would delete its messages.
    return {"activemq.selector" if subscription.durable else "selector": selector}


def with_selector_digest(copy: Outgoing, digest: str) -> Outgoing:
    """Mark a copy so that its consumer's selector matches it; see `activemq.selector_of`."""
    native = copy.message.native | {SELECTED: digest}
    return replace(copy, message=replace(copy.message, native=native))
