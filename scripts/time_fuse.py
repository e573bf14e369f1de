"""Print the speed of fused models over stock ones.

python -m scripts.time_fuse [torchvision model ...]
"""

import copy
import statistics
import sys
import time

import torch
from torch import Tensor, nn
from torchvision.models import get_model

from dyrelu_cuda import fuse

MODELS = ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "densenet121")
# Training or not, batch, and image size. The small ones are mostly the host's time.
CASES = ((False, 1, 32), (False, 1, 224), (False, 8, 224), (True, 2, 32), (True, 8, 224))
SECONDS, LEAST_ROUNDS = 2.0, 11


def step_time(model: nn.Module, x: Tensor) -> float:
    start = time.perf_counter()
    with torch.set_grad_enabled(model.training):
        y = model(x)
    if model.training:
        y.sum().backward()
    return time.perf_counter() - start


def speedup(stock: nn.Module, fused: nn.Module, x: Tensor) -> float:
    """The median over rounds in which the two take turns, after one to warm up."""
    ratios: list[float] = []
    end = time.perf_counter() + SECONDS
    while len(ratios) <= LEAST_ROUNDS or time.perf_counter() < end:
        ratios.append(step_time(stock, x) / step_time(fused, x))
    return statistics.median(ratios[1:])


def main(names: list[str]) -> None:
    titles = [f"{'Training' if train else 'Inference'} {n}×{size}²" for train, n, size in CASES]
    print("| Model |", " | ".join(titles), "|")
    for name in names or MODELS:
        torch.manual_seed(0)
        stock = get_model(name)
        fused = fuse(copy.deepcopy(stock))
        fused.load_state_dict(stock.state_dict(), assign=True)  # Where weights lie affects speed.
        ratios = [
            speedup(stock.train(train), fused.train(train), torch.randn(n, 3, size, size))
            for train, n, size in CASES
        ]
        cells = [f"{ratio:.2f}x" for ratio in ratios]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
