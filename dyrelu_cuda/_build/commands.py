"""The command that compiles a recipe: torch's builder for an extension, else the compiler itself."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from .architectures import gencode_flags
from .errors import KernelsUnavailableError
from .process import Command
from .recipe import Recipe
from .toolkit import GLIBC_FLAGS, find_toolkit, nvcc_command, nvcc_of, supported_capabilities

_WORKER = Path(__file__).with_name("worker.py")
# A CPU without instructions for float16 converts it with torch's header-only c10::Half.
_TORCH_HEADERS = Path(torch.__file__).with_name("include")
_LIBRARY_FLAGS = ("-std=c++17", "-shared")
# The shared runtime is the one that torch has loaded. No kernel needs the device linker or the
# device runtime, which nvcc does not find in pip's toolkit.
_NVCC_LINK_FLAGS = ("--cudart=shared", "-L.", "--no-device-link", "--cudadevrt=none")


def compile_command(recipe: Recipe, folder: Path) -> Command:
    """What to run in the empty `folder` to get the recipe's library there, under its name."""
    if not recipe.sources:
        raise KernelsUnavailableError(f"{recipe.name} has no sources. Reinstall dyrelu_cuda.")
    compiler = _host_compiler()  # First, so that nvcc is not blamed for the lack of one.
    nvcc_flags = _prepare_cuda(recipe, folder) if recipe.needs_nvcc else []
    if recipe.is_extension:
        return _extension_command(recipe, folder, compiler, nvcc_flags)
    return _library_command(recipe, compiler, nvcc_flags)


def _library_command(recipe: Recipe, compiler: list[str], nvcc_flags: list[str]) -> Command:
    host_flags = ["-fPIC", *recipe.flags]
    if recipe.needs_nvcc:
        program = [*nvcc_command(find_toolkit()), *_NVCC_LINK_FLAGS]
        flags = [*nvcc_flags, *(f"-Xcompiler={flag}" for flag in host_flags)]
    else:
        program, flags = compiler, [*host_flags, f"-I{_TORCH_HEADERS}"]
    includes = [f"-I{path.absolute()}" for path in recipe.include_dirs]
    sources = [path.absolute() for path in recipe.sources]
    linking = [*recipe.link_flags, "-o", f"{recipe.name}.so"]
    return Command([*program, *_LIBRARY_FLAGS, *flags, *includes, *sources, *linking])


def _extension_command(
    recipe: Recipe, folder: Path, compiler: list[str], nvcc_flags: list[str]
) -> Command:
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").is_file():
        raise KernelsUnavailableError(
            f"There is no Python.h in {headers}. "
            "Install Python's headers (Debian, Ubuntu: apt install python3-dev)."
        )
    variables = {"PATH": _path_with_ninja()} | _compiler_variables(compiler, folder)
    if recipe.needs_nvcc:
        variables |= _toolkit_variables(find_toolkit(), folder)
    arguments = {
        "name": recipe.name,
        "sources": [str(path.absolute()) for path in recipe.sources],
        "extra_include_paths": [str(path.absolute()) for path in recipe.include_dirs],
        "extra_cflags": _quoted(recipe.flags),
        "extra_cuda_cflags": _quoted(nvcc_flags),
        "extra_ldflags": _quoted([*recipe.link_flags, "-L."]),
        "build_directory": str(folder),
    }
    sys_path = [str(Path(entry).absolute()) for entry in sys.path]
    request = json.dumps({"sys_path": sys_path, "arguments": arguments})
    return Command([sys.executable, _WORKER], variables, request)


def _host_compiler() -> list[str]:
    if sys.platform == "win32":
        raise KernelsUnavailableError("The kernels need GCC or Clang, not MSVC. Use WSL.")
    name, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    program = shutil.which(name)
    if program is None:
        raise KernelsUnavailableError(
            f"There is no C++ compiler named {name!r}. "
            "Install GCC or Clang (Debian, Ubuntu: apt install g++), or set CXX to one."
        )
    return [str(Path(program).absolute()), *arguments]


def _prepare_cuda(recipe: Recipe, folder: Path) -> list[str]:
    """Lets the linker find the CUDA runtime in `folder`, and returns nvcc's flags."""
    if not recipe.architectures:
        raise KernelsUnavailableError(
            'No GPU is visible. Name one to compile for, as in TORCH_CUDA_ARCH_LIST="9.0".'
        )
    root = find_toolkit()
    # pip's toolkit has no libcudart.so, only the versioned file.
    if runtime := next(root.glob("lib/libcudart.so.*"), None):
        (folder / "libcudart.so").symlink_to(runtime)
    targets = gencode_flags(recipe.architectures, supported_capabilities(root))
    return [*recipe.nvcc_flags, *GLIBC_FLAGS, *targets]


def _compiler_variables(compiler: list[str], folder: Path) -> dict[str, str]:
    command_line = shlex.join(compiler)
    if command_line == compiler[0]:
        return {"CXX": command_line}
    # Versions of torch disagree on whether CXX is a command line or a file name.
    script = folder / "c++"
    script.write_text(f'#!/bin/sh\nexec {command_line} "$@"\n')
    script.chmod(0o755)
    return {"CXX": "./c++", "TORCH_NO_COMPILER_WRAPPER": "1"}


def _toolkit_variables(root: Path, folder: Path) -> dict[str, str]:
    (folder / "cuda").symlink_to(root)  # torch puts this path on a command line unquoted.
    (nvcc,) = _quoted([str(nvcc_of(root))])
    return {"CUDA_HOME": "./cuda", "PYTORCH_NVCC": os.environ.get("PYTORCH_NVCC", nvcc)}


def _path_with_ninja() -> str:
    """PATH lacks ninja in a virtual environment that was not activated."""
    try:
        import ninja
    except ImportError as error:  # pip installs dependencies only after setup.py has run.
        raise KernelsUnavailableError("ninja is missing. Run: pip install ninja") from error
    return os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])


def _quoted(flags: Iterable[str]) -> list[str]:
    """torch joins flags as they are into a ninja file, which hands them to a shell."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]
