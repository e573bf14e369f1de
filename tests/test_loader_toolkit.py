"""Which CUDA toolkit the loader takes, among stand-ins for nvcc."""

import contextlib
import functools
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from tiny_project import write_script

from dyrelu_cuda._build import toolkit
from dyrelu_cuda.loader import KernelsUnavailableError

PIP = "site-packages/nvidia/cu13"
MIXED_VERSIONS = """echo 'stub.c:13: error: macro "__cudaLaunch" passed 2 arguments'; exit 1"""


@pytest.fixture(autouse=True)
def _hide_real_toolkits(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(toolkit, "_SYSTEM_TOOLKIT", tmp_path / "system")
    monkeypatch.setattr(toolkit, "_search", functools.cache(toolkit._search.__wrapped__))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages")])
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_PATH", raising=False)


def install(root, release="13.0", on_compile="exit 0"):
    version = f'[ "$1" = --version ] && echo release {release}, V{release}.1 && exit'
    write_script(root / "bin/nvcc", f"{version}\n{on_compile}")
    (root / "include").mkdir()
    (root / "include/cuda_runtime.h").touch()
    return root.resolve()


def test_order_of_preference(tmp_path):
    for name in ("system", "path", PIP, "home"):
        root = install(tmp_path / name, "13.1")
        toolkit._search.cache_clear()
        assert toolkit.find_toolkit() == root


def test_other_major_version_is_passed_over(tmp_path):
    install(tmp_path / "home", "12.8")
    matching = install(tmp_path / PIP)
    assert toolkit.find_toolkit() == matching


def test_toolkit_that_cannot_compile_is_passed_over(tmp_path):
    install(tmp_path / PIP, on_compile=MIXED_VERSIONS)
    working = install(tmp_path / "system")
    assert toolkit.find_toolkit() == working


def test_error_says_why_each_was_rejected(tmp_path):
    old = install(tmp_path / "home", "12.8")
    mixed = install(tmp_path / PIP, on_compile=MIXED_VERSIONS)
    headless = write_script(tmp_path / "path/bin/nvcc", "echo release 13.0")
    dead = write_script(tmp_path / "system/bin/nvcc", "exit 1")
    with pytest.raises(KernelsUnavailableError) as caught:
        toolkit.find_toolkit()
    for part in (
        f"{old}/bin/nvcc is CUDA 12.8",
        f'{mixed}/bin/nvcc cannot compile a kernel (stub.c:13: error: macro "__cudaLaunch"',
        f"{headless} has no cuda_runtime.h",
        f"{dead} does not run",
        'pip install "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"',
    ):
        assert part in str(caught.value)


def test_trial_uses_the_host_compiler_in_cc(tmp_path, monkeypatch):
    refusal = '[ "$1 $2" = "-ccbin gcc-12" ] || { echo error: unsupported GNU version; exit 1; }'
    root = install(tmp_path / "home", on_compile=refusal)
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(KernelsUnavailableError, match="Set CC to"):
        toolkit.find_toolkit()
    monkeypatch.setenv("CC", "gcc-12")
    toolkit._search.cache_clear()
    assert toolkit.find_toolkit() == root


@pytest.mark.parametrize("status", [0, 1])
def test_a_process_tries_a_toolkit_once(tmp_path, status):
    install(tmp_path / "home", on_compile=f'echo trial >> "{tmp_path}/calls"; exit {status}')
    for _ in range(2):
        with contextlib.suppress(KernelsUnavailableError):
            toolkit.find_toolkit()
    assert (tmp_path / "calls").read_text() == "trial\n"


def test_conda_toolkit_is_called_where_its_nvcc_really_is(tmp_path):
    root = tmp_path / "home/targets/x86_64-linux"
    nvcc = write_script(
        tmp_path / "home/bin/nvcc", f"echo release 13.0; echo '#$ TOP={root}'; ! [ -L \"$0\" ]"
    )
    install(root)
    (root / "bin/nvcc").unlink()
    (root / "bin/nvcc").symlink_to(nvcc)
    assert toolkit.find_toolkit() == root


def test_architectures_are_those_that_nvcc_lists(tmp_path):
    root = install(tmp_path / "home", on_compile="echo compute_75; echo compute_121")
    assert toolkit.supported_capabilities(root) == {(7, 5), (12, 1)}


def test_full_temporary_folder_is_not_blamed_on_the_toolkit(tmp_path, monkeypatch):
    complaint = "echo 'nvcc fatal   : Failed to preprocess host compiler properties.'; exit 1"
    install(tmp_path / "home", on_compile=complaint)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    with pytest.raises(OSError, match="No space left on device"):
        toolkit.find_toolkit()
