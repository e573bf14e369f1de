"""The loader in real processes: races, kills, stale binaries and missing tools."""

import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from tiny_project import TinyProject, finish, only_warning, write_script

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
    folder = project.cache.parent
    calls = shlex.quote(str(folder / "compiler calls"))
    compiler = write_script(folder / "g++", f'echo "$@" >> {calls}\nexec {COMPILER} "$@"')
    processes = [project.start(PRINT_ANSWER, CXX=compiler) for _ in range(4)]
    return project.cache, [finish(process) for process in processes]


@pytest.fixture
def warm_project(project, first_run):
    """A project whose core and CPU libraries are in the cache."""
    shutil.copytree(first_run[0], project.cache)
    return project


@pytest.fixture(scope="module")
def toolkit():
    try:
        return find_toolkit()
    except KernelsUnavailableError as error:
        pytest.skip(str(error))


def test_four_processes_compile_everything_once_and_all_load(first_run):
    _, results = first_run
    assert [result.stdout for result in results] == ["42"] * 4
    calls = (first_run[0].parent / "compiler calls").read_text()
    assert calls.count("ops/core.cpp") == 1
    assert calls.count("library/cpu.cpp") == len(list(first_run[0].rglob("dyrelu_cpu_*.so"))) == 8
    assert all(result.stderr.count("dyrelu_cuda:") <= 1 for result in results)


@pytest.mark.slow
def test_of_four_threads_one_builds_and_all_load(project):
    result = project.run("""
        from concurrent.futures import ThreadPoolExecutor
        kernels = list(ThreadPoolExecutor(4).map(swish, ["cpu"] * 4))
        print(len(set(map(id, kernels))), *kernels[0])
    """)
    assert result.stdout == "1 cpu float Swish"
    assert result.stderr.count("compiling") == 1


def test_call_compiles_only_what_it_needs(project):
    result = project.run("""
        print(*swish())
        print(*loader.kernels_for("cpu", torch.bfloat16, "MaxAffine<2>"))
    """)
    assert result.stdout.splitlines() == ["cpu float Swish", "cpu BFloat16 MaxAffine<2>"]
    assert "compiling dyrelu_core and 1 more" in result.stderr
    assert result.stderr.count("compiling") == 2
    built = {library.stem for library in project.cache.rglob("*.so")}
    assert built == {"dyrelu_core", "dyrelu_cpu_float_Swish", "dyrelu_cpu_BFloat16_MaxAffine_2"}


def test_without_a_compiler_cached_libraries_load_and_the_rest_warn_once(warm_project):
    script = """
        print([loader.kernels_for("cpu", torch.float32, name) for name in ("Mish", "Relu", "Mish")])
        print(*swish(dtype=torch.float16))
    """
    result = warm_project.run(script, **NO_COMPILER)
    assert result.stdout.splitlines() == ["[None, None, None]", "cpu Float16 Swish"]
    assert "no C++ compiler" in only_warning(result)
    assert "compiling" not in result.stderr


@pytest.mark.slow
def test_one_compiler_error_in_many_libraries_warns_once(warm_project):
    (warm_project.csrc / "library/cpu.cpp").write_text("#error planted mistake\n")
    result = warm_project.run("""
        import pytest
        print(swish(), swish(dtype=torch.float64), loader.load_core().answer)
        with pytest.raises(RuntimeError, match="planted mistake"):
            loader.load_extension()
    """)
    assert result.stdout == "None None 42"
    assert "planted mistake" in only_warning(result)


@pytest.mark.slow
def test_header_changed_under_a_running_program_is_refused(warm_project):
    result = warm_project.run("""
        from pathlib import Path
        before = swish()
        Path("csrc/math/answer.h").write_text("#define ANSWER 43")
        print(swish() is before, swish(dtype=torch.float64))
    """)
    assert result.stdout == "True None"
    assert "changed since this program loaded them" in only_warning(result)


@pytest.mark.slow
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
    script = f"{PRINT_ANSWER}; assert swish() and 'torch.utils.cpp_extension' not in sys.modules"
    result = warm_project.run(script, PATH="", **NO_COMPILER)
    assert result.stdout == "42"
    assert "dyrelu" not in result.stderr
    assert modification_times() == before


@pytest.mark.slow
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


@pytest.mark.slow
def test_changed_header_is_compiled(warm_project):
    (warm_project.csrc / "math/answer.h").write_text("#define ANSWER 43\n")
    assert warm_project.run(PRINT_ANSWER).stdout == "43"


@pytest.mark.slow
def test_other_torch_version_does_not_load_the_cached_binary(warm_project):
    script = "torch.__version__ = '2.99.0'; print(swish())"
    result = warm_project.run(script, **NO_COMPILER)
    assert result.stdout == "None"
    assert "no C++ compiler" in only_warning(result)


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2 or AVX-512"
)
@pytest.mark.slow
def test_other_instruction_set_does_not_load_the_cached_binary(warm_project):
    script = "print(swish())"
    result = warm_project.run(script, ATEN_CPU_CAPABILITY="default", **NO_COMPILER)
    assert result.stdout == "None"
    assert "no C++ compiler" in only_warning(result)


@pytest.mark.slow
def test_source_edited_during_the_build_is_not_published(project, tmp_path):
    header = shlex.quote(str(project.csrc / "math/answer.h"))
    compiler = write_script(
        tmp_path / "editing-g++", f'echo "#define ANSWER 7" > {header}\nexec {COMPILER} "$@"'
    )
    result = project.run("swish()", CXX=compiler, MAX_JOBS=1)
    assert "changed while they were being compiled" in only_warning(result)
    assert not list(project.cache.rglob("dyrelu_core.so"))


@pytest.mark.slow
def test_builds_without_activation_and_with_a_launcher_in_cxx(project, tmp_path):
    """PATH has the system's tools, but no ninja and nothing of the virtual environment."""
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("as", "ld", "env", *shlex.split(COMPILER)):
        if (program := shutil.which(name)) and not Path(name).is_absolute():
            (tools / name).symlink_to(program)
    result = project.run(PRINT_ANSWER, PATH=tools, CXX=f"env {COMPILER}")
    assert result.stdout == "42"


@pytest.mark.slow
def test_first_error_is_kept_and_reported_once(project):
    (project.csrc / "math/answer.h").write_text("#error planted mistake\n")
    result = project.run("""
        import os, pytest
        assert [swish(), swish(), swish(dtype=torch.float64)] == [None] * 3
        with pytest.raises(RuntimeError, match="planted mistake"):
            loader.load_extension()
        os.environ["DYRELU_REQUIRE_KERNELS"] = "1"
        with pytest.raises(RuntimeError, match="planted mistake"):
            swish(dtype=torch.float16)
    """)
    (log,) = project.cache.rglob("dyrelu_core*.log")
    assert "planted mistake" in log.read_text()
    assert "planted mistake" in only_warning(result)
    assert str(log) in only_warning(result)
    assert result.stderr.count("compiling") == 1


@pytest.mark.slow
def test_unwritable_cache_names_the_cure(project, tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder below a file.
    result = project.run("swish()", TORCH_EXTENSIONS_DIR=tmp_path / "file/cache")
    assert "Set TORCH_EXTENSIONS_DIR to a writable folder" in only_warning(result)


@pytest.mark.slow
def test_full_disk_under_the_compiler_is_named(project, tmp_path):
    compiler = write_script(
        tmp_path / "full-g++",
        f'case "$*" in *.cpp*) exec {COMPILER} -x c++ -S /dev/null -o - > /dev/full;; esac\n'
        f'exec {COMPILER} "$@"',
    )
    warning = only_warning(project.run("swish()", CXX=compiler))
    assert "A disk is full (No space left on device)" in warning
    assert str(project.cache) in warning


def test_binaries_cut_short_are_rebuilt(warm_project):
    for name in ("dyrelu_core", "dyrelu_cpu_float_Swish"):
        (library,) = warm_project.cache.rglob(f"{name}.so")
        os.truncate(library, library.stat().st_size // 2)
    result = warm_project.run(f"{PRINT_ANSWER}; print(*swish())")
    assert result.stdout.splitlines() == ["42", "cpu float Swish"]
    assert "compiling dyrelu_core and 1 more" in result.stderr


@pytest.mark.parametrize("name", ["dyrelu_core", "dyrelu_cpu_float_Swish"])
@pytest.mark.slow
def test_binary_that_does_not_load_names_the_folder_to_delete(warm_project, tmp_path, name):
    (library,) = warm_project.cache.rglob(f"{name}.so")
    (tmp_path / "foreign").write_text("built for another system")
    publish(tmp_path / "foreign", library)
    assert f"Delete {library.parent}" in only_warning(warm_project.run("swish()"))


@pytest.mark.slow
def test_other_device_type_warns_once_and_builds_nothing(project):
    result = project.run("print([swish('mps'), swish('mps', torch.float16)])")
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


def test_cuda_kernels_are_built_on_demand(warm_project, toolkit, tmp_path):
    """Through a wrapper script for nvcc, from which torch would guess the wrong toolkit."""
    wrapper = write_script(
        tmp_path / "wrapper/bin/nvcc", f'exec {shlex.quote(str(toolkit / "bin/nvcc"))} "$@"'
    )
    result = warm_project.run(
        """
        version, description = loader.kernels_for("cuda", torch.float16, "Pair<1, 2>")
        print(version // 1000, description)
        """,
        TORCH_CUDA_ARCH_LIST="9.0",
        CUDA_HOME=wrapper.parent.parent,
    )
    assert result.stdout == f"{torch.version.cuda.partition('.')[0]} Float16 Pair<1, 2>"
    (module,) = warm_project.cache.rglob("dyrelu_gpu.so")
    (library,) = warm_project.cache.rglob("dyrelu_cuda_*.so")
    for binary in (module, library):
        assert b"sm_90" in binary.read_bytes()
        assert b"libcudart.so" in binary.read_bytes()

    script = "print(loader.kernels_for('cuda', torch.float16, 'Pair<1, 2>')[1])"
    script = f"import subprocess; del subprocess.Popen; {script}"  # Not even nvcc --version.
    assert warm_project.run(script, TORCH_CUDA_ARCH_LIST="9.0").stdout == "Float16 Pair<1, 2>"


@pytest.mark.usefixtures("toolkit")
@pytest.mark.slow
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
    result = warm_project.run("print(swish('cuda')[1])", TORCH_CUDA_ARCH_LIST="9.0", **variables)
    assert result.stdout == "float Swish"


@pytest.mark.usefixtures("toolkit")
@pytest.mark.slow
def test_load_extension_builds_for_a_gpu_that_nvcc_does_not_know(warm_project):
    warm_project.set_functors(("Swish",))
    result = warm_project.run(PRINT_ANSWER, TORCH_CUDA_ARCH_LIST="99.0", DYRELU_REQUIRE_KERNELS=1)
    assert result.stderr.count("dyrelu_cuda:") == 1
    assert len(list(warm_project.cache.glob("*/*-99.0/*.so"))) == 1 + 4


@pytest.mark.usefixtures("toolkit")
@pytest.mark.slow
def test_failed_cuda_build_leaves_the_cpu_kernels(warm_project):
    for source in ("cuda/kernel.cu", "library/cuda.cu"):
        (warm_project.csrc / source).write_text("#error planted mistake\n")
    result = warm_project.run(
        """
        import os, pytest
        assert loader.load_extension() is loader.load_core()
        assert swish("cuda") is None
        os.environ["DYRELU_REQUIRE_KERNELS"] = "1"
        with pytest.raises(RuntimeError, match="planted mistake"):
            loader.load_extension()
        print(*swish())
        """,
        TORCH_CUDA_ARCH_LIST="9.0",
    )
    assert result.stdout == "cpu float Swish"
    assert "planted mistake" in only_warning(result)


@pytest.mark.skipif(torch.version.cuda is None, reason="torch was built without CUDA")
@pytest.mark.parametrize(
    ("nvcc_output", "cause"), [(None, "there is no nvcc"), ("release 9.2, V9.2.88", "is CUDA 9.2")]
)
@pytest.mark.slow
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
