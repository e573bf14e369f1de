"""Everything that needs a GPU, offline, in three calls that each end within 9 minutes.

Runs from a checkout, installed or not. Writes logs, results and summary.txt to OUT.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))

from gpu_steps.plans import Planner
from gpu_steps.runner import run_steps

CALLS = {
    "correctness": Planner.correctness,
    "benchmarks": Planner.benchmarks,
    "tuning": Planner.tuning,
}
# Three cores in four, since each process has helper threads; and few enough to share one GPU.
DEFAULT_WORKERS = min(max((os.cpu_count() or 1) * 3 // 4, 1), 12)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="folder for the results")
    add("call", nargs="?", choices=list(CALLS), default="correctness", help="default: %(default)s")
    add("--rehearse", action="store_true", help="no GPU: sm_90 build, emulator, tiny CPU cells")
    add("--seconds", type=float, default=510, help="the deadline (default: %(default)s)")
    add("--workers", type=int, default=DEFAULT_WORKERS, help="more than 1 needs pytest-xdist")
    add("--only", nargs="+", metavar="STEP", help="after the build, run only these steps")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    if (out / "summary.txt").exists():
        parser.error(f"{args.out} holds an earlier run, whose results could pass for new ones")
    with tempfile.TemporaryDirectory() as scratch:
        steps = CALLS[args.call](Planner(out, Path(scratch), args.workers, args.rehearse))
        names = [step.name for step in steps]
        if unknown := set(args.only or []) - set(names):
            parser.error(f"no step {', '.join(unknown)}: choose from {', '.join(names)}")
        steps = [step for step in steps if step.essential or step.name in (args.only or names)]
        return 0 if run_steps(steps, out, args.seconds) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the steps are stopped too.
    sys.exit(main())
