"""Logging in, TLS, failing over, and links that break."""

import asyncio
import logging
import socket
import tracemalloc
from urllib.parse import urlsplit

import pytest

from brokerdlq.brokers.stomp import StompBroker
from brokerdlq.brokers.stomp.connection import StompEndpoint, _wrong_port_cure
from brokerdlq.core.destination import Destination
from brokerdlq.core.errors import (
    BrokerError,
    BrokerUnreachableError,
    ConfigError,
    LoginRefusedError,
)
from brokerdlq.core.message import BODY_KIND, Message
from brokerdlq.core.ports import Login, Outgoing
from brokerdlq.testing.broker_contract import Client, scenario
from tests.support.proxy import Proxy
from tests.support.servers import Certificates, RabbitMQ


@pytest.fixture
def client(activemq):
    return Client(StompBroker([activemq.url]))


@pytest.fixture
def queue(unique_name):
    return Destination("queue", unique_name)


@pytest.fixture
def proxy(activemq):
    with Proxy(activemq) as proxy:
        yield proxy


@pytest.fixture
def dead_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"stomp://user:hunter2@127.0.0.1:{bound.getsockname()[1]}"


def failure(*urls):
    with pytest.raises((BrokerError, ConfigError)) as raised:
        asyncio.run(StompBroker(urls).connect())
    return raised.value


def test_a_wrong_password_is_refused_and_never_shown(activemq, dead_url, caplog):
    caplog.set_level(logging.DEBUG)
    error = failure(dead_url, activemq.url.replace(":admin@", ":hunter2@"))
    assert type(error) is LoginRefusedError
    assert "Connection refused" in str(error) and "check the user and the password" in str(error)
    assert "hunter2" not in f"{error} {caplog.text}"


def test_a_silent_port_times_out(proxy):
    proxy.stall()
    error = failure(f"{proxy.url}?connect_timeout=0.2")
    assert type(error) is BrokerUnreachableError and "no answer in 0.2 s" in str(error)


def test_the_port_of_another_protocol_is_named_as_the_cause(activemq):
    # ActiveMQ may hang up before its greeting shows the protocol. The cure is named either way.
    for url, cure in (
        (activemq.openwire_url.replace("tcp", "stomp"), "use tcp://"),
        (activemq.tls_url.replace("+ssl", ""), "only TLS, so start the URL with stomp+ssl://"),
    ):
        error = failure(url)
        assert type(error) is BrokerUnreachableError and cure in str(error)


def test_an_openwire_greeting_gives_the_exact_url(activemq):
    url = urlsplit(activemq.openwire_url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        greeting = connection.recv(16, socket.MSG_WAITALL)
    endpoint = StompEndpoint.parse(f"stomp://{url.hostname}:{url.port}")
    assert _wrong_port_cure(endpoint, greeting).endswith(f"use tcp://{url.hostname}:{url.port}")


class RabbitMQWithStomp(RabbitMQ):
    def __init__(self):
        super().__init__()
        port = self._reserve_port()
        self.stomp_url = f"stomp://guest:guest@{self.host}:{port}"
        self._config.append(f"stomp.listeners.tcp.1 = {self.host}:{port}")

    def _prepare(self):
        super()._prepare()
        (self.folder / "enabled_plugins").write_text("[rabbitmq_stomp].\n")


def test_artemis_is_refused_with_the_right_url(artemis):
    error = failure(artemis.url.replace("tcp://", "stomp://"))
    assert type(error) is ConfigError and "tcp://127.0.0.1" in str(error)


def test_rabbitmqs_plugin_is_refused_with_the_right_url():
    with RabbitMQWithStomp() as server:
        for virtual_host in ("", "/other"):
            error = failure(server.stomp_url + virtual_host)
            assert type(error) is ConfigError and "amqp://127.0.0.1:5672" in str(error)


@pytest.mark.parametrize("kind", ["text", "bytes"])
@scenario
async def test_a_large_body_is_received_and_moved_in_less_than_twice_its_size(
    client, activemq, queue, kind
):
    size, letters = 20 * 2**20, Destination("queue", f"{queue.name}_letters")
    if kind == "bytes":
        client.broker = StompBroker([f"{activemq.tls_url}?cafile={activemq.ca_file}"])
    await client.send(queue, Message(b"x" * size, native={BODY_KIND: kind}))
    tracemalloc.start()
    try:
        inbox = await client.subscribe(queue)
        [(tag, message)] = await inbox.take()
        assert await inbox.session.move([(tag, Outgoing(letters, message))]) == [None]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < peak < 1.5 * size
    assert await client.drain(letters) == [b"x" * size]


@scenario
async def test_only_message_data_counts_as_progress(client, activemq, queue):
    client.broker = StompBroker([f"{activemq.url}?heartbeat=0.2"])
    inbox = await client.subscribe(queue)
    await inbox.expect_nothing()
    assert inbox.session.bytes_received == 0
    sending = asyncio.create_task(client.send(queue, b"x" * 5_000_000))
    while not inbox.session.bytes_received:
        await asyncio.sleep(0)
    assert not inbox.waiting
    await asyncio.gather(sending, inbox.consume())


@scenario
async def test_the_next_url_is_tried(client, activemq, dead_url, queue):
    client.broker = StompBroker([dead_url, f"{activemq.url}/a-virtual-host"])
    await client.send(queue, b"a")
    assert await client.drain(queue) == [b"a"]


@scenario
async def test_a_login_overrides_the_url_and_a_client_id_has_one_holder(client, activemq, queue):
    client.broker = StompBroker([activemq.url.replace("admin:admin", "no:body")])
    login = Login("admin", "admin", client_id=queue.name)
    await client.subscribe(queue, session=await client.connect(login))
    with pytest.raises(BrokerError, match="another connection has the client id") as raised:
        await client.connect(login)
    assert not isinstance(raised.value, BrokerUnreachableError | LoginRefusedError)


@scenario
async def test_tls_carries_messages(client, activemq, queue):
    client.broker = StompBroker([f"{activemq.tls_url}?cafile={activemq.ca_file}"])
    await client.send(queue, body := b"x" * 300_000)
    assert await client.drain(queue) == [body]


@pytest.mark.parametrize("secure", [False, True])
@scenario
async def test_a_stream_into_a_wide_window_arrives_whole_and_in_order(
    client, activemq, queue, secure
):
    if secure:
        client.broker = StompBroker([f"{activemq.tls_url}?cafile={activemq.ca_file}"])
    await client.send(queue, *(bodies := [b"%d" % number for number in range(1500)]))
    await (await client.subscribe(queue, prefetch=500)).expect(*bodies)


def test_tls_refuses_a_wrong_authority_and_a_wrong_host(activemq, tmp_path):
    for url in (
        activemq.tls_url,
        f"{activemq.tls_url}?cafile={Certificates(tmp_path).ca_file}",
        f"{activemq.tls_url.replace('localhost', '127.0.0.1')}?cafile={activemq.ca_file}",
    ):
        assert "certificate is not trusted" in str(failure(url))
    error = failure(f"{activemq.tls_url}?cafile={tmp_path}/missing.pem")
    assert type(error) is ConfigError and "missing.pem" in str(error)


@scenario
async def test_heartbeats_keep_an_idle_link_and_end_a_stalled_one(client, proxy, queue):
    await client.send(queue, b"a")
    session = await StompBroker([f"{proxy.url}?heartbeat=0.7"]).connect()
    inbox = await client.subscribe(queue, session=session)
    [(tag, message)] = await inbox.take()
    done, _ = await asyncio.wait([lost := asyncio.ensure_future(session.lost())], timeout=4.5)
    assert not done
    proxy.stall()
    [error] = await session.move([(tag, Outgoing(queue, message))])
    assert type(error) is BrokerUnreachableError and "no heartbeat" in str(await lost)
    proxy.resume()
    [again] = await (await client.subscribe(queue)).consume()
    assert (again.id, again.redelivered) == (message.id, True)


@scenario
async def test_a_cut_link_ends_the_session(client, proxy, queue):
    session = await StompBroker([proxy.url]).connect()
    proxy.cut()
    assert isinstance(await session.lost(), BrokerUnreachableError)
    with pytest.raises(BrokerUnreachableError):
        await session.send([Outgoing(queue, Message(b"a"))])
    await session.close()


@scenario
async def test_closing_waits_for_the_acks_to_arrive(client, proxy, queue):
    await client.send(queue, b"a")
    inbox = await client.subscribe(queue, session=await StompBroker([proxy.url]).connect())
    [(tag, _)] = await inbox.take()
    proxy.stall()
    inbox.session.ack([tag])
    done, _ = await asyncio.wait(
        [closing := asyncio.create_task(inbox.session.close())], timeout=0.3
    )
    assert not done
    proxy.resume()
    await closing
    assert await client.drain(queue) == []


def test_a_url_with_no_user_is_told_so(activemq):
    assert "no user is given" in str(failure(activemq.url.replace("admin:admin@", "")))
