"""The real Django on PostgreSQL. It runs in other processes, so that this one stays free of it."""

from contextlib import closing

import psycopg
import pytest
from sqlalchemy import make_url

from brokerdlq import ConfigError
from brokerdlq.config.model import Config
from brokerdlq.registry import Registry
from tests.support.plain import Outgoing
from tests.support.project import Project
from tests.support.queues import Queues, bodies

SETTINGS = """
INSTALLED_APPS = ["brokerdlq_django", "django.contrib.contenttypes"]
DATABASES = {{"default": {{
    "ENGINE": "django.db.backends.postgresql", "NAME": {0.database!r}, "USER": {0.username!r},
    "PASSWORD": {0.password!r}, "HOST": {0.host!r}, "PORT": {0.port}, "CONN_MAX_AGE": None,
}}}}
"""
HANDLERS = """
from asgiref.sync import sync_to_async
from django.contrib.contenttypes.models import ContentType  # this needs Django set up
from django.db import connection, transaction

@transaction.atomic
def handle(message):
    with connection.cursor() as cursor:
        if message.body == b"slow" and not (HERE / "mended").exists():
            cursor.execute("SET LOCAL statement_timeout = 1; SELECT pg_sleep(5)")
        cursor.execute("SELECT 1")
    note("done", message)

async def handle_async(message):
    await sync_to_async(handle)(message)

def raise_after_outage(message):
    try:
        handle(message)
    except Exception:
        note("refused", message)
        wait_for("up")
        raise

async def raise_after_outage_async(message):
    await sync_to_async(raise_after_outage)(message)

def wrap_the_error(message):
    try:
        raise_after_outage(message)
    except Exception as error:
        raise RuntimeError("cannot save it") from error

async def use_a_task_group(message):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(raise_after_outage_async(message))

def reject_on_error(message):
    try:
        handle(message)
    except Exception as error:
        raise Reject("it cannot wait") from error
"""


@pytest.fixture
def project(tmp_path):
    with closing(Project(tmp_path)) as project:
        project.handler(HANDLERS)
        yield project


def configure_with_one_attempt(project, database_url, handler):
    (project.folder / "settings.py").write_text(SETTINGS.format(database_url))
    queues = Queues(f"sqlite:///{project.folder}/queue.db")
    top = {"plugins": {"django": {"settings": "settings"}}}
    project.configure(queues, top, handler=handler, concurrency=4, retry={"max_redeliveries": 0})
    return queues


@pytest.mark.parametrize("handler", ["app:handle", "app:handle_async"])
def test_dropped_connections_and_an_outage_cost_no_attempt(project, postgresql, handler):
    url = make_url(postgresql.new_database())
    queues = configure_with_one_attempt(project, url, handler)

    def handled(count):
        project.wait(lambda: len(project.notes("done")) + queues.letter_count() == count)
        assert queues.letter_count() == 0, project.logs

    with psycopg.connect(postgresql.url.replace("+psycopg", ""), autocommit=True) as admin:

        def drop_connections():
            query = (
                "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = %s"
            )
            return len(admin.execute(query, [url.database]).fetchall())

        run = project.start()
        queues.send(bodies("before", 12))
        handled(12)
        assert drop_connections() or handler.endswith("async")
        queues.send(bodies("after", 12))
        handled(24)

        admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS false")
        drop_connections()
        queues.send(bodies("during", 3))
        run.logged('the database "default" takes no connection')
        admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS true")
        handled(27)

    # A statement's timeout is an OperationalError too, but it is the message's own failure.
    queues.send([Outgoing(b"slow", id="slow-1")])
    run.logged("exhausted after 1 attempt: OperationalError")
    run.stop()
    if handler == "app:handle":
        project.flag("mended")
        tried = project.cli("try", "-c", "app.yaml", "slow-1")
        assert tried.returncode == 0, tried.stderr
        assert project.notes("done", "slow")


@pytest.mark.parametrize(
    "handler",
    ["raise_after_outage", "raise_after_outage_async", "wrap_the_error", "use_a_task_group"],
)
def test_a_refused_connection_costs_no_attempt_if_the_database_recovers_before_the_handler_raises(
    project, postgresql, handler
):
    url = make_url(postgresql.new_database())
    queues = configure_with_one_attempt(project, url, f"app:{handler}")
    with psycopg.connect(postgresql.url.replace("+psycopg", ""), autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS false")
        queues.send([b"healthy"])
        project.start()
        project.wait(lambda: project.notes("refused"))
        admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS true")
    project.flag("up")
    project.wait(lambda: project.notes("done") or queues.letter_count())
    assert queues.letters() == [], project.logs


def test_a_handler_may_reject_a_message_that_cannot_connect(project, postgresql):
    missing = make_url(postgresql.url).set(database="missing")
    queues = configure_with_one_attempt(project, missing, "app:reject_on_error")
    queues.send([b"urgent"])
    project.start().logged("rejected")
    project.wait(lambda: queues.letter_count() == 1)


def test_bad_settings_are_an_error_that_names_them(project, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    for written, error in (({}, 'no "settings"'), ({"setting": "x"}, 'no key "setting"')):
        with pytest.raises(ConfigError, match=error):
            Registry(Config(plugins={"django": written})).hook.brokerdlq_before_import(consumer="c")
    (project.folder / "app.xml").write_text(
        '<brokerdlq><plugin name="django" settings="shop.setings"/>'
        '<consumer name="orders" destination="orders" handler="app:handle"/></brokerdlq>'
    )
    checked = project.cli("check", "app.xml")
    assert checked.returncode == 2
    assert 'app.xml:1: Django cannot start with the settings "shop.setings"' in checked.stderr
