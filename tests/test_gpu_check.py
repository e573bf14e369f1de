"""The GPU check's verdicts and deadlines, on stand-in steps."""

import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial

import pytest

from benchmarks import options, tune
from benchmarks.cells import Cell
from benchmarks.results import Row, Run, Setting, save_json
from scripts.gpu_steps import findings, runner, summary
from scripts.gpu_steps.plans import Planner
from scripts.gpu_steps.runner import Step
from scripts.gpu_steps.summary import Outcome

FAILS = "assert 6 * 7 == 41, 'wrong sum'"
HANGS = "signal.pause()"
CRASHES = "os._exit(9)"
# What torch does after an illegal address: the test fails, and so does every later CUDA call.
LOSES_THE_GPU = (
    "sys.modules['torch'] = torch = mock.Mock(); "
    "torch.cuda.synchronize.side_effect = RuntimeError('illegal address'); "
    "torch.cuda.synchronize()"
)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(runner, "POLL_SECONDS", 0.05)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@pytest.fixture
def planner(tmp_path):
    return Planner(tmp_path, tmp_path, workers=1, rehearse=False)


@pytest.fixture
def with_xdist(planner, monkeypatch):
    pytest.importorskip("xdist")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    planner.workers = 2


def step(name, code, **options):
    return Step(name, 1, "steps.log", [[sys.executable, "-c", code]], **options)


def suite(folder, *bodies):
    """A file of tests named test_0, test_1 and so on, as arguments for pytest."""
    tests = "".join(f"def test_{index}(): {body}\n" for index, body in enumerate(bodies))
    source = folder / "test_it.py"
    source.write_text(f"import os, signal, sys, pytest\nfrom unittest import mock\n{tests}")
    return str(source), f"--rootdir={folder}"


def run(step, out):
    return runner.run_step(step, out, 600, lambda _: None)


def run_until(step, out, monkeypatch, is_time):
    """Runs a step whose deadline passes as soon as `is_time` holds for its findings."""
    now = [0]
    monkeypatch.setattr(runner, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def report(outcome):
        now[0] = 600 if is_time(outcome.findings) else now[0] + 0.5

    return runner.run_step(step, out, 600, report)


def statuses(out):
    table = (out / "summary.txt").read_text().split("\n\n")[0]
    return [(line[:12].strip(), line[13:20].strip()) for line in table.splitlines()]


def test_later_steps_run_after_a_failure(tmp_path):
    missing = Step("missing", 1, "steps.log", [[str(tmp_path / "no-such-program")]])
    steps = [step("bad", "exit('no luck' * 2)"), missing, step("good", "import scripts")]
    assert not runner.run_steps(steps, tmp_path, 600)
    assert statuses(tmp_path) == [("bad", "FAILED"), ("missing", "FAILED"), ("good", "ok")]
    assert "no luckno luck" in (tmp_path / "summary.txt").read_text()


def test_nothing_runs_after_a_failed_build(tmp_path):
    steps = [step("build", "exit(1)", essential=True), step("tests", "")]
    assert not runner.run_steps(steps, tmp_path, 600)
    assert statuses(tmp_path) == [("build", "FAILED"), ("tests", "not run")]


def test_a_step_that_ignores_its_deadline_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.2)
    deaf = "import signal; signal.signal(15, signal.SIG_IGN); print('deaf'.upper()); signal.pause()"
    with runner.started(step("hang", deaf), tmp_path) as (process,):
        while "DEAF" not in (tmp_path / "steps.log").read_text():
            assert not runner.wait_for([process], 0.05)
    assert process.wait() == -9


@pytest.mark.parametrize(
    ("body", "status", "counts"),
    [
        ("pass", "ok", "2 of 2 passed"),
        ("pytest.skip('no GPU')", "FAILED", "1 of 2 passed, 1 skipped"),
        (FAILS, "FAILED", "1 of 2 passed, 1 failed"),
        (CRASHES, "FAILED", "0 of 2 passed, 1 unfinished, 1 not reached"),
        ("os._exit(0)", "FAILED", "0 of 2 passed, 1 unfinished, 1 not reached"),
        (LOSES_THE_GPU, "FAILED", "0 of 2 passed, 1 failed, 1 not reached"),
    ],
    ids=["pass", "skip", "failure", "crash", "quiet exit", "lost GPU"],
)
def test_only_tests_that_pass_count(planner, tmp_path, body, status, counts):
    outcome = run(planner.tests("tests", 1, 600, *suite(tmp_path, body, "pass")), tmp_path)
    assert (outcome.status, outcome.findings.counts) == (status, counts)
    assert ("test_it.py::test_0" in outcome.details()) == (status != "ok")


def test_a_file_that_does_not_import_is_named_and_the_others_run(planner, tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    arguments = [str(tmp_path / "test_broken.py"), *suite(tmp_path, "pass")]
    found = run(planner.tests("tests", 1, 600, *arguments), tmp_path).findings
    assert found.counts == "1 of 1 passed, 1 failed"
    assert "no_such_module" in found.failures["test_broken.py"]


@pytest.mark.parametrize(("first", "status"), [(FAILS, "FAILED"), ("pass", "partial")])
def test_a_deadline_loses_nothing(planner, tmp_path, monkeypatch, first, status):
    tests = planner.tests("tests", 1, 600, *suite(tmp_path, first, HANGS, "pass", "pass"))
    outcome = run_until(tests, tmp_path, monkeypatch, lambda found: "test_1" in found.notes)
    assert outcome.status == status
    assert str(outcome).endswith("1 unfinished, 2 not reached, out of time")
    assert "Started and did not finish: test_it.py::test_1" in outcome.details()
    assert ("AssertionError: wrong sum" in outcome.details()) == (first == FAILS)


def test_a_failure_is_in_the_summary_while_the_step_still_runs(planner, tmp_path, capsys):
    path = str(tmp_path / "summary.txt")
    waits = f"\n while not os.path.exists({path!r}) or 'wrong sum' not in open({path!r}).read(): 0"
    tests = planner.tests("tests", 1, 60, *suite(tmp_path, FAILS, waits))
    assert not runner.run_steps([tests], tmp_path, 600)
    assert "1 of 2 passed, 1 failed," in capsys.readouterr().out.splitlines()[-1]


def test_a_test_that_hangs_is_ended_with_its_stack(planner, tmp_path):
    outcome = run(planner.tests("tests", 1, 0.5, *suite(tmp_path, HANGS)), tmp_path)
    assert outcome.status == "FAILED"
    assert "test_it.py::test_0" in outcome.details()
    assert "line 3 in test_0" in (tmp_path / "tests.log").read_text()


@pytest.mark.usefixtures("with_xdist")
def test_workers_that_die_are_named_and_replaced(planner, tmp_path):
    arguments = suite(tmp_path, CRASHES, LOSES_THE_GPU, FAILS, *["pass"] * 5)
    found = run(planner.tests("tests", 1, 600, *arguments), tmp_path).findings
    assert found.counts == "5 of 8 passed, 3 failed"
    for index, why in enumerate(["crashed", "illegal address", "wrong sum"]):
        assert why in found.failures[f"test_it.py::test_{index}"]


@pytest.mark.usefixtures("with_xdist")
def test_a_deadline_loses_nothing_under_xdist(planner, tmp_path, monkeypatch):
    def is_time(found):
        return found.failures and "test_1" in found.notes

    tests = planner.tests("tests", 1, 600, *suite(tmp_path, FAILS, HANGS))
    details = run_until(tests, tmp_path, monkeypatch, is_time).details()
    assert "AssertionError: wrong sum" in details
    assert "Started and did not finish: test_it.py::test_1" in details


@pytest.mark.parametrize(
    ("message", "status"),
    [("ERROR SUMMARY: 0 errors", "ok"), ("Invalid __global__ read of size 4 bytes", "FAILED")],
)
def test_shards_run_each_test_once_and_the_sanitizer_is_heard(planner, tmp_path, message, status):
    planner.workers = 2
    tool = ["sh", "-c", 'echo "========= $SAYS"; exec "$@"', "sh"]
    once = [f"open({str(tmp_path / str(index))!r}, 'x').close()" for index in range(3)]
    shards = planner.sanitized_tests("memcheck", tool, *suite(tmp_path, *once))
    outcome = run(replace(shards, env={"SAYS": message}), tmp_path)
    assert (outcome.status, outcome.findings.counts) == (status, "3 of 3 passed")
    assert (message in outcome.details()) == (status == "FAILED")


@pytest.mark.parametrize(
    ("rows", "failures", "not_run", "code", "status"),
    [
        (1, 0, 0, 0, "ok"),
        (1, 0, 1, None, "partial"),
        (0, 0, 1, None, "partial"),
        (0, 0, 0, 0, "FAILED"),
        (1, 1, 1, None, "FAILED"),
        (1, 0, 1, -11, "FAILED"),
    ],
)
def test_only_a_complete_benchmark_is_ok(tmp_path, rows, failures, not_run, code, status):
    cell = Cell("swish", "mish", (2, 3, 4), "float32", "contiguous", None)
    setting = Setting("cuda", "Some GPU", "torch 2", False, False, False)
    measured = [Row(cell, "training", 96, {"ours": 1}, {})] * rows
    Run(setting, [], measured, ["a cell"] * failures, [cell] * not_run).save(tmp_path / "run.json")
    outcome = Outcome("cuda", findings=findings.of_timed_benchmark(tmp_path / "run.json"))
    outcome.conclude([code])
    assert outcome.status == status
    assert f"{not_run} not run" in str(outcome)
    assert (str(cell) in outcome.details()) == bool(not_run)


def test_tuning_names_the_values_that_failed_or_did_not_run(tmp_path):
    variant = partial(tune.Variant, "kName", cells=[])
    variants = [
        variant("1", tune.SHIPPED, seconds={"cell": 1}),
        variant("2", "", error="no such size"),
        variant("3", ""),
    ]
    save_json(list(map(asdict, variants)), tmp_path / "tuning.json")
    found = findings.of_tuning(tmp_path / "tuning.json")
    assert (found.complete, found.failures) == (False, {"kName = 2": "no such size"})
    assert "Not run: kName = 3" in found.notes


def test_the_printed_summary_is_short_and_ends_with_the_verdicts():
    found = findings.Findings(failures={f"test_{i}": "long " * 500 for i in range(500)})
    outcomes = [Outcome(name, "FAILED", findings=found) for name in ("kernels", "tests")]
    text = summary.short_summary(outcomes)
    assert len(text) < 10_000
    assert text.count("FAILED test_0") == 2
    assert text.splitlines()[-2:] == list(map(str, outcomes))


def test_the_kernels_are_judged_first_and_the_rest_run_once(planner):
    steps = planner.correctness()
    assert [step.name for step in steps[:3]] == ["build", "ops", "kernels"]
    assert "cuda and every_kernel" in steps[2].commands[0]
    assert {"cuda and not every_kernel", "--all", "--huge"} <= set(steps[3].commands[0])


@pytest.mark.parametrize("rehearse", [False, True])
@pytest.mark.parametrize("call", [Planner.benchmarks, Planner.tuning])
def test_the_benchmarks_accept_the_planned_commands(tmp_path, call, rehearse):
    _build, *steps = call(Planner(tmp_path, tmp_path, 1, rehearse))
    for _, _, module, *arguments in (step.commands[0] for step in steps):
        if module == "benchmarks.tune":
            arguments = tune.build_parser().parse_args(arguments).cells
        parser = options.build_parser()
        assert options.select_cells(parser, parser.parse_args(arguments))


@pytest.mark.slow
def test_the_script_runs_from_anywhere_and_keeps_an_earlier_run(tmp_path):
    (tmp_path / "summary.txt").touch()
    command = [sys.executable, runner.ROOT / "scripts/gpu_check.py", ".", "tuning"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert "holds an earlier run" in process.stderr
