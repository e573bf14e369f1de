"""Builds the modules that compete in a cell, all with the same random weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dyrelu_cuda
from benchmarks import peers
from benchmarks.cells import CHAINS, DYNAMIC_FORMS, DYRELU, TABLE, Cell
from benchmarks.chains import batch_norm, build_chain
from benchmarks.pinned import Pinned, WithKernels, WithReference
from dyrelu_cuda.modules.binding import module_of

Contender = Callable[[Tensor], Tensor]

CONTENDERS = {
    "ours": "dyrelu_cuda",
    "eager": "torch's own op, or else the best plain form (for DY-ReLU, chained `torch.maximum`)",
    "compiled": "`torch.compile` of `eager`",
    "kernel": "`torch.compile` of `ours`, made to call our kernels at every size",
    "reference": "`torch.compile` of `ours`, made to compile our PyTorch reference at every size",
    "permute": "DY-ReLU as it is usually written, with `permute` and `max`",
    "relu": "the same layer with ReLU in place of DY-ReLU",
    "relu_compiled": "`torch.compile` of BatchNorm and ReLU",
    "silu": "a bare call of `F.silu`",
    "copy": "a copy of the input into memory that is already allocated",
    "stock": "torchvision's model, with its own activations",
    "plain": "the model with DY-ReLU as `eager` has it",
    "ours_compiled": "`torch.compile` of our model",
    "stock_compiled": "`torch.compile` of `stock`",
    "plain_compiled": "`torch.compile` of `plain`",
    "recompute": "our model, with `fuse(recompute=True)`",
    "checkpoint": "our model, with `torch.utils.checkpoint` around each block",
    "budget": "`torch.compile` of our model, with `activation_memory_budget=0.5`",
}
COMPILED = ("kernel", "reference", "budget", *(name for name in CONTENDERS if "compiled" in name))

STACK_DEPTH = 20

Maker = Callable[[int], nn.Module]  # From the channel count.


def without_channels(kind: Callable[[], nn.Module] | None) -> Maker:
    assert kind is not None
    return lambda _: kind()


# Op: (ours, plain). The plain form is torch's own module, else the reference, unless one is below.
POINTWISE: dict[str, tuple[Maker, Maker]] = {
    name: (
        without_channels(module_of(row)),
        without_channels(row.torch_module or partial(peers.Function, row.reference)),
    )
    for name, row in TABLE.items()
}
PLAIN_FORMS: dict[str, Callable[[], nn.Module]] = {
    "swish": nn.SiLU,
    "hardsigmoid": nn.Hardsigmoid,
    "lisht": peers.LiSHT,
    "loss_relu": partial(nn.LeakyReLU, 0.02),
}
POINTWISE |= {op: (POINTWISE[op][0], without_channels(plain)) for op, plain in PLAIN_FORMS.items()}
POINTWISE["swish_beta"] = (lambda c: dyrelu_cuda.Swish(learnable=True, channels=c), peers.SwishBeta)


def build_contenders(cell: Cell) -> dict[str, Contender]:
    """Everyone who can compete in `cell`, but `copy`. `ours` and `eager` are always there."""
    if cell.suite == "compiled":
        return build_blocks(cell)
    if cell.suite == "host":
        forms = ["ours", "eager", "relu"] if cell.k else ["ours", "eager"]
        return {
            form: nn.Sequential(*(build_layer(cell, form) for _ in range(STACK_DEPTH)))
            for form in forms
        }

    entrants: dict[str, Contender] = {form: build_layer(cell, form) for form in ("ours", "eager")}
    if cell.suite == "overhead":
        return entrants | {"silu": F.silu}
    if cell.op in (*DYRELU, "max_affine"):
        entrants["permute"] = build_layer(cell, "permute")
    if cell.k and cell.op not in CHAINS:
        entrants["relu"] = build_layer(cell, "relu")
    if cell.suite != "large":
        if cell.op == "bn_dyrelu_b":
            entrants["relu_compiled"] = compiled(entrants["relu"])
        else:
            entrants["compiled"] = compiled(entrants["eager"])
    return entrants


def compiled(module: Contender) -> Contender:
    # With fullgraph, a graph break or the recompile limit is an error, not a quiet eager run.
    return torch.compile(module, fullgraph=True, dynamic=False)


def build_layer(cell: Cell, form: str) -> nn.Module:
    """`cell.op` in the given form: ours, eager, permute or relu."""
    if cell.op in CHAINS:
        return randomized(build_chain(cell, ours=form == "ours"))
    if not cell.op.startswith("bn_"):
        return randomized(build_activation(cell, form))
    norm = randomized(batch_norm(cell))
    if form == "relu":
        return nn.Sequential(norm, nn.ReLU(inplace=True))
    act = build_layer(replace(cell, op=cell.op.removeprefix("bn_")), form)
    return dyrelu_cuda.BatchNormAct(norm, act) if form == "ours" else nn.Sequential(norm, act)


def build_activation(cell: Cell, form: str) -> nn.Module:
    batch, channels = cell.shape[:2]
    if "relu" in (form, cell.op):
        return nn.ReLU()
    if cell.k is None:
        ours, plain = POINTWISE[cell.op]
        return ours(channels) if form == "ours" else plain(channels)

    maximums: dict[str, peers.Maximum] = {
        "ours": dyrelu_cuda.functional.max_affine,
        "eager": peers.chained_maximum,
        "permute": peers.permuted_maximum,
    }
    if cell.op == "max_affine":
        return peers.MaxAffine(batch, channels, cell.k, maximums[form])
    if cell.op in DYNAMIC_FORMS:
        base = cell.op.removeprefix("dynamic_")
        if form == "ours":
            return dyrelu_cuda.DyReLUB(channels, k=cell.k, base=base)
        return peers.DyReLU("b", channels, cell.k, partial(peers.dynamic_form, base))
    variant = cell.op.removeprefix("dyrelu_")
    if form == "ours":
        return getattr(dyrelu_cuda, f"DyReLU{variant.upper()}")(channels, k=cell.k)
    return peers.DyReLU(variant, channels, cell.k, maximums[form])


def build_blocks(cell: Cell) -> dict[str, Contender]:
    plain = build_block(cell, "eager")
    return {
        "ours": compiled(build_block(cell, "ours")),
        "eager": plain,
        "compiled": compiled(plain),
        "kernel": Pinned(compiled(WithKernels(build_block(cell, "ours"))), threshold=0),
        "reference": Pinned(compiled(WithReference(build_block(cell, "ours"))), threshold=None),
    }


def build_block(cell: Cell, form: str) -> nn.Module:
    """The second half of a MobileNetV2 block: depthwise, BatchNorm, activation, projection."""
    channels = cell.shape[1]
    return nn.Sequential(
        randomized(nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)),
        nn.Identity() if "bn_" in cell.op or "gn_" in cell.op else nn.BatchNorm2d(channels),
        build_layer(cell, form),
        randomized(nn.Conv2d(channels, max(channels // 6, 1), 1, bias=False)),
    )


@torch.no_grad()
def randomized(module: nn.Module) -> nn.Module:
    """Fill in non-zero weights that depend on the parameters' names and shapes alone."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(module.named_parameters()):
        if parameter.dim() == 1 and not name.endswith("bias"):  # A scale: β or BatchNorm's weight.
            parameter.uniform_(0.5, 1.5, generator=generator)
        else:
            std = parameter[0].numel() ** -0.5 if name.endswith("weight") else 0.5
            parameter.normal_(std=std, generator=generator)
    return module
