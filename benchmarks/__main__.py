"""Time dyrelu_cuda beside plain PyTorch. Interrupt at any time: finished cells are kept."""

import argparse
import os
import shlex
import signal
import sys
import traceback
from pathlib import Path

import torch
from tqdm import tqdm

import dyrelu_cuda
from benchmarks import cells, tables
from benchmarks.contenders import CONTENDERS
from benchmarks.measure import measure
from benchmarks.results import Run, Setting

AXES = ("shapes", "dtypes", "layouts", "ks")


def shape(text: str) -> cells.Shape:
    sizes = tuple(map(int, text.split("x")))
    if not 3 <= len(sizes) <= 5 or min(sizes) < 1:
        raise argparse.ArgumentTypeError(f"need 3 to 5 positive sizes, as in 8x64x7x7, got {text}")
    return sizes


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {n:10} {s.about}" for n, s in cells.SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="run in the order given (default: all but large)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--op", nargs="+", choices=cells.LAYERS + cells.MODELS, help="only these of the suites' ops"
    )
    add("--shape", dest="shapes", nargs="+", type=shape, help="in place of the suites' own shapes")
    add("--dtype", dest="dtypes", nargs="+", choices=cells.DTYPES, help="likewise")
    add("--layout", dest="layouts", nargs="+", choices=cells.LAYOUTS, help="likewise")
    add("--k", dest="ks", nargs="+", type=int, help="likewise")
    add("--random", type=int, metavar="N", help="draw N cells in place of the grids")
    add("--seed", type=int, default=0, help="for --random")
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
    return chosen


def command_line(argv: list[str], setting: Setting) -> str:
    """The command that repeats this run, without the path of its output."""
    output_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    output_parser.add_argument("--out")
    prefix = ["THP_MEM_ALLOC_ENABLE=1"] if setting.huge_pages_for_all else []
    return shlex.join(
        [*prefix, "python", "-m", "benchmarks", *output_parser.parse_known_args(argv)[1]]
    )


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    chosen = select_cells(parser, args)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if args.cuda_graphs and args.device != "cuda":
        parser.error("--cuda-graphs needs --device cuda")
    names = [name for name in args.contenders if not (args.no_compile and "compiled" in name)]

    device = torch.device(args.device)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # Its rounding would swamp the agreement check.
        # Autograd remembers streams, so warm-up and graph capture must share one.
        torch.cuda.set_stream(torch.cuda.Stream())
    if "ours" in names:
        dyrelu_cuda.functional.swish(torch.ones(1, device=device))  # Build, or fail, just once.

    setting = Setting.here(device, args.cuda_graphs, bool(args.random))
    run = Run(setting, [command_line(argv, setting)])
    try:
        for cell in tqdm(chosen, unit="cell", disable=None):
            try:
                rows = measure(cell, device, names, args.budget, args.rounds, args.cuda_graphs)
            except Exception:  # One broken cell must not cost the rest of a long run.
                run.failures.append(f"{cell.suite}: {cell}")
                tqdm.write(f"{cell} failed:\n{traceback.format_exc()}")
            else:
                run.rows += rows
                for row in rows:
                    tqdm.write(tables.describe_row(row))
            run.save(args.out)
    except KeyboardInterrupt:
        print("Stopped early.")

    summary = tables.speedup_table(run.rows), tables.loss_table(run.rows), tables.target_table(run)
    print(f"\nSpeed-ups on {setting.hardware}", *filter(None, summary), sep="\n\n", flush=True)
    for failure in run.failures:
        print(f"FAILED {failure}")
    return 1 if run.failures else 0


if __name__ == "__main__":
    os.environ.setdefault("DYRELU_REQUIRE_KERNELS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `timeout` gets the tables too.
    sys.exit(main(sys.argv[1:]))
