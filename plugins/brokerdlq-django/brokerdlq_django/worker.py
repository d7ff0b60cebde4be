"""What runs beside the handlers: Django's set-up, and the care of its database connections."""

import inspect
import os
import traceback
from collections.abc import Awaitable, Callable, Iterator
from functools import partial, wraps
from typing import Any

import django
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper

from brokerdlq import ConfigError, Reject, Retry, Unavailable

_CONNECTION_ERRORS = (db.OperationalError, db.InterfaceError)


def set_up(settings: str) -> None:
    if apps.ready:
        return
    os.environ["DJANGO_SETTINGS_MODULE"] = settings
    try:
        django.setup(set_prefix=False)
    except (ImportError, ImproperlyConfigured) as error:
        raise ConfigError(
            f'Django cannot start with the settings "{settings}": {error}; check that name, and '
            "put the config file beside manage.py"
        ) from None


def with_fresh_connections(handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(handler)
    def run(taken: Any) -> Any:
        _close_dropped_connections()
        try:
            result = handler(taken)
        except Exception as error:
            _raise_if_database_is_down(error)
            raise
        finally:
            for connection in _own_connections():
                connection.close_if_unusable_or_obsolete()
        # This is an `async def` behind a plain decorator.
        return _run_async(lambda: result) if inspect.isawaitable(result) else result

    @wraps(handler)
    async def run_async(taken: Any) -> Any:
        return await _run_async(partial(handler, taken))

    return run_async if inspect.iscoroutinefunction(handler) else run


async def _run_async(start: Callable[[], Awaitable[Any]]) -> Any:
    # As under ASGI, each run's ORM calls get a thread of their own, and so their own connections.
    # Otherwise all runs would share one, and the first to end would close it under the others.
    async with ThreadSensitiveContext():
        try:
            return await start()
        except Exception as error:
            await sync_to_async(_raise_if_database_is_down)(error)
            raise
        finally:
            await sync_to_async(db.connections.close_all)()


def _own_connections() -> Iterator[BaseDatabaseWrapper]:
    """This thread's connections, but for one in a test's transaction, which must stay open."""
    opened = db.connections.all(initialized_only=True)
    return (connection for connection in opened if not connection.in_atomic_block)


def _close_dropped_connections() -> None:
    # Django finds a dropped connection by failing on it, unless CONN_HEALTH_CHECKS is set. Each
    # thread has its own, so one message could spend all its attempts on them.
    for connection in _own_connections():
        if connection.connection is not None and not connection.is_usable():
            connection.close()
        connection.close_if_unusable_or_obsolete()


def _raise_if_database_is_down(error: Exception) -> None:
    """Raise `Unavailable` if the run could not connect, or if connecting again fails now.

    The error's class does not tell, since a deadlock and a timeout are OperationalErrors too.
    """
    cause = _find_connection_error(error)
    if cause is None or isinstance(error, Reject | Retry | Unavailable):
        return
    # The database may be back by now, so first see whether the run itself failed to connect.
    # Every backend connects in `get_new_connection`, so look for that in the traceback.
    for frame, _ in traceback.walk_tb(cause.__traceback__):
        if frame.f_code.co_name == "get_new_connection":
            wrapper = frame.f_locals.get("self")
            if isinstance(wrapper, BaseDatabaseWrapper):
                raise _cannot_connect(wrapper, cause) from error
    for connection in _own_connections():
        if connection.errors_occurred:
            connection.close()
            try:
                connection.ensure_connection()
            except _CONNECTION_ERRORS as refusal:
                raise _cannot_connect(connection, refusal) from error


def _find_connection_error(error: BaseException) -> Exception | None:
    """The handler may have wrapped Django's error in its own, or in a task group's."""
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if isinstance(each, _CONNECTION_ERRORS):
            return each
        if id(each) not in seen:
            seen.add(id(each))
            if wrapped := each.__cause__ or each.__context__:
                pending.append(wrapped)
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions
    return None


def _cannot_connect(connection: BaseDatabaseWrapper, cause: Exception) -> Unavailable:
    first_line = str(cause).partition("\n")[0]
    return Unavailable(f'the database "{connection.alias}" takes no connection: {first_line}')
