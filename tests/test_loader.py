"""The loader in real processes: races, kills, stale binaries and missing tools."""

import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from tiny_project import TinyProject, finish, write_script

import dyrelu_cuda
from dyrelu_cuda._build.integrity import publish
from dyrelu_cuda._build.toolkit import find_toolkit
from dyrelu_cuda.loader import KernelsUnavailableError

PRINT_ANSWER = "print(loader.load_extension().answer)"
NO_COMPILER = {"CXX": "no-such-compiler"}
COMPILER = os.environ.get("CXX", "c++")


@pytest.fixture
def project(tmp_path):
    return TinyProject(tmp_path)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Four processes that start together on a cold cache: that cache, and their outputs."""
    project = TinyProject(tmp_path_factory.mktemp("first_run"))
    processes = [project.start(PRINT_ANSWER) for _ in range(4)]
    return project.cache, [finish(process) for process in processes]


@pytest.fixture
def warm_project(project, first_run):
    """A project whose core is in the cache."""
    shutil.copytree(first_run[0], project.cache)
    return project


@pytest.fixture(scope="module")
def toolkit():
    try:
        return find_toolkit()
    except KernelsUnavailableError as error:
        pytest.skip(str(error))


def only_warning(result):
    (line,) = [line for line in result.stderr.splitlines() if "RuntimeWarning" in line]
    return line


def test_of_four_processes_one_builds_and_all_load(first_run):
    _, results = first_run
    assert [result.stdout for result in results] == ["42"] * 4
    assert sum(result.stderr.count("compiling dyrelu_core") for result in results) == 1
    assert all(result.stderr.count("dyrelu_cuda:") <= 1 for result in results)


def test_of_four_threads_one_builds_and_all_load(project):
    result = project.run("""
        from concurrent.futures import ThreadPoolExecutor
        modules = list(ThreadPoolExecutor(4).map(loader.kernels_for, ["cpu"] * 4))
        print(len(set(modules)), modules[0].answer)
    """)
    assert result.stdout == "1 42"
    assert result.stderr.count("compiling dyrelu_core") == 1


def test_import_compiles_nothing(project):
    result = project.run("import dyrelu_cuda")
    assert "compiling" not in result.stderr
    assert not project.cache.exists()


def test_warm_load_needs_no_tools_and_writes_nothing(warm_project):
    for lock in warm_project.cache.rglob("*.lock"):
        lock.unlink()

    def modification_times():
        return {path: path.stat().st_mtime_ns for path in warm_project.cache.rglob("*")}

    before = modification_times()
    script = f"{PRINT_ANSWER}; assert 'torch.utils.cpp_extension' not in sys.modules"
    result = warm_project.run(script, PATH="", **NO_COMPILER)
    assert result.stdout == "42"
    assert "dyrelu" not in result.stderr
    assert modification_times() == before


def test_build_follows_one_that_was_killed(project, tmp_path):
    stuck_compiler = write_script(
        tmp_path / "stuck-g++",
        f'case "$*" in *core.cpp*) kill -KILL "$(cat {shlex.quote(str(tmp_path / "pid"))})"; '
        f'exec sleep 600;; esac\nexec {COMPILER} "$@"',
    )
    victim = project.start(
        f"import os, pathlib; pathlib.Path({str(tmp_path / 'pid')!r}).write_text(str(os.getpid()))"
        f"\n{PRINT_ANSWER}",
        CXX=stuck_compiler,
    )
    try:
        finish(victim, expected_status=-signal.SIGKILL)
        assert list(project.cache.glob("*/*.build-*"))
        assert project.run(PRINT_ANSWER).stdout == "42"  # While the orphaned build lives on.
        assert not list(project.cache.glob("*/*.build-*"))
    finally:
        os.killpg(victim.pid, signal.SIGTERM)


def test_changed_header_is_compiled(warm_project):
    (warm_project.csrc / "math/answer.h").write_text("#define ANSWER 43\n")
    assert warm_project.run(PRINT_ANSWER).stdout == "43"


def test_other_torch_version_does_not_load_the_cached_binary(warm_project):
    script = "torch.__version__ = '2.99.0'; print(loader.kernels_for('cpu'))"
    result = warm_project.run(script, **NO_COMPILER)
    assert result.stdout == "None"
    assert "no C++ compiler" in only_warning(result)


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2 or AVX-512"
)
def test_other_instruction_set_does_not_load_the_cached_binary(warm_project):
    script = "print(loader.kernels_for('cpu'))"
    result = warm_project.run(script, ATEN_CPU_CAPABILITY="default", **NO_COMPILER)
    assert result.stdout == "None"
    assert "no C++ compiler" in only_warning(result)


def test_source_edited_during_the_build_is_not_published(project, tmp_path):
    header = shlex.quote(str(project.csrc / "math/answer.h"))
    compiler = write_script(
        tmp_path / "editing-g++", f'echo "#define ANSWER 7" > {header}\nexec {COMPILER} "$@"'
    )
    result = project.run("loader.kernels_for('cpu')", CXX=compiler)
    assert "changed while they were being compiled" in only_warning(result)
    assert not list(project.cache.rglob("*.so"))


def test_builds_without_activation_and_with_a_launcher_in_cxx(project, tmp_path):
    """PATH has the system's tools, but no ninja and nothing of the virtual environment."""
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("as", "ld", "env", *shlex.split(COMPILER)):
        if (program := shutil.which(name)) and not Path(name).is_absolute():
            (tools / name).symlink_to(program)
    result = project.run(PRINT_ANSWER, PATH=tools, CXX=f"env {COMPILER}")
    assert result.stdout == "42"


def test_first_error_is_kept_and_reported_once(project):
    (project.csrc / "math/answer.h").write_text("#error planted mistake\n")
    result = project.run("""
        import os, pytest
        assert [loader.kernels_for("cpu") for _ in range(2)] == [None, None]
        with pytest.raises(RuntimeError, match="planted mistake"):
            loader.load_extension()
        os.environ["DYRELU_REQUIRE_KERNELS"] = "1"
        with pytest.raises(RuntimeError, match="planted mistake"):
            loader.kernels_for("cpu")
    """)
    (log,) = project.cache.rglob("*.log")
    assert "planted mistake" in log.read_text()
    assert "planted mistake" in only_warning(result)
    assert str(log) in only_warning(result)
    assert result.stderr.count("compiling dyrelu_core") == 1


def test_unwritable_cache_names_the_cure(project, tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder below a file.
    result = project.run("loader.kernels_for('cpu')", TORCH_EXTENSIONS_DIR=tmp_path / "file/cache")
    assert "Set TORCH_EXTENSIONS_DIR to a writable folder" in only_warning(result)


def test_full_disk_under_the_compiler_is_named(project, tmp_path):
    compiler = write_script(
        tmp_path / "full-g++",
        f'case "$*" in *.cpp*) exec {COMPILER} -x c++ -S /dev/null -o - > /dev/full;; esac\n'
        f'exec {COMPILER} "$@"',
    )
    warning = only_warning(project.run("loader.kernels_for('cpu')", CXX=compiler))
    assert "A disk is full (No space left on device)" in warning
    assert str(project.cache) in warning


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data.replace(b"answer", b"ANSWER")],
    ids=["cut short", "altered"],
)
def test_damaged_binary_is_rebuilt(warm_project, damage):
    (library,) = warm_project.cache.rglob("*.so")
    library.write_bytes(damage(library.read_bytes()))
    result = warm_project.run(PRINT_ANSWER)
    assert result.stdout == "42"
    assert "compiling dyrelu_core" in result.stderr


def test_damaged_prebuilt_binary_gives_way_to_the_cache(warm_project):
    prebuilt = warm_project.root / "dyrelu_cuda/_prebuilt"
    (library,) = shutil.copytree(warm_project.cache / "dyrelu_cuda", prebuilt).rglob("*.so")
    os.truncate(library, library.stat().st_size // 2)
    assert warm_project.run(PRINT_ANSWER, **NO_COMPILER).stdout == "42"


def test_binary_that_does_not_load_names_the_folder_to_delete(warm_project, tmp_path):
    (library,) = warm_project.cache.rglob("*.so")
    (tmp_path / "foreign").write_text("built for another system")
    publish(tmp_path / "foreign", library)
    result = warm_project.run("loader.kernels_for('cpu')")
    assert f"Delete {library.parent}" in only_warning(result)


def test_other_device_type_warns_once_and_builds_nothing(project):
    result = project.run("print([loader.kernels_for('mps') for _ in range(2)])")
    assert result.stdout == "[None, None]"
    assert "no kernels for this 'mps' device" in only_warning(result)
    assert not project.cache.exists()


def test_pickled_model_runs_without_a_compiler(project, tmp_path):
    model = dyrelu_cuda.DyReLUB(8)
    torch.nn.init.normal_(model.fc2.weight)
    x = torch.randn(2, 8, 5, 5)
    torch.save((model, x, model(x).detach()), tmp_path / "model.pt")
    script = """
        model, x, expected = torch.load("../model.pt", weights_only=False)
        torch.testing.assert_close(model(x), expected)
        model(x).sum().backward()
    """
    warning = only_warning(project.run(script, **NO_COMPILER))
    assert "no C++ compiler named 'no-such-compiler'" in warning
    assert "Install GCC or Clang" in warning


def test_cuda_kernels_are_built_on_demand_and_joined(warm_project, toolkit, tmp_path):
    """Through a wrapper script for nvcc, from which torch would guess the wrong toolkit."""
    wrapper = write_script(
        tmp_path / "wrapper/bin/nvcc", f'exec {shlex.quote(str(toolkit / "bin/nvcc"))} "$@"'
    )
    result = warm_project.run(
        """
        assert not hasattr(loader.kernels_for("cpu"), "joined")
        core = loader.load_extension()
        assert loader.kernels_for("cuda") is core
        print(core.joined[0], core.joined[1] // 1000)
        """,
        TORCH_CUDA_ARCH_LIST="9.0",
        CUDA_HOME=wrapper.parent.parent,
    )
    assert result.stdout == f"cuda {torch.version.cuda.partition('.')[0]}"
    (library,) = warm_project.cache.rglob("dyrelu_gpu.so")
    assert b"sm_90" in library.read_bytes()


@pytest.mark.usefixtures("toolkit")
def test_cuda_kernels_build_with_a_glibc_that_declares_rsqrt(warm_project, tmp_path):
    """The header stands in for glibc 2.42's."""
    (tmp_path / "glibc/bits").mkdir(parents=True)
    (tmp_path / "glibc/bits/mathcalls.h").write_text("""
        #include_next <bits/mathcalls.h>
        #if !defined __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 || __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
        double rsqrt(double) noexcept(true);
        #endif
    """)
    variables = {"CPLUS_INCLUDE_PATH": tmp_path / "glibc", "DYRELU_REQUIRE_KERNELS": "1"}
    assert warm_project.run(PRINT_ANSWER, TORCH_CUDA_ARCH_LIST="9.0", **variables).stdout == "42"
    assert list(warm_project.cache.rglob("dyrelu_gpu.so"))


@pytest.mark.usefixtures("toolkit")
def test_failed_cuda_build_leaves_the_cpu_kernels(warm_project):
    (warm_project.csrc / "cuda/kernel.cu").write_text("#error planted mistake\n")
    result = warm_project.run(
        """
        import os, pytest
        assert loader.load_extension() is loader.kernels_for("cpu")
        assert loader.kernels_for("cuda") is None
        os.environ["DYRELU_REQUIRE_KERNELS"] = "1"
        with pytest.raises(RuntimeError, match="planted mistake"):
            loader.load_extension()
        print(loader.kernels_for("cpu").answer)
        """,
        TORCH_CUDA_ARCH_LIST="9.0",
    )
    assert result.stdout == "42"
    assert "planted mistake" in only_warning(result)


@pytest.mark.skipif(torch.version.cuda is None, reason="torch was built without CUDA")
@pytest.mark.parametrize(
    ("nvcc_output", "cause"), [(None, "there is no nvcc"), ("release 9.2, V9.2.88", "is CUDA 9.2")]
)
def test_missing_or_mismatched_toolkit_leaves_the_cpu_kernels(
    warm_project, tmp_path, nvcc_output, cause
):
    if nvcc_output:
        write_script(tmp_path / "cuda/bin/nvcc", f"echo {nvcc_output}")
    script = f"""
        from dyrelu_cuda._build import toolkit
        toolkit._SYSTEM_TOOLKIT = toolkit.Path({str(tmp_path / "cuda")!r})
        toolkit._pip_toolkits = lambda major: []
        {PRINT_ANSWER}
    """
    # Any program will do for CXX: the search for a toolkit fails before it is run.
    variables = {"PATH": "", "CUDA_HOME": "", "CUDA_PATH": "", "CXX": sys.executable}
    result = warm_project.run(script, TORCH_CUDA_ARCH_LIST="9.0", **variables)
    assert result.stdout == "42"
    assert cause in only_warning(result)
    assert f"Install CUDA toolkit {torch.version.cuda}" in only_warning(result)
