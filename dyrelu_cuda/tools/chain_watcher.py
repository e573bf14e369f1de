"""Find the chains that a model runs, whether each is fused, and if not, why.

Hooks would stop the fusion that is being looked for. So a torch function mode follows each norm's
output to its activation, and Python's profiling hook sees the calls that end in a fused kernel.
"""

import contextlib
import linecache
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._runtime.internals import edit_count
from ..modules import BatchNormAct, GroupNormAct, norm_act, squeeze_excite
from ..modules.norms import TORCH_NORMS, reader_for
from .conversion import obstacle, plan_of
from .known_forwards import known_forward
from .layers import ACTIVATION_FUNCTIONS, input_obstacle
from .override import binding_of
from .run import Pending

_ADDITIONS = (Tensor.add, Tensor.add_, torch.add)
_OUR_CHAINS = (BatchNormAct, GroupNormAct)
_MODULE_GLOBALS = vars(sys.modules[nn.Module.__module__])
_EXCITATION = ("squeeze-and-excitation",)
_NO_KERNEL = "no kernel takes this input"
_NOT_REWRITTEN = "it is decorated, has no source, or is a generator"


class Chain(NamedTuple):
    """One run of a norm and its activation, or of a squeeze-and-excitation."""

    name: str  # of the norm
    stages: tuple[str, ...]
    reason: str | None  # why it was left

    @property
    def fused(self) -> bool:
        return self.reason is None


class _Output(NamedTuple):
    """What is known about a tensor that an unfused norm has made."""

    norm: nn.Module
    reason: str
    edits: int
    order: int
    has_residual: bool = False


class ChainWatcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.chains: list[Chain] = []
        self.outputs = WeakTensorKeyDictionary()
        self.declined: dict[nn.Module, str] = {}
        self.calls = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        profiler = sys.getprofile()
        sys.setprofile(self._on_python_event)
        try:
            with self:
                yield
        finally:
            sys.setprofile(profiler)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        frame = next((f for f in _model_frames(sys._getframe(1)) if _is_forward(f)), None)
        module: Any = frame and _module_of(frame)
        first, second = (self._output(x) for x in (*args, None, None)[:2])
        result = func(*args, **(kwargs or {}))
        if (act := _activation(module, func)) is not None:
            if first:
                del self.outputs[args[0]]
                self._note_left(first, act)
        elif not isinstance(result, Tensor):
            pass
        elif frame and _is_norm(module):
            self._note_output(result, frame)
        elif func in _ADDITIONS and (first or second) and isinstance(args[-1], Tensor):
            last = max(filter(None, (first, second)), key=lambda output: output.order)
            self.outputs[result] = last._replace(has_residual=True, edits=edit_count(result))
        return result

    def _on_python_event(self, frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if event == "return" and code is norm_act.try_fused.__code__:
            norm, act, residual = (frame.f_locals[name] for name in ("norm", "act", "residual"))
            if result is not None and type(act) is nn.Identity:
                self._note_output(result, frame)
            elif result is not None:
                self._note(norm, residual is not None, act, None)
            else:
                self.declined[norm] = _why_declined(frame.f_locals["x"], residual)
        elif event == "return" and code is input_obstacle.__code__ and result is not None:
            self.declined[frame.f_locals["norm"]] = result
        elif event == "return" and code is squeeze_excite.try_fused.__code__ and result is not None:
            self.chains.append(Chain(self._name(frame.f_locals["module"]), _EXCITATION, None))
        elif event == "call" and _is_forward(frame) and not _is_ours(frame):
            module = _module_of(frame)
            if squeeze_excite.is_squeeze_excite(type(module)):
                reason = squeeze_excite.obstacle(module) or self._why_not_rewritten(
                    module, "forward"
                )
                self.chains.append(Chain(self._name(module), _EXCITATION, reason or _NO_KERNEL))

    def _output(self, x: Any) -> _Output | None:
        output = self.outputs.get(x) if isinstance(x, Tensor) else None
        return output if output and output.edits == edit_count(x) else None

    def _note_output(self, y: Tensor, norm_frame: FrameType) -> None:
        reason = self._why_computed(norm_frame)
        self.outputs[y] = _Output(_module_of(norm_frame), reason, edit_count(y), self.calls)

    def _note(self, norm: nn.Module, has_residual: bool, act: Any, reason: str | None) -> None:
        stages = type(norm).__name__, *["residual"] * has_residual, type(act).__name__
        self.chains.append(Chain(self._name(norm), stages, reason))

    def _note_left(self, output: _Output, act: nn.Module) -> None:
        reason = norm_act.activation_obstacle(act) or self.declined.pop(output.norm, output.reason)
        self._note(output.norm, output.has_residual, act, reason)

    def _name(self, module: nn.Module) -> str:
        return self.names.get(module, type(module).__name__)

    def _why_computed(self, norm_frame: FrameType) -> str:
        """Why this norm is running by itself."""
        norm = _module_of(norm_frame)
        frames = list(_frames(norm_frame))[1:]
        caller = next(_model_frames(norm_frame.f_back), norm_frame)
        if any(frame.f_code is Pending.compute.__code__ for frame in frames):
            return self._why_needed(caller)
        if known_forward(type(norm)):
            return self._why_not_rewritten(norm, "forward") or _NO_KERNEL
        return (
            norm_act.norm_obstacle(norm)
            or self._why_not_rewritten(_module_of(caller), caller.f_code.co_name)
            or f"the call at {_place(caller)} cannot be put off"
        )

    def _why_needed(self, frame: FrameType) -> str:
        """`frame` was running when a pending norm was computed."""
        module = _module_of(frame)
        return self._why_not_rewritten(module, frame.f_code.co_name) or (
            f"its output is kept, or code that might read or change it runs, at {_place(frame)}"
        )

    def _why_not_rewritten(self, module: Any, name: str) -> str | None:
        if not isinstance(module, nn.Module) or isinstance(module, _OUR_CHAINS):
            return None
        binding = binding_of(vars(module).get(name))
        method = binding and binding.method
        if method and method.lazy:
            is_current = method.is_current(module)
            return None if is_current else f"{type(module).__name__}.{name} has been patched"
        if reason := obstacle(module):
            return f"{self._name(module)}: {reason}"
        if not plan_of(module).fused:
            return "fuse has not been applied"
        return f"{type(module).__name__}.{name} is not rewritten: {_NOT_REWRITTEN}"


def _activation(module: Any, func: Callable[..., Any]) -> nn.Module | None:
    """The activation of which this torch call is part. `module` is the one that is running."""
    home = type(module).__module__
    if home.startswith("dyrelu_cuda.") and not isinstance(module, _OUR_CHAINS):
        return module
    if home != nn.ReLU.__module__ and func in ACTIVATION_FUNCTIONS:
        return ACTIVATION_FUNCTIONS[func]
    is_activation = home.endswith((".activation", ".activations"))
    return module if is_activation and not isinstance(module, nn.MultiheadAttention) else None


def _is_norm(module: Any) -> bool:
    if module is None or squeeze_excite.is_squeeze_excite(type(module)):
        return False
    is_timms = type(module).__name__ == "FrozenBatchNormAct2d"
    return isinstance(module, TORCH_NORMS) or is_timms or reader_for(type(module)) is not None


def _why_declined(x: Tensor, residual: Tensor | None) -> str:
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        return "the residual has another shape or dtype"
    return _NO_KERNEL


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _model_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The callers, without the converters' own and those through which torch calls a module."""
    return (f for f in _frames(frame) if not _is_ours(f) and f.f_globals is not _MODULE_GLOBALS)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == __package__


def _is_forward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" and isinstance(_module_of(frame), nn.Module)


def _module_of(frame: FrameType) -> Any:
    names = frame.f_code.co_varnames
    return frame.f_locals.get(names[0]) if names else None


def _place(frame: FrameType) -> str:
    path, line = frame.f_code.co_filename, frame.f_lineno
    return f"{Path(path).name}:{line} `{linecache.getline(path, line).strip()}`"
