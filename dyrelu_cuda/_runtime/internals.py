"""The one file that reads torch's private state, where it has no public way or only a slow one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Module
from torch.nn.modules import module as torch_module

# Ordinary memory, unlike a subclass with semantics of its own.
PLAIN_TYPES = frozenset((Tensor, nn.Parameter))


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD needs to see each operation."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether anything that cannot see inside a kernel is following the operations."""
    return (
        _are_functorch_transforms_active()  # As is_transformed(), without the time of a call.
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


def is_plain_gradient(grad: Tensor) -> bool:
    """False for a subclass, and for the batch of gradients that `is_grads_batched` makes."""
    return type(grad) in PLAIN_TYPES and not torch._C._functorch.is_legacy_batchedtensor(grad)


def is_plain_host_value(tensor: Tensor) -> bool:
    """Whether reading the tensor as a number waits for no device, and hides it from nobody."""
    return (
        not is_compiling()
        and type(tensor) is Tensor
        and tensor.is_cpu
        and not tensor.requires_grad
        and not is_observed()
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without the microseconds that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` would do more than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def children(module: nn.Module) -> dict[str, Any]:
    """By name. As attributes, they would each cost a failed look-up first."""
    return module._modules


def attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, without the failed look-up that precedes each parameter and buffer."""
    state = module.__dict__
    if name in state:
        return state[name]
    # A tracer patches nn.Module.__getattr__ to see these reads.
    if Module.__getattr__ is _MODULE_GETATTR:
        if name in state["_parameters"]:
            return state["_parameters"][name]
        if name in state["_buffers"]:
            return state["_buffers"][name]
    return getattr(module, name)


_MODULE_GETATTR = Module.__getattr__
