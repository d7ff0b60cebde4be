"""The `Session` port for RabbitMQ."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from brokerdlq.brokers.amqp.browser import ExclusiveQueueLock, browse, status_of
from brokerdlq.brokers.amqp.connection import AmqpConnection, AmqpRefusedError
from brokerdlq.brokers.amqp.consumer import (
    AmqpConsumer,
    QueueChecks,
    check_subscription,
    queues_to_consume,
    subscribe_error,
)
from brokerdlq.brokers.amqp.prefetch import prefetch_for
from brokerdlq.brokers.amqp.publisher import AmqpPublisher
from brokerdlq.brokers.amqp.topology import Topology, delivery_limit_of, return_queue_of
from brokerdlq.core.destination import Destination
from brokerdlq.core.errors import BrokerError, BrokerUnreachableError
from brokerdlq.core.message import Message
from brokerdlq.core.ports import Outgoing, Receiver, SendsOfRuns, Subscribed, Subscription, Tag
from brokerdlq.core.sending import send_then_ack

_CLOSE_STEP_SECONDS = 2.0


class AmqpSession:
    """A session with RabbitMQ, on one connection that consumes and another that publishes."""

    def __init__(
        self, connection: AmqpConnection, name: str, checks: QueueChecks, *, create: bool
    ) -> None:
        self._connection = connection
        self._checks = checks
        self._topology = Topology(connection, create=create)
        self._publisher = AmqpPublisher(connection.endpoint, f"{name} (writes)", create=create)
        self._reader_lock = ExclusiveQueueLock(connection)
        self._consumer: AmqpConsumer | None = None
        self._error: BrokerError | None = None
        self._ended = asyncio.Event()
        connection.on_lost = self._abort

    @property
    def bytes_received(self) -> int:
        return self._connection.bytes_received

    async def subscribe(self, subscription: Subscription, receive: Receiver) -> Subscribed:
        self._require_connection()
        check_subscription(subscription)
        return_queue = return_queue_of(subscription)
        arguments = await self._checks.ensure_source(self._connection, self._topology, subscription)
        queues = await queues_to_consume(self._topology, subscription)
        if subscription.retries and subscription.destination == return_queue:
            # If the queue was deleted and declared again, waiting retries need a new binding.
            await self._topology.bind_copy_exchange(return_queue.name)
        if self._topology.made_quorum_queue:
            self._publisher.allow_for_new_quorum_queue()
        can_delay = subscription.retries and await self._checks.can_delay(
            self._topology, return_queue
        )
        channel, version = await self._connection.channel(), self._connection.version
        follow = partial(prefetch_for, channel, version=version, ceiling=subscription.prefetch)
        source, *temporary = queues
        prefetches = [
            follow(
                source, arguments, exclusive=subscription.exclusive, has_own_channel=not temporary
            ),
            *(follow(queue, {"x-queue-type": "classic"}, exclusive=False) for queue in temporary),
        ]
        self._consumer = AmqpConsumer(channel, prefetches, subscription, receive)
        self._connection.after_read = self._consumer.deliver_buffered
        channel.on_method = self._on_cancel
        channel.on_closed = lambda error: self._on_channel_closed(error, subscription)
        first = subscription.first_prefetch
        try:
            await self._consumer.resize(
                subscription.prefetch if first is None else min(first, subscription.prefetch)
            )
        except AmqpRefusedError as refusal:
            raise subscribe_error(refusal, subscription) from None
        deadline = self._connection.endpoint.consumer_timeout or None
        limit = delivery_limit_of(arguments, version)
        return Subscribed(return_queue, can_delay, deadline, limit, can_exceed_prefetch=True)

    async def widen(self, prefetch: int) -> None:
        self._require_connection()
        if self._consumer:
            await self._consumer.resize(prefetch)

    narrow = widen

    def ack(self, tags: Sequence[Tag]) -> None:
        if self._consumer and not self._error:
            self._consumer.ack(tags)

    async def send(self, outgoing: Sequence[Outgoing]) -> list[BrokerError | None]:
        self._require_connection()
        return await self._publisher.send(outgoing) if outgoing else []

    async def move(self, moves: Sequence[tuple[Tag, Outgoing]]) -> list[BrokerError | None]:
        errors = await self.send([outgoing for _, outgoing in moves])
        self.ack([tag for (tag, _), error in zip(moves, errors, strict=True) if error is None])
        return errors

    async def send_and_ack(self, runs: SendsOfRuns) -> list[BrokerError | None]:
        """A publish cannot be taken back, so a run with several sends is checked first."""
        self._require_connection()
        to_check = [outgoing for _, sends in runs if len(sends) > 1 for outgoing in sends]
        checked = iter(await self._publisher.check_before_publish(to_check) if to_check else [])
        refusals = [
            next(filter(None, list(islice(checked, len(sends)))), None) if len(sends) > 1 else None
            for _, sends in runs
        ]
        sendable = [run for run, refusal in zip(runs, refusals, strict=True) if not refusal]
        errors = iter(await send_then_ack(self, sendable))
        return [refusal or next(errors) for refusal in refusals]

    async def surrender(self, tag: Tag) -> None:
        self._require_connection()
        raise BrokerError("AMQP hides no body, so move the message instead of surrendering it")

    def browse(self, queue: Destination, limit: int | None = None) -> AsyncIterator[Message]:
        return browse(self._connection, self._publisher, queue, limit)

    async def try_lock(self, queue: Destination) -> bool:
        return await self._reader_lock.try_lock(queue)

    async def count_consumers(self, queue: Destination) -> int:
        return (await status_of(self._connection, queue)).consumers

    async def depth(self, queue: Destination) -> int | None:
        self._require_connection()
        return (await status_of(self._connection, queue)).ready if queue.kind == "queue" else None

    async def lost(self) -> BrokerError:
        await self._ended.wait()
        assert self._error
        return self._error

    async def close(self) -> None:
        if self._error:
            return
        self._error = closed = BrokerUnreachableError("the session with RabbitMQ was closed")
        try:
            if self._consumer:
                with suppress(BrokerError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_STEP_SECONDS):
                        await self._consumer.stop()
                        await self._topology.delete_temporary_queues()
                self._consumer.channel.close()
            self._connection.on_lost = lambda error: None
            await asyncio.gather(
                self._connection.close(_CLOSE_STEP_SECONDS),
                self._publisher.close(closed, _CLOSE_STEP_SECONDS),
            )
        finally:
            self._abort(closed)

    def _require_connection(self) -> None:
        if self._error:
            raise BrokerUnreachableError(str(self._error))

    def _on_cancel(self, cancel: Any) -> None:
        if self._error:
            return  # `close` deletes the temporary queue, which cancels its consumer.
        assert self._consumer
        queue = self._consumer.queue_of(cancel.consumer_tag)
        causes = "was deleted, its node is down, or a message passed its consumer_timeout"
        self._abort(BrokerError(f'RabbitMQ stopped delivering: "{queue}" {causes}'))

    def _on_channel_closed(self, error: BrokerError, subscription: Subscription) -> None:
        if isinstance(error, AmqpRefusedError) and not self._error:
            self._abort(
                BrokerError(f"RabbitMQ stopped delivering {subscription.destination}: {error}")
            )

    def _abort(self, error: BrokerError) -> None:
        self._error = self._error or error
        unreachable = BrokerUnreachableError(str(self._error))
        self._connection.abort(unreachable)
        self._publisher.abort(unreachable)
        if self._consumer:
            self._consumer.abort()
        self._ended.set()
