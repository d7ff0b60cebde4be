"""Measure brokerdlq beside its peers, on private brokers. Exits 1 if a run did not count."""

import argparse
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from time import monotonic
from typing import Any

from ruamel.yaml import YAML

from benchmarks import chart, peers, report
from benchmarks.brokers import Brokers
from benchmarks.contestants import CONTESTANTS
from benchmarks.results import Results
from benchmarks.trial import VoidRunError
from benchmarks.work import Entry, Stage
from benchmarks.works import WORKS

Runs = dict[str, list[dict[str, Any]]]


def main() -> int:
    options = _parser().parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    results = Results(options.output / "results.json")
    all_counted = options.report or _measure(options, results)
    if options.profile:
        print(f"The profiles are in {options.output}, as folded stacks.")
    elif not options.tune:
        print(report.markdown([WORKS[name] for name in options.only], results))
        (options.output / "results.md").write_text(report.markdown(WORKS.values(), results) + "\n")
        (options.output / "chart.svg").write_text(chart.svg(WORKS.values(), results))
    return 0 if all_counted else 1


def _measure(options: argparse.Namespace, results: Results) -> bool:
    peers.install()
    all_counted = True
    profiles = options.output.resolve() if options.profile else None
    with Brokers(options.scale) as brokers:
        for name in options.only:
            entries = [e for e in WORKS[name].entries if e.contestant in options.contestants]
            entries = [entry.tuned(**dict(options.tune)) for entry in entries]
            if not entries:
                continue
            with Brokers(options.scale) as own_brokers:
                stage = Stage(name, brokers, own_brokers, options.scale, profiles)
                runs = _rounds(stage, entries, 1 if options.profile else options.rounds)
            all_counted &= not any("void" in run for each in runs.values() for run in each)
            if not (options.profile or options.tune):
                results.record(name, options.scale, runs)
    return all_counted


def _rounds(stage: Stage, entries: list[Entry], rounds: int) -> Runs:
    runs: Runs = {entry.label: [] for entry in entries}
    for turn in range(rounds):
        # Every other round runs backwards, so that a drift in the machine favours no one.
        for entry in reversed(entries) if turn % 2 else entries:
            if entry.once and turn:
                continue
            began = monotonic()
            try:
                run: dict[str, Any] = entry.measure(stage, entry)
                outcome = " ".join(f"{key}={report.number(value)}" for key, value in run.items())
            except VoidRunError as error:
                run, outcome = {"void": str(error)}, f"NOT COUNTED: {error}"
            runs[entry.label].append(run)
            took = monotonic() - began
            print(
                f"{stage.name} {turn + 1}: {entry.label}: {outcome} [{took:.0f} s]", file=sys.stderr
            )
    return runs


def _parser() -> argparse.ArgumentParser:
    width = max(map(len, WORKS))
    works = "\n".join(f"  {name:{width}}  {work.title}" for name, work in WORKS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"workloads:\n{works}\n\ncontestants:\n  {', '.join(CONTESTANTS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--only",
        type=_among(WORKS),
        default=list(WORKS),
        metavar="WORKLOAD,...",
        help="the workloads to run; default: all",
    )
    add(
        "--contestants",
        type=_among(CONTESTANTS),
        default=list(CONTESTANTS),
        metavar="NAME,...",
        help="the consumers to compare; default: all",
    )
    add("--rounds", type=_positive(int), default=3, metavar="N", help="default: 3")
    add("--scale", type=_positive(float), default=1, metavar="F", help="multiplies message counts")
    add("--profile", action="store_true", help="run once under py-spy, and keep no figures")
    add(
        "--tune",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="try a setting that a contestant's file reads, and keep no figures",
    )
    add("--report", action="store_true", help="only report the figures that are saved")
    add(
        "--output",
        type=Path,
        default=peers.HERE / "results",
        metavar="FOLDER",
        help="default: benchmarks/results",
    )
    return parser


def _among(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        given = [name.strip().lower() for name in text.split(",")]
        for name in given:
            if name not in known:
                raise argparse.ArgumentTypeError(f'no "{name}"; choose from {", ".join(known)}')
        return given

    return names


def _setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    return key.strip(), YAML(typ="safe").load(value)


def _positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is out of range; give a number above 0")
        return value

    return number


if __name__ == "__main__":
    sys.exit(main())
