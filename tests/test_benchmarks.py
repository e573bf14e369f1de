"""The benchmark measures the right things. Nothing here depends on how long they take."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import __main__ as cli
from benchmarks import (
    cells,
    constants,
    contenders,
    deploy,
    measure,
    networks,
    options,
    report,
    tables,
    timing,
    training,
    tune,
)
from benchmarks.__main__ import main
from benchmarks.cells import Cell
from benchmarks.results import Row, Run, Setting
from benchmarks.targets import TARGETS
from dyrelu_cuda import DyReLUB, summary

CPU = torch.device("cpu")
TINY = ["--device", "cpu", "--shape", "3x16x5x5", "--budget", "0"]
SETTING = Setting("cpu", "Some CPU", "torch 2", False, False, False)
CELL = Cell("dyrelu", "dyrelu_b", (4, 16, 6, 6), "float32", "contiguous", 2)


def run_cli(tmp_path, *args):
    out = tmp_path / "run.json"
    return main([*args, "--out", str(out)]), Run.load(out)


def selected(*args):
    parser = options.build_parser()
    return options.select_cells(parser, parser.parse_args(args))


def row(cell=CELL, **seconds):
    return Row(cell, "training", 1000, seconds, {})


def test_every_layer_agrees_with_its_peer_and_is_timed(tmp_path, capsys):
    code, run = run_cli(tmp_path, "large", "overhead", "inference", *TINY, "--no-compile")
    assert (code, run.failures) == (0, [])
    assert {row.cell.op for row in run.rows} == set(cells.LAYERS)
    assert {row.mode for row in run.rows} == {"forward", "training", "inference"}
    assert all(row.seconds.keys() >= {"ours", "eager"} for row in run.rows)
    assert str(tmp_path) not in (tmp_path / "run.json").read_text()
    assert "Worst cell" in capsys.readouterr().out


@pytest.mark.slow
def test_forward_and_training_share_one_compiled_graph(tmp_path):
    counters = torch._dynamo.utils.counters
    graphs_before = counters["stats"]["unique_graphs"]
    code, run = run_cli(tmp_path, "swish", "--op", "swish", "--dtype", "float32", *TINY)
    assert code == 0
    assert [row.mode for row in run.rows if "compiled" in row.seconds] == ["forward", "training"]
    assert counters["stats"]["unique_graphs"] == graphs_before + 1


@pytest.mark.slow
def test_whole_steps_have_their_memory_from_the_allocator(tmp_path, capsys):
    options = ["--device", "cpu", "--shape", "4x3x96x96", "--no-compile", "--rounds", "1"]
    code, run = run_cli(tmp_path, "memory", "--op", "mobilenet_v2_dyrelu", *options)
    assert code == 0
    kept, peak = run.rows[0].kept_bytes, run.rows[0].peak_bytes
    assert kept["checkpoint"] < kept["recompute"] < kept["ours"] < kept["stock"]
    stock = networks.build_network(run.rows[0].cell, "stock")
    saved = summary(stock, torch.randn(4, 3, 96, 96)).saved_bytes
    assert kept["stock"] == pytest.approx(saved, rel=0.02)
    assert all(peak[name] > kept[name] for name in kept)
    assert "Stock's peak" in capsys.readouterr().out


def test_allocations_follow_each_event():
    def run():
        torch.empty(1000)
        return torch.empty(10)

    assert training.allocations(run, CPU) == [4000, 0, 40]


@pytest.mark.slow
def test_every_route_to_deployment_is_timed(monkeypatch):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), contenders.randomized(DyReLUB(8))
    monkeypatch.setattr(deploy, "build_network", lambda *_: nn.Sequential(*layers))
    (cell,) = selected("deploy", "--shape", "1x3x9x9")
    rows = deploy.measure_deployment(cell, ["ours"], rounds=1)
    assert [row.mode for row in rows if row.seconds["ours"] > 0] == list(deploy.ROUTES)


@pytest.mark.parametrize("op", [*cells.DYRELU, "max_affine"])
@pytest.mark.parametrize("shape", [(3, 9, 11), (2, 16, 3, 4, 5)])
def test_both_plain_forms_are_our_function(op, shape):
    cell = replace(CELL, op=op, shape=shape, k=3, layout="channels_last")
    x = measure.random_input(cell, CPU)
    ours = contenders.build_layer(cell, "ours")(x)
    assert not torch.allclose(ours, x.relu(), atol=0.1)
    for form in ("eager", "permute"):
        torch.testing.assert_close(contenders.build_layer(cell, form)(x), ours)


def test_a_wrong_result_fails_its_cell_only(tmp_path, monkeypatch):
    monkeypatch.setitem(contenders.POINTWISE, "swish", (lambda _: nn.Mish(), lambda _: nn.SiLU()))
    options = ["--op", "swish", "mish", "--dtype", "float32", "--no-compile"]
    code, run = run_cli(tmp_path, "swish", *options, *TINY)
    assert code == 1
    assert run.failures == ["swish: swish 3x16x5x5 float32 contiguous"]
    assert {row.cell.op for row in run.rows} == {"mish"}


def test_kept_bytes_count_each_storage_once_and_no_parameters():
    class Square(nn.Linear):
        def forward(self, x):
            return super().forward(x * x)

    x = torch.randn(5, 64, requires_grad=True)
    assert measure.Trial(Square(64, 64), x).forward_counting_kept_bytes()[1] == 2 * x.nbytes


def test_contenders_take_turns_and_a_slow_one_sits_out():
    calls = []

    def sampler(name, *seconds):
        samples = iter(seconds)
        return lambda: calls.append(name) or next(samples)

    samplers = {
        "a": sampler("a", 1, 9, 1, 2, 2),
        "b": sampler("b", 3, 3, 3, 3, 3),
        "c": sampler("c", 50, 70),
    }
    assert timing.interleaved_medians(samplers, budget=0, rounds=5) == {"a": 2, "b": 3, "c": 60}
    rounds = [calls[:3], calls[3:6], calls[6:8], calls[8:10], calls[10:]]
    assert ["".join(sorted(names)) for names in rounds] == ["abc", "abc", "ab", "ab", "ab"]


def test_random_cells_follow_the_seed_and_cover_the_range():
    drawn = cells.random_cells(300, 1, cells.RANDOM_SUITES, None)
    assert drawn == cells.random_cells(300, 1, cells.RANDOM_SUITES, None)
    assert drawn != cells.random_cells(300, 2, cells.RANDOM_SUITES, None)
    assert max(math.prod(cell.shape) for cell in drawn) <= cells.MAX_RANDOM_ELEMENTS
    assert {cell.op for cell in drawn} == set(cells.LAYERS)
    assert {len(cell.shape) for cell in drawn} == {3, 4, 5}
    assert {cell.dtype for cell in drawn} == set(cells.DTYPES)
    assert {cell.k for cell in drawn} == {None, 2, 3}
    assert {cell.shape[1] % 2 for cell in drawn} == {0, 1}


@pytest.mark.parametrize(
    "args",
    [
        ["nothing"],
        ["swish", "--op", "dyrelu_a"],
        ["--shape", "4x4"],
        ["models", "--random", "3"],
        ["--shard", "2", "2"],
    ],
)
def test_bad_options_are_refused(args):
    with pytest.raises(SystemExit, match="2"):
        main(args)


def test_ratios():
    assert row(ours=2, eager=20, compiled=6, relu=1).lead() == 3
    assert row(replace(CELL, op="bn_dyrelu_b"), ours=2, eager=20, relu=5).lead() == 2.5
    assert row(ours=8, copy=1).copy_share() == 0.5


def test_a_target_needs_its_mean_its_worst_cell_and_all_its_peers():
    def verdicts(*rows):
        lines = tables.target_table(Run(SETTING, [], list(rows))).splitlines()
        return [line.split("|")[6].strip() for line in lines if "eager and compiled" in line]

    fast, slow = row(ours=1, eager=20, compiled=16), row(ours=1, eager=20, compiled=1.2)
    assert verdicts(fast) == ["met"]
    assert verdicts(fast, slow) == ["**missed**"]
    assert verdicts(row(ours=1, eager=20, compiled=2)) == ["**missed**"]
    assert verdicts(row(ours=1, eager=20)) == []


def write_report(folder, *names):
    page = folder / "page.md"
    page.write_text("".join(f"Prose.\n<!-- table: {n} -->\nstale\n<!-- end -->\n" for n in names))
    (folder / "images").mkdir()
    report.write_report(sorted(folder.glob("*.json")), folder)
    text = page.read_text(encoding="utf-8")
    assert (text.count("Prose."), text.count("stale")) == (len(names), 0)
    return " ".join(text.split())


def test_report_fills_in_each_table(tmp_path):
    lost = replace(CELL, layout="channels_last")
    layers = [row(ours=1, eager=9, compiled=8, copy=0.125), row(lost, ours=2, compiled=1)]
    Run(SETTING, ["the command"], layers).save(tmp_path / "a.json")
    model = replace(CELL, suite="memory", op="densenet121")
    figures = [{"stock": 4e6, "recompute": own} for own in (3e6, 1e6, 2e6)]
    hinted = replace(SETTING, huge_pages_for_all=True)
    Run(hinted, [], [Row(model, "training", 1, *figures)]).save(tmp_path / "b.json")

    page = write_report(tmp_path, *report.TABLES, "commands")

    assert "# Some CPU; torch 2 the command" in page
    assert "| DY-ReLU-B | 2 | 9.00 | 2.00 | 0.50 |" in page
    assert "| DY-ReLU-B | 1 of 2 cases | 0.50 | K=2 4x16x6x6 float32 channels_last |" in page
    assert "Some CPU; huge pages for all: | Model" in page
    assert "| DenseNet-121 | 4 | 0.25 / 0.50 / 0.75 |" in page
    for chart in ("benchmarks", "memory"):
        assert (tmp_path / f"images/{chart}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", list(TARGETS))
def test_a_run_begins_with_one_cell_of_each_target(device):
    chosen = selected("large", *cells.DEFAULT_SUITES, *cells.MODEL_SUITES, "--device", device)
    head = chosen[: len(TARGETS[device])]
    assert all(any(map(target.applies_to, head)) for target in TARGETS[device])
    assert chosen[0].suite == "dyrelu"
    assert sorted(map(repr, chosen)) == sorted(map(repr, cells.grid_cells(cells.SUITES, None)))


def test_shards_share_out_the_cells():
    shards = [selected("norm", "--shard", str(index), "3") for index in range(3)]
    assert sorted(str(cell) for shard in shards for cell in shard) == sorted(
        map(str, selected("norm"))
    )


def test_a_run_cut_short_names_the_cells_that_did_not_run(tmp_path, monkeypatch, capsys):
    def measure_one_cell(cell, *_):
        if cell.op != "bn_swish":
            raise KeyboardInterrupt
        return [row(cell, ours=1, eager=3, compiled=3)]

    monkeypatch.setattr(cli, "measure", measure_one_cell)
    code, run = run_cli(tmp_path, "norm", "--dtype", "float32", *TINY)
    assert (code, len(run.rows), len(run.not_run)) == (1, 1, 3)
    text = capsys.readouterr().out
    assert all(f"- norm: {cell}" in text for cell in run.not_run)
    assert "met so far" in text
    assert "**not run**" in text
    assert "3 cases not run" in write_report(tmp_path, "layers")


def test_a_later_file_completes_a_partial_run(tmp_path):
    Run(SETTING, [], not_run=[CELL]).save(tmp_path / "a.json")
    Run(SETTING, [], [row(ours=1)]).save(tmp_path / "b.json")
    assert report.load_runs(sorted(tmp_path.iterdir()))[SETTING].not_run == []


def test_the_docs_show_the_published_results():
    runs = list(report.load_runs(sorted((report.HERE / "results").glob("*.json"))).values())
    pages = [path.read_text("utf-8") for path in (report.HERE.parent / "docs").glob("*.md")]
    places = [name for page in pages for _, name, _ in report.PLACE.findall(page)]
    assert sorted(places) == sorted([*report.TABLES, "commands"])
    assert all(report.filled(page, runs) == page for page in pages)


def test_tf32_is_off_for_the_agreement_check_alone(monkeypatch):
    seen = []

    class Spy(nn.SiLU):
        def forward(self, x):
            seen.append((torch.backends.cudnn.enabled, torch.backends.cudnn.allow_tf32))
            return super().forward(x)

    monkeypatch.setitem(contenders.POINTWISE, "swish", (lambda _: nn.SiLU(), lambda _: Spy()))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        measure.measure(replace(CELL, op="swish", k=None), CPU, ["ours", "eager"], 0, 1, False)
    assert seen[0] == (True, False)
    assert set(seen[1:]) == {(True, True)}


def test_the_products_suite_crosses_the_cublas_threshold():
    def in_cublas(cell):
        layer = contenders.build_layer(cell, "ours")
        return tuple(cell.shape[0] * fc.weight.numel() > 2**24 for fc in (layer.fc1, layer.fc2))

    sides = set(map(in_cublas, selected("products", "--op", "dyrelu_b")))
    assert sides == {(False, False), (False, True), (True, True)}


def test_the_host_suite_times_stacks_against_three_targets(tmp_path):
    code, run = run_cli(tmp_path, "host", "--device", "cpu", "--budget", "0", "--rounds", "1")
    assert code == 0
    assert tables.target_table(run).count(", host") == 3
    peers = {"bn_swish": nn.SiLU, "bn_relu": nn.ReLU, "bn_dyrelu_b": nn.ReLU}
    for cell in selected("host"):
        stacks = contenders.build_contenders(cell)
        assert [type(layer).__name__ for layer in stacks["ours"]] == ["BatchNormAct"] * 20
        assert [type(act) for _, act in stacks.get("relu", stacks["eager"])] == [
            peers[cell.op]
        ] * 20


def test_pinned_blocks_ignore_the_shipped_threshold(tmp_path, monkeypatch, capsys):
    calls_kernels = []

    def backend(graph, _inputs):
        calls_kernels.append("ops.dyrelu_cuda" in graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    names = ["--contenders", "ours", "kernel", "reference"]
    code, _ = run_cli(tmp_path, "compiled", "--op", "hardswish", *names, *TINY)
    assert code == 0
    assert calls_kernels == [False, True, False]
    assert "Kernel wins from" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("speedups", "threshold"),
    [
        ([2, 2, 2], "100 elements"),
        ([0.5, 2, 2], "1,000 elements"),
        ([2, 0.5, 2], "10,000 elements"),
        ([2, 2, 0.5], "no size measured"),
    ],
)
def test_a_threshold_lies_above_every_loss(speedups, threshold):
    rows = [
        row(replace(CELL, shape=(batch, 10, 10)), kernel=1, reference=speedup)
        for batch, speedup in zip([1, 10, 100], speedups, strict=True)
    ]
    assert f"| {threshold} " in tables.threshold_table(rows)


HEADER = """// kPrefetchBytes = 1; is too few.
constexpr int kPrefetchBytesMore = 7;
constexpr std::int64_t kPrefetchBytes = 1 << 3;  // µ
"""

# In place of the benchmarks: a cell takes as many seconds as the imported package's constant says.
STAND_IN_BENCHMARK = """
import json, pathlib, sys, dyrelu_cuda
header = pathlib.Path(dyrelu_cuda.__file__).parents[1] / "csrc/cpu/tuning.h"
value = eval(header.read_text("utf-8").split(" = ")[-1].split(";")[0])
run = json.loads(pathlib.Path(__file__).with_name("run.json").read_text())
run["rows"][0]["seconds"]["ours"] = value
pathlib.Path(sys.argv[sys.argv.index("--out") + 1]).write_text(json.dumps(run))
"""


@pytest.fixture
def stand_in_tree(tmp_path, monkeypatch):
    files = {
        "csrc/cpu/tuning.h": HEADER,
        "dyrelu_cuda/__init__.py": "",
        "benchmarks/__init__.py": "",
        "benchmarks/__main__.py": STAND_IN_BENCHMARK,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    Run(SETTING, [], [row(ours=1)]).save(tmp_path / "benchmarks/run.json")
    monkeypatch.setattr(tune, "ROOT", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_rewriting_changes_one_value_and_nothing_else(stand_in_tree):
    header = constants.header_of("cpu", stand_in_tree)
    constants.rewrite(header, "kPrefetchBytes", "0")
    assert header.read_text("utf-8") == HEADER.replace("1 << 3", "0")
    with pytest.raises(LookupError, match="kPrefetch once"):
        constants.rewrite(header, "kPrefetch", "0")


def test_tuning_times_each_value_in_a_copy_of_its_own(stand_in_tree, capsys):
    args = ["--device", "cpu", "--constant", "kPrefetchBytes", "--values", "4", "broken"]
    assert tune.main([*args, "--", "swish", "--op", "mish"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "| 4 | 1 << 3 (shipped again) |" in printed
    assert "| Mean | | 2.00 | 1.00 |" in printed
    assert printed.endswith("FAILED kPrefetchBytes = broken")
    variants = tune.load_variants(Path("results/tuning.json"))
    assert "NameError" in variants[2].error
    assert variants[0].cells[-3:] == ["swish", "--op", "mish"]
    assert constants.header_of("cpu", stand_in_tree).read_text("utf-8") == HEADER


@pytest.mark.parametrize(
    "args",
    [
        ["--constant", "kNothing"],
        ["--values", "1"],
        ["--constant", "kPrefetchBytes", "--", "--shape", "4x4"],
    ],
)
def test_bad_tuning_options_are_refused(args):
    with pytest.raises(SystemExit, match="2"):
        tune.main(["--device", "cpu", *args])


@pytest.mark.parametrize("device", list(constants.CONSTANTS))
def test_every_listed_constant_has_cells(device):
    assert all(selected(*constant.cells.split()) for constant in constants.CONSTANTS[device])


@pytest.mark.parametrize("device", list(constants.CONSTANTS))
def test_every_listed_constant_is_in_its_header(device):
    header = constants.header_of(device, constants.ROOT)
    assert all(constants.find_definition(header, c.name) for c in constants.CONSTANTS[device])
