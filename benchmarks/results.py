"""The record of a run, its JSON file, and the ratios read from it."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.cells import CHAINS, DYNAMIC_FORMS, DYRELU, MODEL_SUITES, NORM, Cell

# The passes over a tensor that an op must make: forward, and with backward.
PASSES = dict.fromkeys(DYRELU + DYNAMIC_FORMS + NORM + CHAINS, (3, 8))
PASSES |= {"bn_add_relu": (4, 11), "frozen_bn_add_relu": (3, 7)}


@dataclass(frozen=True)
class Row:
    """One cell in one mode, by contender. Seconds are medians for layers, and means for models."""

    cell: Cell
    mode: str
    input_bytes: int
    seconds: dict[str, float]
    kept_bytes: dict[str, int]
    peak_bytes: dict[str, int] = field(default_factory=dict)
    slowest: dict[str, float] = field(default_factory=dict)  # The seconds of a model's worst step.

    def speedup(self, *peers: str) -> float | None:
        """Over the fastest of `peers`; None unless all of them ran."""
        if not peers or not self.seconds.keys() >= {"ours", *peers}:
            return None
        return min(self.seconds[peer] for peer in peers) / self.seconds["ours"]

    def lead(self) -> float | None:
        """The speed-up over the fastest peer that a user would otherwise run."""
        if self.cell.suite == "overhead":
            return None
        if self.cell.suite in MODEL_SUITES:
            rivals = {"stock", "stock_compiled"}
        elif self.cell.op == "bn_dyrelu_b" and self.cell.suite != "compiled":
            rivals = {"relu", "relu_compiled"}
        else:
            rivals = {"eager", "compiled", "permute"}
        return self.speedup(*rivals & self.seconds.keys())

    def kept(self, peer: str | None = None) -> float | None:
        """What we keep for backward, over what `peer` keeps, or else over the input's size."""
        base = self.kept_bytes.get(peer) if peer else self.input_bytes
        return self.kept_bytes["ours"] / base if base and "ours" in self.kept_bytes else None

    def copy_share(self) -> float | None:
        """Our bandwidth over a copy's (two passes), counting the passes that the op must make."""
        forward_passes, training_passes = PASSES.get(self.cell.op, (2, 5))
        passes = training_passes if self.mode == "training" else forward_passes
        speedup = self.speedup("copy")
        return speedup and speedup * passes / 2


@dataclass(frozen=True)
class Setting:
    """All that two runs must share for their rows to go in one table."""

    device: str
    hardware: str
    versions: str
    cuda_graphs: bool
    huge_pages_for_all: bool  # Whether THP_MEM_ALLOC_ENABLE=1 was set.
    random_shapes: bool

    @classmethod
    def here(cls, device: torch.device, cuda_graphs: bool, random_shapes: bool) -> "Setting":
        versions = f"torch {torch.__version__}, Python {platform.python_version()}"
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else describe_cpu()
        huge_pages = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
        return cls(device.type, hardware, versions, cuda_graphs, huge_pages, random_shapes)


def describe_cpu() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


@dataclass
class Run:
    setting: Setting
    commands: list[str]
    rows: list[Row] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    not_run: list[Cell] = field(default_factory=list)

    def save(self, path: Path) -> None:
        save_json(asdict(self), path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        def load_cell(cell: dict[str, Any]) -> Cell:
            return Cell(shape=tuple(cell.pop("shape")), **cell)

        run = json.loads(path.read_text())
        rows = [Row(load_cell(row.pop("cell")), **row) for row in run["rows"]]
        not_run = [load_cell(cell) for cell in run.get("not_run", [])]
        return cls(Setting(**run["setting"]), run["commands"], rows, run["failures"], not_run)


def save_json(record: object, path: Path) -> None:
    """Replace the file in one step, so that a run killed at any moment leaves valid JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(record, separators=(",", ":")) + "\n")
    draft.replace(path)
