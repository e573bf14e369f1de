"""Time dyrelu_cuda beside plain PyTorch. Interrupt at any time: finished cells are kept."""

import argparse
import os
import shlex
import signal
import sys
import traceback

import torch
from torch._inductor import config as inductor_config
from tqdm import tqdm

import dyrelu_cuda
from benchmarks import tables
from benchmarks.cells import MODEL_SUITES, Cell
from benchmarks.contenders import COMPILED
from benchmarks.deploy import measure_deployment
from benchmarks.measure import measure
from benchmarks.options import build_parser, select_cells
from benchmarks.results import Row, Run, Setting
from benchmarks.training import measure_training


def command_line(argv: list[str], setting: Setting) -> str:
    """The command that repeats this run, without the path of its output."""
    output_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    output_parser.add_argument("--out")
    prefix = ["THP_MEM_ALLOC_ENABLE=1"] if setting.huge_pages_for_all else []
    return shlex.join(
        [*prefix, "python", "-m", "benchmarks", *output_parser.parse_known_args(argv)[1]]
    )


def measure_cell(
    cell: Cell, device: torch.device, names: list[str], args: argparse.Namespace
) -> list[Row]:
    if cell.suite == "deploy":
        return measure_deployment(cell, names, args.rounds)
    if cell.suite in MODEL_SUITES:
        return measure_training(cell, device, names, args.rounds)
    return measure(cell, device, names, args.budget, args.rounds, args.cuda_graphs)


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
    names = [name for name in args.contenders if not (args.no_compile and name in COMPILED)]

    device = torch.device(args.device)
    if device.type == "cuda":
        # Processes that fill Inductor's cache side by side share the GPU. The launch settings that
        # they find quickest are then arbitrary, and must not be kept for a timed run.
        inductor_config.autotune_local_cache = False
        # Autograd remembers streams, so warm-up and graph capture must share one.
        torch.cuda.set_stream(torch.cuda.Stream())

    setting = Setting.here(device, args.cuda_graphs, bool(args.random))
    run = Run(setting, [command_line(argv, setting)], not_run=list(chosen))
    run.save(args.out)
    try:
        if chosen and "ours" in names:  # If nothing can be built, fail once and not in every cell.
            dtype = getattr(torch, chosen[0].dtype)
            dyrelu_cuda.functional.swish(torch.ones(1, device=device, dtype=dtype))
        for cell in tqdm(chosen, unit="cell", disable=None):
            try:
                rows = measure_cell(cell, device, names, args)
            except Exception:  # One broken cell must not cost the rest of a long run.
                run.failures.append(f"{cell.suite}: {cell}")
                tqdm.write(f"{cell} failed:\n{traceback.format_exc()}")
            else:
                run.rows += rows
                for row in rows:
                    tqdm.write(tables.describe_row(row))
            run.not_run.remove(cell)
            run.save(args.out)
    except KeyboardInterrupt:
        print("Stopped early.")

    summary = (
        tables.layer_table(run.rows),
        tables.step_table(run.rows),
        tables.memory_table(run.rows),
        tables.deployment_table(run.rows),
        tables.loss_table(run.rows),
        tables.threshold_table(run.rows),
        tables.target_table(run),
        tables.describe_not_run(run),
    )
    print(f"\nSpeed-ups on {setting.hardware}", *filter(None, summary), sep="\n\n", flush=True)
    for failure in run.failures:
        print(f"FAILED {failure}")
    return 1 if run.failures or run.not_run else 0


if __name__ == "__main__":
    os.environ.setdefault("DYRELU_REQUIRE_KERNELS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `timeout` gets the tables too.
    sys.exit(main(sys.argv[1:]))
