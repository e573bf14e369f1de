"""Prints what the CUDA kernels would do on an H100, counted in the emulator: no GPU, no timings.

python tests/count_launches.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import cases
import emulator
import torch
from tabulate import tabulate

from benchmarks.cells import MOBILENET, UNUSUAL

# Unoptimised, so that each access in the source is one access here.
FLAGS = (
    "-O0",
    "-DCOUNT_TRAFFIC",
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
)


def count(kernels, name, shape, layout, dtype):
    module, x = cases.make(name, shape), cases.random_input(shape, layout, dtype=dtype)
    with emulator.installed(kernels):
        y = module(x.requires_grad_())
        forward = len(kernels.launches())
        y.backward(x.detach().clone())
        launches = kernels.launches()
    sweeps = [launch for launch in launches if launch[3]]
    blocks, threads, active, moved, wide = zip(*sweeps, strict=True)
    return {
        "Op": name,
        "Shape": "×".join(map(str, shape)),
        "Layout": layout,
        "Launches": f"{forward} + {len(launches) - forward}",
        "Passes": f"{sum(moved) / x.nbytes:.2f}",
        "In 16-byte accesses": f"{sum(wide) / sum(moved):.0%}",
        "Blocks": " to ".join(map(str, sorted({min(blocks), max(blocks)}))),
        "Active threads": f"{sum(active) / sum(threads):.0%}",
    }


if __name__ == "__main__":
    kernels = emulator.build(flags=FLAGS)
    cells = [("dyrelu_b", shape) for shape in (*MOBILENET, *UNUSUAL)]
    cells += [(name, MOBILENET[0]) for name in ("dyrelu_c", "bn_dyrelu_b", "bn_swish", "swish")]
    rows = [
        count(kernels, name, shape, layout, torch.bfloat16)
        for name, shape in cells
        for layout in cases.LAYOUTS
    ]
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))
