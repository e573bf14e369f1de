"""Write docs/benchmarks.md and its chart from the JSON files in benchmarks/results."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import Template

from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.cells import SUITES
from benchmarks.contenders import CONTENDERS
from benchmarks.results import Row, Run, Setting

HERE = Path(__file__).parent
CHART = "images/benchmarks.png"


def load_runs(paths: Sequence[Path]) -> dict[Setting, Run]:
    """One run for each setting. Where two files hold the same cell, the later one counts."""
    runs: dict[Setting, Run] = {}
    for part in map(Run.load, paths):
        run = runs.setdefault(part.setting, Run(part.setting, []))
        run.commands += part.commands
        run.failures += part.failures
        run.rows = list({(row.cell, row.mode): row for row in run.rows + part.rows}.values())
        measured = {row.cell for row in run.rows}
        run.not_run = [c for c in dict.fromkeys(run.not_run + part.not_run) if c not in measured]
    order = sorted(runs, key=lambda s: (s.device, s.hardware, s.random_shapes, s.cuda_graphs))
    return {setting: runs[setting] for setting in order}


def title(setting: Setting) -> str:
    traits = {"CUDA graphs": setting.cuda_graphs, "random shapes": setting.random_shapes}
    return ", ".join([setting.device.upper(), *(name for name, has in traits.items() if has)])


def provenance(run: Run) -> str:
    commands = "\n".join(run.commands)
    failed = f"\n\nFailed: {'; '.join(run.failures)}." if run.failures else ""
    return f"{run.setting.hardware}; {run.setting.versions}.\n\n```sh\n{commands}\n```{failed}"


def folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def run_section(run: Run) -> list[str]:
    losses = tables.loss_table(run.rows)
    thresholds = tables.threshold_table(run.rows)
    not_run = tables.describe_not_run(run)
    return [
        f"## {title(run.setting)}",
        provenance(run),
        tables.target_table(run),
        folded("Speed-ups by op", tables.speedup_table(run.rows)),
        folded("The cells that we lose", losses) if losses else "No cell is lost.",
        thresholds and folded("Our kernels over our reference, under torch.compile", thresholds),
        not_run and folded("The cells that did not run", not_run),
    ]


def huge_page_section(usual: Run, hinted: Run) -> list[str]:
    """Our lead on the same cells, over the same peers, without and with huge pages for them."""
    hinted_rows = {(row.cell, row.mode): row for row in hinted.rows}
    lines: list[dict[str, object]] = []
    for (suite, op, mode), group in tables.grouped(usual.rows).items():
        pairs = [(row, twin) for row in group if (twin := hinted_rows.get((row.cell, mode)))]
        before = tables.mean_of(among(row, twin).lead() for row, twin in pairs)
        after = tables.mean_of(among(twin, row).lead() for row, twin in pairs)
        if before and after and mode != "forward":
            lines.append(
                {"Suite": suite, "Op": op, "Cells": len(pairs), "Lead": before}
                | {"Lead, huge pages for all": after, "Factor due to the hint": before / after}
            )
    return ["### The huge-page hint", provenance(hinted), tables.markdown(lines)]


def among(row: Row, other: Row) -> Row:
    """`row` with only the contenders that also ran in `other`."""
    return replace(row, seconds={k: v for k, v in row.seconds.items() if k in other.seconds})


def leads_by_op(run: Run) -> dict[str, list[float]]:
    leads: dict[str, list[float]] = {}
    for row in run.rows:
        # A block's or a stack's time is not the op's, and `large` has no compiled peer.
        charted = row.mode != "forward" and row.cell.suite not in ("compiled", "host", "large")
        if charted and (lead := row.lead()):
            label = row.cell.op + (", inference" if row.mode == "inference" else "")
            leads.setdefault(label, []).append(lead)
    return leads


def draw_chart(runs: Sequence[Run], path: Path) -> None:
    """A panel for each run: a bar for each op's mean lead, and a dot for each of its cells."""
    height = 1.4 + 0.28 * max(len(leads_by_op(run)) for run in runs)
    figure = Figure(figsize=(7 * len(runs), height), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        leads = leads_by_op(run)
        for position, cells in enumerate(leads.values()):
            mean = tables.mean_of(cells) or 0
            axes.barh(position, mean, color="#9ecae1")
            axes.plot(cells, [position] * len(cells), ".", color="#08519c", markersize=4)
            axes.text(
                1.01, position, f"{mean:.1f}x", va="center", transform=axes.get_yaxis_transform()
            )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(leads)), list(leads))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"{title(run.setting)}: {run.setting.hardware}")
        axes.set_xlabel(
            "Speed-up over the fastest PyTorch form, forward plus backward\n"
            "(bn_dyrelu_b and mobilenet_v2: over stock ReLU; a dot is one cell)"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def write_report(paths: Sequence[Path], docs: Path) -> None:
    runs = load_runs(paths)
    usual_runs = [run for setting, run in runs.items() if not setting.huge_pages_for_all]
    if not usual_runs:
        raise SystemExit("No results, or only ones made under THP_MEM_ALLOC_ENABLE=1.")
    sections = []
    for run in usual_runs:
        sections += run_section(run)
        if hinted := runs.get(replace(run.setting, huge_pages_for_all=True)):
            sections += huge_page_section(run, hinted)

    # The first run of each device: fixed shapes and no CUDA graphs, if there is such a run.
    headliners = {run.setting.device: run for run in reversed(usual_runs)}
    draw_chart([headliners[device] for device in sorted(headliners)], docs / CHART)
    page = Template((HERE / "report_template.md").read_text(encoding="utf-8")).substitute(
        chart=CHART,
        results="\n\n".join(filter(None, sections)),
        suites=tables.markdown([{"Suite": n, "Measures": s.about} for n, s in SUITES.items()]),
        contenders=tables.markdown([{"Contender": n, "Is": it} for n, it in CONTENDERS.items()]),
    )
    (docs / "benchmarks.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results", help="folder to read")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", help="folder to write")
    args = parser.parse_args()
    write_report(sorted(args.results.glob("*.json")), args.docs)
