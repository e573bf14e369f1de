"""The emulator catches what it is relied on to catch, and counts what a GPU would launch."""

import shutil
import subprocess
from pathlib import Path

import backends
import pytest
import torch
from cases import LAYOUTS, make, random_input
from subprocesses import run_pytest

from dyrelu_cuda._build.recipe import CSRC

pytestmark = pytest.mark.emulated


def sanitized():
    """The environment that puts the ops, the CPU kernels and the emulator under ASan and UBSan."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "DYRELU_TEST_SANITIZED": "1",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }


@pytest.mark.slow
def test_op_suite_under_address_and_undefined_behaviour_sanitizers():
    backends.skip_without_toolkit()
    files = [
        f"tests/test_{name}.py"
        for name in ("ops", "dyrelu", "norm_act", "bad_input", "random_cases")
    ]
    selection = ["-m", "not cuda", "-k", "not reversed", "--capture=sys"]
    result = run_pytest(*files, *selection, **sanitized())
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]


DEFECTS = {
    "barrier after the parameters": (
        "cuda/channels_last.cuh",
        "  __syncthreads();\n",
        "",
    ),
    "barrier in the reduction": (
        "cuda/collectives.cuh",
        "values[i];\n  __syncthreads();",
        "values[i];",
    ),
    "barrier before a product": (
        "cuda/product.cuh",
        "(staged_right);\n      __syncthreads();",
        "(staged_right);",
    ),
    "one element past the row": (
        "cuda/planar.cuh",
        "(begin - at, end - at)",
        "(begin - at, end - at + 1)",
    ),
    # This one changes no result: the elements that it reads are ignored.
    "one pack past the tensor": (
        "cuda/planar.cuh",
        "<= s.shape.elements()",
        "<= s.shape.elements() + kPack",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("defect", DEFECTS)
def test_planted_defect_is_caught(defect, tmp_path):
    backends.skip_without_toolkit()
    csrc = Path(shutil.copytree(CSRC, tmp_path / "csrc"))
    file, right, wrong = DEFECTS[defect]
    source = (csrc / file).read_text()
    assert source.count(right) == 1
    (csrc / file).write_text(source.replace(right, wrong))

    silent = defect == "one pack past the tensor"
    selection = "loops_edges and emulated and float32 and dyrelu_b"
    environment = {"DYRELU_TEST_CSRC": str(csrc), **(sanitized() if silent else {})}
    result = run_pytest("tests/test_ops.py", "-k", selection, "--capture=sys", **environment)
    report = result.stdout + result.stderr
    assert result.returncode != 0
    assert ("heap-buffer-overflow" if silent else "is off by") in report, report[-3000:]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 192, 14, 14), (2, 8, 100, 152)])
@pytest.mark.parametrize(
    ("name", "launches"), [("dyrelu_a", (4, 5)), ("dyrelu_b", (4, 5)), ("bn_swish", (3, 3))]
)
def test_a_sum_that_is_split_to_fill_the_device_costs_no_launch(name, launches, shape, layout):
    assert count_launches(name, shape, layout) == launches


def test_launches_of_dyrelu_c():
    """The softmax each way, and the sum over samples for the attention's weight."""
    assert count_launches("dyrelu_c", (2, 16, 7, 7), "channels_last") == (5, 7)


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("gn_swish", (3, 4)),
        ("bn_dyrelu_b", (5, 6)),
        ("squeeze_excite", (4, 5)),
    ],
)
def test_launches_of_chains(name, launches):
    """A BatchNorm's batch counter takes none of its own."""
    assert count_launches(name, (2, 16, 7, 7), "planar") == launches


def count_launches(name, shape, layout):
    module, x = make(name, shape), random_input(shape, layout).requires_grad_()
    with backends.using("emulated"), torch.profiler.profile() as profile:
        y = module(x)
        forward = len(backends.load_emulator().launches())
        torch.autograd.grad(y, [x, *module.parameters()], x.detach())
        backward = len(backends.load_emulator().launches()) - forward
    launched_by_aten = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert launched_by_aten <= {"aten::empty", "aten::empty_strided", "aten::detach"}
    return forward, backward
