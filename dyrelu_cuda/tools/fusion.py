"""Choose the modules whose methods are rewritten to fuse chains, and undo that."""

import logging
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from .._ops import checks as check
from ..modules.norms import reader_for
from ..modules.squeeze_excite import is_squeeze_excite
from .conversion import convert, obstacle, plan_of
from .known_forwards import known_forward
from .lone_activations import has_kernel

logger = logging.getLogger("dyrelu_cuda")
Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, recompute: bool = False) -> Model:
    """Run each norm, residual and activation that follow one another in `model` as one op.

    Changes `model` in place and returns it. Module types, parameters, keys, hooks and results
    stay the same. What is fused is decided at each call: `summary` lists it.

    With `recompute`, training keeps no fused op's output: backward makes it again from the input.
    """
    check_model(model)
    check.flag("recompute", recompute)
    for path, module in _candidates(model):
        if reason := obstacle(module):
            logger.info("left %s: %s", path or "the model", reason)
        else:
            convert(module, plan_of(module)._replace(fused=True, recompute=recompute))
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse` in place, and return `model`. Replaced activations stay."""
    check_model(model)
    for module in model.modules():
        if plan_of(module).fused:
            convert(module, plan_of(module)._replace(fused=False, recompute=False))
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def _candidates(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules that a chain can pass through. The others would only get slower."""
    chosen = set()
    for module in model.modules():
        if is_squeeze_excite(type(module)):
            chosen.add(module)
        elif any(map(_starts_chain, module.modules())):
            # A child may be the chain's activation, or its shortcut.
            chosen.update([module, *_layers(module)])
        elif any(map(has_kernel, module.children())):
            chosen.add(module)
    return [(path, m) for path, m in model.named_modules() if m in chosen and _has_own_code(m)]


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield from _layers(child)


def _starts_chain(module: nn.Module) -> bool:
    return reader_for(type(module)) is not None or known_forward(type(module)) is not None


def _has_own_code(module: nn.Module) -> bool:
    """False for the layers that `Run` and our own modules recognise as they are."""
    author = next(base for base in type(module).__mro__ if "forward" in vars(base)).__module__
    is_layer = author.startswith(("torch.", "dyrelu_cuda.")) or reader_for(type(module)) is not None
    return isinstance(module, nn.Sequential) or not is_layer
