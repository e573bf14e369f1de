"""The options of `python -m benchmarks`, and the cells that they select."""

import argparse
from pathlib import Path

import torch

from benchmarks import cells
from benchmarks.contenders import CONTENDERS
from benchmarks.targets import headlines_first

DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AXES = ("shapes", "dtypes", "layouts", "ks")


def shape(text: str) -> cells.Shape:
    sizes = tuple(map(int, text.split("x")))
    if not 3 <= len(sizes) <= 5 or min(sizes) < 1:
        raise argparse.ArgumentTypeError(f"need 3 to 5 positive sizes, as in 8x64x7x7, got {text}")
    return sizes


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time dyrelu_cuda beside plain PyTorch. An interrupt keeps the finished cells.",
        epilog="suites:\n" + "\n".join(f"  {n:10} {s.about}" for n, s in cells.SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        help="in order, after one cell of each target (default: all the layers' but large)",
    )
    add("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    add("--op", nargs="+", choices=cells.OPS, help="only these of the suites' ops")
    add("--shape", dest="shapes", nargs="+", type=shape, help="in place of the suites' own shapes")
    add("--dtype", dest="dtypes", nargs="+", choices=cells.DTYPES, help="likewise")
    add("--layout", dest="layouts", nargs="+", choices=cells.LAYOUTS, help="likewise")
    add("--k", dest="ks", nargs="+", type=int, help="likewise")
    add("--random", type=int, metavar="N", help="draw N cells in place of the grids")
    add("--seed", type=int, default=0, help="for --random")
    add("--shard", nargs=2, type=int, metavar=("I", "N"), help="only every Nth cell, from cell I")
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    add("--no-compile", action="store_true", help="leave out the torch.compile peers: much quicker")
    add("--cuda-graphs", action="store_true", help="time replays of captured graphs")
    add("--budget", type=float, default=0.5, help="seconds for each cell and mode (default: 0.5)")
    add("--rounds", type=int, default=5, help="the fewest for each cell and mode (default: 5)")
    add("--out", type=Path, default=Path("results/benchmark.json"), help="default: %(default)s")
    return parser


def select_cells(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[cells.Cell]:
    allowed = cells.RANDOM_SUITES if args.random else list(cells.SUITES)
    if unknown := set(args.suites) - set(allowed):
        parser.error(f"cannot run {', '.join(unknown)}: choose from {', '.join(allowed)}")
    axes = {axis: getattr(args, axis) for axis in AXES if getattr(args, axis)}
    if args.random:
        chosen = cells.random_cells(args.random, args.seed, args.suites or allowed, args.op, **axes)
    else:
        chosen = cells.grid_cells(args.suites or cells.DEFAULT_SUITES, args.op, **axes)
    if not chosen:
        parser.error("these suites have none of these ops")
    index, count = args.shard or (0, 1)
    if not 0 <= index < count:
        parser.error("--shard needs 0 <= I < N")
    return headlines_first(chosen, args.device)[index::count]
