"""The package as pip installs it, used from outside the checkout. Nothing is downloaded."""

import os
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from tiny_project import ROOT, TIMEOUT_SECONDS, TinyProject, copy_project, finish

pytestmark = pytest.mark.slow

NO_COMPILER = {"CXX": "no-such-compiler"}


def run(*command, cwd, env=None):
    result = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def build_without_torch(kind, source, output):
    """Builds an sdist or a wheel as pip's isolated build does."""
    script = (
        "import sys; sys.modules['torch'] = None; from setuptools import build_meta; "
        f"build_meta.build_{kind}({str(output)!r})"
    )
    run(sys.executable, "-c", script, cwd=source)
    (archive,) = output.iterdir()
    return archive


def pip_install(requirement, target, env=None):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target")
    command = (sys.executable, "-m", "pip", "install", *options, target, requirement)
    run(*command, cwd=target.parent, env=env)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The real package's wheel, by way of its sdist."""
    folder = tmp_path_factory.mktemp("wheel")
    copy_project(folder / "checkout")
    sdist = build_without_torch("sdist", folder / "checkout", folder / "sdist")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "unpacked", filter="data")
    (source,) = (folder / "unpacked").iterdir()
    return build_without_torch("wheel", source, folder / "dist")


def test_wheel_is_pure_and_ships_every_source(wheel):
    sources = [path for path in ROOT.glob("csrc/**/*.*") if not path.name.startswith(".")]
    modules = [*ROOT.glob("dyrelu_cuda/**/*.py"), *ROOT.glob("dyrelu_cuda/**/*.h")]
    modules += [ROOT / "dyrelu_cuda/py.typed"]
    expected = {f"dyrelu_cuda/{path.relative_to(ROOT)}" for path in sources}
    expected |= {str(path.relative_to(ROOT)) for path in modules}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert wheel.name.endswith("-py3-none-any.whl")


def test_cuda_extra_follows_torchs_pin_and_pytest_is_optional(wheel):
    (distribution,) = distributions(path=[str(wheel)])
    requirements = [Requirement(line) for line in distribution.requires]
    by_name = {requirement.name: requirement for requirement in requirements}
    assert by_name["cuda-toolkit"].marker.evaluate({"extra": "cuda", "sys_platform": "linux"})
    assert by_name["cuda-toolkit"].extras >= {"nvcc", "crt", "nvvm", "cccl"}
    assert not by_name["cuda-toolkit"].specifier
    assert not by_name["pytest"].marker.evaluate({"extra": ""})


def test_installed_wheel_runs_the_kernels(wheel, tmp_path):
    pip_install(wheel, tmp_path / "site")
    script = (
        "import torch, dyrelu_cuda; torch.manual_seed(0); x = torch.randn(2, 8, 5, 5); "
        "assert torch.equal(dyrelu_cuda.DyReLUB(8)(x), x.relu()); print(dyrelu_cuda.__file__)"
    )
    env = os.environ | {"DYRELU_REQUIRE_KERNELS": "1"}
    location = run(sys.executable, "-c", script, cwd=tmp_path / "site", env=env)
    assert location == str(tmp_path / "site/dyrelu_cuda/__init__.py")


def test_wheel_drops_a_source_that_was_removed_since_the_last_build(tmp_path):
    project = TinyProject(tmp_path)
    build_without_torch("wheel", project.root, tmp_path / "first")
    (project.csrc / "ops/core.cpp").rename(project.csrc / "ops/renamed.cpp")
    with zipfile.ZipFile(build_without_torch("wheel", project.root, tmp_path / "second")) as wheel:
        names = [name for name in wheel.namelist() if "/ops/" in name]
    assert names == ["dyrelu_cuda/csrc/ops/renamed.cpp"]


def test_ahead_of_time_build_from_a_git_url_loads_until_it_is_stale(tmp_path):
    project = TinyProject(tmp_path)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    # Under a git hook, these variables would point the commands below at the real repository.
    env = {name: value for name, value in project.environment().items() if name[:4] != "GIT_"}
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Tiny"]):
        run(*git, *command, cwd=project.root, env=env)
    site = tmp_path / "site packages"
    pip_install(f"git+{project.root.as_uri()}", site, env=env)

    assert not list(site.rglob("*.lock"))

    script = "assert swish(); print(loader.load_extension().answer)"
    assert project.run(script, cwd=site, **NO_COMPILER).stdout == "42"
    assert not project.cache.exists()

    (site / "dyrelu_cuda/csrc/math/answer.h").write_text("#define ANSWER 43\n")
    assert project.run(script, cwd=site).stdout == "43"


@pytest.mark.parametrize(("required", "status"), [("0", 0), ("1", 1)])
def test_failed_ahead_of_time_build_is_fatal_only_on_request(tmp_path, required, status):
    project = TinyProject(tmp_path)
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    process = project.start(script, DYRELU_REQUIRE_KERNELS=required, **NO_COMPILER)
    assert "no C++ compiler" in finish(process, expected_status=status).stderr
