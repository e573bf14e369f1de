"""The `chains` suite's layers: what lies between two convolutions, ours and as it is written."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dyrelu_cuda
from benchmarks import peers
from benchmarks.cells import Cell


def batch_norm(cell: Cell) -> nn.Module:
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(cell.shape), nn.BatchNorm1d)
    return kind(cell.shape[1])


def build_chain(cell: Cell, ours: bool) -> nn.Module:
    channels = cell.shape[1]
    if cell.op == "squeeze_excite":
        return SqueezeExcite(channels, ours)
    if cell.op == "bn_max_affine":
        return NormMaxAffine(cell, ours)
    if cell.op == "gn_swish":
        norm = nn.GroupNorm(math.gcd(channels, 32), channels)
        return dyrelu_cuda.GroupNormAct(norm, nn.SiLU()) if ours else nn.Sequential(norm, nn.SiLU())
    return NormResidualReLU(cell, ours)


class NormResidualReLU(nn.Module):
    """The end of a ResNet block. The residual is a parameter, so that it gets its gradient."""

    def __init__(self, cell: Cell, ours: bool) -> None:
        super().__init__()
        batch, channels, *space = cell.shape
        residual = torch.empty(batch, *space, channels, dtype=getattr(torch, cell.dtype))
        residual = residual.movedim(-1, 1)
        self.residual = nn.Parameter(
            residual if cell.layout == "channels_last" else residual.contiguous()
        )
        self.chain = dyrelu_cuda.BatchNormAct(batch_norm(cell), nn.ReLU())
        self.frozen, self.ours = cell.op.startswith("frozen"), ours
        self.chain.requires_grad_(not self.frozen)

    def train(self, mode: bool = True) -> "NormResidualReLU":
        return super().train(mode and not self.frozen)

    def forward(self, x: Tensor) -> Tensor:
        if self.ours:
            return self.chain(x, residual=self.residual)
        return self.chain.bn(x).add_(self.residual).relu_()


class NormMaxAffine(peers.MaxAffine):
    def __init__(self, cell: Cell, ours: bool) -> None:
        super().__init__(cell.shape[0], cell.shape[1], cell.k or 2, peers.chained_maximum)
        self.chain = dyrelu_cuda.BatchNormAct(batch_norm(cell), dyrelu_cuda.MaxAffine())
        self.ours = ours

    def forward(self, x: Tensor) -> Tensor:
        if self.ours:
            return self.chain(x, self.slopes, self.intercepts)
        return super().forward(self.chain.bn(x))


class SqueezeExcite(nn.Module):
    """With EfficientNet's sizes, and linear layers for its convolutions, so as to fit any rank."""

    def __init__(self, channels: int, ours: bool) -> None:
        super().__init__()
        hidden = max(channels // 24, 4)
        self.fc1, self.fc2 = nn.Linear(channels, hidden), nn.Linear(hidden, channels)
        self.ours = ours

    def forward(self, x: Tensor) -> Tensor:
        if self.ours:
            weights = self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias
            return dyrelu_cuda.functional.squeeze_excite(x, *weights, activation="silu")
        pooled = x.flatten(2).mean(2).to(self.fc1.weight.dtype)
        return x * peers.over_space(self.fc2(F.silu(self.fc1(pooled))).sigmoid(), x)
