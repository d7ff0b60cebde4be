"""Private brokers with the settings that they ship with, each started on first use."""

from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.contestants import CONTESTANTS, OURS
from benchmarks.job import Job
from benchmarks.queues import JmsQueue, Queue, RabbitQueue, SqlQueue, TableQueue
from benchmarks.trial import Trial
from tests.support.jms import JmsClient
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS

ROUND_TRIP = 0.010
_JVM_WARM_UP = 60_000


class Brokers(ExitStack):
    """Makes queues on a broker that is named by its server, and then any options after dashes.

    `rabbitmq` takes `-quorum` and `-distant`; `activemq` and `artemis` take `-stomp`; `sqlite` and
    `postgresql` take `-table`.
    """

    def __init__(self, scale: float) -> None:
        super().__init__()
        self._scale = scale
        self._servers: dict[str, Any] = {}
        self._java: dict[str, JmsClient] = {}
        self._proxy: Proxy | None = None

    def new_queue(self, broker: str) -> Queue:
        name, *options = broker.split("-")
        if name == "rabbitmq":
            return self._rabbit_queue(broker, options)
        if name in ("activemq", "artemis"):
            return self._jms_queue(broker, name, options)
        if name == "sqlite":
            url = f"sqlite:///{self.enter_context(TemporaryDirectory())}/queue.db"
        else:
            url = self._server(name).new_database()
        return (TableQueue if "table" in options else SqlQueue)(broker, url)

    def _server(self, name: str) -> Any:
        if name not in self._servers:
            self._servers[name] = self.enter_context(SERVERS[name](benchmark=True))
        return self._servers[name]

    def _rabbit_queue(self, broker: str, options: list[str]) -> Queue:
        if "rabbitmq4" not in self._servers:
            # Dramatiq declares its queues with no type, so only the host's default can choose one.
            setting = ("update_vhost_metadata", "other", "--default-queue-type", "quorum")
            self._server("rabbitmq4").ctl(*setting)
        server = self._server("rabbitmq4")
        queue = RabbitQueue(broker, server.other_vhost_url if "quorum" in options else server.url)
        if "distant" in options:
            self._proxy = self._proxy or self.enter_context(Proxy(server, delay=ROUND_TRIP / 2))
            queue.consumer_url = self._proxy.route(queue.url)
        return queue

    def _jms_queue(self, broker: str, name: str, options: list[str]) -> Queue:
        server = self._server(name)
        if name not in self._java:
            client = JmsClient(server.openwire_url, client=name)
            self._java[name] = self.enter_context(client)
            self._warm_up(name)
        stomp_url = server.url.replace("tcp://", "stomp://")
        queue = JmsQueue(broker, server.openwire_url, stomp_url, self._java[name])
        if "stomp" in options:
            queue.consumer_url = stomp_url
        return queue

    def _warm_up(self, name: str) -> None:
        """Otherwise the first contestant would pay for the broker's just-in-time compiler."""
        job = Job(max(100, int(_JVM_WARM_UP * min(1, self._scale))))
        for contestant, broker in ((OURS, name), ("java", name), ("stomp.py", f"{name}-stomp")):
            queue = self.new_queue(broker)
            with Trial(CONTESTANTS[contestant], job, queue) as trial:
                trial.drain()
            queue.delete()
