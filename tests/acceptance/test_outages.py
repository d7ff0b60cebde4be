"""An outage of the broker, the ledger or a handler's own service loses and charges nothing."""

from contextlib import closing

import pytest
from sqlalchemy import make_url

from tests.support.project import DEFAULT_RETRY, Project
from tests.support.proxy import Proxy
from tests.support.queues import Queues, bodies
from tests.support.servers import ActiveMQ, RabbitMQ

NEEDS_A_SERVICE = """
def handle(message):
    note("run", message)
    if not (HERE / "up").exists() or message.text.startswith("tenant"):
        raise {error}("the service is down")
    note("done", message)
"""


@pytest.mark.parametrize("server", [ActiveMQ, RabbitMQ])
def test_a_broker_restart_under_running_handlers_loses_nothing(project, server):
    project.handler("""
        def handle(message):
            note("run", message)
            if message.text.startswith("slow") and not (HERE / "restarted").exists():
                wait_for("restarted")
                return  # this old success must acknowledge nothing, so it notes nothing
            if message.text.startswith("poison"):
                raise ValueError
            note("done", message)
    """)
    sent = bodies("good", 500) + bodies("slow", 15) + bodies("poison", 5) + bodies("late", 500)
    with server() as broker:
        queues = Queues(broker.url)
        project.configure(queues, reconnect_interval=1, concurrency=15)
        queues.send(sent)
        run = project.start()
        project.wait(lambda: len(project.notes("run")) == 515)
        broker.restart()
        run.logged("consuming", times=2)
        project.flag("restarted")
        project.wait(lambda: len(project.count("done")) == 1015 and queues.letter_count() == 5)
        run.stop()
        assert sorted(letter.body for letter in queues.letters()) == bodies("poison", 5)
        assert queues.left() == []


def test_a_list_of_urls_fails_over(project, rabbitmq):
    queues = Queues(rabbitmq.url)
    with Proxy(rabbitmq) as first:
        project.configure(queues, {"broker": [first.url, rabbitmq.url]})
        run = project.start()
        run.logged("consuming")
        first.refuse()
        first.cut()
        queues.send([b"good"])
        project.wait(lambda: project.notes("done"))


def test_without_the_ledger_first_deliveries_flow_and_redelivered_ones_wait(
    project, rabbitmq, postgresql
):
    queues = Queues(rabbitmq.url)
    project.handler("def handle(m): note('run', m); wait_for('go'); note('done', m)")
    with Proxy(postgresql) as proxy:
        state = make_url(postgresql.new_database()).set(port=proxy.port)
        project.configure(queues, {"state": state.render_as_string(False), "grace_period": 0})
        queues.send([b"seen before"])
        run = project.start()
        project.wait(lambda: project.notes("run"))
        run.stop()
        project.flag("go")
        proxy.refuse()
        queues.send(bodies("new", 5))
        run = project.start()
        project.wait(lambda: len(project.notes("done")) == 5)
        assert "cannot use the ledger" in run.log
        assert not project.notes("done", "seen before")
        proxy.resume()
        project.wait(lambda: project.notes("done", "seen before"))


@pytest.mark.parametrize(
    ("error", "settings"),
    [
        ("Unavailable", {"retry": {"max_redeliveries": 0}}),
        (
            "ConnectionError",
            {
                "retry": {
                    "max_redeliveries": 0,
                    "rules": [{"error": "OSError", "action": "unavailable"}],
                }
            },
        ),
        ("ValueError", {"breaker": {"window": 10}, "retry": DEFAULT_RETRY}),
    ],
    ids=["raised", "by rule", "by breaker"],
)
def test_a_service_that_is_down_pauses_the_consumer(project, embedded, error, settings):
    project.handler(NEEDS_A_SERVICE.format(error=error))
    project.configure(embedded, **settings)
    embedded.send(bodies("good", 500))
    run = project.start()
    run.logged("paused")
    project.wait(lambda: (runs := project.notes("run"))[-1]["at"] - runs[0]["at"] > 2)
    runs = project.notes("run")
    assert sum(each["at"] - runs[0]["at"] < 2 for each in runs) < 100
    project.flag("up")
    project.wait(lambda: len(project.count("done")) == 500)
    assert "resumed" in run.stop().log
    assert embedded.letters() == []


def test_a_paused_consumer_leaves_its_backlog_to_others(project, queues):
    project.handler(NEEDS_A_SERVICE.format(error="Unavailable"))
    project.configure(queues, retry={"max_redeliveries": 0})
    queues.send(bodies("good", 150))
    project.start().logged("paused")
    (folder := project.folder / "second").mkdir()
    with closing(Project(folder)) as second:
        second.configure(queues)
        second.start()
        second.wait(lambda: len(second.count("done")) >= 145)
    assert queues.letters() == []


FAILS_ON = """
def handle(message):
    note("run", message)
    if message.text.startswith("poison"):
        raise {error}("cannot digest it")
    note("done", message)
"""


def test_the_breaker_tells_a_burst_of_poison_from_an_outage(project, queues):
    project.handler(FAILS_ON.format(error="ValueError"))
    project.configure(queues, breaker={}, retry=DEFAULT_RETRY)
    queues.send(bodies("poison", 300) + bodies("good", 500))
    run = project.start()
    project.wait(lambda: len(project.count("done")) == 500)
    assert "messages failed, the last with ValueError" in run.log


def test_the_breaker_counts_rejections_and_a_forced_resume_overrides_it(project, embedded):
    project.handler(FAILS_ON.format(error="Reject"))
    project.configure(embedded, breaker={}, retry=DEFAULT_RETRY)
    embedded.send(bodies("poison", 60))
    run = project.start()
    run.logged("paused")
    project.wait(lambda: len(project.count("run")) == 60)
    assert embedded.letter_count() < 10
    assert project.cli("resume", "orders", "--force", "-c", project.file).returncode == 0
    project.wait(lambda: embedded.letter_count() == 60)


def test_only_the_unavailable_messages_wait_and_only_for_their_budget(project, queues):
    project.handler(NEEDS_A_SERVICE.format(error="Unavailable"))
    project.flag("up")
    project.configure(queues, retry={"max_redeliveries": 0, "unavailable_for": "3s"})
    queues.send(bodies("tenant", 3) + bodies("good", 300))
    project.start()
    project.wait(lambda: queues.letter_count() == 3 and len(project.count("done")) == 300)
    for letter in queues.letters():
        assert letter.properties["BROKERDLQ_REASON"] == "unavailable"
        runs = project.notes("run", letter.body.decode())
        assert runs[-1]["at"] - runs[0]["at"] >= 3
        assert {note["count"] for note in runs} == {1}


def test_default_retries_outlast_a_short_outage_of_the_handlers_service(project, queues):
    project.handler("""
        import functools

        @functools.cache
        def outage_end():
            return time.monotonic() + 4

        def handle(message):
            if time.monotonic() < outage_end():
                note("failed", message)
                raise ConnectionError("the service is restarting")
            note("done", message)
    """)
    project.configure(queues, retry=DEFAULT_RETRY)
    queues.send(bodies("order", 1000))
    run = project.start()
    project.wait(lambda: len(project.count("done")) == 1000)
    run.stop()
    assert project.notes("failed")
    assert queues.letters() == []
