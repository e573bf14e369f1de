"""Describe a model: its chains, its dynamic layers, and the memory that backward needs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ..modules import DyReLUA, DyReLUB, DyReLUC
from .chain_watcher import Chain, ChainWatcher
from .fusion import check_model
from .sandbox import run_example, sandbox


class DynamicLayer(NamedTuple):
    name: str
    kind: str
    parameters: int


@dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` found. It prints as a table."""

    chains: list[Chain]  # in the order they ran, once for each run
    dynamic_layers: list[DynamicLayer]
    parameters: int
    saved_bytes: int  # kept for backward, without the model's parameters and buffers

    def __repr__(self) -> str:
        chains = [
            (
                chain.name,
                " + ".join(chain.stages),
                "fused" if chain.fused else f"left: {chain.reason}",
            )
            for chain in self.chains
        ]
        layers = [(name, kind, f"{count:,}") for name, kind, count in self.dynamic_layers]
        fused = sum(chain.fused for chain in self.chains)
        dynamic = sum(layer.parameters for layer in self.dynamic_layers)
        totals = (
            f"Chains: {fused} fused, {len(chains) - fused} left\n"
            f"Dynamic layers: {len(layers)}, with {dynamic:,} of {self.parameters:,} parameters\n"
            f"Kept for backward: {self.saved_bytes:,} bytes"
        )
        tables = [
            _table([header, *rows])
            for header, rows in (
                (("Chain", "Stages", "Status"), chains),
                (("Dynamic layer", "Type", "Parameters"), layers),
            )
            if rows
        ]
        return "\n\n".join([*tables, totals])


def summary(model: nn.Module, example_input: Any) -> Summary:
    """Run `model` once, in its current mode and with gradients on, leaving no trace of the run.

    A tuple as `example_input` is unpacked.
    """
    check_model(model)
    watcher = ChainWatcher(model)
    saved: set[UntypedStorage] = set()

    def keep(tensor: Tensor) -> Tensor:
        saved.update(_storages(tensor))
        return tensor.detach()

    with sandbox(model, example_input), torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), watcher.watching():
            run_example(model, example_input)
        saved -= _storages(*model.parameters(), *model.buffers())
    layers = [
        DynamicLayer(name, type(module).__name__, _parameters(module))
        for name, module in model.named_modules()
        if isinstance(module, DyReLUA | DyReLUB | DyReLUC)
    ]
    saved_bytes = sum(storage.nbytes() for storage in saved)
    return Summary(watcher.chains, layers, _parameters(model), saved_bytes)


def _storages(*tensors: Tensor) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _table(rows: list[tuple[str, str, str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
