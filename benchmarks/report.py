"""Fill in the docs' tables and charts from the JSON files in benchmarks/results.

A page marks the place of a table with `<!-- table: NAME -->` and `<!-- end -->`.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import charts, tables
from benchmarks.results import Row, Run, Setting

HERE = Path(__file__).parent
TABLES: dict[str, Callable[[list[Row]], str]] = {
    "layers": tables.layer_table,
    "losses": tables.loss_table,
    "steps": tables.step_table,
    "memory": tables.memory_table,
    "deployment": tables.deployment_table,
}
PLACE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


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
    return runs


def section(name: str, runs: Sequence[Run]) -> str:
    """The named table for each run that has rows for it, or the list of their commands."""
    if name == "commands":
        lines = (
            f"# {tables.caption(r)}; {r.setting.versions}\n" + "\n".join(r.commands) for r in runs
        )
        return "```sh\n" + "\n".join(lines) + "\n```\n"
    made = ((run, TABLES[name](run.rows)) for run in runs)
    return "\n".join(f"{tables.caption(run)}:\n\n{table}\n" for run, table in made if table)


def filled(page: str, runs: Sequence[Run]) -> str:
    return PLACE.sub(lambda place: place[1] + section(place[2], runs) + place[3], page)


def write_report(paths: Sequence[Path], docs: Path) -> None:
    runs = list(load_runs(paths).values())
    for page in docs.glob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8"), runs), encoding="utf-8")
    if with_layers := [r for r in runs if tables.layer_rows(r.rows) and not r.setting.cuda_graphs]:
        charts.draw_layers(with_layers, docs / "images/benchmarks.png")
    if with_memory := [run for run in runs if tables.memory_table(run.rows)]:
        charts.draw_memory(with_memory, docs / "images/memory.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results", help="folder to read")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", help="folder to write")
    args = parser.parse_args()
    write_report(sorted(args.results.glob("*.json")), args.docs)
