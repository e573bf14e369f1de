"""A pytest plugin that records each event as it happens, so that a killed run loses nothing.

Any number of processes may append to one journal. Under xdist, a worker and the controller both
record the same events, so a reader must ignore repeats.
"""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", help="the file to append events to")
    parser.addoption("--shard", default="0/1", help="I/N: only every Nth test, from test I")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(Path(config.getoption("--journal"))))


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_failure = False

    def record(self, event: str, texts: dict[str, str]) -> None:
        with self.path.open("ab", buffering=0) as file:  # One write, so that lines do not mix.
            file.write(json.dumps([event, texts]).encode() + b"\n")

    @pytest.hookimpl(trylast=True)  # After `-m` has deselected.
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        self.record("collected", {item.nodeid: "" for item in items})
        index, count = map(int, config.getoption("--shard").split("/"))
        items[:] = items[index::count]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.record("failed", {report.nodeid: report.longreprtext})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.record("started", {nodeid: ""})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self.record(report.outcome, {report.nodeid: report.longreprtext})
        self.has_failure |= report.failed

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.record("finished", {nodeid: ""})
        if self.has_failure and gpu_is_lost():
            os._exit(1)  # xdist starts a new worker, with a new CUDA context.


def gpu_is_lost() -> bool:
    """After a fault such as an illegal address, every later CUDA call of the process fails too."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def read_journal(path: Path) -> dict[str, dict[str, str]]:
    """For each event, the tests that it happened to, each with the first text recorded."""
    events: dict[str, dict[str, str]] = defaultdict(dict)
    lines = path.read_text().split("\n") if path.exists() else []
    for line in lines[:-1]:  # The last is empty, or still being written.
        event, texts = json.loads(line)
        for test, text in texts.items():
            events[event].setdefault(test, text)
    return events
