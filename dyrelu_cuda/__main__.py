"""`python -m dyrelu_cuda`: builds the kernels, says what they are, and checks each op."""

import copy
import os
import platform
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from . import functional, loader, modules
from ._ops.activations import ACTIVATIONS, DYNAMIC_FORM_FUNCTORS
from .modules.binding import module_of

_SHAPE = (4, 24, 7, 7)
_TOLERANCE = 1e-5


class _MaxAffine(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.lines = nn.Parameter(torch.empty(2, 1, channels, 3))

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_affine(x, *self.lines)


class _SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(channels, 8), nn.Linear(8, channels))

    def forward(self, x: Tensor) -> Tensor:
        fc1, fc2 = self.layers
        return functional.squeeze_excite(x, fc1.weight, fc1.bias, fc2.weight, fc2.bias)  # type: ignore[arg-type]


class _WithResidual(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, residual=x.flip(0))


def _layers() -> Iterator[tuple[str, nn.Module]]:
    channels = _SHAPE[1]
    yield "max_affine", _MaxAffine(channels)
    yield "squeeze_excite", _SqueezeExcite(channels)
    for sized in (modules.DyReLUA, modules.DyReLUB, modules.DyReLUC):
        yield sized.__name__, sized(channels)
    for base in DYNAMIC_FORM_FUNCTORS:
        yield f"DyReLUB, base {base}", modules.DyReLUB(channels, base=base)
    yield "Swish, learnable", modules.Swish(learnable=True, channels=channels)
    after_norm: list[nn.Module] = [modules.DyReLUB(channels)]
    for row in ACTIVATIONS:
        if ours := module_of(row):
            yield ours.__name__, ours()
        if row.torch_module:
            after_norm.append(row.torch_module())
    for act in after_norm:
        yield (
            f"BatchNorm + {type(act).__name__}",
            modules.BatchNormAct(nn.BatchNorm2d(channels), act),
        )
    for act in (nn.ReLU(), modules.DyReLUB(channels)):
        layer = modules.GroupNormAct(nn.GroupNorm(4, channels), act)
        yield f"GroupNorm + residual + {type(act).__name__}", _WithResidual(layer)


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
            print(f"{device:5}{name:32} error {error:.1e}  {'ok' if passed else 'WRONG'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
