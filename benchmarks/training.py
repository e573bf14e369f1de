"""Whole SGD steps. Each contender has a process of its own: in one, they would share a heap."""

import multiprocessing
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import accumulate
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.profiler import ProfilerActivity, profile

from benchmarks.cells import Cell
from benchmarks.contenders import compiled
from benchmarks.measure import MODEL_TOLERANCE, Trial, check_agreement, random_input
from benchmarks.networks import build_network
from benchmarks.results import Row

ENTRANTS = {
    "models": ("ours", "stock", "ours_compiled", "stock_compiled", "plain_compiled"),
    "memory": ("ours", "stock", "recompute", "checkpoint", "budget"),
}
MEMORY_BUDGET = 0.5
WARM_UP_STEPS, STEPS_PER_TURN = 3, 4


class Trainer:
    def __init__(self, cell: Cell, device: torch.device, name: str) -> None:
        form = "ours" if name == "budget" else name.removesuffix("_compiled")
        model = build_network(cell, form).to(device)
        self.model = model if form == name else compiled(model)
        functorch_config.activation_memory_budget = MEMORY_BUDGET if name == "budget" else 1
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.x = random_input(cell, device)
        self.labels = torch.zeros(len(self.x), dtype=torch.long, device=device)

    def loss(self) -> Tensor:
        with torch.autocast(self.x.device.type, self.x.dtype, enabled=self.x.element_size() == 2):
            return F.cross_entropy(self.model(self.x), self.labels)

    def step(self) -> float:
        start = time.perf_counter()
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.x.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start


# These three run in a contender's process.
trainer = cache(Trainer)


def time_steps(key: tuple[Any, ...], count: int) -> list[float]:
    return [trainer(*key).step() for _ in range(count)]


def measure_memory(key: tuple[Any, ...]) -> tuple[int, int]:
    """What forward leaves allocated, and a step's peak with the weights and their momentum."""
    own = trainer(*key)
    kept = allocations(own.loss, own.x.device)[-1]
    return kept, max(allocations(own.step, own.x.device)) + 2 * own.weight_bytes


def allocations(run: Callable[[], object], device: torch.device) -> list[int]:
    """The bytes that `run` holds after each event of the device's allocator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = run()
    del result
    events = profiler.profiler.kineto_results.events()
    own = [
        e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device.type
    ]
    return list(accumulate(event.nbytes() for event in sorted(own, key=lambda e: e.start_ns())))


def measure_training(
    cell: Cell, device: torch.device, names: Collection[str], rounds: int
) -> list[Row]:
    """The contenders take turns, so that all of them meet the machine's slow spells."""
    small = torch.randn(4, 3, 64, 64)
    ours, plain = (Trial(build_network(cell, form), small) for form in ("ours", "plain"))
    check_agreement(ours, plain, MODEL_TOLERANCE)
    entrants = [n for n in ENTRANTS[cell.suite] if n in names and (cell.k or "plain" not in n)]
    steps: dict[str, list[float]] = {name: [] for name in entrants}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in entrants}

        def ask(name: str, task: Callable[..., Any], *arguments: int) -> Any:
            return pools[name].submit(task, (cell, device, name), *arguments).result()

        for name in entrants:
            ask(name, time_steps, WARM_UP_STEPS)
        for _ in range(rounds):
            for name in entrants:
                # A turn's first step would pay for the caches that the others have emptied.
                steps[name] += ask(name, time_steps, 1 + STEPS_PER_TURN)[1:]
        memory = {name: ask(name, measure_memory) for name in entrants}
    return [
        Row(
            cell,
            "training",
            cell.input_bytes,
            seconds={name: mean(own) for name, own in steps.items()},
            kept_bytes={name: kept for name, (kept, _) in memory.items()},
            peak_bytes={name: peak for name, (_, peak) in memory.items()},
            slowest={name: max(own) for name, own in steps.items()},
        )
    ]
