"""Markdown tables of a run, for the terminal and the docs alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from statistics import geometric_mean

from tabulate import tabulate

from benchmarks.results import Row, Run
from benchmarks.targets import LAYER_SUITES, TARGETS

NAMES = {
    "dyrelu_a": "DY-ReLU-A",
    "dyrelu_b": "DY-ReLU-B",
    "dyrelu_c": "DY-ReLU-C",
    "dynamic_relu6": "Dynamic ReLU6",
    "dynamic_swish": "Dynamic Swish",
    "dynamic_hardswish": "Dynamic h-Swish",
    "dynamic_mish": "Dynamic Mish",
    "swish": "Swish",
    "swish_beta": "Swish, β for each channel",
    "hardswish": "h-Swish",
    "hardsigmoid": "h-sigmoid",
    "mish": "Mish",
    "lisht": "LiSHT",
    "loss_relu": "Loss-driven ReLU",
    "bn_swish": "BatchNorm + Swish",
    "bn_dyrelu_b": "BatchNorm + DY-ReLU-B",
    "bn_max_affine": "BatchNorm + MaxAffine",
    "bn_add_relu": "BatchNorm + residual + ReLU",
    "frozen_bn_add_relu": "Frozen BatchNorm + residual + ReLU",
    "gn_swish": "GroupNorm + Swish",
    "squeeze_excite": "Squeeze-and-excitation",
    "mobilenet_v2": "MobileNetV2",
    "mobilenet_v2_dyrelu": "MobileNetV2 with DY-ReLU-B",
    "resnet50_dyrelu": "ResNet-50 with DY-ReLU-B",
    "efficientnet_b0": "EfficientNet-B0",
    "densenet121": "DenseNet-121",
}


def markdown(lines: Sequence[dict[str, object]]) -> str:
    """A table without the columns that are empty throughout."""
    filled = {key for line in lines for key, value in line.items() if value is not None}
    lines = [{key: value for key, value in line.items() if key in filled} for line in lines]
    return tabulate(lines, headers="keys", tablefmt="github", floatfmt=".2f")


def mean_of(values: Iterable[float | None]) -> float | None:
    """The geometric mean of the values that were measured."""
    measured = [value for value in values if value]
    return geometric_mean(measured) if measured else None


def caption(run: Run) -> str:
    setting = run.setting
    traits = {
        "CUDA graphs": setting.cuda_graphs,
        "random shapes": setting.random_shapes,
        "huge pages for all": setting.huge_pages_for_all,
        f"{len(run.not_run)} cases not run": run.not_run,
        f"{len(run.failures)} cases failed": run.failures,
    }
    return "; ".join([setting.hardware, *(name for name, has in traits.items() if has)])


def describe_row(row: Row) -> str:
    times = "  ".join(f"{name} {seconds * 1e3:.3g}" for name, seconds in row.seconds.items())
    return f"{row.cell} {row.mode}, ms:  {times}"


def label_of(row: Row) -> str:
    name = NAMES.get(row.cell.op, row.cell.op)
    return name + (", inference" if row.mode == "inference" else "")


def layer_rows(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """By label, the rows that time one layer by itself, in training or in inference."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: [*NAMES, row.cell.op].index(row.cell.op)):
        if row.cell.suite in LAYER_SUITES and row.mode != "forward":
            groups[label_of(row)].append(row)
    return groups


def layer_table(rows: Iterable[Row]) -> str:
    return markdown(
        [
            {
                "Layer": label,
                "Cases": len(group),
                "Speed over eager": mean_of(row.speedup("eager") for row in group),
                "Over torch.compile": mean_of(row.speedup("compiled") for row in group),
                "Over ReLU": mean_of(row.speedup("relu") for row in group),
                "Share of a copy's speed": mean_of(map(Row.copy_share, group)),
                "Memory over eager": mean_of(row.kept("eager") for row in group),
            }
            for label, group in layer_rows(rows).items()
        ]
    )


def step_table(rows: Iterable[Row]) -> str:
    return markdown(
        [
            {
                "Model": label_of(row),
                "Form": name,
                "Mean step, ms": round(seconds * 1e3),
                "Slowest step, ms": round(row.slowest[name] * 1e3),
                "Speed over stock": row.seconds["stock"] / seconds
                if "stock" in row.seconds
                else None,
            }
            for row in rows
            if row.cell.suite == "models"
            for name, seconds in row.seconds.items()
        ]
    )


def memory_table(rows: Iterable[Row]) -> str:
    """Each form over the stock model: kept for backward / a step's peak / a step's time."""

    def shares(row: Row, name: str) -> str:
        figures = row.kept_bytes, row.peak_bytes, row.seconds
        return " / ".join(f"{values[name] / values['stock']:.2f}" for values in figures)

    return markdown(
        [
            {"Model": label_of(row), "Stock's peak, MB": round(row.peak_bytes["stock"] / 1e6)}
            | {name: shares(row, name) for name in row.seconds if name != "stock"}
            for row in rows
            if row.cell.suite == "memory" and "stock" in row.seconds
        ]
    )


def deployment_table(rows: Iterable[Row]) -> str:
    return markdown(
        [
            {"Route": row.mode}
            | {f"{name.capitalize()}, ms": seconds * 1e3 for name, seconds in row.seconds.items()}
            | {"Ours over stock": (speedup := row.speedup("stock")) and 1 / speedup}
            for row in rows
            if row.cell.suite == "deploy"
        ]
    )


def target_table(run: Run) -> str:
    """Each target that the run set out to measure: met, missed or not run."""
    lines: list[dict[str, object]] = []
    unmeasured: list[dict[str, object]] = []
    for target in TARGETS[run.setting.device]:
        read = target.metric.read
        scores = [(score, row) for row in filter(target.covers, run.rows) if (score := read(row))]
        left = sum(map(target.applies_to, run.not_run))
        line: dict[str, object] = {"What": target.label, "Measure": target.metric.name}
        if not scores:
            if left:
                unmeasured.append(line | {"Cells": f"0, {left} not run", "Target": "**not run**"})
            continue
        mean = geometric_mean(score for score, _ in scores)
        pick_worst, sign = (max, "≤") if target.metric.lower_is_better else (min, "≥")
        worst, worst_row = pick_worst(scores, key=lambda pair: pair[0])
        verdict = "met" if target.is_met(mean, worst) else "**missed**"
        lines.append(
            line
            | {
                "Cells": f"{len(scores)}, {left} not run" if left else len(scores),
                "Mean": f"{mean:.2f}x" + (f" ({sign} {target.mean})" if target.mean else ""),
                "Worst": f"{worst:.2f}x" + (f" ({sign} {target.worst})" if target.worst else ""),
                "Target": f"{verdict} so far" if left else verdict,
                "Worst cell": str(worst_row.cell),
            }
        )
    return markdown(lines + unmeasured)


def describe_not_run(run: Run) -> str:
    """The cells that the run did not reach; nothing if it was complete."""
    lines = [f"- {cell.suite}: {cell}" for cell in run.not_run]
    return "\n".join([f"Partial run. Cells not run: {len(lines)}\n", *lines]) if lines else ""


def threshold_table(rows: Iterable[Row]) -> str:
    """The kernel's speed over the compiled reference at each size, and from which size it wins."""
    ladders: dict[tuple[str, str, str, int | None], dict[int, float]] = defaultdict(dict)
    for row in rows:
        if row.seconds.keys() >= {"kernel", "reference"}:
            cell, speedup = row.cell, row.seconds["reference"] / row.seconds["kernel"]
            ladders[cell.op, cell.dtype, cell.layout, cell.k][math.prod(cell.shape)] = speedup
    sizes = sorted({size for ladder in ladders.values() for size in ladder})
    lines: list[dict[str, object]] = []
    for (op, dtype, layout, k), ladder in ladders.items():
        # A win below a loss is no threshold: the kernel would be called at both sizes.
        wins = list(takewhile(lambda rung: rung[1] > 1, sorted(ladder.items(), reverse=True)))
        threshold = f"{wins[-1][0]:,} elements" if wins else "no size measured"
        lines.append(
            {"Op": op, "K": k, "Input": f"{dtype} {layout}", "Kernel wins from": threshold}
            | {f"{size:,}": ladder.get(size) for size in sizes}
        )
    return markdown(lines)


def loss_table(rows: Iterable[Row]) -> str:
    """For each layer that PyTorch beats somewhere: how often, and the worst case."""
    lines: list[dict[str, object]] = []
    for label, group in layer_rows(rows).items():
        if losses := [(lead, row) for row in group if (lead := row.lead()) and lead < 1]:
            worst, row = min(losses, key=lambda pair: pair[0])
            lines.append(
                {"Layer": label, "Slower in": f"{len(losses)} of {len(group)} cases"}
                | {"Our speed at worst": worst, "There": str(row.cell).partition(" ")[2]}
            )
    return markdown(lines)
