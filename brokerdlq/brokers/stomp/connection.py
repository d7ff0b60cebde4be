"""One STOMP connection: its URL, its errors, and stomp.py's protocol on an asyncio socket.

stomp.py's own transport would add a receiver thread, a heartbeat thread and a log of frames.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Any, cast
from urllib.parse import unquote

from stomp.protocol import Protocol12
from stomp.utils import calculate_heartbeats, convert_frame

from brokerdlq.brokers import activemq
from brokerdlq.brokers.activemq import ClientIdInUseError
from brokerdlq.brokers.coalescing import ReadCoalescer
from brokerdlq.brokers.connecting import (
    TLS_OPTIONS,
    Endpoint,
    check_tls_options,
    open_connection,
    reading_url,
    split_url,
)
from brokerdlq.brokers.stomp.codec import (
    FrameHeaders,
    FrameReader,
    StompFrame,
    UnknownCommandError,
    escaped,
)
from brokerdlq.core.errors import (
    BrokerError,
    BrokerUnreachableError,
    ConfigError,
    DestinationRefusedError,
    HeldBackError,
    LoginRefusedError,
    NoSuchQueueError,
)
from brokerdlq.core.ports import Login
from brokerdlq.core.text import head
from brokerdlq.core.urls import scheme_of

_EXAMPLE = "stomp://localhost:61613"
_DEFAULT_PORTS = {"stomp": 61613, "stomp+ssl": 61612}
_NUMBER_OPTIONS = {  # the unit, the least and the most
    "heartbeat": ("seconds", 0, 3600),
    "connect_timeout": ("seconds", 0.01, 3600),
    "max_frame_size": ("bytes", 1024, 2**31 - 1),
}


Receipt = asyncio.Future[BrokerError | None]

ANSWER_SECONDS = 30.0
_CLOSE_SECONDS = 5
_MAX_MISSED_HEARTBEATS = 3  # A connection is dead after this many heartbeat periods with no byte.
_TICKS_PER_HEARTBEAT = 2
_WRITE_BYTES = 256 * 1024
_TLS_RECORDS = (b"\x15\x03", b"\x16\x03")  # an alert and a handshake


@dataclass(frozen=True, kw_only=True)
class StompEndpoint(Endpoint):
    """One broker's STOMP connector, with the options of its URL."""

    wrong_tls_port_cure = "check that this is the port of a stomp+ssl connector"
    no_answer_cure = (
        "check that its STOMP connector listens there "
        "(Debian's activemq.xml has none until you add it)"
    )

    virtual_host: str | None = None
    heartbeat: float = 10
    max_frame_size: float = 100 * 2**20  # ActiveMQ's own default
    scheduler: bool | None = None

    @classmethod
    def parse(cls, url: str) -> "StompEndpoint":
        with reading_url(url):
            scheme = scheme_of(url)
            if scheme not in _DEFAULT_PORTS:
                raise ValueError(
                    "must start with stomp:// or stomp+ssl://, like the rest of its list"
                )
            parts = split_url(url, example=_EXAMPLE)
            if not parts.host or not parts.host.isprintable():
                raise ValueError(f"has no host; write it like {_EXAMPLE}")
            options = dict(_option(pair) for pair in parts.query.split("&") if pair)
            tls = scheme == "stomp+ssl"
            check_tls_options(options, tls=tls, tls_scheme="stomp+ssl")
        return cls(
            host=parts.host,
            port=parts.port or _DEFAULT_PORTS[scheme],
            tls=tls,
            login=parts.login,
            virtual_host=parts.path or None,
            **options,
        )

    def __str__(self) -> str:
        return f"{'stomp+ssl' if self.tls else 'stomp'}://{self.host_and_port}"

    def url_for(self, scheme: str, port: int) -> str:
        """This host's URL for another protocol."""
        return f"{scheme}://{self.host_and_port.rpartition(':')[0]}:{port}"

    @property
    def use_openwire(self) -> str:
        """The cure for whatever STOMP cannot do. We can only guess the port."""
        url = self.url_for("ssl", 61617) if self.tls else self.url_for("tcp", 61616)
        return f"use the broker's OpenWire URL, usually {url}"


def _option(pair: str) -> tuple[str, Any]:
    name, _, value = (unquote(part).strip() for part in pair.partition("="))
    name = name.lower()
    if name in TLS_OPTIONS:
        return name, value or None
    if name == "scheduler":
        if value.lower() not in ("true", "false"):
            raise ValueError(f'has scheduler="{value}"; write true or false')
        return name, value.lower() == "true"
    if name not in _NUMBER_OPTIONS:
        known = ", ".join([*_NUMBER_OPTIONS, "scheduler", *TLS_OPTIONS])
        raise ValueError(f'has the unknown option "{name}"; the options are {known}')
    unit, least, most = _NUMBER_OPTIONS[name]
    if not (value.replace(".", "", 1).isdecimal() and least <= float(value) <= most):
        raise ValueError(f'has {name}="{value}"; write a number of {unit} from {least} to {most}')
    return name, float(value)


class StompRefusedError(BrokerError):
    """An ERROR frame that answers one request, after which ActiveMQ keeps the connection open."""

    def __init__(self, headers: FrameHeaders, body: bytes) -> None:
        self.java_error = head(body[:300].decode(errors="replace").partition("\n")[0], 300)
        super().__init__(head(headers.get("message") or self.java_error, 500))

    @property
    def missing_right(self) -> str | None:
        """The cure, if the user was not authorized."""
        return activemq.cure_for_missing_right(str(self))

    def to_error(self, request: str, kind: type[BrokerError] = BrokerError) -> BrokerError:
        cure = f"; {self.missing_right}" if self.missing_right else ""
        return kind(f"ActiveMQ refused {request}: {self}{cure}")

    def to_send_error(self, destination: object) -> BrokerError:
        """The error for a refused SEND: a `HeldBackError` if any message would be refused."""
        # With sendFailIfNoSpace, a full broker refuses where it would otherwise wait.
        kind = HeldBackError if "ResourceAllocationException" in self.java_error else BrokerError
        if self.missing_right:
            kind = DestinationRefusedError
        if "DestinationDoesNotExistException" in self.java_error:  # A temporary queue has gone.
            kind = NoSuchQueueError
        return self.to_error(f"a message for {destination}", kind)

    def to_login_error(self, endpoint: StompEndpoint) -> BrokerError:
        """The error for a refused CONNECT."""
        if "InvalidClientID" in self.java_error:
            return ClientIdInUseError(
                f'{endpoint}: another connection has the client id "{endpoint.login.client_id}"; '
                "stop it, or give this consumer an id of its own"
            )
        # ActiveMQ sends a stack trace for every fault but a failed login.
        if "Exception" in self.java_error and "Security" not in self.java_error:
            return BrokerUnreachableError(f"{endpoint} takes no connection now: {self}")
        cure = self.missing_right or "check the user and the password"
        if endpoint.login.user is None:
            cure = "no user is given, so write user:password@ before the host"
        return LoginRefusedError(f"{endpoint} refused the login ({self}); {cure}")


class ClosedByBrokerError(BrokerUnreachableError):
    """The other end closed the connection, which is how ActiveMQ reports some faults."""


class BrokerStalledError(BrokerUnreachableError):
    """The broker stopped reading, as it does at a SEND that its store has no room for."""


class StompConnection(asyncio.Protocol):
    """Sends frames to one broker, matches receipts to requests, and keeps up the heartbeats.

    MESSAGE frames go to `on_messages`. When the connection ends, `ended` holds the reason.
    """

    def __init__(self, endpoint: StompEndpoint) -> None:
        self.endpoint = endpoint
        self.server = ""
        self.bytes_received = 0
        """The bytes of reads that held part of a message, so heartbeats alone do not count."""
        self.on_messages: Callable[[list[StompFrame]], None] = lambda frames: None
        self.coalescer = ReadCoalescer()
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[BrokerError] = self._loop.create_future()
        self._login_reply: asyncio.Future[StompFrame | None] = self._loop.create_future()
        self._stomp = Protocol12(self, auto_content_length=False)
        self._socket: asyncio.Transport | None = None
        self._reader = FrameReader()
        self._unsent: deque[bytes | memoryview] = deque()
        self._socket_is_full = False
        self._progress_at = 0.0
        """When a part of a large body last went in or out."""
        self._non_stomp_reply = b""
        self._receipts: dict[str, Receipt] = {}
        self._ids = count(1)
        self._silent_ticks = 0
        self._ticker: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, endpoint: StompEndpoint) -> "StompConnection":
        self = cls(endpoint)
        try:
            await open_connection(endpoint, self, self._log_in)
        except BaseException:
            self.abort("the login did not finish")
            raise
        return self

    async def open_another(self) -> "StompConnection":
        """Open a second connection to this broker, for work that may end in a disconnection."""
        return await StompConnection.open(self.endpoint.with_login(Login()))

    def new_id(self) -> str:
        return str(next(self._ids))

    def write(self, data: bytes) -> None:
        """Buffer `data`, so that one turn of the event loop makes one write to the socket."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        if len(data) <= _WRITE_BYTES:
            self._unsent.append(data)
        else:  # The transport copies what it cannot send at once, so it gets a little at a time.
            view = memoryview(data)
            self._unsent += (view[i : i + _WRITE_BYTES] for i in range(0, len(data), _WRITE_BYTES))

    def expect_receipt(self) -> tuple[str, Receipt]:
        """A new receipt id, and a future that gets None for its RECEIPT, or else the error."""
        receipt_id, receipt = self.new_id(), self._loop.create_future()
        if self.ended.done():
            receipt.set_result(self.ended.result())
        else:
            self._receipts[receipt_id] = receipt
        return receipt_id, receipt

    def send_frame(self, command: str, headers: FrameHeaders) -> None:
        self._stomp.send_frame(command, dict(headers))

    async def request(self, command: str, headers: FrameHeaders, extra_seconds: float = 0) -> None:
        """Send a frame and wait for its receipt. ActiveMQ has then read all frames before it."""
        receipt_id, receipt = self.expect_receipt()
        self.send_frame(command, headers | {"receipt": receipt_id})
        timeout = ANSWER_SECONDS + extra_seconds
        began, left = self._loop.time(), timeout
        while left > 0 and not receipt.done():
            await asyncio.wait([receipt], timeout=left)
            # The frame or its receipt may be behind a large body that is still moving.
            left = max(began, self._progress_at) + timeout - self._loop.time()
        if not receipt.done():
            self.abort(
                f"the broker did not answer in {timeout:.0f} s, as when a queue or its store is "
                "full; see its log, and its memoryLimit and <systemUsage> settings",
                BrokerStalledError,
            )
        if error := receipt.result():
            raise error if isinstance(error, StompRefusedError) else self.end_error()

    async def close(self, reason: str = "it was closed") -> None:
        """Say DISCONNECT and wait for the receipt, so that earlier ACKs are not lost."""
        try:
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self.request("DISCONNECT", {})
        finally:
            self.abort(reason)

    def end_error(self) -> BrokerError:
        """Why the connection ended, as a new error, since raising one changes its traceback."""
        return copy(self.ended.result())

    def abort(self, reason: str, kind: type[BrokerError] = BrokerUnreachableError) -> None:
        """Close the socket at once, and fail everything that waits on it."""
        if self.ended.done():
            return
        error = kind(f"lost the connection to {self.endpoint}: {reason}")
        self.ended.set_result(error)
        if self._ticker:
            self._ticker.cancel()
        if self._socket:
            self._socket.abort()
        self._unsent.clear()
        if not self._login_reply.done():
            self._login_reply.set_result(None)
        for receipt in self._receipts.values():
            receipt.set_result(error)
        self._receipts.clear()

    # What stomp.py's protocol needs of a transport.

    def set_listener(self, name: str, listener: object) -> None:
        """stomp.py's listener would start a heartbeat thread. `_tick` does that job here."""

    def transmit(self, frame: Any) -> None:
        self.write(b"".join(convert_frame(frame)))

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(str(exc or "") or "the other end closed it", ClosedByBrokerError)

    def pause_writing(self) -> None:
        self._socket_is_full = True

    def resume_writing(self) -> None:
        self._socket_is_full, self._progress_at = False, self._loop.time()
        self._loop.call_soon(self._flush)

    def data_received(self, data: bytes) -> None:
        reader, after_pause = self._reader, self._silent_ticks >= _TICKS_PER_HEARTBEAT
        self._silent_ticks = 0
        try:
            frames = reader.feed(data, after_pause=after_pause)
        except UnknownCommandError as error:
            self._non_stomp_reply = error.start
            self._abort_unreadable()
            return
        messages = []
        for frame in frames:
            if frame[0] != "MESSAGE":
                self._on_answer(frame)
            elif "subscription" in frame[1] and "destination" in frame[1]:
                messages.append(frame)
            else:
                self._abort_unreadable()
        if messages or reader.in_message:
            self.bytes_received += len(data)
        if reader.in_message and not frames:
            self._progress_at = self._loop.time()
        if reader.wants_next_frame:  # An empty transaction's receipt supplies that frame.
            marker = {"transaction": self.new_id()}
            self.send_frame("BEGIN", marker)
            self.send_frame("ABORT", marker | {"receipt": self.expect_receipt()[0]})
        if messages and not self.ended.done():
            self.on_messages(messages)
            assert self._socket
            self.coalescer.after_read(self._socket, len(data))

    def _abort_unreadable(self) -> None:
        """End the connection, so that a message which we may have cut short is not acknowledged."""
        self.abort(
            "the broker sent something that is no STOMP frame, as when a message's text or a "
            f"property's name looks like the end of one; {self.endpoint.use_openwire}"
        )

    def _on_answer(self, frame: StompFrame) -> None:
        command, headers, body = frame
        if not self._login_reply.done():
            self._login_reply.set_result(frame)
        elif receipt := self._receipts.pop(headers.get("receipt-id", ""), None):
            receipt.set_result(StompRefusedError(headers, body) if command == "ERROR" else None)
        elif command != "ERROR":
            self._abort_unreadable()
        elif not headers.get("message", "").startswith("Unexpected ACK"):
            self.abort(f"the broker said: {StompRefusedError(headers, body)}", ClosedByBrokerError)

    def _flush(self) -> None:
        unsent = self._unsent
        while unsent and not self._socket_is_full:
            if not self._socket or self._socket.is_closing():
                unsent.clear()
                return
            parts, size = [], 0
            while unsent and size < _WRITE_BYTES:
                parts.append(part := unsent.popleft())
                size += len(part)
            self._socket.write(b"".join(parts))

    async def _log_in(self) -> None:
        endpoint, login = self.endpoint, self.endpoint.login
        beat = round(endpoint.heartbeat * 1000)
        # ActiveMQ drops a client that is at all late, so promise a longer period than we keep.
        offer = (beat * _MAX_MISSED_HEARTBEATS, beat)
        headers = {
            "accept-version": self._stomp.version,
            "host": endpoint.virtual_host or endpoint.host,
            "heart-beat": f"{offer[0]},{offer[1]}",
            "login": login.user,
            "passcode": login.password,
            "client-id": login.client_id,
        }
        # Unlike the specification and stomp.py, ActiveMQ unescapes the headers of CONNECT too.
        self.send_frame("CONNECT", {k: escaped(v) for k, v in headers.items() if v is not None})
        reply = await self._login_reply
        if reply:
            _refuse_other_brokers(endpoint, reply)
        if reply and reply[0] == "ERROR":
            raise StompRefusedError(*reply[1:]).to_login_error(endpoint)
        if not reply or reply[0] != "CONNECTED" or reply[1].get("version") != "1.2":
            cure = _wrong_port_cure(endpoint, self._non_stomp_reply)
            raise BrokerUnreachableError(f"{endpoint} did not answer in STOMP 1.2; {cure}")
        self.server = reply[1]["server"]
        ours, theirs = calculate_heartbeats(reply[1].get("heart-beat", "0,0").split(","), offer)
        if ours or theirs:
            self._tick(
                endpoint.heartbeat / _TICKS_PER_HEARTBEAT, theirs / 1000 * _MAX_MISSED_HEARTBEATS
            )

    def _tick(self, period: float, timeout: float) -> None:
        # Ticks are counted, not timed, so a pause of this process is not blamed on the network.
        if timeout and self._silent_ticks * period >= timeout:
            self.abort(f"no heartbeat for {timeout:g} s; check the network and the broker")
        if not self.ended.done():
            self._silent_ticks += 1
            self.write(b"\n")
            self._ticker = self._loop.call_later(period, self._tick, period, timeout)


def _refuse_other_brokers(endpoint: StompEndpoint, reply: StompFrame) -> None:
    """Only ActiveMQ Classic will do. Others may confirm a letter that they route nowhere."""
    command, headers, _ = reply
    server = headers.get("server", "")
    # RabbitMQ takes our `host` header for a virtual host, so it usually refuses in these words.
    if server.startswith("RabbitMQ") or headers.get("message") == "Bad CONNECT":
        url = endpoint.url_for("amqps", 5671) if endpoint.tls else endpoint.url_for("amqp", 5672)
        name, cure = "RabbitMQ", f"use its AMQP URL, usually {url}"
    elif server.startswith("ActiveMQ-Artemis"):
        name, cure = "ActiveMQ Artemis", endpoint.use_openwire
    elif command == "CONNECTED" and not server.startswith("ActiveMQ/"):
        name, cure = head(server, 100) or "an unknown broker", "docs/brokers.md lists the others"
    else:
        return
    raise ConfigError(
        f"{endpoint} is {name}, and over STOMP only ActiveMQ Classic keeps every message; {cure}"
    )


def _wrong_port_cure(endpoint: StompEndpoint, reply: bytes) -> str:
    if reply.startswith(_TLS_RECORDS):
        return "that port takes only TLS, so start the URL with stomp+ssl://"
    if b"ActiveMQ" in reply:
        url = endpoint.url_for("ssl" if endpoint.tls else "tcp", endpoint.port)
        return f"that is an OpenWire connector, so use {url}"
    if endpoint.tls:
        return "check that this is a stomp+ssl connector's port, and whether it needs a certfile"
    # ActiveMQ may close an OpenWire connection before its greeting is out.
    return (
        "check that this is a stomp connector's port; if it takes TLS, write stomp+ssl://, "
        "and if it is an OpenWire connector, use tcp://"
    )
