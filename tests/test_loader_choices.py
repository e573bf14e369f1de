"""What the loader decides before it compiles: cache key, flags and architectures."""

import shutil
from dataclasses import replace

import pytest
import torch

from dyrelu_cuda import loader
from dyrelu_cuda._build import architectures, cache
from dyrelu_cuda._build.integrity import publish
from dyrelu_cuda._build.key import cache_key
from dyrelu_cuda.loader import KernelsUnavailableError, Recipe

FILES = {
    "src/main.cpp": '#include "beside.h"\n#include <kernel.cu>\n',
    "src/beside.h": "",
    "include/kernel.cu": '#include "../src/table.inc"\n',
    "src/table.inc": "",
}


def recipe_in(folder):
    return Recipe("tiny", (folder / "src/main.cpp",), include_dirs=(folder / "include",))


@pytest.fixture
def recipe(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return recipe_in(tmp_path)


@pytest.fixture
def set_gpus(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return lambda *gpus: monkeypatch.setattr(architectures, "visible_gpus", lambda: list(gpus))


@pytest.mark.parametrize("name", FILES)
def test_key_covers_every_file_that_is_included(recipe, tmp_path, name):
    before = cache_key(recipe)
    (tmp_path / name).write_text(FILES[name] + "// edited\n")
    assert cache_key(recipe) != before


def test_key_ignores_a_header_that_is_not_included(recipe, tmp_path):
    before = cache_key(recipe)
    (tmp_path / "include/other.h").write_text("// new\n")
    assert cache_key(recipe) == before


def test_only_an_extension_depends_on_the_torch_version(recipe, monkeypatch):
    library = replace(recipe, is_extension=False)
    before = cache_key(recipe), cache_key(library)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert cache_key(recipe) != before[0]
    assert cache_key(library) == before[1]


@pytest.mark.parametrize("field", ["flags", "link_flags", "nvcc_flags", "architectures"])
def test_key_covers_every_option(recipe, field):
    assert cache_key(replace(recipe, **{field: ("other",)})) != cache_key(recipe)


def test_key_covers_the_python_abi(recipe, monkeypatch):
    before = cache_key(recipe)
    monkeypatch.setattr("dyrelu_cuda._build.key.EXTENSION_SUFFIXES", [".cpython-399t.so"])
    assert cache_key(recipe) != before


def test_key_ignores_where_the_sources_are(recipe, tmp_path, tmp_path_factory):
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "copy")
    assert cache_key(recipe_in(copy)) == cache_key(recipe)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("DEFAULT", []), ("SVE256", []), ("AVX2", ["-mavx2"]), ("AVX512", ["-mavx2", "-mavx512f"])],
)
def test_instruction_set_follows_torch(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    for recipe in (loader.core_recipe(), loader.library_recipe("cpu", torch.float32, "Swish")):
        assert [flag for flag in recipe.flags if flag in ("-mavx2", "-mavx512f")] == expected


@pytest.mark.parametrize(
    ("variable", "gpus", "expected"),
    [
        ("", [], ()),
        ("", [(9, 0), (8, 6), (9, 0)], ("8.6", "9.0")),
        ("native", [(8, 9)], ("8.9",)),
        ("", [(13, 0)], ("13.0",)),
        ("9.0+PTX; 7.5 8.0;", [(8, 6)], ("7.5", "8.0", "9.0+PTX")),
        ("Ampere", [], ("8.0", "8.6+PTX")),
    ],
)
def test_architectures(monkeypatch, set_gpus, variable, gpus, expected):
    set_gpus(*gpus)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", variable)
    assert loader.gpu_architectures() == expected


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("8.6", ["86,code=sm_86"]),
        ("9.0a 8.0+PTX", ["90a,code=sm_90a", "80,code=sm_80", "80,code=compute_80"]),
        ("8.9", ["86,code=sm_86", "86,code=compute_86"]),
        ("9.0 10.0a 12.0", ["90,code=sm_90", "90,code=compute_90"]),
    ],
)
def test_gpu_that_nvcc_does_not_know_gets_ptx(wanted, expected):
    flags = architectures.gencode_flags(wanted.split(), supported=[(8, 0), (9, 0), (8, 6)])
    assert flags == [f"-gencode=arch=compute_{flag}" for flag in expected]


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("sm_90", "'sm_90' is not a GPU architecture"),
        ("7.0", "no longer supports architecture 7.0"),
    ],
)
def test_architecture_that_cannot_be_built_is_refused(wanted, message):
    with pytest.raises(KernelsUnavailableError, match=message):
        architectures.gencode_flags([wanted], supported=[(7, 5)])


@pytest.mark.parametrize(
    ("built_for", "gpu", "expected"),
    [
        ("8.0", (8, 6), True),
        ("8.6", (8, 0), False),
        ("8.6", (9, 0), False),
        ("8.6+PTX", (9, 0), True),
        ("9.0+PTX", (8, 6), False),
        ("9.0a", (9, 0), True),
        ("10.0a+PTX", (10, 3), False),
        ("10.0f+PTX", (12, 0), False),
    ],
)
def test_which_gpus_run_a_binary(built_for, gpu, expected):
    assert architectures.runs_on([built_for], gpu) is expected


def test_list_that_leaves_out_the_gpu_is_refused(monkeypatch, set_gpus):
    set_gpus((9, 0))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    with pytest.raises(KernelsUnavailableError, match=r"leaves out this GPU \(9\.0\)"):
        architectures.check_request_covers_a_gpu()


@pytest.mark.parametrize(("gpu", "served"), [((8, 6), True), ((7, 5), False), ((10, 0), False)])
def test_prebuilt_binary_serves_the_gpus_it_covers(monkeypatch, set_gpus, tmp_path, gpu, served):
    set_gpus(gpu)
    monkeypatch.setattr(cache, "PREBUILT_FOLDER", tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "empty"))
    current = replace(loader.gpu_recipe(), architectures=("8.0", "9.0"))
    stale = replace(current, architectures=("7.5", "8.0"), nvcc_flags=("-O0",))
    for prebuilt in (current, stale):
        (tmp_path / "built").touch()
        publish(tmp_path / "built", cache.library_path(tmp_path, prebuilt))
    expected = cache.library_path(tmp_path, current) if served else None
    assert cache.find(loader.gpu_recipe()) == expected
