"""Move a model's BatchNorm and activation pairs, and its lone activations, to our kernels."""

import logging
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._runtime.internals import has_hooks
from ..modules import BatchNormAct, HardSwish, Mish, Swish
from ..modules.norm_act import obstacle
from .call_sites import chains, count_mentions
from .forwards import is_sequential, is_timm_norm_act, timm_obstacle
from .methods import all_functions
from .source import names_used
from .subclass import recipe_of, split_sources, subclass, subclass_obstacle

logger = logging.getLogger("dyrelu_cuda")
Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type[Swish | HardSwish | Mish]] = {
    nn.SiLU: Swish,
    nn.Hardswish: HardSwish,
    nn.Mish: Mish,
}
# Each returns a new tensor and keeps no reference to it.
_FRESH_OUTPUT = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.Linear, nn.GroupNorm, nn.LayerNorm),
)

# The child that produces the input (None if unknown), and the child that receives it.
Link = tuple[str | None, str]


def fuse(model: Model) -> Model:
    """Put BatchNorm and activation pairs, and lone SiLU, Hardswish and Mish, on our kernels.

    Changes `model` in place and returns it. Results, parameters and `state_dict` keys stay the
    same. The logger "dyrelu_cuda" lists what was changed and what was not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for path, module in list(model.named_modules()):
        prefix = f"{path}." if path else ""
        if is_timm_norm_act(recipe_of(module).base):
            _fuse_timm(module, path)
        elif not isinstance(module, BatchNormAct | torch.jit.ScriptModule):
            links = _links(module)
            pairs = _fuse_pairs(module, prefix, links)
            _swap_lone_activations(module, prefix, links, pairs)
    return model


def _fuse_timm(norm: nn.Module, path: str) -> None:
    reason = "it has hooks" if has_hooks(norm) else timm_obstacle(norm)
    if reason:
        logger.info("left %s: %s", path, reason)
    else:
        norm.__class__ = subclass(replace(recipe_of(norm), fused_forward=True))
        logger.info("fused %s", path)


def _links(parent: nn.Module) -> list[Link]:
    """List what feeds each child at each of its uses. A use we cannot follow has no producer."""
    recipe = recipe_of(parent)
    names = list(parent._modules)
    if "forward" in vars(parent):
        return []
    if is_sequential(recipe.base):
        return list(zip([None, *names], names, strict=False))

    wanted = [name for name, child in parent._modules.items() if _is_of_interest(child)]
    if not wanted:
        return []
    sources = {source.function: source for source in split_sources(recipe, wanted)}
    links: list[Link] = []
    for function in all_functions(recipe.base):
        if function not in sources:
            links += [(None, name) for name in wanted if name in names_used(function)]
            continue
        method = sources[function].definition
        found = [(chain.first, chain.second) for chain in chains(method)]
        found = [link for link in found if set(link) <= set(names)]  # children, not methods
        fed = [second for _, second in found]
        links += found
        links += [(None, name) for name in wanted if count_mentions(method, name) > fed.count(name)]
    return links


def _is_of_interest(child: nn.Module | None) -> bool:
    return type(child) in _OURS or _is_bare_norm(child)


def _is_bare_norm(child: nn.Module | None) -> bool:
    return isinstance(child, _BatchNorm) and not is_timm_norm_act(recipe_of(child).base)


def _fuse_pairs(parent: nn.Module, prefix: str, links: list[Link]) -> set[tuple[str, str]]:
    children = parent._modules
    pairs = set()
    for norm in filter(lambda name: _is_bare_norm(children[name]), children):
        followers = dict.fromkeys(second for first, second in links if first == norm)
        if not followers:
            logger.info("left %s%s: no readable code passes it straight to a module", prefix, norm)
        for act in followers:
            if reason := obstacle(children[norm], children[act]) or subclass_obstacle(parent):
                logger.info("left %s%s and %s: %s", prefix, norm, act, reason)
            else:
                pairs.add((norm, act))
                logger.info("fused %s%s and %s", prefix, norm, act)
    if pairs:
        recipe = recipe_of(parent)
        if is_sequential(recipe.base):
            parent.__class__ = subclass(replace(recipe, fused_forward=True))
        else:
            parent.__class__ = subclass(replace(recipe, pairs=recipe.pairs | pairs))
    return pairs


def _swap_lone_activations(
    parent: nn.Module, prefix: str, links: list[Link], pairs: set[tuple[str, str]]
) -> None:
    children = parent._modules
    for name, act in list(children.items()):
        if act is None or type(act) not in _OURS or any(name == fused for _, fused in pairs):
            continue
        producers = [children.get(first or "") for first, second in links if second == name]
        if any(module is not None and has_hooks(module) for module in (act, *producers)):
            logger.info("left %s%s: it or the module before it has hooks", prefix, name)
        elif act.inplace and not (producers and all(type(p) in _FRESH_OUTPUT for p in producers)):
            # Ours never overwrite their input, and the model might count on that.
            logger.info("left %s%s: it overwrites a tensor that other code may read", prefix, name)
        else:
            ours = _OURS[type(act)](inplace=bool(act.inplace))
            setattr(parent, name, ours.train(act.training))
            logger.info("replaced %s%s with %s", prefix, name, type(ours).__name__)
