"""The sources and flags of each binary, for JIT and for setup.py alike.

Two extension modules hold what needs torch: the core, and the GPU module. The kernels are in small
plain libraries, one for each device type, dtype and activation, so that a program waits only for
those that it uses.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from .architectures import gpu_architectures

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has csrc/ inside the package; a checkout has it beside.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

# Contraction into fused multiply-adds could make forward and backward pick different pieces.
# At -O3, GCC copies the inner loops and then keeps their sums in memory, which is 3 times slower.
_HOST_FLAGS = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi")
# No -O3: device code has it anyway, and nvcc would pass it on to the host compiler.
_NVCC_FLAGS = ("--fmad=false", "--expt-relaxed-constexpr")

_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
INSTRUCTION_SET_FLAGS = {
    "AVX2": _AVX2_FLAGS,
    "AVX512": (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"),
}

# Without OpenMP, at::parallel_for is silently serial. Apple's driver refuses the plain flag, and
# there the runtime that torch has loaded supplies the symbols.
_OPENMP_FLAGS = ("-Xpreprocessor", "-fopenmp") if sys.platform == "darwin" else ("-fopenmp",)
_OPENMP_LINK_FLAGS = () if sys.platform == "darwin" else ("-fopenmp",)

_ELEMENT_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
}


@dataclass(frozen=True)
class Recipe:
    """How to build one binary. Each flag is one argument, without shell quoting."""

    name: str
    sources: tuple[Path, ...]
    include_dirs: tuple[Path, ...] = ()
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    is_extension: bool = True  # A torch extension module, or else a plain shared library.

    @property
    def needs_nvcc(self) -> bool:
        return any(source.suffix == ".cu" for source in self.sources)


def core_recipe() -> Recipe:
    """The bindings, and the CPU code that does not depend on the activation."""
    return Recipe(
        name="dyrelu_core",
        sources=_sources("ops/*.cpp", "cpu/*.cpp"),  # The slowest start first.
        include_dirs=(CSRC,),
        flags=_HOST_FLAGS + _OPENMP_FLAGS + _instruction_set_flags(),
        link_flags=_OPENMP_LINK_FLAGS,
    )


def gpu_recipe() -> Recipe:
    """The CUDA code that does not depend on the activation."""
    return Recipe(
        name="dyrelu_gpu",
        sources=_sources("cuda/*.cu", "cuda/*.cpp"),
        include_dirs=(CSRC,),
        flags=_HOST_FLAGS,
        nvcc_flags=_NVCC_FLAGS,
        architectures=gpu_architectures(),
    )


def library_recipe(device_type: str, dtype: torch.dtype, functor: str) -> Recipe:
    """The kernels of one activation, given as its functor's C++ type, such as `MaxAffine<2>`."""
    element = _ELEMENT_TYPES[dtype]
    macros = (f"-DDYRELU_ELEMENT={element}", f"-DDYRELU_ACTIVATION={functor}")
    name = "_".join(["dyrelu", device_type, element, *re.findall(r"\w+", functor)])
    if device_type == "cpu":
        return Recipe(
            name=name,
            sources=_sources("library/cpu.cpp"),
            include_dirs=(CSRC,),
            flags=_HOST_FLAGS + _instruction_set_flags() + macros,
            is_extension=False,
        )
    escaped = tuple(macro.replace(",", r"\,") for macro in macros)  # nvcc splits at commas.
    return Recipe(
        name=name,
        sources=_sources("library/cuda.cu"),
        include_dirs=(CSRC,),
        flags=_HOST_FLAGS,
        nvcc_flags=_NVCC_FLAGS + escaped,
        architectures=gpu_architectures(),
        is_extension=False,
    )


def every_library_recipe(device_type: str) -> list[Recipe]:
    from .._ops.activations import FUNCTORS  # Not at the top: _ops imports the loader.

    return [
        library_recipe(device_type, dtype, functor)
        for dtype in _ELEMENT_TYPES
        for functor in FUNCTORS
    ]


def _instruction_set_flags() -> tuple[str, ...]:
    """For the instruction set that torch itself uses here."""
    flags = INSTRUCTION_SET_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())
    if "-mavx512f" in flags and torch.cpu.get_capabilities().get("avx512_bf16"):
        flags += ("-mavx512bf16",)
    return flags


def _sources(*patterns: str) -> tuple[Path, ...]:
    return tuple(path for pattern in patterns for path in sorted(CSRC.glob(pattern)))
