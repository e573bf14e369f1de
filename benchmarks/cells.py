"""What to measure: the suites, each a few grids of cells, and freshly drawn cells."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dyrelu_cuda._ops.activations import ACTIVATIONS, DYNAMIC_FORM_FUNCTORS

Shape = tuple[int, ...]

DTYPES = ("float32", "bfloat16", "float16")
LAYOUTS = ("contiguous", "channels_last")

DYRELU = ("dyrelu_b", "dyrelu_a", "dyrelu_c")
DYNAMIC_FORMS = tuple(f"dynamic_{base}" for base in DYNAMIC_FORM_FUNCTORS)
SWISH = ("swish", "swish_beta", "hardswish", "mish")
# The package's activations that have a module of ours, by their name here.
TABLE = {{"leaky_relu": "loss_relu"}.get(a.name, a.name): a for a in ACTIVATIONS if a.module}
MINOR = tuple(name for name in TABLE if name not in SWISH)
NORM = ("bn_swish", "bn_dyrelu_b")
RESIDUAL = ("bn_add_relu", "frozen_bn_add_relu")
CHAINS = ("gn_swish", *RESIDUAL, "bn_max_affine", "squeeze_excite")
LAYERS = (*DYRELU, *NORM, *CHAINS, *DYNAMIC_FORMS, *SWISH, *MINOR, "max_affine")
# torchvision's, some with DY-ReLU-B for every ReLU or ReLU6.
DYRELU_MODELS = ("mobilenet_v2_dyrelu", "resnet50_dyrelu")
MODELS = (*DYRELU_MODELS, "mobilenet_v2", "efficientnet_b0", "densenet121")
STACKED = (*NORM, "bn_relu")
OPS = (*LAYERS, "bn_relu", *MODELS)
PIECEWISE = (*DYRELU, "bn_dyrelu_b", "max_affine", "bn_max_affine", *DYNAMIC_FORMS, *DYRELU_MODELS)

TYPICAL = (32, 192, 28, 28)
MOBILENET = (TYPICAL, (32, 960, 7, 7), (32, 32, 112, 112), (32, 576, 14, 14))
BATCH_OF_ONE = tuple((1, *shape[1:]) for shape in MOBILENET)
UNUSUAL = (
    (256, 64, 7, 7),
    (2, 256, 100, 152),
    (16, 128, 1000),
    (4, 32, 8, 28, 28),
    (8, 37, 57, 57),
)
TINY = (2, 8, 2, 2)
# From 2^15 to 2^24 elements. The large ones come first: a threshold is read from the top down.
LADDER = (TYPICAL, (128, 192, 28, 28), (8, 192, 28, 28), (16, 192, 7, 7), (4, 192, 7, 7))
# With 960 channels, DY-ReLU-B's second linear layer passes 2^24 multiply-adds between batches 36
# and 37, and its first at 146. Larger products go to cuBLAS.
AROUND_CUBLAS = tuple((batch, 960, 7, 7) for batch in (36, 37, 8, 256))

MAX_RANDOM_ELEMENTS = 2**23


@dataclass(frozen=True)
class Cell:
    suite: str
    op: str
    shape: Shape
    dtype: str
    layout: str
    k: int | None

    def __str__(self) -> str:
        pieces = f" K={self.k}" if self.k else ""
        return f"{self.op}{pieces} {'x'.join(map(str, self.shape))} {self.dtype} {self.layout}"

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)


@dataclass(frozen=True)
class Grid:
    ops: Sequence[str]
    shapes: Sequence[Shape]
    dtypes: Sequence[str] = DTYPES[:2]
    layouts: Sequence[str] = LAYOUTS
    ks: Sequence[int] = (2,)

    def cells(self, suite: str) -> Iterator[Cell]:
        # The op varies fastest, so that a run cut short has seen every op.
        axes = self.ks, self.dtypes, self.shapes, self.layouts, self.ops
        for k, dtype, shape, layout, op in itertools.product(*axes):
            yield Cell(suite, op, shape, dtype, layout, k if op in PIECEWISE else None)


@dataclass(frozen=True)
class Suite:
    about: str
    grids: Sequence[Grid]
    modes: Sequence[str] = ("forward", "training")


FLOAT32, CONTIGUOUS, CHANNELS_LAST = DTYPES[:1], LAYOUTS[:1], LAYOUTS[1:]

SUITES = {
    "dyrelu": Suite("DY-ReLU-A, B and C on MobileNetV2's shapes", [Grid(DYRELU, MOBILENET)]),
    "norm": Suite("BatchNormAct on the same shapes", [Grid(NORM, MOBILENET)]),
    "chains": Suite(
        "GroupNorm + Swish, BatchNorm + residual + ReLU, BatchNorm + `MaxAffine`, and "
        "squeeze-and-excitation",
        [Grid(CHAINS, [TYPICAL, MOBILENET[3]])],
        modes=["training"],
    ),
    "dynamic": Suite(
        "the dynamic forms of ReLU6, Swish, h-Swish and Mish",
        [Grid(DYNAMIC_FORMS, [TYPICAL, MOBILENET[3]])],
        modes=["training"],
    ),
    "swish": Suite(
        "Swish, Swish-β per channel, h-Swish and Mish; layout matters to Swish-β alone",
        [
            Grid(SWISH, MOBILENET, layouts=CONTIGUOUS),
            Grid(["swish_beta"], MOBILENET, FLOAT32, CHANNELS_LAST),
        ],
    ),
    "inference": Suite(
        "DY-ReLU-B without gradients, batch 1 included",
        [Grid(["dyrelu_b"], [*BATCH_OF_ONE, TYPICAL], FLOAT32)],
        modes=["inference"],
    ),
    "models": Suite(
        "whole training steps of MobileNetV2 with DY-ReLU-B, eager and compiled",
        [Grid(DYRELU_MODELS[:1], [(16, 3, 224, 224)], FLOAT32, CHANNELS_LAST)],
        modes=["training"],
    ),
    "memory": Suite(
        "memory against time in whole training steps, with each way of keeping less",
        [Grid(MODELS, [(16, 3, 224, 224)], FLOAT32, CHANNELS_LAST)],
        modes=["training"],
    ),
    "deploy": Suite(
        "one image through MobileNetV2 with DY-ReLU-B, on each route; always on the CPU",
        [Grid(DYRELU_MODELS[:1], [(1, 3, 224, 224)], FLOAT32, CHANNELS_LAST)],
        modes=[
            "eager",
            "onnxruntime",
            "onnxruntime, int8",
            "onnxruntime, int8 linear layers",
            "AOTInductor",
        ],
    ),
    "overhead": Suite(
        "one call on a tiny tensor, beside `F.silu`",
        [Grid([*SWISH, *MINOR, "dyrelu_b"], [TINY], FLOAT32, CONTIGUOUS)],
        modes=["inference", "forward"],
    ),
    "host": Suite(
        "the host's time for 20 layers of BatchNormAct on a tiny tensor",
        [Grid(STACKED, [TINY], FLOAT32, CONTIGUOUS)],
        modes=["training"],
    ),
    "others": Suite(
        "`max_affine`, LiSHT, h-sigmoid and the loss-driven Dynamic ReLU",
        [Grid(["max_affine"], [TYPICAL], FLOAT32), Grid(MINOR, [TYPICAL], FLOAT32, CONTIGUOUS)],
    ),
    "shapes": Suite(
        "DY-ReLU-B at batch 256, on detection, 1-D, 3-D and odd shapes, in float16 and with K=3",
        [Grid(["dyrelu_b"], UNUSUAL, FLOAT32), Grid(["dyrelu_b"], [TYPICAL], ["float16"], ks=[3])],
    ),
    "products": Suite(
        "DY-ReLU-B on both sides of the size from which its matrix products go to cuBLAS",
        [Grid(["dyrelu_b", "bn_dyrelu_b"], AROUND_CUBLAS, FLOAT32, CHANNELS_LAST)],
        modes=["training"],
    ),
    "compiled": Suite(
        "a compiled convolution block at five sizes; finds the size from which each kernel wins",
        [Grid(LAYERS, LADDER, FLOAT32, CHANNELS_LAST)],
        modes=["training"],
    ),
    "large": Suite(
        "every layer on more than 256 MB, without torch.compile; for GPUs",
        [Grid(LAYERS, [(256, 192, 56, 56)])],
        modes=["training"],
    ),
}
MODEL_SUITES = ("models", "memory", "deploy")
DEFAULT_SUITES = [name for name in SUITES if name not in ("large", *MODEL_SUITES)]
HOST_SUITES = ("overhead", "host")  # Timed by the host's clock on every device.
RANDOM_SUITES = ["dyrelu", "norm", "swish", "inference", "others", "chains", "dynamic"]


def grid_cells(suites: Sequence[str], ops: Sequence[str] | None, **axes: Any) -> list[Cell]:
    """The suites' cells, narrowed to `ops`; each of `axes` replaces the Grid field of its name."""
    cells = dict.fromkeys(
        cell
        for name in suites
        for grid in SUITES[name].grids
        for cell in replace(grid, **axes).cells(name)
    )
    return [cell for cell in cells if not ops or cell.op in ops]


def random_cells(
    count: int, seed: int, suites: Sequence[str], ops: Sequence[str] | None, **axes: Any
) -> list[Cell]:
    """`count` cells that take the suites' ops in turn; all that `axes` leaves open is drawn."""
    rng = random.Random(seed)
    kinds = dict.fromkeys((cell.suite, cell.op) for cell in grid_cells(suites, ops))
    cells = []
    for suite, op in itertools.islice(itertools.cycle(kinds), count):
        ks = [2] if op in DYNAMIC_FORMS else [2, 3]
        grid = replace(Grid([op], [random_shape(rng)], DTYPES, ks=ks), **axes)
        cells.append(rng.choice(list(grid.cells(suite))))
    return cells


def random_shape(rng: random.Random) -> Shape:
    def between(low: int, high: int) -> int:
        """Log-uniform, so that small sizes are as common as they are in networks."""
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    kind = rng.choices(["image", "detection", "1-D", "3-D"], weights=[5, 1, 1, 1])[0]
    while True:
        side = between(7, 112)
        batch, *space = {
            "image": (between(1, 256), side, side),
            "detection": (between(1, 4), between(25, 200), between(38, 304)),
            "1-D": (between(1, 256), between(50, 4000)),
            "3-D": (between(1, 16), between(4, 32), side, side),
        }[kind]
        channels = between(8, 1024) | 1 if rng.random() < 0.25 else 8 * between(2, 128)
        shape = (batch, channels, *space)
        if math.prod(shape) <= MAX_RANDOM_ELEMENTS:
            return shape
