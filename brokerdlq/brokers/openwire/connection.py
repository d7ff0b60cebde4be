"""One OpenWire connection: the handshake, requests and their answers, and keep-alives."""

import asyncio
import re
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import count
from typing import Any, cast
from uuid import uuid4

from brokerdlq.brokers.activemq import ClientIdInUseError, cure_for_missing_right
from brokerdlq.brokers.coalescing import ReadCoalescer
from brokerdlq.brokers.connecting import open_connection
from brokerdlq.brokers.openwire import commands as wire
from brokerdlq.brokers.openwire.codec import Chunk, CommandReader, FrameError, encode
from brokerdlq.brokers.openwire.endpoint import OpenWireEndpoint
from brokerdlq.brokers.openwire.primitives import (
    MALFORMED,
    StringTooLongError,
    read_map,
    write_map,
)
from brokerdlq.core.errors import (
    BrokerError,
    BrokerUnreachableError,
    ConfigError,
    LoginRefusedError,
    NoSuchQueueError,
)
from brokerdlq.core.text import head

Answer = asyncio.Future[BrokerError | None]

ANSWER_SECONDS = 30.0
SESSION = 1
"""The number of the connection's one JMS session."""

# What a `RemoveInfo` says of the unsettled deliveries that go back to the broker.
COUNT_AS_DELIVERED, COUNT_AS_UNDELIVERED = -2, -1

_MAGIC = b"ActiveMQ"
_MAX_GREETING_BYTES = 2**16
_MAX_INCOMING_BYTES = 2**30
_LARGEST_FRAME = 2**31 - 1
_CLOSE_SECONDS = 5
_MAX_MISSED_HEARTBEATS = 3
_TICKS_PER_HEARTBEAT = 2
# Artemis is slow to process range acks, and a longer pause in reading makes each ack cover more
# messages. On ActiveMQ a pause this long would stall delivery.
_ARTEMIS_PAUSE_SECONDS = 0.005
_ARTEMIS_LARGE_READ_BYTES = 200 * 1024
_COMMANDS_IN_BUSY_READ = 10
_MISSING_QUEUE = re.compile("InvalidDestination|DestinationDoesNotExist|does not exist")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_JAVA_SOCKET_ADDRESS = re.compile(r"\w+://[^/]*/.+:\d+")


class OpenWireRefusedError(BrokerError):
    """The broker answered one request with an exception, and the connection lives on."""

    def __init__(self, error: wire.JavaError | None) -> None:
        self.java_class, text = error or ("", "no reason was given")
        super().__init__(head(text or self.java_class, 500))

    @property
    def is_about_missing_queue(self) -> bool:
        return bool(_MISSING_QUEUE.search(f"{self.java_class}: {self}"))

    def to_error(self, request: str, kind: type[BrokerError] = BrokerError) -> BrokerError:
        cure = cure_for_missing_right(str(self))
        if kind is NoSuchQueueError:
            cure = "check the name, or create it"
        return kind(f"the broker refused {request}: {self}" + (f"; {cure}" if cure else ""))


class OpenWireStalledError(BrokerUnreachableError):
    """The broker stopped reading, as it does at a message that it has no room for."""


class OpenWireConnection(asyncio.Protocol):
    """Writes commands to a broker, and hands what comes back to whoever waits for it."""

    def __init__(self, endpoint: OpenWireEndpoint) -> None:
        self.endpoint = endpoint
        self.name = f"ID:brokerdlq-{uuid4().hex[:20]}:1"
        self.id = wire.ConnectionId(self.name)
        self.producer = wire.ProducerId(self.name, 1, SESSION)
        self.is_artemis = False
        self.max_frame_size = _LARGEST_FRAME
        self.receivers: dict[int, Callable[[list[wire.MessageDispatch]], None]] = {}
        """Who gets the dispatches of each consumer, by its number."""
        self.bytes_received = 0
        """The bytes of reads that ended inside a frame. It grows while a large message arrives."""
        self.coalescer = ReadCoalescer()
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[BrokerError] = self._loop.create_future()
        self._greeting: asyncio.Future[Any] = self._loop.create_future()
        self._broker_info: asyncio.Future[Any] = self._loop.create_future()
        self._socket: asyncio.Transport | None = None
        self._reader = CommandReader(_MAX_GREETING_BYTES)
        self._unsent: list[Chunk] = []
        self._answers: dict[int, Answer] = {}
        self._awaited_send: int | None = None
        self._numbers = count(1)
        self._silent_ticks = 0
        self._ticker: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, endpoint: OpenWireEndpoint) -> "OpenWireConnection":
        connection = cls(endpoint)
        try:
            await open_connection(endpoint, connection, connection._log_in)
        except BaseException:
            connection.abort("the login did not finish")
            raise
        return connection

    async def another(self, client_id: str | None = None) -> "OpenWireConnection":
        """A second connection to the same broker, as the same user."""
        login = replace(self.endpoint.login, client_id=client_id)
        return await OpenWireConnection.open(replace(self.endpoint, login=login))

    def new_number(self) -> int:
        """A number that no other consumer, transaction or message of this connection has."""
        return next(self._numbers)

    def new_consumer_id(self) -> wire.ConsumerId:
        return wire.ConsumerId(self.name, SESSION, self.new_number())

    def tell(self, command: Any) -> None:
        """Send a command that needs no answer."""
        self._write(encode(command))

    def request(self, command: Any) -> Answer:
        """Send a command. Its answer is None, a refusal, or the loss of the connection."""
        number, answer = self.new_number() % 2**31, self._loop.create_future()
        if self.ended.done():
            answer.set_result(self.end_error())
            return answer
        self._write(encode(command, number, answer=True))
        self._answers[number] = answer
        if isinstance(command, wire.WireMessage):
            self._awaited_send = number
        return answer

    async def ask(self, command: Any, extra_seconds: float = 0) -> None:
        """Send a command, and wait until it is done. The broker has then read all before it."""
        answer, patience = self.request(command), ANSWER_SECONDS + extra_seconds
        await asyncio.wait([answer], timeout=patience)
        if not answer.done():
            self.abort(
                f"the broker did not answer in {patience:.0f} s, as when a queue or its store is "
                "full; see its log, and its limits on memory and disk",
                OpenWireStalledError,
            )
        if error := answer.result():
            raise error

    async def await_reading(self, extra_seconds: float = 0) -> None:
        """Wait until the broker has read all that we sent.

        Registering our producer again changes nothing, and the broker answers it in order.
        """
        await self.ask(wire.ProducerInfo(self.producer), extra_seconds)

    async def close(self, last_delivered: int = COUNT_AS_DELIVERED) -> None:
        """Leave in good order, so that the broker has acted on every acknowledgement."""
        try:
            # Artemis heeds `last_delivered` only if each consumer is removed by its own command.
            for number in self.receivers:
                consumer = wire.ConsumerId(self.name, SESSION, number)
                self.request(wire.RemoveInfo(consumer, last_delivered))
            self.receivers.clear()
            removed = self.request(wire.RemoveInfo(self.id, last_delivered))
            await asyncio.wait([removed], timeout=_CLOSE_SECONDS)
            self.tell(wire.ShutdownInfo())  # Without it, ActiveMQ logs a failed connection.
            self._flush()
        finally:
            self.abort("it was closed")

    def require_open(self) -> None:
        if self.ended.done():
            raise self.end_error()

    def end_error(self) -> BrokerError:
        """Why the connection ended, as a new error, since raising one changes its traceback."""
        return copy(self.ended.result())

    def abort(self, reason: str, kind: type[BrokerError] = BrokerUnreachableError) -> None:
        if self.ended.done():
            return
        self.ended.set_result(kind(f"lost the connection to {self.endpoint}: {reason}"))
        self.receivers.clear()
        if self._ticker:
            self._ticker.cancel()
        if self._socket:
            self._socket.abort()
        for awaited in (self._greeting, self._broker_info):
            if not awaited.done():
                awaited.set_result(None)
        for answer in self._answers.values():
            answer.set_result(self.end_error())
        self._answers.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(str(exc or "") or "the other end closed it")

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        try:
            commands = self._reader.feed(data)
        except FrameError as fault:
            self.abort(f"the broker sent {fault}; see its log, and any proxy in front of it")
            return
        if self._reader.missing:
            self.bytes_received += len(data)
        batches: dict[int, list[wire.MessageDispatch]] = {}
        for command in commands:
            if type(command) is not wire.MessageDispatch:
                self._on_command(command)
            elif type(command.consumer) is wire.ConsumerId:
                batches.setdefault(command.consumer.value, []).append(command)
        for number, batch in batches.items():
            if receive := self.receivers.get(number):
                receive(batch)
        assert self._socket
        if batches and self.is_artemis and len(commands) >= _COMMANDS_IN_BUSY_READ:
            self.coalescer.after_read(
                self._socket,
                len(data),
                pause_seconds=_ARTEMIS_PAUSE_SECONDS,
                large_read_bytes=_ARTEMIS_LARGE_READ_BYTES,
            )
        elif batches:
            self.coalescer.after_read(self._socket, len(data))

    def _on_command(self, command: Any) -> None:
        match command:
            case wire.Response(request):
                self._answer(request, None)
            case wire.ExceptionResponse(request, error):
                self._answer(request, OpenWireRefusedError(error))
            case wire.ConnectionFault(error) if (
                self.is_artemis and self._awaited_send in self._answers
            ):
                # Artemis reports a message that it cannot store in this way, and never answers it.
                self._answer(self._awaited_send, OpenWireRefusedError(error))
            case wire.ConnectionFault(error):
                self.abort(f"the broker said: {OpenWireRefusedError(error)}")
            case wire.ConsumerControl(close=True):
                self.abort("the broker closed our consumer, as it may a slow one; see its log")
            case wire.ShutdownInfo():
                self.abort("the broker is shutting down")
            case wire.WireFormatInfo() if not self._greeting.done():
                self._greeting.set_result(command)
            case wire.BrokerInfo() if not self._broker_info.done():
                self._broker_info.set_result(command)

    def _answer(self, request: int, error: BrokerError | None) -> None:
        if answer := self._answers.pop(request, None):
            answer.set_result(error)

    def _write(self, chunks: list[Chunk]) -> None:
        """All that is written in one turn of the loop leaves in one write to the socket."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += chunks

    def _flush(self) -> None:
        if self._unsent and self._socket and not self._socket.is_closing():
            self._socket.write(b"".join(self._unsent))
        self._unsent.clear()

    async def _log_in(self) -> None:
        await self._agree_on_format()
        login = self.endpoint.login
        client_id = login.client_id or self.name
        try:
            await self.ask(wire.ConnectionInfo(self.id, client_id, login.password, login.user))
            self.tell(wire.SessionInfo(wire.SessionId(self.name, SESSION)))
            await self.ask(wire.ProducerInfo(self.producer))
        except OpenWireRefusedError as refusal:
            raise _login_error(refusal, self.endpoint) from None
        except StringTooLongError:
            raise ConfigError(f"{self.endpoint}: the login is over 64 KB; check it") from None
        broker = await self._broker_info
        self.require_open()
        # Artemis greets as ActiveMQ does. It differs in how it writes its id and its address.
        self.is_artemis = bool(
            isinstance(broker.broker, wire.BrokerId)
            and _UUID.fullmatch(broker.broker.value or "")
            and _JAVA_SOCKET_ADDRESS.fullmatch(broker.url or "")
        )

    async def _agree_on_format(self) -> None:
        patience = round(self.endpoint.heartbeat * _MAX_MISSED_HEARTBEATS * 1000)
        # Each side takes the lower of two limits, and an encoding only if both offer it.
        limits = {
            "MaxFrameSize": 2**63 - 1,
            "MaxInactivityDuration": patience,
            "MaxInactivityDurationInitalDelay": patience,  # The misspelling is ActiveMQ's.
        }
        offer = limits | {"TcpNoDelayEnabled": True, "ProviderName": "brokerdlq"}
        properties = write_map(offer, dict.fromkeys(limits, "long"))
        self.tell(wire.WireFormatInfo(_MAGIC, wire.VERSION, properties))
        greeting = await self._greeting
        try:
            if not greeting or greeting.magic != _MAGIC:
                raise ValueError
            theirs, _ = read_map(bytes(greeting.properties or bytes(4)))
        except MALFORMED:
            raise BrokerUnreachableError(_wrong_port(self.endpoint)) from None
        if greeting.version < wire.VERSION:
            raise BrokerError(
                f"{self.endpoint} speaks OpenWire {greeting.version}, and brokerdlq needs "
                f"{wire.VERSION}; upgrade ActiveMQ, or use its STOMP connector"
            )
        self._reader.max_frame_size = _MAX_INCOMING_BYTES
        if isinstance(limit := theirs.get("MaxFrameSize"), int) and limit > 0:
            self.max_frame_size = min(limit, _LARGEST_FRAME)
        if isinstance(duration := theirs.get("MaxInactivityDuration"), int) and (
            (seconds := min(duration, patience) / 1000) > 0
        ):
            self._tick(seconds)

    def _tick(self, patience: float) -> None:
        """Send a keep-alive, or end the connection after `patience` seconds of silence."""
        # Ticks are counted, not timed, so a pause of this process is not blamed on the link.
        ticks = _MAX_MISSED_HEARTBEATS * _TICKS_PER_HEARTBEAT
        if self._silent_ticks > ticks:
            self.abort(f"no heartbeat for {patience:g} s; check the network and the broker")
        if not self.ended.done():
            self._silent_ticks += 1
            self.tell(wire.KeepAliveInfo())
            self._ticker = self._loop.call_later(patience / ticks, self._tick, patience)


def _wrong_port(endpoint: OpenWireEndpoint) -> str:
    cure = (
        "and whether the broker wants a client certificate (certfile=)"
        if endpoint.tls
        else "and start the URL with ssl:// if that port uses TLS"
    )
    return f"{endpoint} did not answer in OpenWire; check the port, {cure}"


def _login_error(refusal: OpenWireRefusedError, endpoint: OpenWireEndpoint) -> BrokerError:
    if "InvalidClientID" in refusal.java_class:
        return ClientIdInUseError(
            f'{endpoint}: another connection has the client id "{endpoint.login.client_id}"; '
            "stop it, or give this consumer an id of its own"
        )
    if "Security" not in refusal.java_class:
        return BrokerUnreachableError(f"{endpoint} takes no connection now: {refusal}")
    cure = cure_for_missing_right(str(refusal)) or "check the user and the password"
    if endpoint.login.user is None:
        cure = "no user is given, so write user:password@ before the host"
    return LoginRefusedError(f"{endpoint} refused the login ({refusal}); {cure}")
