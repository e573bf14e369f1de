"""Plain libraries, built in this process: the cache, damage and parallel jobs."""

import ctypes
import shlex
import shutil
from dataclasses import replace

import pytest
from tiny_project import write_script

from dyrelu_cuda import loader
from dyrelu_cuda._build import builder, cache


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "my cache"))
    monkeypatch.setattr(cache, "PREBUILT_FOLDER", tmp_path / "prebuilt")
    source = tmp_path / "my source.cpp"
    source.write_text('extern "C" int answer() { return ANSWER; }\n')
    return loader.Recipe("tiny", (source,), flags=("-DANSWER=(40 + 2)",), is_extension=False)


def test_library_is_built_once(recipe, monkeypatch):
    library = loader.build(recipe)
    assert ctypes.CDLL(library).answer() == 42
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert loader.build(recipe) == library


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        pytest.param(".so", lambda data: data[:-1], id="cut short"),
        pytest.param(".so", lambda data: data.replace(b"answer", b"ANSWER"), id="altered"),
        pytest.param(".sha256", lambda data: b"", id="no checksum"),
    ],
)
def test_damaged_library_is_rebuilt(recipe, capsys, suffix, damage):
    file = loader.build(recipe).with_suffix(suffix)
    file.write_bytes(damage(file.read_bytes()))
    assert ctypes.CDLL(loader.build(recipe)).answer() == 42
    assert capsys.readouterr().err.count("compiling tiny") == 2


def test_prebuilt_library_comes_first_unless_it_is_damaged(recipe):
    cached = loader.build(recipe)
    shutil.copytree(loader.cache_folder(), cache.PREBUILT_FOLDER)
    prebuilt = loader.build(recipe)
    assert prebuilt.is_relative_to(cache.PREBUILT_FOLDER)
    prebuilt.write_bytes(b"\x7fELF")
    assert loader.build(recipe) == cached


@pytest.mark.parametrize(("jobs", "order"), [("1", "start end start end"), ("2", "start start")])
def test_max_jobs_sets_how_many_compile_at_once(recipe, tmp_path, monkeypatch, jobs, order):
    """Each compiler waits until `jobs` have started, and gives up after 30 s."""
    events = shlex.quote(str(tmp_path / "events"))
    script = f"""
        echo start >> {events}
        for _ in $(seq 300); do [ $(grep -c start {events}) -ge {jobs} ] && break; sleep 0.1; done
        c++ "$@" && echo end >> {events}
    """
    monkeypatch.setenv("CXX", str(write_script(tmp_path / "g++", script)))
    monkeypatch.setenv("MAX_JOBS", jobs)
    builder.build_into(tmp_path / "out", [recipe, replace(recipe, name="other")])
    assert " ".join((tmp_path / "events").read_text().split()).startswith(order)
