"""Checks the CUDA code without a GPU: builds and imports it, then reads its machine code.

Fails on a register spill, on local memory, on a main kernel without 128-bit loads and stores, and
on an integer division in the loop around those.
"""

import argparse
import importlib.resources
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dyrelu_cuda import loader
from dyrelu_cuda._build.toolkit import find_toolkit

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
LOCAL_MEMORY = re.compile(r"\b(LDL|STL)\b")
WIDE_LOAD, WIDE_STORE = re.compile(r"\bLDG\S*\.128"), re.compile(r"\bSTG\S*\.128")
DIVISION = re.compile(r"\bI2F\S*\.RP\b")  # how every integer division starts
# With more than two pieces, channels-last takes fewer channels a thread to stay in registers.
NARROW_BY_DESIGN = re.compile(r"channels_last_kernel<.*MaxAffine<[348]>")
SUMS_ONLY = re.compile(r"Pool<|Moments|Backward<dyrelu::MaxAffine<\d>, \(dyrelu::Fusion\)1>")

Code = list[tuple[int, str]]


def disassemble(source: Path, architecture: str) -> dict[str, Code]:
    recipe = loader.gpu_recipe()
    tools = Path(str(importlib.resources.files("triton"))) / "backends/nvidia/bin"
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        flags = [*recipe.nvcc_flags, *(f"-I{path}" for path in recipe.include_dirs)]
        flags += ["-std=c++17", f"-arch=sm_{architecture}", "-Xptxas=-warn-spills,-Werror"]
        subprocess.run(
            [find_toolkit() / "bin/nvcc", *flags, "-cubin", source, "-o", cubin], check=True
        )
        listing = subprocess.check_output(
            [tools / "cuobjdump", "-sass", cubin], env=os.environ | {"NVDISASM_PATH": str(tools)}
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
        yield "local memory"
    if not is_main(name):
        return
    loop = loop_around_wide_loads(code)
    if not loop:
        yield "no loop of 128-bit loads"
    if not SUMS_ONLY.search(name) and not has(WIDE_STORE, loop):
        yield "no 128-bit store"
    if has(DIVISION, loop):
        yield "an integer division in the loop"


def is_main(name: str) -> bool:
    sweeps = "planar_kernel" in name or "channels_last_kernel" in name
    return sweeps and not NARROW_BY_DESIGN.search(name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=["75", "80", "90", "120"])
    architectures = parser.parse_args().architectures
    os.environ.update(TORCH_CUDA_ARCH_LIST="9.0", DYRELU_REQUIRE_KERNELS="1")
    loader.load_extension()
    print("sm_90: built, linked and imported")

    sources = [source for source in loader.gpu_recipe().sources if source.suffix == ".cu"]
    failed = False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            a: [pool.submit(disassemble, source, a) for source in sources] for a in architectures
        }
        for architecture, parts in jobs.items():
            kernels = {name: code for part in parts for name, code in part.result().items()}
            found = [f"  {f}: {name}" for name, code in kernels.items() for f in faults(name, code)]
            main_count = sum(map(is_main, kernels))
            print(
                f"sm_{architecture}: {main_count} main kernels, {len(found)} faults",
                *found,
                sep="\n",
                flush=True,
            )
            failed |= bool(found) or not main_count
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
