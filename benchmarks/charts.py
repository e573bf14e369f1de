"""The charts of the docs."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from benchmarks import tables
from benchmarks.results import Row, Run


def draw_layers(runs: Sequence[Run], path: Path) -> None:
    """A panel for each run: a bar for each layer's mean lead, and a dot for each of its cells."""
    height = 1.4 + 0.26 * max(len(tables.layer_rows(run.rows)) for run in runs)
    figure = Figure(figsize=(8 * len(runs), height), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        groups = tables.layer_rows(run.rows)
        for position, rows in enumerate(groups.values()):
            if leads := list(filter(None, map(Row.lead, rows))):
                axes.barh(position, (tables.mean_of(leads) or 1) - 1, left=1, color="#9ecae1")
                axes.plot(leads, [position] * len(leads), ".", color="#08519c", markersize=4)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.set_yticks(range(len(groups)), list(groups))
        axes.invert_yaxis()
        axes.set_title(tables.caption(run), fontsize="medium")
        axes.set_xlabel("Speed over the fastest PyTorch form; a dot is one case")
    figure.savefig(path, dpi=110)


def draw_memory(runs: Sequence[Run], path: Path) -> None:
    """A panel for each model: every contender's peak against its time, over the stock model's."""
    rows = [
        r for run in runs for r in run.rows if r.cell.suite == "memory" and "stock" in r.seconds
    ]
    figure = Figure(figsize=(2.5 * len(rows), 3.2), layout="constrained")
    panels = figure.subplots(1, len(rows), squeeze=False, sharex=True, sharey=True)[0]
    names = sorted({name for row in rows for name in row.seconds})
    legend = {}
    for axes, row in zip(panels, rows, strict=True):
        for name, seconds in row.seconds.items():
            point = seconds / row.seconds["stock"], row.peak_bytes[name] / row.peak_bytes["stock"]
            index = names.index(name)
            (legend[name],) = axes.plot(*point, "os^D*"[index], color=f"C{index}", markersize=8)
        axes.set_title(tables.label_of(row), fontsize="medium")
        axes.set_xlabel("Time over stock")
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="Peak memory over stock", ylim=(0, None))
    figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=len(legend))
    figure.savefig(path, dpi=100)
