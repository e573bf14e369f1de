"""What a step has found so far, read from the files that it writes while it runs."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import tables, tune
from benchmarks.results import Run

from .journal import read_journal

SANITIZER_LINE = re.compile(r"========= .*")
# "Error: process didn't terminate successfully" is also its answer to our own deadline.
SANITIZER_ERROR = re.compile(r"========= (Invalid |Fatal|Warning: Race|Error: (?!process didn))")
SANITIZER_LINES_KEPT = 20


@dataclass
class Findings:
    counts: str = ""
    complete: bool = True  # Whether it had work to do, and reached all of it.
    failures: dict[str, str] = field(default_factory=dict)  # A traceback or reason for each name.
    notes: str = ""


NO_RESULTS = Findings("no results", complete=False)


def of_tests(journal: Path) -> Findings:
    """A skipped test is a failure: without a GPU, all of them skip."""
    events = read_journal(journal)
    failed = events["failed"]
    skipped = {test: why for test, why in events["skipped"].items() if test not in failed}
    failures = failed | skipped
    if not events["collected"]:
        return Findings("no tests collected", complete=False, failures=failures)
    passed = events["finished"].keys() - failures.keys()
    unfinished = [test for test in events["started"] if test not in passed and test not in failures]
    unreached = events["collected"].keys() - events["started"].keys()
    counts = f"{len(passed)} of {len(events['collected'])} passed"
    rest = {
        "failed": failed,
        "skipped": skipped,
        "unfinished": unfinished,
        "not reached": unreached,
    }
    counts += "".join(f", {len(tests)} {what}" for what, tests in rest.items() if tests)
    notes = "\n".join(f"Started and did not finish: {test}" for test in unfinished)
    return Findings(counts, not unfinished and not unreached, failures, notes)


def of_sanitized_tests(journal: Path, log: Path) -> Findings:
    """The sanitizer's exit code comes too late if the step is killed, so this reads its log."""
    findings = of_tests(journal)
    text = log.read_text(errors="replace")
    if error := SANITIZER_ERROR.search(text):
        lines = SANITIZER_LINE.findall(text[error.start() :])[:SANITIZER_LINES_KEPT]
        findings.failures = {"compute-sanitizer": "\n".join(lines), **findings.failures}
    return findings


def of_benchmarks(*results: Path) -> Findings:
    """Of one run, or of the shards of one."""
    if not all(path.exists() for path in results):
        return NO_RESULTS
    runs = [Run.load(path) for path in results]
    measured = sum(len({row.cell for row in run.rows}) for run in runs)
    failures = {cell: "The log has the traceback." for run in runs for cell in run.failures}
    not_run = sum(len(run.not_run) for run in runs)
    counts = f"{measured} cells done, {len(failures)} failed, {not_run} not run"
    return Findings(counts, measured > 0 and not not_run, failures)


def of_timed_benchmark(results: Path) -> Findings:
    findings = of_benchmarks(results)
    if findings is not NO_RESULTS:
        run = Run.load(results)
        thresholds = tables.threshold_table(run.rows)
        parts = thresholds or tables.target_table(run), tables.describe_not_run(run)
        findings.notes = "\n\n".join(filter(None, parts))
    return findings


def of_tuning(results: Path) -> Findings:
    if not results.exists():
        return NO_RESULTS
    variants = tune.load_variants(results)
    failures = {str(variant): variant.error for variant in variants if variant.error}
    not_run = [f"Not run: {variant}" for variant in variants if variant.is_pending]
    timed = len(variants) - len(failures) - len(not_run)
    counts = f"{timed} variants timed, {len(failures)} failed, {len(not_run)} not run"
    return Findings(counts, not not_run, failures, "\n".join([tune.comparison(variants), *not_run]))
