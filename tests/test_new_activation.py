"""A new functor and a row of the table are all that an activation needs, with any parameters."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cases import LAYOUTS, PREFIXES, random_input, randomised
from compare import assert_matches_reference
from torch import nn

from dyrelu_cuda import loader
from dyrelu_cuda._ops import activations, pointwise
from dyrelu_cuda._runtime import patches
from dyrelu_cuda._runtime.router import run
from dyrelu_cuda.modules import binding
from dyrelu_cuda.reference import per_channel

SHAPE = (3, 20, 5, 5)
HEADER = Path(__file__).with_name("two_parameters.h")


def quadratic(x, a, b, c):
    return (per_channel(b, x) * x + per_channel(a, x)) * x + c


class Quadratic(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.a, self.b = (v if isinstance(v, float) else nn.Parameter(v) for v in (a, b))
        self.c = 0.25

    def forward(self, x):
        return run(x, *pointwise.bind("quadratic", self.a, self.b, self.c))


@pytest.fixture(autouse=True)
def _in_the_table(monkeypatch):
    row = activations.Activation("quadratic", "Quadratic", quadratic, ("a", "b", "c"))
    monkeypatch.setitem(activations.BY_NAME, row.name, row)
    monkeypatch.setitem(binding.BINDERS, Quadratic, binding.binder(row.name, row.parameters))
    monkeypatch.setitem(patches._watched, Quadratic, ())  # as a module of the package would be
    make_recipe = loader.library_recipe

    def with_header(*key):
        recipe, include = make_recipe(*key), ("-include", str(HEADER))
        if recipe.needs_nvcc:
            return replace(recipe, nvcc_flags=recipe.nvcc_flags + include)
        return replace(recipe, flags=recipe.flags + include)

    monkeypatch.setattr(loader, "library_recipe", with_header)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("chain", [None, "bn", "residual_gn"])
def test_numbers_and_tensors_in_any_mix(backend, chain, layout):
    shared, each = torch.tensor([0.7]), torch.randn(SHAPE[1])
    for a, b in [(each, shared), (shared, each), (1.5, each), (shared, -0.5), (1.5, -0.5)]:
        act = Quadratic(a, b)
        module = randomised(PREFIXES[chain](SHAPE, act)) if chain else act
        x = random_input(SHAPE, layout, backend.device, torch.float64)
        assert_matches_reference(module.to(x.device, x.dtype), x)
    assert backend.calls == {"forward": 5, "backward": 5}


def test_parameter_without_a_gradient_must_be_a_number():
    act = Quadratic(1.0, 1.0)
    act.c = torch.ones(1)
    with pytest.raises(ValueError, match="parameter 2 must be a number"):
        act(random_input(SHAPE, dtype=torch.float64))
