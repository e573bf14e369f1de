"""Clocks for the host and the GPU, and the loop that interleaves contenders."""

import random
import time
from collections.abc import Callable
from statistics import median

import torch

Step = Callable[[], object]
Sampler = Callable[[], float]  # Runs a step, and returns the seconds that one call took.

MIN_HOST_SAMPLE_SECONDS = 1e-3
SLOW_FACTOR = 5


def host_sampler(step: Step, device: torch.device) -> Sampler:
    """Wall time. Short steps are repeated, to drown the cost of reading the clock."""
    calls = 1

    def sample() -> float:
        nonlocal calls
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / calls
        calls = max(1, int(MIN_HOST_SAMPLE_SECONDS / seconds))
        return seconds

    return sample


def cuda_sampler(step: Step, device: torch.device, graphs: bool) -> Sampler:
    """Time between two events, from a cold L2. The current stream must not be the default one."""
    for _ in range(2):
        step()
    if graphs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        step = graph.replay
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    evictor = torch.zeros(l2_bytes, dtype=torch.float32, device=device)  # Four times L2.
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        evictor.sum()  # A read: a write would leave lines for the timed step to flush.
        if not graphs:
            torch.cuda.synchronize()  # Or the eviction would hide the cost of launching.
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return sample


def interleaved_medians(
    samplers: dict[str, Sampler], budget: float, rounds: int
) -> dict[str, float]:
    """Median seconds of each, over at least `rounds` rounds and `budget` seconds.

    One that is far slower than the first stops after a third of the rounds and half the budget.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    first = next(iter(samples.values()))

    def sits_out(own: list[float]) -> bool:
        costly = len(own) >= rounds / 3 and sum(own) > budget / 2
        return costly and min(own) > SLOW_FACTOR * median(first)

    # Shuffled, since each inherits the caches and the heap from the one before it.
    rng = random.Random(0)
    deadline = time.perf_counter() + budget
    while len(first) < rounds or time.perf_counter() < deadline:
        for name in rng.sample(list(samplers), len(samplers)):
            if not sits_out(samples[name]):
                samples[name].append(samplers[name]())
    return {name: median(own) for name, own in samples.items()}
