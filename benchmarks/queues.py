"""A run's queue and its dead-letter queue, filled and checked by clients that are not racing."""

import socket
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import pika
import sqlalchemy
import stomp

from benchmarks.contestants import java_listener
from benchmarks.job import Job, number_in
from brokerdlq import Channel, Message
from tests.support.jms import JmsClient
from tests.support.plain import Outgoing, PlainJms, plain_client
from tests.support.waiting import wait_until

Envelope = Callable[[bytes, Job], tuple[bytes, dict[str, Any]]]
Send = Callable[[bytes], object]

_PORTION_BYTES = 50_000_000
_DRAMATIQ_LETTER_TTL = 7 * 86_400_000


class Queue:
    def __init__(self, broker: str, url: str, client: Any = None) -> None:
        self.broker, self.name = broker, f"benchmark_{uuid4().hex[:12]}"
        self.url = self.consumer_url = url
        names = Job(0, queue=self.name)
        self.dlq, self.events = names.dlq, names.events
        self.client = client or plain_client(url)
        self.declare()

    def declare(self) -> None:
        self.client.declare(self.name)

    def fill(self, job: Job, envelope: Envelope | None = None) -> None:
        raise NotImplementedError

    def left(self) -> int:
        """Messages that are ready, once the consumer has gone."""
        return self.client.depth(self.name)

    def has_acks_to_come(self) -> bool:
        """Whether the broker could lose some if the consumer went now."""
        return False

    def delayed(self) -> int | None:
        """Retries that wait in the broker, where it can tell."""
        return None

    def letter_count(self) -> int:
        return self.client.depth(self.dlq)

    def take_letters(self) -> list[int]:
        return sorted(number_in(letter.body) for letter in self.client.drain(self.dlq))

    def take_events(self) -> int:
        return len(self.client.drain(self.events))

    def delete(self) -> None:
        raise NotImplementedError

    def sender(self) -> Any:
        """A context manager that gives a function to send one message, on an open connection."""
        raise NotImplementedError


class RabbitQueue(Queue):
    def declare(self) -> None:
        """With the arguments that Dramatiq insists on, for every contestant."""
        self.client.declare(self.dlq, message_ttl=_DRAMATIQ_LETTER_TTL)
        self.client.declare(self.name, dead_letter_exchange="", dead_letter_routing_key=self.dlq)
        self.client.declare(self.events)

    def fill(self, job: Job, envelope: Envelope | None = None) -> None:
        def wrapped(body: bytes) -> Outgoing:
            body, fields = envelope(body, job) if envelope else (body, {})
            if job.is_json:
                fields["content_type"] = "application/json"
            return Outgoing(body, id=uuid4().hex, headers=fields)

        # In portions, as the plain client bounds what is in flight by count alone.
        messages, portion = map(wrapped, job.bodies()), max(1, _PORTION_BYTES // job.size)
        for _ in range(0, job.count, portion):
            self.client.send(self.name, islice(messages, portion))

    def left(self) -> int:
        with self._channel() as channel:

            def state() -> Any:
                return channel.queue_declare(self.name, passive=True).method

            # What a consumer held is counted only after the broker has seen it go.
            wait_until(lambda: not state().consumer_count)
            return state().message_count

    def delayed(self) -> int:
        tiers = (f"brokerdlq.delay.{2**power}s.{self.name}" for power in range(17))
        return sum(map(self.client.depth, tiers))

    def delete(self) -> None:
        with self._channel() as channel:
            for name in (self.name, self.dlq, self.events, f"{self.name}.DQ"):
                channel.queue_delete(name)

    @contextmanager
    def sender(self) -> Iterator[Send]:
        persistent = pika.BasicProperties(delivery_mode=2)
        with self._channel() as channel:
            yield lambda body: channel.basic_publish("", self.name, body, persistent)

    @contextmanager
    def _channel(self) -> Iterator[Any]:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(pika.URLParameters(self.url))
        with connection:
            yield connection.channel()


class JmsQueue(Queue):
    """A queue on ActiveMQ or Artemis, which the broker's own Java client fills and checks."""

    def __init__(self, broker: str, openwire_url: str, stomp_url: str, java: JmsClient) -> None:
        self._stomp_url, self._java = stomp_url, java
        super().__init__(broker, openwire_url, PlainJms(java))

    def fill(self, job: Job, envelope: Envelope | None = None) -> None:
        command = java_listener.command(replace(job, url=self.url), "fill")
        if (ended := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"Java could not fill the queue:\n{ended.stderr}")

    def has_acks_to_come(self) -> bool:
        return self.left() > 0  # ActiveMQ drops the frames that it has not read at a disconnect

    def take_events(self) -> int:
        return len(self._java.receive(self.events, 2**31 - 1, timeout=2))

    def delete(self) -> None:
        """It is empty, and an empty queue costs the broker nothing."""

    @contextmanager
    def sender(self) -> Iterator[Send]:
        """Send over STOMP, whichever protocol the consumer uses."""
        address = urlsplit(self._stomp_url)
        connection = stomp.Connection12([(address.hostname, address.port)])
        connection.connect(address.username, address.password, wait=True)
        connection.transport.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            yield lambda body: connection.send(f"/queue/{self.name}", body, persistent="true")
        finally:
            connection.disconnect()


class SqlQueue(Queue):
    """It has a database to itself. Rows are copies of one that `Channel.put` wrote, for speed."""

    def declare(self) -> None:
        super().declare()
        self._engine = sqlalchemy.create_engine(self.url, poolclass=sqlalchemy.NullPool)
        self._table = sqlalchemy.Table(
            "brokerdlq_messages", sqlalchemy.MetaData(), autoload_with=self._engine
        )
        self._ballast_lane: int | None = None

    def fill(self, job: Job, envelope: Envelope | None = None) -> None:
        model = self._model_row(Message(b"", "model-id"))

        def row(body: bytes) -> dict[str, Any]:
            new_id = uuid4().hex
            headers = model["headers"].replace("model-id", new_id)
            size = model["size"] + len(body)
            return model | {"body": body, "message_id": new_id, "headers": headers, "size": size}

        rows = map(row, job.bodies())
        with self._engine.begin() as connection:
            while batch := list(islice(rows, 5000)):
                connection.execute(self._table.insert(), batch)
        self.analyze()

    def add_ballast(self, body: bytes, count: int, delay: float) -> None:
        """Rows that stay: delayed, or else at a priority below that of the run's messages."""
        message = Message(body) if delay else Message(body, priority=0)
        model = self._model_row(message, delay)
        self._ballast_lane = None if delay else model["lane"]
        columns = [self._table.c[name] for name in model]
        with self._engine.begin() as connection:
            connection.execute(self._table.insert(), model)
            rows = 1
            while more := min(rows, count - rows):
                copies = sqlalchemy.select(*columns).limit(more)
                connection.execute(self._table.insert().from_select(columns, copies))
                rows += more

    def analyze(self) -> None:
        """What PostgreSQL would do by itself within a minute, at a moment of its choosing."""
        if self._engine.name == "postgresql":
            with self._engine.begin() as connection:
                connection.exec_driver_sql("ANALYZE")

    def left(self) -> int:
        lane = "" if self._ballast_lane is None else f" AND lane <> {self._ballast_lane}"
        return self.scalar(f"SELECT count(*) FROM brokerdlq_messages WHERE due_at IS NULL{lane}")

    def delayed(self) -> int:
        return self.scalar("SELECT count(due_at) FROM brokerdlq_messages")

    def scalar(self, query: str) -> Any:
        with self._engine.connect() as connection:
            return connection.exec_driver_sql(query).scalar_one()

    def delete(self) -> None:
        with self._engine.begin() as connection:
            self._table.drop(connection)

    def _model_row(self, message: Message, delay: float = 0) -> dict[str, Any]:
        with Channel(self.url, self.name) as channel:
            channel.put(message, delay=delay)
        key = self._table.c.id
        with self._engine.begin() as connection:
            newest = self._table.select().order_by(key.desc()).limit(1)
            row = dict(connection.execute(newest).mappings().one())
            connection.execute(self._table.delete().where(key == row.pop("id")))
        return row


class TableQueue(SqlQueue):
    """A user's own table, `new_orders`, whose rows the consumer deletes."""

    def fill(self, job: Job, envelope: Envelope | None = None) -> None:
        rows = [{"id": n, "payload": body.decode()} for n, body in enumerate(job.bodies())]
        with self._engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE new_orders (id int PRIMARY KEY, payload text)")
            connection.execute(
                sqlalchemy.text("INSERT INTO new_orders VALUES (:id, :payload)"), rows
            )
        self.analyze()

    def left(self) -> int:
        return self.scalar("SELECT count(*) FROM new_orders")
