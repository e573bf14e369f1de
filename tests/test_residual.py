"""The residual as a tensor of its own: its layouts, its gradient, and those that are not fused."""

import copy
import itertools

import pytest
import torch
from backends import reference_only, using
from cases import FUSABLE, LAYOUTS, PREFIXES, random_input, randomised
from compare import SUM_TOLERANCE, assert_close_results
from torch import nn

import dyrelu_cuda as dy

SHAPE = (3, 8, 5, 5)


def step(module, x, residual, grad, wanted=(True, True)):
    x = x.detach().requires_grad_(wanted[0])
    if isinstance(residual, torch.Tensor):
        residual = residual.detach().requires_grad_(wanted[1])
    y = module(x, residual=residual)
    inputs = {"x": x, "residual": residual, **dict(module.named_parameters())}
    leaves = {name: t for name, t in inputs.items() if getattr(t, "requires_grad", False)}
    grads = torch.autograd.grad(y, list(leaves.values()), grad.to(y.dtype).expand_as(y))
    return {"y": y, **dict(zip(leaves, grads, strict=True))}


def assert_matches_plain_modules(module, x, residual, wanted=(True, True)):
    grad = torch.randn_like(x)
    wide = residual.double() if isinstance(residual, torch.Tensor) else residual
    with reference_only():
        exact = step(copy.deepcopy(module).double(), x.double(), wide, grad, wanted)
    assert_close_results(step(module, x, residual, grad, wanted), exact, SUM_TOLERANCE[x.dtype])


def chain(prefix, name, device):
    return randomised(PREFIXES[prefix](SHAPE, FUSABLE[name](SHAPE))).to(device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "view", [*LAYOUTS, "strided", "expanded", "misaligned", "channels_last_misaligned"]
)
@pytest.mark.parametrize("name", ["ReLU", "swish", "dyrelu_b"])
def test_laid_out_unlike_the_input(backend, name, view, layout):
    x, residual = (random_input(SHAPE, each, backend.device) for each in (layout, view))
    assert_matches_plain_modules(chain("bn", name, x.device), x, residual)
    assert backend.calls == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("prefix", ["bn", "frozen_bn", "gn"])
@pytest.mark.parametrize("name", ["ReLU", "swish_beta", "dyrelu_b"])
def test_any_of_the_inputs_needs_a_gradient(backend, name, prefix):
    x, residual = (random_input(SHAPE, device=backend.device).double() for _ in range(2))
    for *wanted, trains in itertools.product([False, True], repeat=3):
        if any(wanted) or trains:
            module = chain(prefix, name, x.device).double().requires_grad_(trains)
            assert_matches_plain_modules(module, x, residual, wanted)


@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 5, 5), (), (2, *SHAPE), None], ids=str)
def test_any_other_that_plus_accepts(device, shape):
    residual = 0.5 if shape is None else torch.randn(shape, device=device)
    x = random_input(SHAPE, device=device)
    assert_matches_plain_modules(chain("bn", "swish", device), x, residual)


def test_wider_residual_promotes_the_output(device):
    module = chain("bn", "ReLU", device)
    x = random_input(SHAPE, device=device, dtype=torch.bfloat16)
    residual = random_input(SHAPE, device=device)
    y, plain = module(x, residual=residual), module.act(module.bn(x) + residual)
    assert y.dtype == torch.float32
    assert_close_results({"y": y}, {"y": plain}, 1e-2)


@pytest.mark.parametrize(
    ("residual", "error"),
    [
        (torch.ones(7), RuntimeError),
        ("1", TypeError),
        (torch.ones(SHAPE, device="meta"), ValueError),
    ],
    ids=["shape", "type", "device"],
)
def test_refused_one_leaves_the_statistics(residual, error):
    module = chain("bn", "ReLU", "cpu")
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(error):
        module(random_input(SHAPE), residual=residual)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_relu_keeps_its_output_in_place_of_the_residual(device):
    module = chain("bn", "ReLU", device)
    x, residual = (random_input(SHAPE, device=device).requires_grad_() for _ in range(2))
    with using(device):
        y = module(x, residual=residual)
    kept = {t.data_ptr() for t in y.grad_fn.saved_tensors if t is not None and t.shape == SHAPE}
    assert kept == {x.data_ptr(), y.data_ptr()}


@pytest.mark.parametrize("act", [nn.ReLU(), dy.MaxAffine()], ids=str)
def test_fx_trace_takes_a_residual_or_none(act):
    module = dy.BatchNormAct(nn.BatchNorm2d(8), act)
    traced, x = torch.fx.symbolic_trace(module), random_input(SHAPE)
    lines = [torch.randn(3, 8, 2)] * isinstance(act, dy.MaxAffine)
    for residual in (None, random_input(SHAPE)):
        expected = module(x, *lines, residual=residual)
        torch.testing.assert_close(traced(x, *lines, residual=residual), expected)
