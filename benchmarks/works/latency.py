"""One message at a time: from just before it is sent to the end of its handler."""

from statistics import median, quantiles
from time import monotonic, sleep

from benchmarks.contestants import OURS
from benchmarks.job import Job
from benchmarks.trial import Figures
from benchmarks.work import Entry, Stage, Target, Work, label

PAUSE_SECONDS = 0.002
BROKERS = {"RabbitMQ": "rabbitmq", "ActiveMQ": "activemq", "ActiveMQ over STOMP": "activemq-stomp"}
BARE = {"RabbitMQ": "pika", "ActiveMQ": "java", "ActiveMQ over STOMP": "stomp.py"}


def trickle(stage: Stage, entry: Entry) -> Figures:
    with stage.trial(entry) as trial:
        trial.start()
        times, delays = trial.board.times, []
        with trial.queue.sender() as send:
            for number, body in enumerate(trial.job.bodies()):
                sent = monotonic()
                send(body)
                # Sampling takes a core from the consumer, so it is kept for a late message.
                while not times[number] and monotonic() < sent + 0.1:
                    sleep(PAUSE_SECONDS)
                if not times[number]:
                    trial.wait(lambda number=number: times[number])
                delays.append((times[number] - sent) * 1000)
        trial.consumer.sample()
        trial.finish()
    warm = delays[len(delays) // 10 :]
    return {"p50_ms": median(warm), "p99_ms": quantiles(warm, n=100, method="inclusive")[-1]}


def _added(broker: str) -> Target:
    ours, bare = label(OURS, broker), label(BARE[broker], broker)
    text = f"Added to the bare client's p99, on {broker}"
    return Target(text, lambda of: of(ours, "p99_ms") - of(bare, "p99_ms"), " ms", at_most=1)


WORKS = [
    Work(
        "latency",
        "One message at a time",
        [
            Entry(contestant, BROKERS[broker], Job(3_300), broker, trickle)
            for broker, bare in BARE.items()
            for contestant in (OURS, bare)
        ],
        [_added(broker) for broker in BARE],
    )
]
