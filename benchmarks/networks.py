"""Whole networks in each form that competes, all with the same weights."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import dyrelu_cuda
from benchmarks.cells import Cell
from benchmarks.contenders import build_layer

# The parts that `torch.utils.checkpoint` is put around, by torchvision's class names.
BLOCKS = ("InvertedResidual", "MBConv", "Bottleneck", "_DenseLayer")


class Checkpointed(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor | list[Tensor]) -> Tensor:
        x = list(x) if isinstance(x, list) else x  # DenseNet goes on to append to its list.
        return checkpoint(self.block, x, use_reentrant=False)


def build_network(cell: Cell, form: str) -> nn.Module:
    """`form` is stock, plain (DY-ReLU in plain PyTorch), ours, recompute or checkpoint."""
    import torchvision  # Slow to import, and only whole models need it.

    torch.manual_seed(0)
    model = torchvision.models.get_model(cell.op.removesuffix("_dyrelu"))
    if cell.k and form != "stock":
        layer_form = "eager" if form == "plain" else "ours"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the new activations change")  # They are random.
            dyrelu_cuda.replace_activations(
                model,
                torch.randn(1, 3, 64, 64),
                lambda c: build_layer(replace(cell, op="dyrelu_b", shape=(1, c)), layer_form),
                old=(nn.ReLU, nn.ReLU6),
            )
    if form not in ("stock", "plain"):
        dyrelu_cuda.fuse(model, recompute=form == "recompute")
    for name, module in list(model.named_modules()):
        if form == "checkpoint" and type(module).__name__ in BLOCKS:
            model.set_submodule(name, Checkpointed(module))
    if cell.layout == "channels_last":
        model.to(memory_format=torch.channels_last)
    return model
