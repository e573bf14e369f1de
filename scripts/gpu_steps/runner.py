"""Runs steps in turn within one deadline, and keeps summary.txt current while they run."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .findings import Findings
from .summary import Outcome, full_summary, short_summary

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 4  # Between asking a step to stop and killing it.
POLL_SECONDS = 2
LOG_LINES_KEPT = 30
FAILURES_PRINTED = 10  # By each step as it runs. summary.txt has them all.

Process = subprocess.Popen[bytes]


@dataclass
class Step:
    name: str
    share: float  # Of the time left, relative to the later steps.
    log: str  # Steps of one kind share a log, to keep the files few.
    commands: list[list[str]]  # They run side by side.
    read_findings: Callable[[], Findings] = Findings
    env: dict[str, str] = field(default_factory=dict)
    essential: bool = False  # It may take all the time left, and nothing runs unless it passes.


def wait_for(processes: Sequence[Process], seconds: float) -> bool:
    """Whether they all ended in time."""
    deadline = time.monotonic() + seconds
    try:
        for process in processes:
            process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return False
    return True


def signal_all(processes: Sequence[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)  # Its compilers and workers too.


@contextlib.contextmanager
def started(step: Step, out: Path) -> Iterator[list[Process]]:
    """The step's processes, none of which outlives the block."""
    env = {"DYRELU_REQUIRE_KERNELS": "1", **os.environ, "PYTHONUNBUFFERED": "1", **step.env}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    processes: list[Process] = []
    try:
        with (out / step.log).open("a") as log:
            for command in step.commands:
                print(f"$ {shlex.join(command)}", file=log, flush=True)
                processes.append(
                    subprocess.Popen(
                        command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
                    )
                )
        yield processes
    finally:
        signal_all(processes, signal.SIGTERM)  # The benchmarks answer by printing their tables.
        wait_for(processes, GRACE_SECONDS)
        signal_all(processes, signal.SIGKILL)
        wait_for(processes, GRACE_SECONDS)  # Not for ever: one may be stuck in the GPU's driver.


def run_step(step: Step, out: Path, seconds: float, report: Callable[[Outcome], None]) -> Outcome:
    """Runs the step, and calls `report` with what it has found every few seconds."""
    start, outcome = time.monotonic(), Outcome(step.name, "running")
    stop = start + seconds - GRACE_SECONDS

    def update() -> None:
        known, outcome.findings = outcome.findings.failures, step.read_findings()
        for name in list(outcome.findings.failures)[:FAILURES_PRINTED]:
            if name not in known:
                print(f"FAILED {name}", flush=True)
        outcome.seconds = time.monotonic() - start

    try:
        with started(step, out) as processes:
            while not wait_for(processes, min(POLL_SECONDS, stop - time.monotonic())):
                if time.monotonic() >= stop:
                    break
                update()
                report(outcome)
            exit_codes = [process.poll() for process in processes]
    except OSError as error:
        return Outcome(step.name, "FAILED", ending=str(error))
    update()
    outcome.conclude(exit_codes)
    if outcome.status == "FAILED" and not outcome.findings.failures:  # Only the log can say why.
        tail = (out / step.log).read_text(errors="replace").splitlines()[-LOG_LINES_KEPT:]
        outcome.findings.notes = "\n".join([outcome.findings.notes, *tail]).strip()
    return outcome


def run_steps(steps: Sequence[Step], out: Path, seconds: float) -> bool:
    """Run each within its share of the time left, so that a quick step lends to all later ones."""
    deadline = time.monotonic() + seconds
    outcomes = {step.name: Outcome(step.name) for step in steps}

    def report(outcome: Outcome) -> None:
        outcomes[outcome.name] = outcome
        (out / "summary.txt").write_text(full_summary(list(outcomes.values())), encoding="utf-8")

    for index, step in enumerate(steps):
        share = 1 if step.essential else step.share / sum(later.share for later in steps[index:])
        limit = (deadline - time.monotonic()) * share
        print(f"{step.name}: up to {limit:.0f} s, see {step.log}", flush=True)
        outcome = run_step(step, out, limit, report)
        report(outcome)
        print(outcome, flush=True)
        if step.essential and outcome.status != "ok":
            break
    print(f"\n{short_summary(list(outcomes.values()))}")
    return all(outcome.status == "ok" for outcome in outcomes.values())
