"""`brokerdlq status`, `pause` and `resume`."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from brokerdlq.cli.options import ConfigFiles, Defines, StateUrl, current_user
from brokerdlq.core.errors import ConfigError
from brokerdlq.core.text import harmless

if TYPE_CHECKING:
    from brokerdlq.operations.consumers import Consumers, ConsumerState

_CONFIRM_TIMEOUT = 10.0

Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The consumer's name.", show_default=False)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(
    files: ConfigFiles = None,
    state: StateUrl = None,
    define: Defines = None,
    as_json: AsJson = False,
) -> None:
    """Show each consumer's state. It is running, paused, down or inactive."""
    with _consumers(files, state, define) as consumers:
        states = consumers.states()
    if as_json:
        print(json.dumps([_as_json(each) for each in states], indent=2))
    elif states:
        _print_table(states)
    else:
        print("no consumer has run with this state; give -c or --state", file=sys.stderr)


def pause(
    name: Name,
    files: ConfigFiles = None,
    state: StateUrl = None,
    define: Defines = None,
    as_json: AsJson = False,
) -> None:
    """Pause a consumer on every host, until you resume it. Running messages finish."""
    with _consumers(files, state, define) as consumers:
        _wait_and_print(consumers, consumers.pause(name.strip(), current_user()), as_json)


def resume(
    name: Name,
    files: ConfigFiles = None,
    state: StateUrl = None,
    define: Defines = None,
    as_json: AsJson = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also end a pause that the breaker or an outage caused.")
    ] = False,
) -> None:
    """Resume a paused consumer."""
    with _consumers(files, state, define) as consumers:
        asked = consumers.resume(name.strip(), current_user(), force=force)
        if not _wait_and_print(consumers, asked, as_json, force=force).paused_itself:
            return
    if force:
        print("it is still paused, or paused again, since its cause lasts", file=sys.stderr)
        raise typer.Exit(1)
    print(
        "it has paused itself, and goes on when the cause ends; "
        "`resume --force` ends a pause by the breaker or an outage now",
        file=sys.stderr,
    )


@contextmanager
def _consumers(
    files: list[Path] | None, state: str | None, defines: list[str] | None
) -> Iterator["Consumers"]:
    from brokerdlq.config import Overrides, load
    from brokerdlq.operations.consumers import Consumers

    loaded = load(files, Overrides(state=state, defines=defines), need_handlers=False)
    config = loaded.config
    default_file = Path(config.state.partition(":///")[2]).resolve()
    if not config.state_is_written and not default_file.exists():
        raise ConfigError(
            f"{default_file} does not exist, so no dispatcher has run in this folder; "
            "go to the dispatcher's working directory, or give --state"
        )
    with loaded.hiding_secrets(), closing(Consumers(config)) as consumers:
        yield consumers


def _wait_and_print(
    consumers: "Consumers", state: "ConsumerState", as_json: bool, *, force: bool = False
) -> "ConsumerState":
    """Wait until every dispatcher obeys, so that a script can rely on it."""
    deadline = time.monotonic() + _CONFIRM_TIMEOUT
    while True:
        late = [each for each in state.instances if each.held != state.held]
        if not (late or (force and state.paused_itself)) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
        state = consumers.state(state.name)
    print(json.dumps(_as_json(state), indent=2)) if as_json else _print_table([state])
    if late:
        names = harmless(", ".join(f"{each.host}:{each.pid}" for each in late))
        print(f"the request stands, but has no answer from {names}; see its log", file=sys.stderr)
        raise typer.Exit(1)
    return state


def _iso_time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _as_json(state: "ConsumerState") -> dict[str, Any]:
    plain = asdict(state)
    if state.request:
        plain["request"]["at"] = _iso_time(state.request.at)
    return plain


def _print_table(states: Sequence["ConsumerState"]) -> None:
    rows = [("CONSUMER", "STATE", "DISPATCHERS", "WHY")]
    for state in states:
        notes = [] if state.held and state.state == "paused" else [state.why]
        if request := state.request:
            verb = (
                "paused"
                if request.paused
                else "last resumed with --force"
                if request.force
                else "last resumed"
            )
            notes.append(f"{verb} by {request.who} at {_iso_time(request.at)}")
        why = harmless("; ".join(filter(None, notes)))
        rows.append((harmless(state.name), state.state, str(len(state.instances)), why))
    width = max(len(row[0]) for row in rows)
    for name, condition, count, why in rows:
        print(f"{name:{width}}  {condition:8}  {count:11}  {why}".rstrip())
