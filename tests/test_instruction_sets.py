"""One source serves every instruction set: each runs where it can, and compiles where it cannot."""

import os
import platform
import shutil
import subprocess

import pytest
import torch
from subprocesses import run_pytest

from dyrelu_cuda import loader
from dyrelu_cuda._build.recipe import CSRC, INSTRUCTION_SET_FLAGS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
SUITE = ["main", "ops", "pointwise", "dyrelu", "norm_act", "scale", "random_cases"]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "name"), [("default", "portable"), ("avx2", "AVX2")])
def test_suite_passes_on_narrower_vectors(capability, name):
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("the suite already runs on the portable path")
    result = run_pytest(
        *(f"tests/test_{file}.py" for file in SUITE),
        *("-m", "not cuda and not emulated", "-s"),
        ATEN_CPU_CAPABILITY=capability,
    )
    assert result.returncode == 0, result.stdout[-3000:]
    assert f"Instruction set: {name}\n" in result.stdout


@pytest.mark.parametrize(
    ("compiler", "flags", "instruction"),
    [
        ("g++", INSTRUCTION_SET_FLAGS["AVX512"], "vscalefps"),
        ("g++", (*INSTRUCTION_SET_FLAGS["AVX512"], "-mavx512bf16"), "vcvtneps2bf16"),
        ("aarch64-linux-gnu-g++", (), "fmla\tv"),
    ],
    ids=["AVX-512", "AVX-512 with BF16", "NEON"],
)
def test_compiles_to_vector_instructions(compiler, flags, instruction):
    if not shutil.which(compiler) and not os.environ.get("CI"):
        pytest.skip(f"needs {compiler}")
    recipe = loader.library_recipe("cpu", torch.bfloat16, "Swish")
    common = [flag for flag in recipe.flags if not flag.startswith("-m")]
    command = [compiler, "-std=c++17", *common, *flags, f"-I{CSRC}", "-S", "-o", "-"]
    assert instruction in subprocess.check_output([*command, *recipe.sources], text=True)
