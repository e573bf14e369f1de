"""The one file that reads torch's private state, where it has no public way or only a slow one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
# The methods that DataParallel calls to copy a module, and torch.fx on the root that it traces.
REPLICATE, NAME_FX_ROOT = "_replicate_for_data_parallel", "_get_name"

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


def is_plain_eager() -> bool:
    return not (is_compiling() or is_observed())


def is_recording_modules() -> bool:
    """Whether a tracer is noting down which module runs each operator."""
    return is_exporting() if is_compiling() else _is_tracing() or is_fx_symbolic_tracing()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Dynamo must run this: where torch 2.11 traces the flag, `torch.compile` too reads True."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def is_exporting_onnx() -> bool:
    return (is_exporting() or _is_tracing()) and torch.onnx.is_in_onnx_export()


def is_deploying() -> bool:
    """Whether the operations are being recorded for another runtime."""
    return is_exporting() or is_exporting_onnx()


@constant_when_compiled
def qualified_name(kind: type) -> str:
    """Dynamo must run this: in torch 2.11 it cannot trace `__module__` of every class."""
    return f"{kind.__module__}.{kind.__name__}"


def only_inlined(function: Function) -> Function:
    """Has Dynamo compile the function only as part of a caller, and still compile its callees.

    After a graph break, a helper that all modules share would use up the limit on recompilations.
    """
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def edit_count(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, has been written to."""
    return tensor._version


def watch_for_writes(tensor: Tensor) -> None:
    """Makes the tensor the one owner of copy-on-write memory, which the first writer takes back.

    That copies nothing, and unlike `edit_count` it notices writes through `.data` or a pointer.
    """
    torch._lazy_clone(tensor.detach())


def is_unwritten(tensor: Tensor) -> bool:
    """Whether nobody has asked for write access since `watch_for_writes`."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def stop_watching(storage: UntypedStorage) -> None:
    storage.data_ptr()


# `innermost_hooks(False)` gives the pair of saved-tensor hooks that is in force, or None.
innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks
allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


def packed_tensors(output: Tensor) -> list[Any]:
    """What the pack hook made of each tensor that this output's autograd Function saved."""
    return [saved.data for saved in output.grad_fn._raw_saved_tensors]  # type: ignore[union-attr]


def is_dense(x: Any) -> bool:
    """Whether `x` is an ordinary tensor: no subclass or proxy, and not nested or sparse."""
    return type(x) is Tensor and x.layout is torch.strided and not x.is_nested


def is_subclass(value: Any) -> bool:
    """Whether this is a tensor with semantics of its own, and not a tracer's stand-in for one."""
    return (
        type(value) not in PLAIN_TYPES
        and isinstance(value, Tensor)
        and not (is_exporting() if is_compiling() else is_observed())
    )


def is_plain_gradient(grad: Tensor) -> bool:
    """False for a subclass, and for the batch of gradients that `is_grads_batched` makes."""
    return type(grad) in PLAIN_TYPES and not torch._C._functorch.is_legacy_batchedtensor(grad)


def is_plain_host_value(tensor: Tensor) -> bool:
    """Whether reading the tensor as a number waits for no device, and hides it from nobody."""
    return (
        is_plain_eager() and type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without the microseconds that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_call_hooks(module: nn.Module) -> bool:
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether the instance has been told to do more, or other, than run its class's `forward`."""
    return "forward" in module.__dict__ or has_call_hooks(module)


def calls_forward_only(module: nn.Module) -> bool:
    """Whether `module(...)` does nothing but call `module.forward(...)`."""
    kind, state = type(module), module.__dict__  # A module's attributes are slower to read.
    return (
        kind.__call__ is _MODULE_CALL
        and kind._call_impl is _MODULE_CALL_IMPL
        and module._compiled_call_impl is None
        # As has_call_hooks(), without the time of a call.
        and not (state["_forward_hooks"] or state["_forward_pre_hooks"])
        and not (state["_backward_hooks"] or state["_backward_pre_hooks"])
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and not (torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)
    )


def children(module: nn.Module) -> dict[str, Any]:
    """By name. As attributes, they would each cost a failed look-up first."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which stays the same object when the module is moved or cast."""
    return module._parameters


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


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """As two calls of `attribute`, in half the time."""
    state = module.__dict__
    own = state["_parameters"]
    is_usual = "weight" in own and "bias" in own and "weight" not in state and "bias" not in state
    if is_usual and Module.__getattr__ is _MODULE_GETATTR:
        return own["weight"], own["bias"]
    return module.weight, module.bias


_MODULE_GETATTR = Module.__getattr__
_MODULE_CALL, _MODULE_CALL_IMPL = Module._wrapped_call_impl, Module._call_impl
