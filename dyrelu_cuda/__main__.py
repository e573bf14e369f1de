"""`python -m dyrelu_cuda`: builds the kernels, says what they are, and checks each op."""

import copy
import os
import platform
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from . import functional, loader, modules

_SHAPE = (4, 24, 7, 7)
_TOLERANCE = 1e-5


class _MaxAffine(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.lines = nn.Parameter(torch.empty(2, 1, channels, 3))

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_affine(x, *self.lines)


def _layers() -> Iterator[tuple[str, nn.Module]]:
    channels = _SHAPE[1]
    yield "max_affine", _MaxAffine(channels)
    for sized in (modules.DyReLUA, modules.DyReLUB, modules.DyReLUC):
        yield sized.__name__, sized(channels)
    for with_beta in (modules.Swish, modules.LiSHT):
        yield with_beta.__name__, with_beta(learnable=True, channels=channels)
    for plain in (modules.HardSwish, modules.HardSigmoid, modules.Mish, modules.LossDynamicReLU):
        yield plain.__name__, plain()
    for act in (modules.Swish(), modules.DyReLUB(channels)):
        yield (
            f"BatchNorm + {type(act).__name__}",
            modules.BatchNormAct(nn.BatchNorm2d(channels), act),
        )


def _error(layer: nn.Module, x: Tensor) -> Tensor:
    """The relative error of the output and all gradients, against the float64 reference."""
    grad = torch.randn_like(x)
    y = layer(x.requires_grad_())
    actual = [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)]

    wide = copy.deepcopy(layer).double()
    for part in wide.modules():
        if isinstance(part, nn.BatchNorm2d):  # torch.func refuses running statistics
            part.track_running_stats = False
    # torch.func always runs the reference.
    exact_y, pullback, *_ = torch.func.vjp(
        lambda x, parameters: torch.func.functional_call(wide, parameters, x),
        x.double(),
        dict(wide.named_parameters()),
    )
    exact_dx, exact_grads = pullback(grad.double())
    exact = [exact_y, exact_dx, *exact_grads.values()]
    return torch.stack(
        [(a - e).norm() / e.norm() for a, e in zip(actual, exact, strict=True)]
    ).max()


def main() -> int:
    os.environ["DYRELU_REQUIRE_KERNELS"] = "1"
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    )
    if torch.version.hip:
        print(f"ROCm {torch.version.hip}: AMD GPUs have no kernels, and run the PyTorch reference")
    print(f"Cache folder: {loader.cache_folder()}")
    print(f"GPU architectures: {', '.join(loader.gpu_architectures()) or 'none'}", flush=True)
    try:
        core = loader.load_extension()
    except loader.KernelsUnavailableError as failure:
        print(failure, file=sys.stderr)
        return 1
    print(f"Instruction set: {core.instruction_set}")

    torch.manual_seed(0)
    failed = False
    for device in ["cpu", "cuda"] if torch.version.cuda and torch.cuda.is_available() else ["cpu"]:
        for name, layer in _layers():
            for parameter in layer.to(device).parameters():
                nn.init.normal_(parameter, std=0.5)
            layouts = (torch.contiguous_format, torch.channels_last)
            inputs = (torch.randn(_SHAPE).to(device, memory_format=layout) for layout in layouts)
            error = torch.stack([_error(layer, x) for x in inputs]).max().item()
            passed = error <= _TOLERANCE
            failed |= not passed
            print(f"{device:5}{name:21} error {error:.1e}  {'ok' if passed else 'WRONG'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
