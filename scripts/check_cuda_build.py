"""Checks the CUDA code without a GPU: builds and loads it for sm_90, then reads its machine code.

Fails on local memory, which is where spilled registers go, on a main kernel without 128-bit loads
and stores, and on an integer division in the loop around those.

All of sm_90 is read. For other architectures the default leaves out the libraries for float16,
whose kernels differ from bfloat16's only in their conversions, and for float64, whose registers are
not capped.
"""

import argparse
import importlib.resources
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from dyrelu_cuda import loader
from dyrelu_cuda._build.toolkit import GLIBC_FLAGS, find_toolkit, nvcc_command
from dyrelu_cuda._ops.activations import FUNCTORS

BUILT_ARCHITECTURE = "90"
USUAL_DTYPES = (torch.float32, torch.bfloat16)
ALL_DTYPES = (*USUAL_DTYPES, torch.float16, torch.float64)

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
LOCAL_MEMORY = re.compile(r"\b(LDL|STL)\b")
WIDE_LOAD, WIDE_STORE = re.compile(r"\bLDG\S*\.128"), re.compile(r"\bSTG\S*\.128")
DIVISION = re.compile(r"\bI2F\S*\.RP\b")  # how every integer division starts
MAIN = re.compile(r"(planar|channels_last)(_moments)?_kernel<")
# With more than two pieces, channels-last takes fewer channels a thread to stay in registers.
NARROW_BY_DESIGN = re.compile(r"channels_last_kernel<.*MaxAffine<[348]>")
# The functors that are templates have lines. In the stages, 1 is a norm and 3 adds a residual.
SUMS_ONLY = re.compile(r"Pool<|_moments_kernel<|Backward<dyrelu::\w+<[\w:]+>, [13]u,")

Code = list[tuple[int, str]]


def recipes(dtypes: Iterable[torch.dtype], only: str) -> list[loader.Recipe]:
    libraries = (loader.library_recipe("cuda", d, functor) for d in dtypes for functor in FUNCTORS)
    return [recipe for recipe in (loader.gpu_recipe(), *libraries) if re.search(only, recipe.name)]


def load_everything() -> None:
    loader.load_extension()
    for dtype in ALL_DTYPES:
        for functor in FUNCTORS:
            loader.kernels_for("cuda", dtype, functor)


def kernels_of(recipe: loader.Recipe, architecture: str) -> dict[str, Code]:
    if architecture == BUILT_ARCHITECTURE:
        return disassemble(loader.build(recipe))
    (source,) = (source for source in recipe.sources if source.suffix == ".cu")
    flags = [*recipe.nvcc_flags, *GLIBC_FLAGS, *(f"-I{path}" for path in recipe.include_dirs)]
    flags += ["-std=c++17", f"-arch=sm_{architecture}", "-cubin"]  # A cubin spares the host code.
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        subprocess.run([*nvcc_command(find_toolkit()), *flags, source, "-o", cubin], check=True)
        return disassemble(cubin)


def disassemble(binary: Path) -> dict[str, Code]:
    tools = Path(str(importlib.resources.files("triton"))) / "backends/nvidia/bin"
    listing = subprocess.check_output(
        [tools / "cuobjdump", "-sass", binary], env=os.environ | {"NVDISASM_PATH": str(tools)}
    )
    text = subprocess.check_output(["c++filt"], input=listing).decode()
    functions = (function.partition("\n") for function in text.split("Function : ")[1:])
    return {
        name: [(int(address, 16), op) for address, op in INSTRUCTION.findall(body)]
        for name, _, body in functions
    }


def loop_around_wide_loads(code: Code) -> Code:
    """The shortest stretch that holds a 128-bit load and ends in a branch to its own start."""
    loads = [address for address, op in code if WIDE_LOAD.search(op)]
    branches = ((int(m[1], 16), end) for end, op in code if (m := BRANCH.search(op)))
    loops = [(start, end) for start, end in branches if any(start <= a <= end for a in loads)]
    start, end = min(loops, key=lambda loop: loop[1] - loop[0], default=(0, -1))
    return [(address, op) for address, op in code if start <= address <= end]


def faults(name: str, code: Code) -> Iterator[str]:
    def has(pattern: re.Pattern[str], within: Code) -> bool:
        return any(pattern.search(op) for _, op in within)

    if has(LOCAL_MEMORY, code):
        yield "a spill or other local memory"
    if not MAIN.search(name) or NARROW_BY_DESIGN.search(name):
        return
    loop = loop_around_wide_loads(code)
    if not loop:
        yield "no loop of 128-bit loads"
    if not SUMS_ONLY.search(name) and not has(WIDE_STORE, loop):
        yield "no 128-bit store"
    if has(DIVISION, loop):
        yield "an integer division in the loop"


def check(architecture: str, recipe: loader.Recipe) -> tuple[int, list[str]]:
    """How many kernels the recipe's binary has, and their faults."""
    kernels = kernels_of(recipe, architecture)
    found = [f"{fault}: {name}" for name, code in kernels.items() for fault in faults(name, code)]
    if not any(map(MAIN.search, kernels)):
        found.append(f"no main kernel: {recipe.name}")
    return len(kernels), found


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=[BUILT_ARCHITECTURE, "75", "80", "120"])
    parser.add_argument("--all-dtypes", action="store_true", help="on every architecture")
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help="read the binaries whose names match, such as 'gpu|BFloat16_SiLU', and load none",
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    os.environ.update(
        TORCH_CUDA_ARCH_LIST=str(int(BUILT_ARCHITECTURE) / 10), DYRELU_REQUIRE_KERNELS="1"
    )
    if BUILT_ARCHITECTURE in arguments.architectures and not arguments.only:
        load_everything()
        print(f"sm_{BUILT_ARCHITECTURE}: built, linked and loaded", flush=True)

    failed = False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for architecture in arguments.architectures:
            in_full = arguments.all_dtypes or architecture == BUILT_ARCHITECTURE
            chosen = recipes(ALL_DTYPES if in_full else USUAL_DTYPES, arguments.only)
            if not chosen:
                sys.exit(f"sm_{architecture}: no binary matches {arguments.only!r}")
            results = list(pool.map(partial(check, architecture), chosen))
            kernels = sum(count for count, _ in results)
            found = [fault for _, some in results for fault in some]
            summary = f"{kernels} kernels in {len(chosen)} binaries, {len(found)} faults"
            print(f"sm_{architecture}: {summary}", *found, sep="\n  ", flush=True)
            failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
