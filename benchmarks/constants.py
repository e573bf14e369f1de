"""The kernels' tuned constants: the values and cells to try, and how to set another value."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Constant:
    name: str
    values: tuple[str, ...]  # C++ expressions to try in place of the shipped one.
    cells: str  # Options of `python -m benchmarks` that select cells on which it has an effect.


# One dtype, since each is compiled apart. Graphs leave the host's time, and its noise, out.
GPU_KERNELS = "dyrelu norm --op dyrelu_b bn_swish --dtype bfloat16 --cuda-graphs"
FEW_ROWS = f"{GPU_KERNELS} --shape 2x256x100x152 32x32x112x112"
SMALL_TO_LARGE = f"{GPU_KERNELS} --shape 32x960x7x7 32x192x28x28 128x192x56x56"
PLANAR = f"{SMALL_TO_LARGE} --layout contiguous"
CHANNELS_LAST = f"{SMALL_TO_LARGE} --layout channels_last"

CONSTANTS = {
    "cuda": [
        # Without graphs: the calls that cuBLAS adds are part of its price.
        Constant("kMaxOwnProduct", ("0", "1 << 28"), "products --dtype bfloat16"),
        Constant("kFillThreadsPerMultiprocessor", ("2048", "8192"), FEW_ROWS),
        Constant("kPlanarThreads", ("64", "256"), PLANAR),
        Constant("kChannelsLastThreads", ("64", "256"), CHANNELS_LAST),
        Constant("kPlanarPacksPerThread", ("2", "8"), PLANAR),
        Constant("kChannelsLastMinSteps", ("4", "16"), CHANNELS_LAST),
        Constant(
            "kMaxPooledNumbers",
            ("1 << 10", "1 << 19"),
            f"{GPU_KERNELS} --op dyrelu_b --shape 2x256x100x152 32x32x112x112 1x512x9000",
        ),
    ],
    "cpu": [
        Constant("kMaxOwnProduct", ("0", "1 << 28"), "products"),
        Constant(
            "kPrefetchBytes",
            ("2048", "12288"),
            "dyrelu swish --op dyrelu_b swish --dtype float32 --shape 32x192x28x28 32x32x112x112",
        ),
    ],
}


def header_of(device: str, tree: Path) -> Path:
    return tree / "csrc" / device / "tuning.h"


def find_definition(header: Path, name: str) -> re.Match[str]:
    """The constant's one definition, with its value as group 1."""
    pattern = rf"^\s*(?:inline )?constexpr [^=;\n]+ {re.escape(name)} = ([^;]+);"
    definitions = list(re.finditer(pattern, header.read_text(encoding="utf-8"), re.MULTILINE))
    if len(definitions) != 1:
        raise LookupError(f"{header} must define {name} once, as `constexpr <type> {name} = ...;`")
    return definitions[0]


def rewrite(header: Path, name: str, value: str) -> None:
    old = find_definition(header, name)
    header.write_text(old.string[: old.start(1)] + value + old.string[old.end(1) :], "utf-8")


def copy_with_value(tree: Path, copy: Path, device: str, name: str, value: str) -> None:
    """Copies the package and its sources, and gives one constant of the copy another value."""
    for folder in ("dyrelu_cuda", "csrc"):
        shutil.copytree(tree / folder, copy / folder, ignore=shutil.ignore_patterns("_prebuilt"))
    rewrite(header_of(device, copy), name, value)
