"""Prints what the CUDA kernels would do on an H100, counted in the emulator: no GPU, no timings.

python tests/count_launches.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import cases
import torch
from backends import intercepting
from emulator import H100_MULTIPROCESSORS, Emulator
from tabulate import tabulate

from benchmarks.cells import MOBILENET, UNUSUAL

# Unoptimised, so that each access in the source is one access here.
FLAGS = (
    "-O0",
    "-DCOUNT_TRAFFIC",
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
)


def count(emulator, name, shape, layout, dtype):
    module, x = cases.make(name, shape), cases.random_input(shape, layout, dtype=dtype)
    emulator.configure(False, H100_MULTIPROCESSORS)
    with intercepting(lambda _, entry, arguments: entry(*arguments), emulator.kernels_for):
        y = module(x.requires_grad_())
        forward = len(emulator.launches())
        y.backward(x.detach().clone())
        launches = emulator.launches()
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
    emulator = Emulator(flags=FLAGS)
    cells = [("dyrelu_b", shape) for shape in (*MOBILENET, *UNUSUAL)]
    others = ["dyrelu_c", "bn_dyrelu_b", "bn_swish", "swish", "gn_swish", "bn_max_affine"]
    others += ["residual_bn_ReLU", "residual_bn_dyrelu_b", "squeeze_excite"]
    cells += [(name, MOBILENET[0]) for name in others]
    rows = [
        count(emulator, name, shape, layout, torch.bfloat16)
        for name, shape in cells
        for layout in cases.LAYOUTS
    ]
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))
