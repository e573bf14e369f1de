"""Trains each contender with several seeds, side by side, and keeps the results in a file."""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch
from scipy import stats
from tqdm import tqdm

RESULTS = Path(__file__).with_name("results")
Accuracies = dict[str, list[float]]  # For each contender, in percent, by seed.


def parser_for(description: str | None, results: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("data", type=Path, help="folder of Fashion-MNIST's idx.gz files")
    add("--seeds", type=int, default=5, help="at least 2 (default: %(default)s)")
    add("--jobs", type=int, default=os.cpu_count(), help="runs at once, on one thread each")
    add("--out", type=Path, default=RESULTS / results, help="runs that it holds are not repeated")
    return parser


def run_all(
    run: Callable[[Path, str, int], float], names: Iterable[str], args: argparse.Namespace
) -> Accuracies:
    """`run(data, name, seed)` gives an accuracy from 0 to 1."""
    done = json.loads(args.out.read_text()) if args.out.exists() else {}
    keys = {(name, seed): f"{name}, seed {seed}" for seed in range(args.seeds) for name in names}
    os.environ["TQDM_DISABLE"] = "1"  # For the workers' own bars.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        due = {pool.submit(run, args.data, *at): key for at, key in keys.items() if key not in done}
        for future in tqdm(as_completed(due), total=len(due), unit="run"):
            done[due[future]] = round(100 * future.result(), 2)
            args.out.write_text(json.dumps(done, indent=0, sort_keys=True) + "\n")
    return {name: [done[keys[name, seed]] for seed in range(args.seeds)] for name in names}


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% confidence interval by Student's t."""
    return statistics.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def compared(own: Sequence[float], baseline: Sequence[float]) -> dict[str, str]:
    """Two columns of a table. Runs with one seed share their batches, so the gain pairs them."""
    gains = [a - b for a, b in zip(own, baseline, strict=True)]
    return {
        "Accuracy, %": "{:.2f} ± {:.2f}".format(*interval(own)),
        "Gain, points": "" if own is baseline else "{:+.2f} ± {:.2f}".format(*interval(gains)),
    }
