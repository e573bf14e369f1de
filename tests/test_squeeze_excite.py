"""Squeeze-and-excitation against torchvision's and timm's modules."""

import copy
from functools import partial

import pytest
import torch
from cases import LAYOUTS, random_input
from compare import assert_close_results, reference_results, results
from timm.layers import SEModule
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn
from torchvision.ops import SqueezeExcitation

from dyrelu_cuda import functional
from dyrelu_cuda.modules import squeeze_excite

SHAPE = (3, 16, 5, 5)
MODULES = {
    "torchvision": lambda: SqueezeExcitation(16, 4),
    "efficientnet": lambda: SqueezeExcitation(16, 4, partial(nn.SiLU, inplace=True)),
    "mobilenet_v3": lambda: SqueezeExcitation(16, 4, scale_activation=nn.Hardsigmoid),
    "timm": lambda: SEModule(16),
    "timm without biases": lambda: SEModule(16, bias=False, act_layer=nn.SiLU),
    "timm efficientnet": lambda: SqueezeExcite(16, act_layer=nn.SiLU),
    "timm mobilenet_v3": lambda: SqueezeExcite(16, gate_layer="hard_sigmoid"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODULES)
def test_matches_the_module(backend, name, layout):
    module = MODULES[name]().to(backend.device, memory_format=torch.channels_last)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    assert squeeze_excite.obstacle(module) is None
    x, grad = (random_input(SHAPE, layout, backend.device) for _ in range(2))
    actual = results(module, x, grad, forward=partial(squeeze_excite.try_fused, module))
    assert_close_results(actual, reference_results(module, x, grad))


def hooked():
    module = SqueezeExcitation(16, 4)
    module.fc2.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: SqueezeExcitation(16, 4, nn.GELU), "hidden activation"),
        (lambda: SqueezeExcitation(16, 4, scale_activation=nn.Tanh), "gate"),
        (lambda: SEModule(16, add_maxpool=True), "pool"),
        (lambda: SEModule(16, norm_layer=nn.BatchNorm2d), "norm"),
        (hooked, "hooks"),
    ],
)
def test_other_forms_are_left_alone(make, reason):
    assert reason in squeeze_excite.obstacle(make())


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_has_the_dtype_that_autocast_gives_the_module(device, x_dtype):
    module, x = SqueezeExcitation(16, 4).to(device), random_input(SHAPE, "planar", device, x_dtype)
    with torch.autocast(device, torch.bfloat16):
        y, plain = squeeze_excite.try_fused(module, x), copy.deepcopy(module)(x)
    assert y is None if plain.dtype != x_dtype else y.dtype == plain.dtype


def test_nearly_closed_gates_keep_their_precision(backend):
    x = random_input(SHAPE, device=backend.device)
    zeros, logits = x.new_zeros(16, 16), torch.linspace(-40, -10, 16, device=x.device)
    y = functional.squeeze_excite(x, zeros, None, zeros, logits)
    exact = x.double() * logits.double().sigmoid()[:, None, None]
    torch.testing.assert_close(y.double(), exact, rtol=1e-5, atol=0)
