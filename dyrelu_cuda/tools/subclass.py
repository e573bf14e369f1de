"""Load whole-model pickles of version 0.1, whose converters gave modules a subclass.

Those pickles name this file and the two things in it. They load as today's converted modules.
"""

from torch import nn

from .call_sites import Splits
from .conversion import Plan, restore_module


class Recipe:
    base: type[nn.Module]
    splits: Splits
    pairs: frozenset[tuple[str, str]]
    fused_forward: bool


def blank_module(recipe: Recipe) -> nn.Module:
    fused = bool(recipe.pairs) or recipe.fused_forward
    return restore_module(recipe.base, Plan(fused, recipe.splits))
