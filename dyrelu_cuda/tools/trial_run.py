"""Watch a model run: what reaches each activation, and what becomes of that input afterwards."""

import contextlib
import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from .._runtime.internals import TorchDispatchMode, children, edit_count
from ..modules.norms import TORCH_NORMS
from .sandbox import run_example, tensors_in

_FEATURES_LAST = (F.linear, F.layer_norm, F.rms_norm)
_CHANNELS_FIRST = (
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.batch_norm, F.group_norm, F.instance_norm),
)
_GLOBAL_POOLS = (
    *(F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d),
    *(F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d),
    *(Tensor.mean, Tensor.sum, Tensor.amax, torch.mean, torch.sum, torch.amax),
)


class Call(NamedTuple):
    """What one call of an activation received, and from where."""

    shape: torch.Size
    device: torch.device
    parameter_dtype: torch.dtype
    has_features_last: bool
    is_unpooled: bool  # a larger example would give it more positions
    place: object


class Probe(nn.Module):
    """Stands in for an activation during the trial run, and records its calls."""

    def __init__(self, activation: nn.Module, watcher: "Watcher") -> None:
        super().__init__()
        children(self)["activation"] = activation
        self.watcher = watcher
        self.calls: list[Call] = []
        self.has_other_arguments = False
        self.attribute_is_read = False
        self.input_is_edited = False
        self.overwritten_input_is_held = False
        self.overwritten_input_is_read = False

    def __getattr__(self, name: str) -> Any:
        activation = children(self)["activation"]
        if name == "activation":
            return activation
        value = getattr(activation, name)
        self.attribute_is_read = True
        return value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided):
            self.has_other_arguments = True
            return self.activation(*args, **kwargs)

        watcher, caller, storage = self.watcher, sys._getframe(1), x.untyped_storage()
        if not watcher.training:
            facts = watcher.has_features_last(x.shape), storage in watcher.unpooled
            place = (caller.f_code, caller.f_lasti)
            self.calls.append(Call(x.shape, x.device, _parameter_dtype(x), *facts, place))
        edits = edit_count(x)
        y = self.activation(x)
        if edit_count(x) == edits:
            watcher.inputs.setdefault(storage, []).append(self)
            return y
        # From here on the model needs only the copy, unless it relies on the overwriting.
        y = y.clone()
        watcher.overwritten.probes[storage] = self
        return y

    __call__ = forward  # no frames of torch's between us and the caller


class Watcher(TorchFunctionMode):
    """Sees each torch call: which layers made which shapes, and who uses an activation's input."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False
        self.layer_outputs: list[tuple[torch.Size, bool]] = []
        # What is computed from the example by some way that has no global pool.
        self.unpooled: WeakSet[UntypedStorage] = WeakSet()
        self.inputs: WeakKeyDictionary[UntypedStorage, list[Probe]] = WeakKeyDictionary()
        self.overwritten = _OverwrittenInputs()

    def run(self, model: nn.Module, example_input: Any) -> None:
        """Run the model in eval mode, and again for the branches that only training takes."""
        self.run_once(model, example_input)
        for probe in self.overwritten.read:
            probe.overwritten_input_is_read = True
        self.training = True
        # Many models need more to train than to predict, such as targets.
        with contextlib.suppress(Exception):
            self.run_once(model, example_input)

    def has_features_last(self, shape: torch.Size) -> bool:
        """Whether the last layer that could have made this shape has its features at the end."""
        for made, features_last in reversed(self.layer_outputs):
            if made[:-1] == shape[:-1]:
                return features_last
            if made.numel() == shape.numel():
                # Such as tokens that were flattened or transposed for a BatchNorm1d, and back.
                rearranged = len(made) != len(shape) or sorted(made) == sorted(shape)
                moved = made[:2] != shape[:2] and made[1:2] == shape[-1:] and len(shape) > 2
                return features_last or (rearranged and moved)
        return False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = dense_tensors((args, kwargs))
        watched = [(t, edit_count(t)) for t in operands if t.untyped_storage() in self.inputs]

        result = func(*args, **(kwargs or {}))

        for tensor, edits in watched:
            for probe in self.inputs[tensor.untyped_storage()]:
                probe.input_is_edited |= edit_count(tensor) != edits
        if func in _FEATURES_LAST or func in _CHANNELS_FIRST:
            self.layer_outputs.append((result.shape, func in _FEATURES_LAST))
        is_unpooled = any(tensor.untyped_storage() in self.unpooled for tensor in operands)
        if is_unpooled and not _pools(func, args, result):
            self.unpooled.update(tensor.untyped_storage() for tensor in dense_tensors(result))
        return result

    def run_once(self, model: nn.Module, example_input: Any) -> Any:
        # Not train(): an overridden one may do things that cannot be undone. Norms stay in eval
        # mode, where they accept any batch and need no other rank.
        for module in model.modules():
            module.training = self.training and not isinstance(module, TORCH_NORMS)
        self.unpooled.update(tensor.untyped_storage() for tensor in dense_tensors(example_input))
        with torch.no_grad(), self, self.overwritten:
            output = run_example(model, example_input)
        self.overwritten.finish()
        return output


class _OverwrittenInputs(TorchDispatchMode):
    """Follows the memory that activations have overwritten. It sees inside TorchScript too."""

    def __init__(self) -> None:
        super().__init__()
        self.probes: WeakKeyDictionary[UntypedStorage, Probe] = WeakKeyDictionary()
        self.read: set[Probe] = set()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Memory that is still there at the next operation is held by some variable.
        for probe in self.probes.values():
            probe.overwritten_input_is_held = True
        storages = (tensor.untyped_storage() for tensor in dense_tensors((args, kwargs)))
        self.read.update(self.probes[storage] for storage in storages if storage in self.probes)
        return func(*args, **(kwargs or {}))

    def finish(self) -> None:
        """Memory that outlives a run is in its output or an attribute, where anyone can read it."""
        if self.probes:
            gc.collect()
        for probe in self.probes.values():
            probe.overwritten_input_is_held = True
            self.read.add(probe)


def dense_tensors(values: Any) -> list[Tensor]:
    return [t for t in tensors_in(values) if t.layout == torch.strided and not t.is_nested]


def _pools(func: Callable[..., Any], args: Any, result: Any) -> bool:
    """Whether the call leaves one position however large the example is."""
    # A window that is a `torch.Size` was cut from the input's shape.
    has_whole_window = "pool" in getattr(func, "__name__", "") and torch.Size in map(type, args)
    may_pool = func in _GLOBAL_POOLS or func is F.linear or has_whole_window
    return may_pool and all(tensor.shape[2:].numel() == 1 for tensor in dense_tensors(result))


def _parameter_dtype(x: Tensor) -> torch.dtype:
    """Under autocast, inputs are half precision while parameters are not."""
    kind = x.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.promote_types(x.dtype, torch.float32) if autocast else x.dtype
