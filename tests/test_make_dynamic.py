"""The dynamic form of each base, and the converter that starts every layer at its old function."""

import copy
import logging
import re
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
from cases import BASES, DTYPES, LAYOUTS, random_input, randomised
from models import MODELS, assert_same_results, build, images, with_exact_hardsigmoid
from torch import nn
from torchvision.models import get_model

import dyrelu_cuda as dy
from dyrelu_cuda import functional, fuse, make_dynamic, replace_activations, summary

pytestmark = pytest.mark.filterwarnings("error:the new activations")
EVERY_BASE = {"relu": nn.ReLU} | BASES
every_base = pytest.mark.parametrize("base", EVERY_BASE)


def dynamic_layers(model):
    return {name for name, m in model.named_modules() if isinstance(m, dy.DyReLUA | dy.DyReLUB)}


def after_conv(*layers):
    return build(lambda: nn.Sequential(nn.Conv2d(3, 4, 1), *layers))


@every_base
@pytest.mark.parametrize("kind", [dy.DyReLUA, dy.DyReLUB])
def test_formula_from_its_coefficients(backend, kind, base):
    layer = randomised(kind(6, base=base)).to(backend.device, torch.float64)
    x = 3 * random_input((3, 6, 9), device=backend.device, dtype=torch.float64)
    slopes, intercepts = layer.coefficients(x)
    assert slopes.shape == intercepts.shape == (3, 1 if kind is dy.DyReLUA else 6, 2)
    l1, l2 = (slopes[..., [k]] * x + intercepts[..., [k]] for k in (0, 1))
    expected = l2 + EVERY_BASE[base]()(l1 - l2)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(functional.max_affine(x, slopes, intercepts, base=base), expected)
    layer.fc1.register_forward_hook(lambda *_: None)  # The layers are then called one by one.
    torch.testing.assert_close(layer(x), expected)


@every_base
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_new_layer_is_its_base(backend, base, layout, dtype):
    x = 4 * random_input((2, 12, 5, 5), layout, backend.device, dtype)
    x[0, :, 0, 0], x[1, :, 0, 0] = 60000, -60000
    expected = EVERY_BASE[base]()(x.double()).to(dtype)
    for kind in (dy.DyReLUA, dy.DyReLUB):
        torch.testing.assert_close(kind(12, base=base, device=x.device)(x), expected)


def test_base_is_an_option_like_the_others():
    layer, x = dy.DyReLUB(4), torch.randn(2, 4, 3)
    keys = list(layer.state_dict())
    layer.base = "mish"
    torch.testing.assert_close(layer(x), F.mish(x))
    assert list(layer.state_dict()) == keys
    with pytest.raises(ValueError, match="'relu', 'relu6', 'swish', 'hardswish' or 'mish', got 'e"):
        layer.base = "elu"
    assert layer.base == "mish"
    with pytest.raises(ValueError, match="the base 'swish' needs k=2 pieces, got 3"):
        dy.DyReLUB(4, k=3, base="swish")
    with pytest.raises(ValueError, match="needs k=2 pieces, got 1"):
        functional.max_affine(x, torch.ones(1, 1, 1), base="swish")
    with pytest.raises(ValueError, match="4 channels"):
        layer.coefficients(x[:, :3])


def test_reset_undoes_a_model_wide_initialisation():
    layer, x = dy.DyReLUB(4, base="swish"), torch.randn(2, 4, 3)
    layer.apply(lambda m: isinstance(m, nn.Linear) and nn.init.normal_(m.weight, mean=1))
    assert not torch.allclose(layer(x), F.silu(x))
    twin = copy.deepcopy(layer)
    twin.reset_parameters()
    torch.testing.assert_close(twin(x), F.silu(x))
    assert layer.fc2.weight.any()


@pytest.mark.parametrize("name", MODELS)
def test_models_keep_their_results_and_fuse(name):
    stock = build(MODELS[name])
    model = fuse(make_dynamic(copy.deepcopy(stock), images()))
    assert dynamic_layers(model)
    before, after = (summary(m, images()).chains for m in (fuse(copy.deepcopy(stock)), model))
    assert sum(chain.fused for chain in after) == sum(chain.fused for chain in before)
    assert_same_results(model, with_exact_hardsigmoid(stock), images(64))


@pytest.mark.parametrize("variant", "AB")
@pytest.mark.parametrize(
    "act",
    [
        *(kind() for kind in EVERY_BASE.values()),
        *(nn.LeakyReLU(0.2), nn.LeakyReLU(-0.5), nn.SiLU(inplace=True)),
        *(dy.Swish(), dy.HardSwish(), dy.Mish()),
        *(timm.layers.activations.Swish(), timm.layers.activations.HardSwish()),
        timm.layers.activations.Mish(),
    ],
    ids=repr,
)
def test_each_activation_gets_its_own_form(act, variant):
    stock, x = after_conv(act), 8 * images(4)
    model = make_dynamic(copy.deepcopy(stock), x, variant=variant, hidden=3)
    assert (type(model[1]).__name__, model[1].hidden) == (f"DyReLU{variant}", 3)
    torch.testing.assert_close(model(x), stock(x))


def test_leaky_relu_with_more_pieces_and_inside_our_chain():
    stock, x = after_conv(dy.BatchNormAct(nn.BatchNorm2d(4), nn.LeakyReLU(0.2))), images(4)
    model = make_dynamic(copy.deepcopy(stock), x, k=3)
    assert model[1].act.k == 3
    torch.testing.assert_close(model(x), stock(x))


def narrowed_relu6():
    act = nn.ReLU6()
    act.max_val = 1.0
    return act


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (narrowed_relu6(), "bounds"),
        (nn.LeakyReLU(2.0), "slope above 1"),
        (dy.Swish(beta=2.0), "beta"),
        (dy.Swish(learnable=True), "beta"),
        (nn.Mish(), "patched"),
    ],
)
def test_leaves_what_no_form_starts_as(act, reason, caplog, monkeypatch):
    monkeypatch.setattr(nn.Mish, "forward", lambda self, x: x.tanh())
    with caplog.at_level(logging.INFO, "dyrelu_cuda"):
        model = make_dynamic(after_conv(act, nn.ReLU()), images(4))
    assert dynamic_layers(model) == {"2"}
    assert re.search(f"left 1: .*{reason}", caplog.text)


@pytest.mark.parametrize(
    ("name", "count"), [("mobilenet_v3_small", 23), ("shufflenet_v2_x0_5", 37), ("resnet18", 17)]
)
def test_choice_does_not_depend_on_the_examples_size(name, count):
    chosen = [
        dynamic_layers(make_dynamic(get_model(name), torch.randn(1, 3, size, size)))
        for size in (96, 32, 1)
    ]
    assert chosen[0] == chosen[1] == chosen[2]
    assert len(chosen[0]) == count


class Pool(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "pool",
    [
        nn.AdaptiveMaxPool2d(1),
        Pool(lambda x: x.mean((2, 3), keepdim=True)),
        Pool(lambda x: x.flatten(2).amax(2)[:, :, None, None]),
        Pool(lambda x: F.avg_pool2d(x, x.shape[2:])),
    ],
)
def test_skips_what_follows_a_global_pool(pool, size):
    model = after_conv(nn.ReLU(), pool, nn.Conv2d(4, 4, 1), nn.ReLU())
    assert dynamic_layers(make_dynamic(model, images(size))) == {"1"}


def test_where_narrows_the_choice():
    model = make_dynamic(after_conv(nn.ReLU(), nn.SiLU()), images(4), where=lambda n, _: n == "2")
    assert dynamic_layers(model) == {"2"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"variant": "D"}, ValueError, "'A', 'B' or 'C', got 'D'"),
        ({"base": "swish"}, TypeError, "base is its old activation"),
        ({"redution": 4}, TypeError, "redution"),
        ({"k": 3}, ValueError, "needs k=2"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = after_conv(nn.ReLU(), nn.SiLU())
    with pytest.raises(error, match=message):
        make_dynamic(model, images(4), **options)
    assert not dynamic_layers(model)


def test_model_without_such_activations():
    with pytest.raises(ValueError, match="holds no ReLU"):
        make_dynamic(after_conv(nn.GELU()), images(4))


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: replace_activations(model, x, dy.DyReLUB, old=nn.SiLU),
        lambda model, x: make_dynamic(model, x, variant="C"),
    ],
)
def test_warns_with_the_measured_difference(convert):
    model, x = after_conv(nn.SiLU()), images(4)
    before = model(x)
    with pytest.raises(UserWarning):  # as an error, it leaves the model as it was
        convert(model, x)
    assert type(model[1]) is nn.SiLU
    with pytest.warns(UserWarning, match="change the model's output") as caught:
        convert(model, x)
    assert f"by {(model(x) - before).norm() / before.norm():.2g} " in str(caught[0].message)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounding_and_random_numbers_give_no_warning(dtype):
    noise = Pool(lambda x: {"y": x + torch.rand_like(x), "index": x.argmax(), "zero": 0 * x})
    with warnings.catch_warnings(record=True) as caught:
        make_dynamic(after_conv(nn.SiLU(), noise).to(dtype), images(4).to(dtype))
    assert not caught
