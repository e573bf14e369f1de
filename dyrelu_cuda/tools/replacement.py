"""Put a new activation, built for its channel count, in the place of each old one."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from .._runtime.internals import children, has_call_hooks
from .call_sites import apply_splits, call_sites, most_sites_in_one_run, read_callers
from .conversion import Plan, convert, is_replaced, obstacle, plan_of
from .fusion import Model, check_model, logger, unfuse
from .methods import methods, used_by_forward
from .output_change import describe_change
from .sandbox import sandbox
from .source import Source
from .trial_run import Probe, Watcher

_TOO_SMALL = "the example is so small that its input has one position"


class Slot(NamedTuple):
    """An attribute that holds an old activation."""

    parent: nn.Module
    prefix: str  # the parent's name in the model, ready for an attribute name to be appended
    activation: nn.Module
    names: tuple[str, ...]  # the attribute, then a new name for each further call site


Trial = tuple[Slot, list[Probe]]  # one probe for each of the slot's names
Maker = Callable[[nn.Module, int], nn.Module]  # from the old activation and its channel count


def replace_activations(
    model: Model,
    example_input: Any,
    new: Callable[[int], nn.Module],
    *,
    old: type[nn.Module] | tuple[type[nn.Module], ...] = nn.ReLU,
    where: Callable[[str, nn.Module], bool] | None = None,
) -> Model:
    """Put `new(channels)` in the place of each `old` module that acts on a feature map.

    Runs the model on `example_input` (a tuple is unpacked) to learn the channel counts.
    `where(name, module)` narrows the choice. Changes `model` in place and returns it; on an error
    the model is as it was. Warns if the output changes. The logger "dyrelu_cuda" lists what was
    replaced and what was not.
    """
    old_types = old if isinstance(old, tuple) else (old,)
    _check_arguments(model, new, old_types)
    slots = find_slots(model, old_types, where)
    replace(model, example_input, slots, lambda _, channels: new(channels), on_shrunk_maps=False)
    return model


def replace(
    model: nn.Module, example_input: Any, slots: list[Slot], new: Maker, *, on_shrunk_maps: bool
) -> None:
    """`on_shrunk_maps` includes the maps that have one position only for so small an example."""
    trials = [_merge_alternatives(*trial) for trial in _trial_run(model, example_input, slots)]

    # Build everything first, so that an error in `new` changes nothing.
    replacements: dict[Probe, nn.Module] = {}
    too_small = []
    for slot, probes in trials:
        for name, probe in zip(slot.names, probes, strict=True):
            if reason := _obstacle(probe, on_shrunk_maps):
                logger.info("left %s%s: %s", slot.prefix, name, reason)
                too_small += [slot.prefix + name] if reason == _TOO_SMALL else []
            else:
                replacements[probe] = _build(new, probe)
    if too_small:
        warnings.warn(
            f"replace_activations left {len(too_small)} activations, from {too_small[0]} on, only "
            "because their feature maps have one position; pass a larger example_input",
            stacklevel=3,
        )
    if not replacements:
        logger.warning("the conversion changed nothing; log at level INFO to see why")
        return

    def install() -> None:
        for slot, probes in trials:
            if any(probe in replacements for probe in probes):
                _install(slot, [replacements.get(probe, slot.activation) for probe in probes])

    if change := describe_change(model, example_input, install):
        warnings.warn(
            f"the new activations change the model's output for example_input {change}, so it "
            "needs training; make_dynamic, with variant A or B, keeps the output",
            stacklevel=3,
        )
    install()
    for slot, probes in trials:
        for name, probe in zip(slot.names, probes, strict=True):
            if probe in replacements:
                kind = type(replacements[probe]).__name__
                logger.info("replaced %s%s with %s", slot.prefix, name, kind)


def _check_arguments(model: nn.Module, new: object, old: tuple[type, ...]) -> None:
    check_model(model)
    if isinstance(new, nn.Module) or not callable(new):
        raise TypeError(f"new must make a module from a channel count, as DyReLUB does; got {new}")
    if not all(isinstance(kind, type) for kind in old):
        raise TypeError(f"old must be a module type or a tuple of them, got {old}")
    _, *inner = model.modules()
    if not any(isinstance(module, old) for module in inner):
        wanted = " or ".join(kind.__name__ for kind in old)
        found = sorted({type(module).__name__ for module in inner if not children(module)})
        raise ValueError(f"the model holds no {wanted}; pass as `old` one of its types: {found}")


def find_slots(
    model: nn.Module, old: tuple[type[nn.Module], ...], where: Callable[..., bool] | None
) -> list[Slot]:
    slots = []
    for path, parent in model.named_modules():
        prefix = f"{path}." if path else ""
        # Not named_children(), which lists a module that fills two attributes only once.
        for name, child in children(parent).items():
            if not isinstance(child, old):
                continue
            if where is not None and not where(prefix + name, child):
                logger.info("left %s%s: `where` excludes it", prefix, name)
            elif has_call_hooks(child) or is_replaced(child, "forward"):
                logger.info("left %s%s: it has hooks", prefix, name)
            elif all(type(child).forward is not kind.forward for kind in old):
                logger.info("left %s%s: it is a subclass with its own forward", prefix, name)
            else:
                slots.append(Slot(parent, prefix, child, _call_site_names(parent, name)))
    return slots


def _call_site_names(parent: nn.Module, name: str) -> tuple[str, ...]:
    # A container would run an extra child as one more layer.
    if isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return (name,)
    if obstacle(parent):
        return (name,)
    counts = {s.function: len(call_sites(s.definition, name)) for s in _callers(parent, name)}
    # Another entry point, like YOLO's forward_fuse, must share the one activation that is trained.
    if sum(counts.get(function, 0) for function in used_by_forward(type(parent))) <= 1:
        return (name,)
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    free = (candidate for candidate in numbered if not hasattr(parent, candidate))
    return (name, *itertools.islice(free, sum(counts.values()) - 1))


def _callers(parent: nn.Module, name: str) -> list[Source]:
    """The methods that may call the child `name`, as earlier replacements have left them."""
    cls, splits = type(parent), plan_of(parent).splits
    sources = read_callers(methods(cls).values(), [name, *(names[0] for names in splits)])
    apply_splits(sources, splits, cls)
    return sources


def _trial_run(model: nn.Module, example_input: Any, slots: list[Slot]) -> list[Trial]:
    watcher = Watcher()
    trials = [(slot, [Probe(slot.activation, watcher) for _ in slot.names]) for slot in slots]
    with sandbox(model, example_input):
        unfuse(model)  # so that each layer is seen, and each call comes from the model's own code
        for slot, probes in trials:
            _install(slot, probes)
        watcher.run(model, example_input)
    return trials


def _merge_alternatives(slot: Slot, probes: list[Probe]) -> Trial:
    """Let either-or call sites share the activation, where the trial run took only one of them.

    Otherwise a RepVGG block would go back to the old activation once it is reparameterised.
    """
    reached = [probe for probe in probes if probe.calls]
    if len(reached) == 1 < len(probes):
        name, used = slot.names[0], used_by_forward(type(slot.parent))
        callers = [s.definition for s in _callers(slot.parent, name) if s.function in used]
        if sum(most_sites_in_one_run(method, name) for method in callers) == 1:
            reached[0].input_is_edited = any(probe.input_is_edited for probe in probes)
            reached[0].overwritten_input_is_held = any(p.overwritten_input_is_held for p in probes)
            return slot._replace(names=(name,)), reached
    return slot, probes


def _install(slot: Slot, activations: Sequence[nn.Module]) -> None:
    if len(slot.names) > 1:
        plan = plan_of(slot.parent)
        convert(slot.parent, plan._replace(splits=(*plan.splits, slot.names)))
    for name, activation in zip(slot.names, activations, strict=True):
        setattr(slot.parent, name, activation)


def _obstacle(probe: Probe, on_shrunk_maps: bool) -> str | None:
    calls = probe.calls
    if probe.has_other_arguments:
        return "it is not called with one floating-point tensor"
    if probe.attribute_is_read:
        return "the model reads its attributes"
    if not calls:
        return "the example input does not reach it in eval mode"
    if any(call.has_features_last for call in calls):
        return "it follows Linear or LayerNorm, or sees tokens: dimension 1 is not channels"
    if any(not 2 <= len(call.shape) <= 5 for call in calls):
        return "its input is not (N, C) with up to three spatial dimensions"
    if all(call.shape[2:].numel() == 1 for call in calls):
        if not any(call.is_unpooled and len(call.shape) > 2 for call in calls):
            return "its input has one position"
        if not on_shrunk_maps:
            return _TOO_SMALL
    if len({(call.shape[1], call.device) for call in calls}) > 1:
        return "one call site sees several channel counts or devices"
    if len({call.place for call in calls}) > 1:
        return "it is called from several places, in code that cannot be rewritten"
    if probe.overwritten_input_is_read:
        return "the model relies on it overwriting its input"
    return None


def _build(new: Maker, probe: Probe) -> nn.Module:
    call = probe.calls[0]
    module = new(probe.activation, call.shape[1])
    if not isinstance(module, nn.Module):
        raise TypeError(f"new({call.shape[1]}) must return a module, got {type(module).__name__}")
    # An activation may keep its input for backward, and need not overwrite it, unlike the old one.
    if probe.overwritten_input_is_held or probe.input_is_edited:
        convert(module, Plan(input="overwrite" if probe.overwritten_input_is_held else "copy"))
    return module.to(call.device, call.parameter_dtype).train(probe.activation.training)
