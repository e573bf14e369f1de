"""Put a converter's changes on one module, so that they copy and pickle with it."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple, NoReturn

from torch import Tensor, nn

from .._runtime import internals, recompute
from .call_sites import Splits, apply_splits, read_callers
from .known_forwards import known_forward
from .methods import methods, used_by_forward
from .override import Binding, Method, Override, binding_of
from .rewrite import add_run
from .run import Run
from .source import Source, read

_PLAN = "_dyrelu_plan"


class Plan(NamedTuple):
    """All that the converters changed on a module. Saved models hold it, so only add fields."""

    fused: bool = False
    splits: Splits = ()
    # For a new activation: it works on a copy of its input, and may write its result over it.
    input: Literal["", "copy", "overwrite"] = ""
    recompute: bool = False


def plan_of(module: nn.Module) -> Plan:
    return vars(module).get(_PLAN, Plan())


def obstacle(module: nn.Module) -> str | None:
    """Say why this module's methods cannot be overridden, or return None if they can."""
    if is_replaced(module, "forward"):
        return "its forward was replaced on the instance"
    # FX and TorchScript modules are among these. They would not copy an override.
    cls = type(module)
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return f"{cls.__name__} has its own way of being copied"
    return None


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether someone else has set this method on the instance."""
    return name in vars(module) and binding_of(vars(module)[name]) is None


def convert(module: nn.Module, plan: Plan) -> None:
    """Make `plan` the module's only changes. What others have set on the instance stays."""
    overrides, state = _overrides(module, plan), vars(module)
    for name in state.keys() - _without_overrides(state).keys():
        del state[name]
    for name, override in overrides.items():
        state.setdefault(name, override)
    if plan != Plan():
        state[_PLAN] = plan


def restore_module(cls: type[nn.Module], plan: Plan) -> nn.Module:
    """Make the object that copying or unpickling fills. Saved models name this function."""
    module = cls.__new__(cls)
    convert(module, plan)
    return module


def restore_override(module: nn.Module, plan: Plan, name: str) -> Any:
    """Copy or unpickle one override. Saved models name this function."""
    return _overrides(module, plan).get(name) or _class_method(module, name)


def _without_overrides(state: dict[str, Any]) -> dict[str, Any]:
    def is_ours(name: str, value: Any) -> bool:
        return name == _PLAN or (isinstance(value, Override) and value.name == name)

    return {name: value for name, value in state.items() if not is_ours(name, value)}


def _overrides(module: nn.Module, plan: Plan) -> dict[str, Override]:
    if plan == Plan():
        return {}
    cls: Any = type(module)
    current = tuple((name, f, f.__code__) for name, f in methods(cls).items())
    entries: dict[str, tuple[Callable[..., Any], Method | None]] = {
        method.name: (entry, method) for method, entry in _compile(cls, current, plan)
    }
    if entries:
        entries["__reduce_ex__"] = _reduce, None
        entries["__prepare_scriptable__"] = _refuse_script, None
        entries[internals.REPLICATE] = _replicate, None
    if plan.splits:
        entries[internals.NAME_FX_ROOT] = _refuse_fx_root, None
    overrides = {}
    for name, (function, method) in entries.items():
        override = overrides[name] = Override(function, Binding(module, method))
        override.name, override.plan, override.restore = name, plan, restore_override
    return overrides


@functools.lru_cache(maxsize=1024)
def _compile(
    cls: type[nn.Module], current: tuple[tuple[str, FunctionType, CodeType], ...], plan: Plan
) -> list[tuple[Method, Callable[..., Any]]]:
    """The methods that `plan` changes, each with the function through which it is entered."""
    split = read_callers((f for _, f, _ in current), [names[0] for names in plan.splits])
    apply_splits(split, plan.splits, cls)
    sources = {source.function: source for source in split}
    used = used_by_forward(cls)
    changed = []
    for name, function, code in current:
        plain: Callable[..., Any] = sources[function].compile() if function in sources else function
        lazy = None
        if name == "forward" and plan.input:
            plain = _with_own_input(plain, overwrite=plan.input == "overwrite")
        elif plan.fused and name == "forward":
            lazy = known_forward(cls) or _lazy(sources.get(function) or read(function))
        elif plan.fused and function in used and not hasattr(nn.Module, name):
            lazy = _lazy(sources.get(function) or read(function))
        if lazy or plain is not function or (plan.recompute and name == "forward"):
            method = Method(name, function, code, plain, lazy, plan.recompute)
            changed.append((method, _entry(method)))
    return changed


def _lazy(source: Source | None) -> FunctionType | None:
    source = source and source.copy()
    return source.compile() if source and add_run(source.definition) else None


def _with_own_input(forward: Callable[..., Tensor], overwrite: bool) -> Callable[..., Tensor]:
    def guarded(self: nn.Module, x: Tensor) -> Tensor:
        y = forward(self, x.clone())
        return x.copy_(y) if overwrite else y

    return guarded


def _entry(method: Method) -> Callable[..., Any]:
    def enter(self: Binding | nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module() if isinstance(self, Binding) else self
        if not method.is_current(module):
            if method.plain is not method.original:
                raise RuntimeError(
                    f"{type(module).__qualname__}.{method.name} has changed since "
                    "replace_activations, and would skip its changes; patch the class first"
                )
            return _class_method(module, method.name)(*args, **kwargs)
        if method.recomputes and recompute.can_begin():
            with recompute.recomputing():
                return enter(module, *args, **kwargs)
        if method.lazy is None or internals.is_recording_modules():
            return method.plain(module, *args, **kwargs)
        run = Run(method.recomputes)
        try:
            return run.value(method.lazy(module, run, *args, **kwargs))
        finally:
            run.flush()

    # Dynamo keeps only a few compiled versions of each code object, so none is shared.
    enter.__code__ = enter.__code__.replace(co_name=method.name)
    enter.__signature__ = inspect.signature(method.original)  # type: ignore[attr-defined]
    return enter


def _class_method(module: nn.Module, name: str) -> Any:
    """What `getattr(module, name)` would be without the override."""
    member = inspect.getattr_static(type(module), name)
    return member.__get__(module, type(module)) if hasattr(member, "__get__") else member


def _reduce(binding: Binding, protocol: int) -> Any:
    """Give even a shallow copy overrides of its own, which would otherwise run the original."""
    module = binding.module()
    cls = type(module)
    reduced: Any = cls.__reduce_ex__(module, protocol)
    if cls.__setstate__ is not nn.Module.__setstate__:
        return reduced  # it might drop what `restore_module` has set
    return restore_module, (cls, plan_of(module)), _without_overrides(reduced[2]), *reduced[3:]


def _replicate(binding: Binding) -> nn.Module:
    module = binding.module()
    replica = _class_method(module, internals.REPLICATE)()
    state = vars(replica)
    state |= {
        name: value.bound_to(replica) for name, value in state.items() if type(value) is Override
    }
    return replica


def _refuse_script(binding: Binding) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script would read the source of {type(binding.module()).__name__} as it was "
        "before fuse or replace_activations; use torch.jit.trace or torch.export"
    )


def _refuse_fx_root(binding: Binding) -> str:
    module = binding.module()
    if internals.is_fx_symbolic_tracing():
        raise RuntimeError(
            f"torch.fx would trace the forward of the class {type(module).__name__}, and skip its "
            "numbered activations; trace nn.Sequential(module) instead"
        )
    return _class_method(module, internals.NAME_FX_ROOT)()
