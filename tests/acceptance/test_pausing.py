"""An operator sees each consumer's state, and pauses it across processes and restarts."""

import json
from contextlib import closing

import pytest

from brokerdlq import ConfigError
from brokerdlq.config.model import Config
from brokerdlq.operations.consumers import Consumers
from brokerdlq.storage import consumer_control
from brokerdlq.storage.consumer_control import ConsumerControl, StatusReport
from brokerdlq.storage.process import this_process


@pytest.fixture
def consumers(project):
    with closing(Consumers(Config(state=f"sqlite:///{project.folder}/brokerdlq.db"))) as consumers:
        yield consumers


def test_a_pause_outlives_a_restart_and_holds_before_anything_runs(project, embedded, consumers):
    project.configure(embedded)
    run = project.start()
    project.wait(lambda: [each.state for each in consumers.states()] == ["running"])
    paused = json.loads(project.cli("pause", "orders", "-c", "app.yaml", "--json").stdout)
    assert [each["state"] for each in paused["instances"]] == ["paused"]
    assert paused["why"] == f"paused by {paused['request']['who']}"
    run.stop()
    assert "no dispatcher is running it; paused by" in project.cli("status").stdout
    embedded.send([b"waits"])
    project.start()
    project.wait(lambda: [each.state for each in consumers.state("orders").instances] == ["paused"])
    assert project.notes("run") == []
    assert "last resumed by" in project.cli("resume", "orders").stdout
    project.wait(lambda: project.notes("done"))


def test_status_says_why_and_sees_a_kill(project, embedded, consumers):
    project.handler("def handle(message): raise Unavailable('no database')")
    project.configure(embedded)
    embedded.send([b"one"])
    run = project.start()
    project.wait(lambda: [each.state for each in consumers.states()] == ["paused"])
    assert consumers.state("orders").why.endswith("Unavailable: no database")
    run.kill()
    assert consumers.state("orders").state == "down"


def test_a_state_that_is_not_sql_stops_no_run(project, embedded):
    project.configure(embedded, {"state": "other://x", "ledger": "sqlite:///ledger.db"})
    embedded.send([b"one"])
    project.start("--until-idle", "0.3").finish()
    assert project.count("done") == {"one": 1}


def test_a_state_that_fails_stops_no_run_and_is_reported_once(project, embedded):
    project.configure(embedded, {"state": "sqlite:///no/x.db", "ledger": "sqlite:///ledger.db"})
    embedded.send([b"one"])
    run = project.start("--until-idle", "0.5").finish()
    assert project.count("done") == {"one": 1}
    assert run.log.count("pause and resume cannot reach") == 1


def test_an_unknown_name_is_refused_and_leaves_no_database(project, consumers):
    with pytest.raises(ConfigError, match="give -c or --state"):
        consumers.pause("orders", "operator")
    assert not list(project.folder.glob("*.db"))


@pytest.mark.parametrize("command", [("status",), ("pause", "orders"), ("resume", "orders")])
def test_a_command_in_another_folder_names_the_missing_default_state(project, embedded, command):
    project.configure(embedded)
    done = project.cli(*command, "-c", project.file)
    assert done.returncode == 2
    assert f"{project.folder}/brokerdlq.db does not exist" in done.stderr
    assert not (project.folder / "brokerdlq.db").exists()


def test_hosts_meet_in_each_database_and_a_silent_one_is_gone(database_url, monkeypatch):
    config = Config(state=database_url)
    with (
        closing(ConsumerControl(database_url, config.storage.naming)) as hosts,
        closing(Consumers(config)) as consumers,
    ):
        assert consumers.states() == []
        assert hosts.database.is_blank()
        hosts.register_consumers(["orders"])
        hosts.report("a", this_process(), [StatusReport("orders", "down", "no broker", False)])
        hosts.report("b", "far|||7|0", [StatusReport("orders", "running", "", False)])
        assert consumers.state("orders").state == "running"
        consumers.pause("orders", "first")
        hosts.register_consumers(["orders"])
        assert consumers.pause("orders", "second").why == "paused by first"
        hosts.remove_dispatcher("b")
        assert consumers.state("orders").why == "no broker"
        monkeypatch.setattr(consumer_control, "REPORT_TTL", -1)
        assert consumers.state("orders").instances == ()
        with pytest.raises(ConfigError, match='did you mean "orders"'):
            consumers.pause("ordres", "first")


def test_each_forced_resume_reaches_the_dispatchers_as_a_new_request(database_url):
    config = Config(state=database_url)
    with (
        closing(ConsumerControl(database_url, config.storage.naming)) as hosts,
        closing(Consumers(config)) as consumers,
    ):
        hosts.register_consumers(["orders"])
        consumers.resume("orders", "operator", force=True)
        first = hosts.requests()["orders"]
        assert (first.paused, first.force, first.who) == (False, True, "operator")
        consumers.resume("orders", "operator", force=True)
        assert hosts.requests()["orders"].at > first.at
        assert not consumers.pause("orders", "operator").request.force
        assert not consumers.resume("orders", "a name that ends in (forced)").request.force


def test_a_resume_during_an_outage_offers_force(project, embedded, consumers):
    project.handler("def handle(message): raise Unavailable('no database')")
    project.configure(embedded)
    embedded.send([b"one"])
    run = project.start()
    project.wait(lambda: [each.state for each in consumers.states()] == ["paused"])
    assert "`resume --force`" in project.cli("resume", "orders").stderr
    assert consumers.state("orders").request is None
    run.stop()
    forced = project.cli("resume", "orders", "--force")
    assert (forced.returncode, "last resumed with --force by" in forced.stdout) == (0, True)
