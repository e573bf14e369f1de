"""Time other values of the kernels' tuned constants beside the shipped ones."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks import options, tables
from benchmarks.constants import (
    CONSTANTS,
    ROOT,
    Constant,
    copy_with_value,
    find_definition,
    header_of,
)
from benchmarks.results import Run, save_json

SHIPPED, REPEAT = "shipped", "shipped again"
ERROR_CHARACTERS = 2000


@dataclass
class Variant:
    """One value of one constant, and what came of it."""

    constant: str
    value: str
    role: str  # SHIPPED, REPEAT, or nothing for a value on trial.
    cells: list[str]  # Options of `python -m benchmarks`.
    seconds: dict[str, float] = field(default_factory=dict)
    error: str = ""

    def __str__(self) -> str:
        return f"{self.constant} = {self.heading}"

    @property
    def heading(self) -> str:
        return f"{self.value} ({self.role})" if self.role else self.value

    @property
    def is_pending(self) -> bool:
        return not self.seconds and not self.error


def load_variants(path: Path) -> list[Variant]:
    return [Variant(**variant) for variant in json.loads(path.read_text())]


def variants_of(constant: Constant, device: str, cells: list[str]) -> list[Variant]:
    """The shipped value comes first and last, so that drift during the others shows as noise."""
    shipped = find_definition(header_of(device, ROOT), constant.name)[1]
    values = [(shipped, SHIPPED), *((value, "") for value in constant.values), (shipped, REPEAT)]
    return [Variant(constant.name, value, role, cells) for value, role in values]


def run_benchmark(variant: Variant, folder: Path, device: str, *extra: str) -> Run | None:
    """Runs the variant's cells on the copy in `folder`. A failure becomes the variant's error."""
    out = folder / "run.json"
    ours = ["--device", device, "--contenders", "ours", "--out", str(out)]
    path = filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks", *variant.cells, *ours, *extra],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        cwd=folder,  # `python -m` looks here first, and must not find the shipped package.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if process.returncode == 0:
        return Run.load(out)
    print(f"{variant} failed:\n{process.stdout}", flush=True)
    variant.error = f"{process.stdout[-ERROR_CHARACTERS:]}exit code {process.returncode}"
    return None


def measure_variants(variants: Sequence[Variant], device: str, jobs: int, out: Path) -> None:
    def save() -> None:
        save_json([asdict(variant) for variant in variants], out)

    def build(variant: Variant, folder: Path) -> None:
        copy_with_value(ROOT, folder, device, variant.constant, variant.value)
        if variant.role != REPEAT:  # Builds are cached by content, so it finds the first one's.
            run_benchmark(variant, folder, device, "--budget", "0", "--rounds", "1")

    save()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        copies = [(variant, Path(scratch, str(index))) for index, variant in enumerate(variants)]
        print(f"Building, {jobs} at a time", flush=True)
        with ThreadPool(jobs) as pool:
            pool.starmap(build, copies, chunksize=1)
        save()
        for variant, folder in copies:
            print(f"Timing {variant}", flush=True)
            if not variant.error and (run := run_benchmark(variant, folder, device)):
                variant.seconds = {f"{r.cell} {r.mode}": r.seconds["ours"] for r in run.rows}
            save()


def comparison(variants: Sequence[Variant]) -> str:
    """For each constant that was timed, a table of each value's speed over the shipped one's."""
    sections = []
    for shipped in (v for v in variants if v.role == SHIPPED and v.seconds):
        base = shipped.seconds
        speedups = {
            other.heading: {cell: base[cell] / other.seconds[cell] for cell in base}
            for other in variants
            if other.constant == shipped.constant and other is not shipped and other.seconds
        }
        lines: list[dict[str, object]] = [
            {"Cell": cell, "Shipped, µs": seconds * 1e6}
            | {heading: column[cell] for heading, column in speedups.items()}
            for cell, seconds in base.items()
        ]
        means = {heading: tables.mean_of(column.values()) for heading, column in speedups.items()}
        table = tables.markdown([*lines, {"Cell": "Mean", **means}])
        sections.append(f"Speed over {shipped}\n\n{table}")
    return "\n\n".join(sections)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tune", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("cells", nargs="*", help="after `--`: benchmark options, in place of each constant's own")
    add("--device", choices=list(CONSTANTS), default=options.DEFAULT_DEVICE)
    add("--constant", nargs="+", metavar="NAME", help="default: all that are listed for the device")
    add("--values", nargs="+", metavar="VALUE", help="C++ expressions, in place of the listed ones")
    add("--budget", type=float, default=0.5, help="seconds for each cell and mode (default: 0.5)")
    add("--jobs", type=int, default=max((os.cpu_count() or 1) // 2, 1), help="builds at a time")
    add("--out", type=Path, default=Path("results/tuning.json"), help="default: %(default)s")
    return parser


def select_variants(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Variant]:
    listed = {constant.name: constant for constant in CONSTANTS[args.device]}
    names = dict.fromkeys(args.constant or listed)
    if unknown := names.keys() - listed.keys():
        parser.error(f"cannot tune {', '.join(unknown)}: choose from {', '.join(listed)}")
    if args.values and len(names) > 1:
        parser.error("--values needs a single --constant")
    variants, benchmark_parser = [], options.build_parser()
    for name in names:
        constant = replace(listed[name], values=tuple(args.values or listed[name].values))
        cells = ["--budget", str(args.budget), *(args.cells or constant.cells.split())]
        # Refuse bad options now, and not after the builds.
        options.select_cells(benchmark_parser, benchmark_parser.parse_args(cells))
        variants += variants_of(constant, args.device, cells)
    return variants


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    variants = select_variants(parser, args)
    try:
        measure_variants(variants, args.device, args.jobs, args.out)
    except KeyboardInterrupt:
        print("Stopped early.")
    print(f"\n{comparison(variants)}")
    unmeasured = [variant for variant in variants if not variant.seconds]
    for variant in unmeasured:
        print(f"{'NOT RUN' if variant.is_pending else 'FAILED'} {variant}")
    return 1 if unmeasured else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `timeout` gets the tables too.
    sys.exit(main(sys.argv[1:]))
