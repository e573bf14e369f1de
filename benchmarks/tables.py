"""Markdown tables of a run, for the terminal and the docs alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from statistics import geometric_mean

from tabulate import tabulate

from benchmarks.contenders import CONTENDERS
from benchmarks.results import Row, Run
from benchmarks.targets import TARGETS


def markdown(lines: Sequence[dict[str, object]]) -> str:
    """A table without the columns that are empty throughout."""
    filled = {key for line in lines for key, value in line.items() if value is not None}
    lines = [{key: value for key, value in line.items() if key in filled} for line in lines]
    return tabulate(lines, headers="keys", tablefmt="github", floatfmt=".2f")


def mean_of(values: Iterable[float | None]) -> float | None:
    """The geometric mean of the values that were measured."""
    measured = [value for value in values if value]
    return geometric_mean(measured) if measured else None


def grouped(rows: Iterable[Row]) -> dict[tuple[str, str, str], list[Row]]:
    """The rows of each (suite, op, mode)."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.cell.suite, row.cell.op, row.mode].append(row)
    return groups


def describe_row(row: Row) -> str:
    times = "  ".join(f"{name} {seconds * 1e3:.3g}" for name, seconds in row.seconds.items())
    lead = f"  lead {row.lead():.2f}x" if row.lead() else ""
    return f"{row.cell} {row.mode}, ms:  {times}{lead}"


def speedup_table(rows: Iterable[Row]) -> str:
    peers = [
        name for name in CONTENDERS if name not in ("ours", "kernel", "reference", "floor", "copy")
    ]
    return markdown(
        [
            {"Suite": suite, "Op": op, "Mode": mode, "Cells": len(group)}
            | {peer: mean_of(row.speedup(peer) for row in group) for peer in peers}
            | {
                "Lead": mean_of(map(Row.lead, group)),
                "Worst lead": min(filter(None, map(Row.lead, group)), default=None),
                "Floor share": mean_of(row.speedup("floor") for row in group),
                "Copy share": mean_of(map(Row.copy_share, group)),
                "Memory over eager": mean_of(row.kept("eager") for row in group),
            }
            for (suite, op, mode), group in grouped(rows).items()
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
                "Limit": describe_limit(scores, worst_row) if target.metric.has_limit else None,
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


def describe_limit(scores: Sequence[tuple[float, Row]], worst: Row) -> str | None:
    """What `floor` scores in our place: as a mean, and in our worst cell."""
    limits = [(score / share, row) for score, row in scores if (share := row.speedup("floor"))]
    if len(limits) < len(scores):
        return None
    in_worst = next(limit for limit, row in limits if row is worst)
    return f"{geometric_mean(limit for limit, _ in limits):.2f}x, {in_worst:.2f}x"


def loss_table(rows: Iterable[Row]) -> str:
    """The cells where a rival is faster, worst first."""
    losses = [(lead, row) for row in rows if (lead := row.lead()) and lead < 1]
    return markdown(
        [
            {"Suite": row.cell.suite, "Lost cell": str(row.cell), "Mode": row.mode, "Lead": lead}
            for lead, row in sorted(losses, key=lambda pair: pair[0])
        ]
    )
