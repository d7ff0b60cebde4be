"""A producer and checker on plain pika."""

import contextlib
import time

import pika

from tests.support.plain.messages import Outgoing, Received

WINDOW = 1000
TIMEOUT = 120


class PlainAmqp:
    def __init__(self, url):
        self.url = url

    def declare(self, queue, **arguments):
        """Create a durable queue. `queue_type="quorum"` is short for `x-queue-type`, and so on."""
        arguments = {
            key if key.startswith("x-") else "x-" + key.removeprefix("x_").replace("_", "-"): value
            for key, value in arguments.items()
        }
        with self._channel() as link:
            link.call(link.channel.queue_declare, queue, durable=True, arguments=arguments)

    def bind(self, queue, exchange, routing_key):
        with self._channel() as link:
            link.call(link.channel.queue_bind, queue, exchange, routing_key)

    def send(self, queue, messages, exchange=""):
        """Publish bodies or `Outgoing`s, and return once all are routed and confirmed."""
        unconfirmed, refusals = set(), []

        def confirmed(frame):
            answer = frame.method
            if isinstance(answer, pika.spec.Basic.Nack):
                refusals.append(answer)
            last = answer.delivery_tag
            unconfirmed.difference_update(
                [tag for tag in unconfirmed if tag <= last] if answer.multiple else [last]
            )
            link.wake()

        with self._channel() as link:
            link.channel.add_on_return_callback(lambda _, method, *rest: refusals.append(method))
            link.call(link.channel.confirm_delivery, confirmed)
            for tag, message in enumerate(map(Outgoing.of, messages), 1):
                fields = {
                    "delivery_mode": 2,
                    "message_id": message.id,
                    "headers": message.properties or None,
                }
                properties = pika.BasicProperties(**fields | message.headers)
                link.channel.basic_publish(exchange, queue, message.body, properties, True)
                unconfirmed.add(tag)
                if len(unconfirmed) >= WINDOW:
                    link.wait(lambda: len(unconfirmed) < WINDOW // 2)
            link.wait(lambda: not unconfirmed)
        assert not refusals, f"{queue} refused messages: {refusals[0]}"

    def depth(self, queue):
        """Messages ready, which leaves out any that a consumer holds. A missing queue has 0.

        Just after a restart, a quorum queue counts low until it has replayed its log.
        """
        with _unless_missing(), self._channel() as link:
            return link.ready(queue)
        return 0

    def drain(self, queue):
        """Take every ready message, in order."""
        received, empty, expected = [], [], 1

        def delivered(channel, method, properties, body):
            headers = {
                key: value
                for key, value in (vars(properties) | vars(method)).items()
                if value is not None
            }
            own = properties.headers or {}
            received.append(Received(properties.message_id, body, own, headers))
            # In batches: a quorum queue that lags behind a flood of acks forgets some at the close.
            if method.delivery_tag % (WINDOW // 2) == 0:
                channel.basic_ack(method.delivery_tag, multiple=True)
            if len(received) >= expected:
                link.wake()

        # Unlike a count, a get waits until a restarted quorum queue has replayed its log.
        with _unless_missing(), self._channel() as link:
            link.channel.add_callback(
                lambda frame: (empty.append(frame), link.wake()), [pika.spec.Basic.GetEmpty]
            )
            link.channel.basic_get(queue, delivered)
            link.wait(lambda: received or empty)
            link.channel.basic_ack(0, multiple=True)
            link.ready(queue)
        while ready := self.depth(queue):
            expected = len(received) + ready
            with self._channel() as link:
                link.call(link.channel.basic_qos, prefetch_count=WINDOW)
                tag = link.call(link.channel.basic_consume, queue, delivered).consumer_tag
                # Ask again now and then: a message may have expired since it was counted.
                before = None
                while len(received) < expected and (len(received) != before or link.ready(queue)):
                    before = len(received)
                    link.run(1)
                # Cancel first. Tag 0 also acknowledges deliveries in flight, and if `delivered`
                # acknowledged one of those again, the broker would close the channel.
                link.call(link.channel.basic_cancel, tag)
                link.channel.basic_ack(0, multiple=True)
                link.ready(queue)  # After this round trip, the broker has read the ack.
        return received

    def delete(self, queue):
        with self._channel() as link:
            link.call(link.channel.queue_delete, queue)

    def _channel(self):
        return contextlib.closing(_Link(self.url))


@contextlib.contextmanager
def _unless_missing():
    try:
        yield
    except pika.exceptions.ChannelClosedByBroker as error:
        if error.reply_code != 404:
            raise


class _Link:
    """One channel, driven from the calling thread. BlockingConnection cannot pipeline confirms."""

    def __init__(self, url):
        self._error = None
        self._connection = pika.SelectConnection(
            pika.URLParameters(url), self.wake, self._closed, self._closed
        )
        try:
            self.wait(lambda: self._connection.is_open)
            self.channel = self._connection.channel(on_open_callback=self.wake)
            self.channel.add_on_close_callback(self._closed)
            self.wait(lambda: self.channel.is_open)
        except BaseException:
            self.close()
            raise

    def call(self, method, *arguments, **options):
        replies = []
        method(*arguments, **options, callback=lambda frame: (replies.append(frame), self.wake()))
        self.wait(lambda: replies)
        return replies[0].method

    def ready(self, queue):
        return self.call(self.channel.queue_declare, queue, passive=True).message_count

    def wait(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            if self._error:
                raise self._error
            assert time.monotonic() < deadline, f"RabbitMQ did not answer in {TIMEOUT} s"
            self.run(1)

    def run(self, seconds):
        loop = self._connection.ioloop
        timer = loop.call_later(seconds, loop.stop)
        loop.start()
        loop.remove_timeout(timer)

    def wake(self, *_):
        self._connection.ioloop.stop()

    def close(self):
        if self._connection.is_open:
            self._connection.close()
        while self._connection.is_closing:
            self.run(1)
        self._connection.ioloop.close()

    def _closed(self, _, error):
        self._error = error
        self.wake()
