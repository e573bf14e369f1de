"""Finds a CUDA toolkit that matches torch and works on this system."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch

from .architectures import Capability
from .errors import KernelsUnavailableError
from .process import Command

_SYSTEM_TOOLKIT = Path("/usr/local/cuda")
# Has nvcc read glibc/bits/mathcalls.h, which keeps a recent glibc from clashing with CUDA.
GLIBC_FLAGS = ("-isystem", str(Path(__file__).with_name("glibc")))
# The launch needs crt headers that match nvcc, and cuda_fp16.h needs CCCL's. pip can mix them up.
_TRIAL_KERNEL = """
#include <cuda_fp16.h>
__global__ void fill(float* x) { *x = 1; }
void launch(float* x) { fill<<<1, 1>>>(x); }
"""
_lock = threading.Lock()


def find_toolkit() -> Path:
    """The root of the first toolkit that has torch's major CUDA version and compiles a kernel.

    The search takes a second or more, so a process makes it once, whatever the outcome.
    """
    with _lock:
        outcome = _search()
    if isinstance(outcome, KernelsUnavailableError):
        raise outcome.with_traceback(None)
    return outcome


def nvcc_of(root: Path) -> Path:
    """Called through a link, such as conda's, nvcc does not find its own headers and tools."""
    return (root / "bin/nvcc").resolve()


def nvcc_command(root: Path) -> list[str]:
    """This toolkit's nvcc with the host compiler in CC, which is how torch calls it."""
    host_compiler = os.environ.get("CC")
    return [str(nvcc_of(root)), *(["-ccbin", host_compiler] if host_compiler else [])]


def supported_capabilities(root: Path) -> set[Capability]:
    """The GPUs that this toolkit can compile for."""
    listing = subprocess.check_output([nvcc_of(root), "--list-gpu-arch"], text=True)
    return {divmod(int(number), 10) for number in re.findall(r"compute_(\d+)", listing)}


@functools.cache
def _search() -> Path | KernelsUnavailableError:
    version = torch.version.cuda
    if version is None:
        return KernelsUnavailableError("This torch was built without CUDA. Install a CUDA build.")
    major = version.partition(".")[0]
    rejected = []
    for nvcc in _nvcc_candidates(major):
        release = _ask(nvcc, ["--version"], r"release (\d+\.\d+)")
        if release is None:
            rejected.append(f"{nvcc} does not run")
        elif release.partition(".")[0] != major:
            rejected.append(f"{nvcc} is CUDA {release}")
        elif (root := _root_of(nvcc)) is None:
            rejected.append(f"{nvcc} has no cuda_runtime.h")
        elif error := _trial_error(root):
            rejected.append(f"{nvcc} cannot compile a kernel ({error})")
        else:
            return root
    cause = "; ".join(rejected) or "there is no nvcc"
    cure = f"Install CUDA toolkit {version} and set CUDA_HOME to it"
    if "unsupported GNU version" in cause:
        cure = "Set CC to a GCC that this nvcc supports"
    elif int(major) >= 13:  # Earlier wheels have no nvcc.
        cure += f', or run: pip install "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={version}.*"'
    return KernelsUnavailableError(f"No toolkit works with torch's CUDA {version}: {cause}. {cure}")


def _trial_error(root: Path) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text(_TRIAL_KERNEL)
        try:
            failure = Command([*nvcc_command(root), *GLIBC_FLAGS, "-c", "trial.cu"]).run(Path(folder))
        except FileNotFoundError as error:  # A wrapper's toolkit may keep no nvcc in its bin/.
            return str(error)
    return failure.cause if failure else None


def _nvcc_candidates(major: str) -> list[Path]:
    """In order of preference: the user's choice, pip's toolkit, PATH, the usual place."""
    roots = [Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))]
    roots += _pip_toolkits(major)
    commands = [*(root / "bin/nvcc" for root in roots), "nvcc", _SYSTEM_TOOLKIT / "bin/nvcc"]
    found = filter(None, (shutil.which(str(command)) for command in commands))
    return list(dict.fromkeys(Path(path).resolve() for path in found))


def _pip_toolkits(major: str) -> list[Path]:
    return [Path(entry, "nvidia", f"cu{major}") for entry in sys.path]


def _root_of(nvcc: Path) -> Path | None:
    if _has_headers(nvcc.parent.parent):
        return nvcc.parent.parent
    # This nvcc is a wrapper script, or conda's, which keeps its headers elsewhere.
    top = _ask(nvcc, ["--dryrun", "-E", "-x", "cu", os.devnull], r"#\$ TOP=(.+)")
    return Path(top).resolve() if top and _has_headers(Path(top)) else None


def _has_headers(root: Path) -> bool:
    return (root / "include/cuda_runtime.h").is_file()


def _ask(nvcc: Path, arguments: list[str], pattern: str) -> str | None:
    try:
        answer = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=False)
    except OSError:
        return None
    match = re.search(pattern, answer.stdout + answer.stderr)
    return match[1] if match else None
