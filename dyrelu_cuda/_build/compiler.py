"""Compiles a recipe in a given folder, and explains a failure."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from .architectures import gencode_flags
from .errors import KernelsUnavailableError
from .process import Command
from .recipe import Recipe
from .toolkit import GLIBC_FLAGS, find_toolkit, nvcc_of, supported_capabilities

_WORKER = Path(__file__).with_name("worker.py")


def compile_library(recipe: Recipe, folder: Path, log: Path) -> Path:
    """Builds in the empty `folder` and returns the library. Writes `log` if a compiler fails."""
    _check_recipe(recipe)
    environment = _host_environment(folder)
    if recipe.needs_nvcc:
        environment |= _cuda_environment(folder)
    arguments = {
        "name": recipe.name,
        "sources": [str(path.absolute()) for path in recipe.sources],
        "extra_include_paths": [str(path.absolute()) for path in recipe.include_dirs],
        "extra_cflags": _quoted(recipe.flags),
        "extra_cuda_cflags": _quoted(_nvcc_flags(recipe)) if recipe.needs_nvcc else [],
        "extra_ldflags": _quoted([*recipe.link_flags, "-L."]),
        "build_directory": str(folder),
    }
    sys_path = [str(Path(entry).absolute()) for entry in sys.path]

    print(f"dyrelu_cuda: compiling {recipe.name}, once, in {folder.parent}", file=sys.stderr)
    request = json.dumps({"sys_path": sys_path, "arguments": arguments})
    if failure := Command([sys.executable, _WORKER], environment, request).run(folder):
        log.write_text(failure.output, errors="replace")
        cure = (
            "set CUDA_HOME to another toolkit, or CC to a compiler that this nvcc supports"
            if recipe.needs_nvcc
            else "set CXX to a recent GCC or Clang with OpenMP"
        )
        raise KernelsUnavailableError(
            f"Compiling {recipe.name} failed ({failure.cause}). "
            f"Read {log}; if the compiler is at fault, {cure}."
        )
    return folder / f"{recipe.name}.so"


def _check_recipe(recipe: Recipe) -> None:
    if not recipe.sources:
        raise KernelsUnavailableError(f"{recipe.name} has no sources. Reinstall dyrelu_cuda.")
    if recipe.needs_nvcc and not recipe.architectures:
        raise KernelsUnavailableError(
            'No GPU is visible. Name one to compile for, as in TORCH_CUDA_ARCH_LIST="9.0".'
        )


def _host_environment(folder: Path) -> dict[str, str]:
    if sys.platform == "win32":
        raise KernelsUnavailableError("The kernels need GCC or Clang, not MSVC. Use WSL.")
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    program = shutil.which(command[0])
    if program is None:
        raise KernelsUnavailableError(
            f"There is no C++ compiler named {command[0]!r}. "
            "Install GCC or Clang (Debian, Ubuntu: apt install g++), or set CXX to one."
        )
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").is_file():
        raise KernelsUnavailableError(
            f"There is no Python.h in {headers}. "
            "Install Python's headers (Debian, Ubuntu: apt install python3-dev)."
        )
    environment = {"CXX": str(Path(program).absolute()), "PATH": _path_with_ninja()}
    if len(command) > 1 or _needs_quoting(environment["CXX"]):
        # Versions of torch disagree on whether CXX is a command line or a file name.
        script = folder / "c++"
        script.write_text(
            f'#!/bin/sh\nexec {shlex.join([environment["CXX"], *command[1:]])} "$@"\n'
        )
        script.chmod(0o755)
        environment |= {"CXX": "./c++", "TORCH_NO_COMPILER_WRAPPER": "1"}
    return environment


def _path_with_ninja() -> str:
    """PATH lacks ninja in a virtual environment that was not activated."""
    try:
        import ninja
    except ImportError as error:  # pip installs dependencies only after setup.py has run.
        raise KernelsUnavailableError("ninja is missing. Run: pip install ninja") from error
    return os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])


def _nvcc_flags(recipe: Recipe) -> list[str]:
    supported = supported_capabilities(find_toolkit())
    return [*recipe.nvcc_flags, *GLIBC_FLAGS, *gencode_flags(recipe.architectures, supported)]


def _cuda_environment(folder: Path) -> dict[str, str]:
    root = find_toolkit()
    # pip's toolkit has no libcudart.so for the linker to find, only the versioned file.
    if runtime := next(root.glob("lib/libcudart.so.*"), None):
        (folder / "libcudart.so").symlink_to(runtime)
    (folder / "cuda").symlink_to(root)  # torch puts this path on a command line unquoted.
    (nvcc,) = _quoted([str(nvcc_of(root))])
    return {"CUDA_HOME": "./cuda", "PYTORCH_NVCC": os.environ.get("PYTORCH_NVCC", nvcc)}


def _needs_quoting(word: str) -> bool:
    return shlex.quote(word) != word


def _quoted(flags: Iterable[str]) -> list[str]:
    """torch joins flags as they are into a ninja file, which hands them to a shell."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]
