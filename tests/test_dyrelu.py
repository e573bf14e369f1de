"""What is particular to `max_affine` and DY-ReLU: ties, NaN, the starting point, attention."""

import copy
import math
from functools import partial

import pytest
import torch
from cases import DTYPES, LAYOUTS, laid_out, make, random_input, randomised
from compare import assert_close_results, assert_matches_reference, reference_results, results

import dyrelu_cuda as dy
from dyrelu_cuda import functional, reference

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def test_reference_is_the_papers_formula():
    n, c, k = 3, 6, 3
    layer = dy.DyReLUC(
        c, k=k, init_intercepts=(0.1, 0.2, 0.3), temperature=0.7, dtype=torch.float64
    )
    layer, x = randomised(layer), torch.randn(n, c, 5, 4, dtype=torch.float64)
    d = 2 * torch.sigmoid(layer.fc2(layer.fc1(x.mean((2, 3))).relu())).view(n, c, 1, 1, 2 * k) - 1
    a = x.new_tensor([1, 0, 0]) + d[..., :k]
    b = x.new_tensor([0.1, 0.2, 0.3]) + 0.5 * d[..., k:]
    z = torch.einsum("c,nchw->nhw", layer.attention.weight[0], x)
    attention = (20 / 3 * (z / 0.7).flatten(1).softmax(1)).clamp(max=1).view(n, 1, 5, 4)
    assert 0 < (attention == 1).sum() < attention.numel()
    expected = attention * (a * x.unsqueeze(-1) + b).amax(-1)
    actual = reference.dyrelu(x, *layer.parameters(), **layer._op.options())
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


@both_layouts
@pytest.mark.parametrize("k", range(1, 9))
def test_ties_go_as_in_torch_max(backend, k, layout):
    # Small integers tie all the time, and add up exactly.
    x, slopes, intercepts = (
        torch.randint(-2, 3, shape, device=backend.device).float()
        for shape in [(2, 19, 21), (2, 19, k), (2, 19, k)]
    )
    leaves = [t.requires_grad_() for t in (laid_out(x, layout), slopes, intercepts)]
    pieces = slopes.unsqueeze(2) * leaves[0].unsqueeze(3) + intercepts.unsqueeze(2)
    expected = torch.autograd.grad(pieces.max(3).values.sum(), leaves)
    for function in (functional.max_affine, reference.max_affine):
        assert all(map(torch.equal, torch.autograd.grad(function(*leaves).sum(), leaves), expected))


@both_layouts
def test_forward_and_backward_pick_the_same_piece(backend, layout):
    # Lines that cross at x = 1, and inputs a few roundings from there.
    slopes = 1 + torch.rand(2, 19, 2, device=backend.device)
    intercepts = 0.3 - slopes
    steps = torch.randint(-3, 4, (2, 19, 301), device=backend.device)
    x = laid_out(1 + steps * 2.0**-24, layout).requires_grad_()
    y = functional.max_affine(x, slopes, intercepts)
    (slope,) = torch.autograd.grad(y.sum(), x)
    first, second = (
        functional.max_affine(x, slopes[..., [k]], intercepts[..., [k]]) for k in (0, 1)
    )
    assert torch.equal(y, torch.maximum(first, second))
    assert torch.equal(slope, torch.where(second > first, slopes[..., 1:], slopes[..., :1]))


@both_layouts
@pytest.mark.parametrize("k", [1, 2, 3, 8])
def test_nan_in_any_piece_gives_nan(backend, k, layout):
    x = random_input((2, 2 * k + 1, 19), layout, backend.device)
    lines = torch.randn(1, 2 * k + 1, 2 * k, device=backend.device)
    lines[0].diagonal().fill_(math.nan)  # each channel but the last has one, in its own place
    for function in (functional.max_affine, reference.max_affine):
        y = function(x, *lines.chunk(2, 2))
        assert y[:, :-1].isnan().all()
        assert y[:, -1].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@both_layouts
def test_a_new_layer_is_relu(backend, layout, dtype):
    x = random_input((2, 12, 5, 5), layout, backend.device, dtype)
    x[0, :, 0, 0] = 60000 if dtype == torch.float16 else 1e37
    for options in ({}, {"k": 3}, {"gate": "hard"}):
        for kind in (dy.DyReLUA, dy.DyReLUB):
            assert torch.equal(kind(12, device=x.device, **options)(x), x.relu())
        torch.testing.assert_close(dy.DyReLUC(12, device=x.device, **options)(x), x.relu() / 3)


def test_hard_gate_has_no_gradient_at_its_bounds(backend):
    layer = dy.DyReLUA(4, gate="hard", device=backend.device)
    with torch.no_grad():
        layer.fc2.bias.copy_(torch.tensor([3.0, -3.0, 2.9, 4.0]))
    x = torch.randn(2, 4, 50, device=backend.device)
    gradient = assert_matches_reference(layer, x)["dfc2.bias"]
    assert (gradient != 0).tolist() == [False, False, True, False]


@both_layouts
def test_attention_does_not_overflow(backend, layout):
    layer = dy.DyReLUC(2, temperature=0.01, device=backend.device)
    with torch.no_grad():
        layer.attention.weight.fill_(1e38)
    x = torch.tensor([[[3.0, -3.0, 1.0, 2.0], [0.25] * 4]], device=backend.device)
    x = laid_out(x, layout)
    expected = [[[3, 0, 0, 0], [0.25, 0, 0, 0]]]
    assert layer(x).tolist() == expected
    assert reference.dyrelu(x, *layer.parameters(), temperature=0.01).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@both_layouts
@pytest.mark.parametrize(
    "name",
    ["dyrelu_a", "dyrelu_b", "dyrelu_c", "max_affine_attention", "mish", "frozen_bn_dyrelu_b"],
)
def test_nan_stays_in_its_sample(backend, name, layout, dtype):
    shape = (3, 5, 7, 7)  # odd sizes, so that samples share vectors and packs
    module = make(name, shape, backend.device)
    x, grad = (random_input(shape, layout, backend.device, dtype) for _ in range(2))
    clean = results(module, x, grad)
    x[1], grad[1] = math.nan, math.nan
    spoilt = results(module, x, grad)
    for key in ("y", "dx"):
        assert torch.equal(spoilt[key][::2], clean[key][::2])
    assert spoilt["y"][1].isnan().all()


@pytest.mark.parametrize("hidden", [4, 9000], ids=["own product", "ATen"])
def test_nan_passes_through_the_hyper_function(backend, hidden):
    layer = randomised(dy.DyReLUB(16, hidden=hidden)).to(backend.device)
    x = torch.randn(4, 16, 7, device=backend.device)
    assert_matches_reference(layer, x)
    x[0, 0, 0] = math.nan
    assert layer(x).isnan().all(2).tolist() == [[True] * 16] + [[False] * 16] * 3


@both_layouts
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("shape", "hidden"),
    [((2, 5, 9001), 70), ((1, 1030, 2100), 3), ((1, 8200, 600), 3), ((1, 512, 9000), 4)],
    ids=["several blocks of outputs", "several rounds of channels", "ATen", "too many parts"],
)
def test_fc1_after_a_pool_in_parts(backend, shape, hidden, layout):
    layer = randomised(dy.DyReLUA(shape[1], hidden=hidden)).to(backend.device)
    assert_matches_reference(layer, random_input(shape, layout, backend.device))


@pytest.mark.sanitizer
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_deep_and_wide_products(backend, offset):
    layer = randomised(dy.DyReLUB(520, hidden=36)).to(backend.device)
    for weight in (layer.fc1.weight, layer.fc2.weight):  # as in a flat buffer of parameters
        buffer = weight.new_empty(weight.numel() + offset)
        weight.data = buffer[offset:].view_as(weight).copy_(weight.data)
    assert_matches_reference(layer, random_input((33, 520, 2), device=backend.device))


@pytest.mark.parametrize("divisor", [1.0, 1.7, 3.0])
def test_attention_over_one_position_has_no_gradient(backend, divisor):
    layer = randomised(dy.DyReLUC(6, divisor=divisor)).to(backend.device)
    x = torch.randn(50, 6, 1, device=backend.device)
    assert not assert_matches_reference(layer, x)["dattention.weight"].any()


@pytest.mark.parametrize("positions", [49, 41 * 41])
def test_new_attention_with_a_divisor_of_1_is_1_and_learns(backend, positions):
    layer = dy.DyReLUC(6, divisor=1, device=backend.device)
    x = torch.randn(2, 6, positions, device=backend.device)
    y = layer(x)
    assert torch.equal(y, x.relu())
    y.sum().backward()
    wide = x.double()
    dattention = wide.relu().sum(1, keepdim=True)
    expected = ((dattention - dattention.mean(2, keepdim=True)) * wide).sum((0, 2)) / 10
    torch.testing.assert_close(layer.attention.weight.grad[0], expected.float())


@both_layouts
def test_bfloat16_subnormals_survive(backend, layout):
    x = random_input((1, 32, 67), layout, backend.device, torch.bfloat16).abs()
    x[0, ::3, ::5] = 2.0**-130
    assert torch.equal(dy.DyReLUB(32, device=x.device)(x), x)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_large_products_ignore_the_matmul_precision(backend, precision, request):
    """With so many hidden units they go to ATen, which may round to TF32 or bfloat16."""
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    layer = randomised(dy.DyReLUB(64, hidden=9000)).to(backend.device)
    x, grad = (random_input((40, 64, 3), device=backend.device) for _ in range(2))
    exact = reference_results(layer, x, grad)
    torch.set_float32_matmul_precision(precision)
    assert_close_results(results(layer, x, grad), exact)


def test_options_can_be_changed_later(backend):
    layer = randomised(dy.DyReLUC(6)).to(backend.device)
    twin = dy.DyReLUC(6, temperature=0.5, init_slopes=(2, 1), gate="hard", device=backend.device)
    twin.load_state_dict(layer.state_dict())
    layer.temperature, layer.init_slopes, layer.gate = 0.5, [2, 1], "hard"
    x = random_input((2, 6, 5), device=backend.device)
    assert torch.equal(layer(x), twin(x))
    assert torch.equal(copy.deepcopy(layer)(x), twin(x))


def test_state_dict_and_repr():
    layer = dy.DyReLUC(40, k=3, gate="hard", lambda_b=0.25, divisor=2)
    assert {key: tuple(value.shape) for key, value in layer.state_dict().items()} == {
        "fc1.weight": (5, 40),
        "fc1.bias": (5,),
        "fc2.weight": (240, 5),
        "fc2.bias": (240,),
        "attention.weight": (1, 40),
    }
    assert dy.DyReLUA(8).fc2.weight.shape == (4, 4)
    assert (
        "40, k=3, hidden=5, gate='hard', init_slopes=(1.0, 0.0, 0.0), "
        "init_intercepts=(0.0, 0.0, 0.0), lambda_a=1.0, lambda_b=0.25, "
        "base='relu', temperature=10.0, divisor=2.0"
    ) in repr(layer)
