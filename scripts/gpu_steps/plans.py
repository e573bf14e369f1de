"""The steps of each call. A step's share is roughly the seconds that it gets after the build."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.contenders import CONTENDERS

from . import findings
from .runner import Step

# In order of worth, since time may run out. Only the first list has peers to compile.
LAYER_SUITES = [
    "dyrelu",
    "norm",
    "chains",
    "dynamic",
    "swish",
    "products",
    "inference",
    "others",
    "shapes",
]
GRAPHED_SUITES = [*LAYER_SUITES, "large", "compiled"]
ALL_SUITES = ["host", "overhead", *GRAPHED_SUITES]
MODEL_OPTIONS = ["--shape", "32x3x224x224", "--no-compile"]
PINNED = ["kernel", "reference"]
TINY = ["--shape", "2x8x7x7", "--dtype", "float32", "--budget", "0"]

# For processes that run side by side, each of which would otherwise use every core.
FEW_THREADS = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def python(*args: str) -> list[str]:
    return [sys.executable, "-m", *args]


def sanitizer(tool: str) -> list[str]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return [
        shutil.which("compute-sanitizer") or str(toolkit / "bin" / "compute-sanitizer"),
        *("--tool", tool),
        *("--kernel-name", "kns=dyrelu"),  # Only kernels whose mangled name has our namespace.
        *("--report-api-errors", "no"),  # torch and its libraries probe with calls that may fail.
        *("--launch-timeout", "120"),  # Importing torch can outlast the default.
        *("--error-exitcode", "1"),
    ]


@dataclass
class Planner:
    out: Path
    scratch: Path
    workers: int
    rehearse: bool

    def correctness(self) -> list[Step]:
        backend = "emulated" if self.rehearse else "cuda"
        first = [
            self.build(),
            # Apart from the build, so that one wrong op does not keep the tests from running.
            Step("ops", 60, "build.log", [python("dyrelu_cuda")], env=self.build().env),
            self.tests("kernels", 120, 60, "-m", f"{backend} and every_kernel", "--all"),
        ]
        subset = ["-m", f"{backend} and sanitizer", "--all"]
        if self.rehearse:
            return [*first, self.sanitized_tests("shards", [], *subset)]
        return [
            *first,
            self.tests("tests", 200, 150, "-m", "cuda and not every_kernel", "--all", "--huge"),
            self.sanitized_tests("memcheck", sanitizer("memcheck"), *subset),
            self.sanitized_tests("racecheck", sanitizer("racecheck"), *subset),
        ]

    def benchmarks(self) -> list[Step]:
        if self.rehearse:
            layers = [*LAYER_SUITES, *TINY, "--no-compile"]
            timed = self.benchmark("cpu", 60, "host", "overhead", "large", *layers)
            return [self.build(), self.warm_up(60, *layers), timed]
        peers = ["--contenders", *(name for name in CONTENDERS if name not in PINNED)]
        return [
            self.build(),
            self.warm_up(90, *LAYER_SUITES),
            self.benchmark("cuda", 220, *ALL_SUITES, *peers),
            self.benchmark("cuda-models", 70, "models", "memory", *MODEL_OPTIONS),
            self.benchmark("cuda-graphs", 90, *GRAPHED_SUITES, *peers, "--cuda-graphs"),
        ]

    def tuning(self) -> list[Step]:
        ladder, results = ["compiled", "--contenders", *PINNED], self.out / "tuning.json"
        tune = python("benchmarks.tune", *self.timing_options(), "--out", str(results))
        if self.rehearse:
            ladder += ["--op", "dyrelu_b", *TINY]
            tune += ["--constant", "kMaxOwnProduct", "--values", "0", "--", "products", *TINY]
        return [
            self.build(),
            self.warm_up(70, *ladder),
            self.benchmark("thresholds", 120, *ladder),
            Step("constants", 280, "tuning.log", [tune], partial(findings.of_tuning, results)),
        ]

    def build(self) -> Step:
        command = [sys.executable, "-c", "import dyrelu_cuda; dyrelu_cuda.load_extension()"]
        env = {"TORCH_CUDA_ARCH_LIST": "9.0"} if self.rehearse else {}
        return Step("build", 0, "build.log", [command], env=env, essential=True)

    def pytest(self, name: str, *selection: str) -> tuple[list[str], Path]:
        journal = self.scratch / f"{name}.jsonl"
        options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
        plugin = ["-p", "scripts.gpu_steps.journal", f"--journal={journal}"]
        return python("pytest", *selection, *options, *plugin), journal

    def tests(self, name: str, share: float, hang_seconds: float, *selection: str) -> Step:
        """A test that takes `hang_seconds` ends its process, which first logs where it hangs."""
        command, journal = self.pytest(name, *selection)
        command += ["-o", f"faulthandler_timeout={hang_seconds}"]
        command += ["-o", "faulthandler_exit_on_timeout=true"]
        if self.workers > 1:
            command += ["-n", str(self.workers), "--dist", "worksteal"]
        read = partial(findings.of_tests, journal)
        return Step(name, share, "tests.log", [command], read, FEW_THREADS)

    def sanitized_tests(self, name: str, tool: Sequence[str], *selection: str) -> Step:
        """In shards, and not under xdist, so that each process has a sanitizer of its own."""
        command, journal = self.pytest(name, *selection)
        shards = [[*tool, *command, f"--shard={i}/{self.workers}"] for i in range(self.workers)]
        log = f"{name}.log"
        read = partial(findings.of_sanitized_tests, journal, self.out / log)
        # torch's allocator would hide a small overrun inside one of its large blocks.
        env = FEW_THREADS | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Step(name, 100, log, shards, read, env)

    def timing_options(self) -> list[str]:
        return ["--device", "cpu" if self.rehearse else "cuda", "--budget", "0.1"]

    def benchmark(self, name: str, share: float, *cells: str) -> Step:
        results = self.out / f"{name}.json"
        command = python("benchmarks", *self.timing_options(), *cells, "--out", str(results))
        read = partial(findings.of_timed_benchmark, results)
        return Step(name, share, "benchmarks.log", [command], read)

    def warm_up(self, share: float, *cells: str) -> Step:
        """Fills torch.compile's disk cache on all cores, so that the timed run need not compile."""
        results = [self.scratch / f"warm-up-{index}.json" for index in range(self.workers)]
        once = python("benchmarks", *self.timing_options(), *cells, "--budget=0", "--rounds=1")
        shards = [
            [*once, "--shard", str(index), str(self.workers), "--out", str(path)]
            for index, path in enumerate(results)
        ]
        read = partial(findings.of_benchmarks, *results)
        # Not OMP_NUM_THREADS: compiled CPU code is cached for one number of threads.
        env = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return Step("warm-up", share, "warm-up.log", shards, read, env)
