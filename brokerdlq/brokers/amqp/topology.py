"""The queues, exchanges and bindings that we use: their names, arguments and declaration.

Brokers store these names, so they must never change.
"""

import logging
import math
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote

from pika import spec

from brokerdlq.brokers.amqp.connection import AmqpConnection, AmqpRefusedError
from brokerdlq.core.destination import MAX_NAME_BYTES, Destination
from brokerdlq.core.errors import BrokerError, HeldBackError, NoSuchQueueError
from brokerdlq.core.ports import Subscription

log = logging.getLogger(__name__)

TOPIC_EXCHANGE = "amq.topic"
OUR_PREFIX = "brokerdlq."
_MARKS_PREFIX = "brokerdlq.marks."
TEMPORARY_PREFIX = "brokerdlq.temporary."
COPY_EXCHANGE_PREFIX = "brokerdlq.into."
LOCK_PREFIX = "brokerdlq.lock."
DELAY_PREFIX = "brokerdlq.delay."
DISCARD_QUEUE = "brokerdlq.discard"
NO_SUCH_QUEUE = "brokerdlq.no-such-queue"
DELAY_TIERS: tuple[int, ...] = tuple(2**power for power in range(17))
"""In seconds. Each tier is a queue with one TTL, so a short delay never waits behind a long one."""

# RabbitMQ 4 takes -1 for "no limit", but with -1 RabbitMQ 3 drops a message on its first return.
NO_DELIVERY_LIMIT = 2**31 - 1
_DEFAULT_DELIVERY_LIMIT = 20  # from RabbitMQ 4.0
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT}
_DISCARD_ARGUMENTS = _QUORUM | {
    "x-max-length": 0,
    "x-overflow": "drop-head",
    # These override a policy's dead-letter exchange, which would get a copy of each message.
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": NO_SUCH_QUEUE,
}

_INEQUIVALENT_ARGUMENT = re.compile(
    r"inequivalent arg '([\w-]+)'"
    r"(?:.* but current is (?:the value )?'(.*?)'(?: of type '(\w+)')?$)?"
)
# A refusal is cut at 255 bytes, so a long queue name leaves no room for an argument's value.
# Then we guess these values.
_LIKELY_ARGUMENTS = {"x-delivery-limit": NO_DELIVERY_LIMIT, "x-single-active-consumer": True}
_MAX_ARGUMENTS = 20


def delay_queue_name(target: Destination, seconds: int, exchange: str | None = None) -> str:
    name = target.name
    if target.kind == "topic":  # release 0.1 used "topic/…", with other arguments
        name = f"exchange/{quote(exchange or TOPIC_EXCHANGE, safe='')}/{name}"
    return _shortened(f"{DELAY_PREFIX}{seconds}s.{name}")


def keyed_delay_queue_name(target: Destination, seconds: int) -> str:
    return _shortened(f"{DELAY_PREFIX}{seconds}s.keyed/{target.name}")


def copy_exchange_name(queue: str) -> str:
    """A fanout exchange bound to this queue alone. It delivers a copy under any routing key."""
    return _shortened(COPY_EXCHANGE_PREFIX + queue)


def due_exchange_name(exchange: str | None) -> str:
    """A fanout exchange that passes each message to `exchange` and to the discard queue."""
    return _shortened(f"brokerdlq.due.{exchange or TOPIC_EXCHANGE}")


def lock_queue_name(queue: Destination) -> str:
    return _shortened(LOCK_PREFIX + queue.name)


def subscription_queue_name(topic: str, name: str) -> str:
    return _shortened(f"brokerdlq.subscription.{name}@{topic}")


def retry_queue_name(topic: str, name: str) -> str:
    return _shortened(f"brokerdlq.retry.{name}@{topic}")


def _shortened(name: str) -> str:
    """Fit a name within AMQP's limit, with a hash to keep it unique."""
    data = name.encode()
    if len(data) <= MAX_NAME_BYTES:
        return name
    return data[: MAX_NAME_BYTES - 17].decode(errors="ignore") + "." + sha256(data).hexdigest()[:16]


def queue_arguments(queue_type: str | None, *, single_consumer: bool = False) -> dict[str, Any]:
    if queue_type is None:
        return {}
    if queue_type == "classic":  # name the type, since the virtual host may default to quorum
        return {"x-queue-type": "classic"}
    return _QUORUM | ({"x-single-active-consumer": True} if single_consumer else {})


def delay_arguments(target: Destination, tier: int, exchange: str | None = None) -> dict[str, Any]:
    """A delay queue has no consumer. Its messages expire, and are dead-lettered to `target`."""
    return _QUORUM | {
        "x-message-ttl": tier * 1000,
        "x-dead-letter-exchange": "" if target.kind == "queue" else due_exchange_name(exchange),
        "x-dead-letter-routing-key": target.name,
        "x-overflow": "reject-publish",
        "x-dead-letter-strategy": "at-least-once",
    }


def keyed_delay_arguments(target: Destination, tier: int) -> dict[str, Any]:
    """Like `delay_arguments`, but each message comes back with the routing key that it had."""
    arguments = delay_arguments(target, tier)
    del arguments["x-dead-letter-routing-key"]
    return arguments | {"x-dead-letter-exchange": copy_exchange_name(target.name)}


def delay_tier(delay: float) -> int:
    """The longest tier that is not over `delay`, but at least the shortest. 0 means no delay."""
    if delay <= 0:
        return 0
    return max((tier for tier in DELAY_TIERS if tier <= delay), default=DELAY_TIERS[0])


def covering_delay_tier(delay: float) -> int:
    """The tier for a message that must not come early, and that carries its delay as its own TTL.

    It expires only at the head of its queue. Rounding up to 4 significant bits keeps the queues
    few, and the wait behind a longer delay under an eighth of its own.
    """
    seconds = math.ceil(delay)
    step = 1 << max(0, seconds.bit_length() - 4)
    return -(-seconds // step) * step


def return_queue_of(subscription: Subscription) -> Destination:
    """The durable queue through which a retry reaches this consumer alone."""
    source, name = subscription.destination, subscription.name or subscription.consumer
    if source.kind == "queue":
        return source
    named = subscription_queue_name if subscription.durable else retry_queue_name
    return Destination("queue", named(source.name, name))


def needs_temporary_queue(subscription: Subscription) -> bool:
    return subscription.destination.kind == "topic" and not subscription.durable


def binding_of(subscription: Subscription) -> tuple[str, Sequence[str]] | None:
    """The exchange and the binding keys, or None if the queue needs no binding."""
    source = subscription.destination
    if source.kind == "queue" and not (subscription.exchange or subscription.binding_keys):
        return None
    return subscription.exchange or TOPIC_EXCHANGE, subscription.binding_keys or [source.name]


class QueueStatus(NamedTuple):
    """What AMQP tells of a queue. It does not tell how many messages the consumers hold."""

    ready: int
    consumers: int


class _WrongQueueTypeError(BrokerError):
    """A declaration has an argument that the queue's type does not take."""


class Topology:
    """Finds queues and exchanges and, with `create`, declares those that are missing."""

    def __init__(self, connection: AmqpConnection, *, create: bool) -> None:
        self._connection = connection
        self._create = create
        self._temporary_queues: list[str] = []
        self.made_quorum_queue = False

    async def status(self, queue: str) -> QueueStatus | None:
        """None if the queue does not exist."""
        try:
            found = await self._connection.call(spec.Queue.Declare(queue=queue, passive=True))
        except AmqpRefusedError as refusal:
            if refusal.code != spec.NOT_FOUND:
                raise
            if str(refusal).startswith("NOT_FOUND - no queue"):
                return None
            # A queue whose node is down has the same code, but it must not be created or given up.
            raise HeldBackError(
                f'the queue "{queue}" is unavailable: {refusal}; start its node, or delete the '
                "queue if that node is gone for good"
            ) from None
        return QueueStatus(found.message_count, found.consumer_count)

    def missing_queue_error(self, queue: str) -> BrokerError:
        return NoSuchQueueError(
            f'the queue "{queue}" does not exist on the virtual host '
            f'"{self._connection.endpoint.vhost}"; create it, or check its name'
        )

    async def ensure_queue(
        self, queue: str, *, single_consumer: bool = False, letters_of: Destination | None = None
    ) -> bool:
        """Create a queue if it is missing, and say whether we did.

        `letters_of` is the source whose dead letters it is to hold.
        """
        queue_type = self._connection.endpoint.queue_type
        if await self._exists(queue):
            if letters_of and not queue_type:
                await self._warn_if_less_durable(queue, letters_of)
            return False
        if not self._create:
            raise self.missing_queue_error(queue)
        is_ours = bool(letters_of) or queue.startswith(OUR_PREFIX)
        if not queue_type and is_ours and await self._source_may_be_replicated(queue, letters_of):
            queue_type = "quorum"
        if not queue_type and (is_ours or single_consumer):
            # Only a quorum queue takes these arguments, so this works if that is the default type.
            arguments = dict(queue_arguments("quorum", single_consumer=single_consumer))
            del arguments["x-queue-type"]
            with suppress(_WrongQueueTypeError):
                return await self._create_durable(queue, arguments)
            queue_type = "classic"
        if queue_type == "classic" and self._connection.version < (3, 11):
            queue_type = None  # before 3.11, naming the type makes a producer's declaration fail
        # With no type there are no arguments, so a producer's plain declaration matches ours.
        arguments = queue_arguments(queue_type, single_consumer=single_consumer)
        return await self._create_durable(queue, arguments)

    async def temporary_queue(self) -> str:
        """Declare a queue that the broker deletes when this connection closes."""
        queue = TEMPORARY_PREFIX + uuid.uuid4().hex
        await self._declare(spec.Queue.Declare(queue=queue, exclusive=True))
        self._temporary_queues.append(queue)
        return queue

    async def delete_temporary_queues(self) -> None:
        """RabbitMQ would delete them just after the close, and could nack a publish meanwhile."""
        while self._temporary_queues:
            await self._connection.call(spec.Queue.Delete(queue=self._temporary_queues.pop()))

    async def ensure_keyed_route(self, target: Destination, tier: int) -> str:
        """The queue, `target` or its delay queue, whose copy exchange takes a copy for `target`."""
        is_bound = await self._ensure_copy_exchange(target.name)
        if not tier:
            return target.name
        # Behind an exchange that may not be bound, a new delay queue could hold retries for ever.
        delays = self if is_bound else Topology(self._connection, create=False)
        queue = await delays.ensure_delay_queue(target, tier, keyed=True)
        await self._ensure_copy_exchange(queue)
        return queue

    async def bind_copy_exchange(self, queue: str) -> bool:
        """Returns False if the exchange is missing, or we may not bind it."""
        with suppress(AmqpRefusedError):
            exchange = copy_exchange_name(queue)
            await self._connection.call(spec.Queue.Bind(0, queue, exchange, "", arguments={}))
            return True
        return False

    async def _ensure_copy_exchange(self, queue: str) -> bool:
        """Say whether we have bound it. If we may not, an administrator may have.

        It holds nothing and reaches only a queue that exists, so we declare it without `create`.
        """
        exchange = copy_exchange_name(queue)
        try:
            await self._connection.call(spec.Exchange.Declare(0, exchange, "fanout", durable=True))
        except AmqpRefusedError:
            await self.require_exchange(exchange)
        return await self.bind_copy_exchange(queue)

    async def ensure_delay_queue(
        self, target: Destination, tier: int, *, keyed: bool = False
    ) -> str:
        """The queue of this tier or, if we may not create it, of the longest shorter one."""
        name_of = keyed_delay_queue_name if keyed else delay_queue_name
        arguments_of = keyed_delay_arguments if keyed else delay_arguments
        queue = name_of(target, tier)
        if await self._exists(queue):
            return queue
        failure = self.missing_queue_error(queue)
        if self._create:
            try:
                await self._create_durable(queue, arguments_of(target, tier))
                return queue
            except BrokerError as error:
                failure = error
        for shorter in reversed(DELAY_TIERS):
            if shorter < tier and await self._exists(queue := name_of(target, shorter)):
                return queue
        raise failure

    async def ensure_exact_delay_queue(
        self, target: Destination, tier: int, exchange: str | None
    ) -> str:
        queue = delay_queue_name(target, tier, exchange)
        exists = await self._exists(queue)
        if not exists and not self._create:
            raise self.missing_queue_error(queue)
        if target.kind == "topic" and self._create:
            try:
                await self._declare_due_exchange(exchange or TOPIC_EXCHANGE)
            except AmqpRefusedError as refusal:
                if refusal.code != spec.ACCESS_REFUSED:
                    raise
                if not exists:  # whoever created the queue has declared its exchange too
                    raise BrokerError(
                        f'cannot delay a message for "{target.name}": {refusal}; give the user '
                        'configure, write and read permission on "^brokerdlq\\.", and write '
                        f'permission on "amq.default" and "{exchange or TOPIC_EXCHANGE}"'
                    ) from None
        if not exists:
            await self._create_durable(queue, delay_arguments(target, tier, exchange))
        return queue

    async def _declare_due_exchange(self, exchange: str) -> None:
        """Declare the route from delay queues to `exchange`.

        A delay queue keeps a message until every queue that it is routed to has confirmed it, and
        there must be one. The discard queue is that one for a message with no subscriber.
        """
        call = self._connection.call
        due, forward = due_exchange_name(exchange), _shortened(f"brokerdlq.forward.{exchange}")
        # The binding to `exchange` has the broker check our right to write there, but it is lost
        # if that exchange is deleted and declared again. An alternate exchange is found by name.
        for name, arguments in (due, {}), (forward, {"alternate-exchange": exchange}):
            await call(
                spec.Exchange.Declare(
                    0, name, "fanout", durable=True, internal=True, arguments=arguments
                )
            )
        for source, destination in (forward, exchange), (due, forward):
            await call(spec.Exchange.Bind(0, destination, source, arguments={}))
        if not await self._exists(DISCARD_QUEUE):
            await self._create_durable(DISCARD_QUEUE, _DISCARD_ARGUMENTS)
        await call(spec.Queue.Bind(0, DISCARD_QUEUE, due, "", arguments={}))

    async def require_exchange(self, exchange: str) -> None:
        """We never create one to publish to, since a mistyped name would drop every message."""
        try:
            await self._connection.call(spec.Exchange.Declare(exchange=exchange, passive=True))
        except AmqpRefusedError as refusal:
            if refusal.code == spec.NOT_FOUND:
                raise NoSuchQueueError(
                    f'the exchange "{exchange}" does not exist on the virtual host '
                    f'"{self._connection.endpoint.vhost}"; declare it, or check its name'
                ) from None

    async def can_delay(self, target: Destination) -> bool:
        if self._create:
            # Deleting a tier that never exists tests the configure permission and changes nothing.
            probe = spec.Queue.Delete(queue=delay_queue_name(target, 0), if_empty=True)
            try:
                await self._connection.call(probe)
                return True
            except AmqpRefusedError:
                pass
        try:
            return await self.status(delay_queue_name(target, DELAY_TIERS[0])) is not None
        except AmqpRefusedError:
            return False

    async def bind(self, queue: str, exchange: str, keys: Sequence[str], *, is_new: bool) -> None:
        """Bind a queue. If we lack the permission and the queue is not new, only warn.

        An administrator may have bound it already.
        """
        try:
            await self._ensure_exchange(exchange)
            for key in keys:
                await self._connection.call(spec.Queue.Bind(0, queue, exchange, key, arguments={}))
        except AmqpRefusedError as refusal:
            text = f'cannot bind the queue "{queue}" to the exchange "{exchange}": {refusal}'
            if is_new or refusal.code != spec.ACCESS_REFUSED:
                raise BrokerError(f"{text}; check the exchange and the permissions") from None
            log.warning("%s; going on with the bindings that it has", text)

    async def _ensure_exchange(self, exchange: str) -> None:
        try:
            await self._connection.call(spec.Exchange.Declare(exchange=exchange, passive=True))
        except AmqpRefusedError as refusal:
            if refusal.code == spec.ACCESS_REFUSED:
                return
            if refusal.code != spec.NOT_FOUND or not self._create:
                raise
            await self._connection.call(spec.Exchange.Declare(0, exchange, "topic", durable=True))

    async def _exists(self, queue: str) -> bool:
        try:
            return await self.status(queue) is not None
        except AmqpRefusedError:
            return True  # we may not look, but we may still be allowed to use it

    async def _source_may_be_replicated(self, queue: str, letters_of: Destination | None) -> bool:
        """Whether `queue` serves a source that may survive the loss of a node.

        That is a topic, an unknown source, or any queue that is not known to be classic.
        """
        source = letters_of
        if queue.startswith(_MARKS_PREFIX):
            source = Destination("queue", queue.removeprefix(_MARKS_PREFIX))
        if source is None or source.kind == "topic":
            return True
        return await _discover_type(self._connection, source.name) != "classic"

    async def _warn_if_less_durable(self, queue: str, source: Destination) -> None:
        if (
            source.kind == "queue"
            and await _discover_type(self._connection, source.name) == "quorum"
            and await _discover_type(self._connection, queue) == "classic"
        ):
            log.warning(
                'the dead letters of the quorum queue "%s" go to the classic queue "%s", which '
                "lives on one node; empty and delete it, and we create a quorum queue in its "
                "place, or add ?queue_type=classic to the URL to accept that",
                source.name,
                queue,
            )

    async def _create_durable(self, queue: str, arguments: dict[str, Any]) -> bool:
        declaration = spec.Queue.Declare(queue=queue, durable=True, arguments=arguments)
        if not await self._declare(declaration):
            return False
        log.info('created the queue "%s", which %s did not have', queue, self._connection.endpoint)
        if arguments:
            self.made_quorum_queue |= "x-delivery-limit" in arguments
        elif self._connection.version >= (3, 11):  # the virtual host chose its type
            self.made_quorum_queue |= await _discover_type(self._connection, queue) == "quorum"
        return True

    async def _declare(self, declaration: Any) -> bool:
        """Declare a queue. Returns False if someone has just created it with other arguments."""
        try:
            await self._connection.call(declaration)
        except AmqpRefusedError as refusal:
            if refusal.code == spec.PRECONDITION_FAILED and await self._exists(declaration.queue):
                return False
            kind = _WrongQueueTypeError if "invalid arg" in str(refusal) else BrokerError
            raise kind(
                f'cannot create the queue "{declaration.queue}": {refusal}; {_cure(refusal)}'
            ) from None
        return True


def _cure(refusal: AmqpRefusedError) -> str:
    if "reserved prefix" in str(refusal):
        return "choose another name"
    if refusal.code == spec.ACCESS_REFUSED:
        return (
            "check its name, give the user that permission, or have an administrator create what "
            "`brokerdlq check --queues` prints"
        )
    return "check the virtual host's limits, and that the queue's node is up"


async def discover_arguments(connection: AmqpConnection, queue: str) -> dict[str, Any]:
    """An existing queue's type and arguments, as far as we can find them.

    `auto_delete` and `durable` are among them, where they differ from those of our own queues.
    AMQP has no method that asks for all this, but RabbitMQ names it when it refuses a request.
    """
    queue_type = await _discover_type(connection, queue)
    known: dict[str, Any] = {"x-queue-type": queue_type} if queue_type else {}
    if queue_type == "stream":
        return known
    # RabbitMQ refuses a declaration that differs from the queue, and names one difference.
    # So correct that one and declare again, until it matches.
    flags = {"durable": True, "auto_delete": False}
    arguments: dict[str, Any] = {"x-queue-type": queue_type or "quorum"}
    for _ in range(_MAX_ARGUMENTS):
        try:
            await connection.call(spec.Queue.Declare(queue=queue, arguments=arguments, **flags))
        except AmqpRefusedError as refusal:
            if not (difference := _INEQUIVALENT_ARGUMENT.search(str(refusal))):
                return known
            name, value, kind = difference.groups()
            if name in flags:  # only a classic queue can differ in these
                flags[name] = known[name] = not flags[name]
                arguments["x-queue-type"] = known["x-queue-type"] = "classic"
            elif value is None:
                if name == "x-queue-type" and name in arguments:
                    # It is not quorum, or it is an old classic queue that was given no type.
                    known[name] = "classic"
                    del arguments[name]
                elif name in arguments or name not in _LIKELY_ARGUMENTS:
                    return known
                else:
                    arguments[name] = _LIKELY_ARGUMENTS[name]
            elif kind == "bool":
                arguments[name] = value == "true"
            else:
                is_number = kind != "longstr" and re.fullmatch(r"-?\d+", value)
                arguments[name] = int(value) if is_number else value
        else:
            return arguments | known
    return known


def is_classic(arguments: dict[str, Any]) -> bool:
    return arguments.get("x-queue-type") == "classic"


def _has_no_delivery_limit(arguments: dict[str, Any], version: tuple[int, ...]) -> bool:
    # Without the argument, a default or a policy may set a limit.
    limit: int = arguments.get("x-delivery-limit", 0)
    return limit >= NO_DELIVERY_LIMIT or (limit < 0 and version >= (4,))


def delivery_limit_of(arguments: dict[str, Any], version: tuple[int, ...]) -> int | None:
    """After how many returns the queue may drop a message. We cannot read a policy's limit."""
    if is_classic(arguments) or _has_no_delivery_limit(arguments, version):
        return None
    return max(0, int(arguments.get("x-delivery-limit", _DEFAULT_DELIVERY_LIMIT)))


async def _discover_type(connection: AmqpConnection, queue: str) -> str | None:
    # Try to consume from an offset, which only a stream has. Any other queue refuses before it
    # delivers anything, and the refusal names its type.
    try:
        async with connection.temporary_channel() as channel:
            await channel.call(
                spec.Basic.Consume(queue=queue, arguments={"x-stream-offset": "next"})
            )
    except AmqpRefusedError as refusal:
        if "prefetch count is not set" in str(refusal):  # only a stream demands one
            return "stream"
        if named := re.search(r"rabbit_(classic|quorum)_queue$", str(refusal)):
            return named[1]
    return None
