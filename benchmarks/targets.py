"""The speed and memory that we aim for on each device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.cells import (
    CHAINS,
    DYNAMIC_FORMS,
    DYRELU,
    HOST_SUITES,
    LAYERS,
    MINOR,
    MODEL_SUITES,
    MODELS,
    SUITES,
    SWISH,
    Cell,
)
from benchmarks.results import Row

LAYER_SUITES = tuple(
    name for name in SUITES if name not in ("compiled", *HOST_SUITES, *MODEL_SUITES)
)
MB = 10**6


@dataclass(frozen=True)
class Metric:
    name: str
    read: Callable[[Row], float | None]
    lower_is_better: bool = False


def speed(*peers: str) -> Metric:
    return Metric(f"speed over {' and '.join(peers)}", lambda row: row.speedup(*peers))


def memory(peer: str | None = None) -> Metric:
    return Metric(f"memory over {peer or 'input'}", lambda row: row.kept(peer), True)


def ratio(figure: str, own: str, peer: str) -> Metric:
    """Of two contenders' entries in one of a row's tables, where less is better."""

    def read(row: Row) -> float | None:
        values = getattr(row, figure)
        return values[own] / values[peer] if values.keys() >= {own, peer} else None

    return Metric(f"{figure.replace('_', ' ')}, {own} over {peer}", read, True)


BEST = speed("eager", "compiled")
BANDWIDTH = Metric("share of copy bandwidth", Row.copy_share)


@dataclass(frozen=True)
class Target:
    """Bounds on a metric's geometric mean and worst cell, over the rows that match."""

    label: str
    ops: Sequence[str]
    metric: Metric
    mean: float | None = None
    worst: float | None = None
    modes: Sequence[str] = ("training",)
    suites: Sequence[str] = LAYER_SUITES
    min_bytes: int = 0

    def applies_to(self, cell: Cell) -> bool:
        in_scope = cell.op in self.ops and cell.suite in self.suites
        has_mode = any(mode in self.modes for mode in SUITES[cell.suite].modes)
        return in_scope and has_mode and cell.input_bytes >= self.min_bytes

    def covers(self, row: Row) -> bool:
        return self.applies_to(row.cell) and row.mode in self.modes

    def is_met(self, mean: float, worst: float) -> bool:
        return all(
            value <= bound if self.metric.lower_is_better else value >= bound
            for value, bound in ((mean, self.mean), (worst, self.worst))
            if bound is not None
        )


# Of the stock model's memory: kept for backward, and at a step's peak.
RECOMPUTED_SHARES = {
    "mobilenet_v2": (0.4, 0.5),
    "mobilenet_v2_dyrelu": (0.4, 0.5),
    "efficientnet_b0": (0.4, 0.5),
    "densenet121": (0.55, 0.65),
    "resnet50_dyrelu": (0.85, 0.9),
}
MOBILENET = "MobileNetV2 + DY-ReLU-B", ["mobilenet_v2_dyrelu"]

ANY_DEVICE = [
    Target("DY-ReLU-A/B/C", DYRELU, memory(), mean=1.1),
    Target("BatchNorm + Swish", ["bn_swish"], memory("eager"), mean=0.55),
    Target("BatchNorm + DY-ReLU-B", ["bn_dyrelu_b"], memory("relu"), mean=0.55),
    Target("GroupNorm + Swish", ["gn_swish"], memory("eager"), mean=0.55),
    Target("BatchNorm + residual + ReLU", ["bn_add_relu"], memory("eager"), mean=1),
    Target("BatchNorm + MaxAffine", ["bn_max_affine"], memory(), mean=1.1),
    Target("Squeeze-and-excitation", ["squeeze_excite"], memory("eager"), mean=1),
    Target("Dynamic forms", DYNAMIC_FORMS, memory(), mean=1.1),
    *(
        Target(op, [op], ratio(figure, "recompute", "stock"), worst=share, suites=["memory"])
        for op, shares in RECOMPUTED_SHARES.items()
        for figure, share in zip(("kept_bytes", "peak_bytes"), shares, strict=True)
    ),
    Target(
        "Recomputing", MODELS, ratio("seconds", "recompute", "ours"), worst=1.08, suites=["memory"]
    ),
    Target(
        "Recomputing", MODELS, ratio("seconds", "recompute", "stock"), worst=1, suites=["memory"]
    ),
    Target(
        "Compiled block", LAYERS, speed("compiled"), worst=1, suites=["compiled"], min_bytes=16 * MB
    ),
    Target(
        "Swish family, tiny tensor",
        SWISH + MINOR,
        speed("silu"),
        worst=0.25,
        modes=["inference", "forward"],
        suites=["overhead"],
    ),
    Target("BatchNorm + Swish, host", ["bn_swish"], speed("eager"), mean=1.15, suites=["host"]),
    Target("BatchNorm + ReLU, host", ["bn_relu"], speed("eager"), mean=1.15, suites=["host"]),
    Target("BatchNorm + DY-ReLU-B, host", ["bn_dyrelu_b"], speed("relu"), 0.8, suites=["host"]),
]

TARGETS = {
    "cpu": [
        Target("DY-ReLU-A/B/C", DYRELU, speed("eager"), mean=8),
        Target("DY-ReLU-A/B/C", DYRELU, BEST, 4, 2),
        *(Target(op, [op], speed("compiled"), mean=3) for op in DYNAMIC_FORMS),
        Target("DY-ReLU-B, inference", ["dyrelu_b"], BEST, 2, 1.1, modes=["inference"]),
        Target("Swish", ["swish"], BEST, 2, 1.2, min_bytes=MB),
        Target("Swish-β", ["swish_beta"], BEST, 2, 1.2, min_bytes=MB),
        Target("Mish", ["mish"], BEST, 4, 1.2, min_bytes=MB),
        Target("h-Swish", ["hardswish"], BEST, 1, 0.95, min_bytes=MB),
        Target("BatchNorm + Swish", ["bn_swish"], BEST, 2, 1.2),
        Target("BatchNorm + DY-ReLU-B", ["bn_dyrelu_b"], speed("relu", "relu_compiled"), 1.5, 1),
        Target("GroupNorm + Swish", ["gn_swish"], BEST, 2, 1.1),
        Target("BatchNorm + residual + ReLU", ["bn_add_relu"], BEST, 1.8, 1.1),
        Target("BatchNorm + MaxAffine", ["bn_max_affine"], BEST, 3, 1.5),
        Target("Squeeze-and-excitation", ["squeeze_excite"], BEST, 1.8, 1.1),
        Target(*MOBILENET, speed("stock"), mean=1.2, suites=["models"]),
        Target(*MOBILENET, ratio("seconds", "ours_compiled", "ours"), 1.03, suites=["models"]),
        Target("EfficientNet-B0", ["efficientnet_b0"], speed("stock"), 1.3, suites=["memory"]),
        *(
            Target(
                route, MODELS, ratio("seconds", "ours", "stock"), most, None, [route], ["deploy"]
            )
            for route, most in (("eager", 1), ("onnxruntime", 2.2), ("AOTInductor", 1.5))
        ),
        *ANY_DEVICE,
    ],
    "cuda": [
        Target("DY-ReLU-A/B/C", DYRELU, speed("eager"), mean=4),
        Target("DY-ReLU-A/B/C", DYRELU, speed("compiled"), mean=2),
        Target("Every layer, 256 MB or more", LAYERS, BANDWIDTH, worst=0.85, min_bytes=256 * MB),
        Target(
            "Swish, h-Swish, Mish, 256 MB or more",
            ["swish", "hardswish", "mish"],
            speed("eager"),
            worst=0.95,
            min_bytes=256 * MB,
        ),
        Target("Swish-β", ["swish_beta"], speed("eager"), mean=2),
        Target("BatchNorm + Swish", ["bn_swish"], speed("eager"), mean=1.5),
        Target("BatchNorm + DY-ReLU-B", ["bn_dyrelu_b"], speed("relu"), mean=1.5),
        *(Target(op, [op], speed("eager"), mean=1.5) for op in CHAINS),
        Target("Fused models", MODELS, speed("stock"), worst=1, suites=["models", "memory"]),
        *ANY_DEVICE,
    ],
}


def headlines_first(cells: Sequence[Cell], device: str) -> list[Cell]:
    """`cells` with one for each target in front, so that a run cut short has seen every target."""
    # A `large` cell is slow and has no compiled peer, so it stands in only where no other can.
    candidates = sorted(cells, key=lambda cell: cell.suite == "large")
    firsts = (next(filter(target.applies_to, candidates), None) for target in TARGETS[device])
    headlines = list(dict.fromkeys(filter(None, firsts)))
    return headlines + [cell for cell in cells if cell not in headlines]
