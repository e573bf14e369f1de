"""The op suite: every op against the float64 reference, on every back end."""

import cases
import pytest
import torch
from cases import (
    DTYPES,
    EVERY_KERNEL,
    LAYOUTS,
    OPS,
    SKELETONS,
    MaxAffine,
    make,
    random_input,
    randomised,
)
from compare import assert_matches_reference, results
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

import dyrelu_cuda as dy

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
float_and_half = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def check(backend, name, shape, layout, dtype):
    x = random_input(shape, layout, backend.device, dtype)
    actual = assert_matches_reference(make(name, shape, backend.device, dtype), x)
    assert backend.calls["backward"]
    return x, actual


@pytest.mark.every_kernel
@every_dtype
@both_layouts
@pytest.mark.parametrize("name", EVERY_KERNEL)
def test_values_gradients_and_layout(backend, name, layout, dtype):
    x, actual = check(backend, name, (3, 24, 7, 7), layout, dtype)
    assert actual["y"].stride() == actual["dx"].stride() == x.stride()


@pytest.mark.sanitizer
@float_and_half
@both_layouts
@pytest.mark.parametrize("name", SKELETONS)
def test_shapes_at_the_loops_edges(backend, name, layout, dtype):
    for shape in [
        (5, 7),  # no spatial dimension
        (4, 1, 9),  # one channel
        (3, 5, 3),  # rows and channels shorter than a vector
        (2, 16, 4, 8),  # no tail
        (2, 19, 3, 5, 3),  # a tail both ways
        (1, 3, 9001),  # rows that are split
        (2, 1100, 3),  # channels that are split
        (2, 301, 5),  # the same, with packs that are not aligned
        (2, 72, 23, 23),
    ]:
        check(backend, name, shape, layout, dtype)


@pytest.mark.every_kernel
@every_dtype
@both_layouts
@pytest.mark.parametrize("k", range(1, 9))
def test_every_k(backend, k, layout, dtype):
    shape = (3, 20, 5, 5)
    x = random_input(shape, layout, backend.device, dtype)
    for module in (
        MaxAffine(shape, k),
        MaxAffine(shape, k, attention=True),
        dy.DyReLUA(20, k=k),
        dy.DyReLUC(20, k=k, temperature=2.0),
        dy.BatchNormAct(cases.batch_norm(shape), dy.DyReLUB(20, k=k)),
        cases.WithResidual(dy.GroupNormAct(cases.group_norm(shape), dy.DyReLUB(20, k=k))),
    ):
        module = randomised(module).to(x.device, torch.promote_types(dtype, torch.float32))
        assert_matches_reference(module, x)


@float_and_half
@pytest.mark.parametrize("name", SKELETONS)
@pytest.mark.parametrize(
    "view",
    [
        "transposed",
        "chunk",
        "channels_last_chunk",
        "strided",
        "expanded",
        pytest.param("misaligned", marks=pytest.mark.sanitizer),
        pytest.param("channels_last_misaligned", marks=pytest.mark.sanitizer),
    ],
)
def test_views_as_input_and_as_gradient(backend, view, name, dtype):
    shape = (3, 8, 5, 4)
    module = make(name, shape, backend.device, dtype)
    for x_layout, grad_layout in [(view, "planar"), ("planar", view), ("channels_last", view)]:
        x, grad = (
            random_input(shape, each, backend.device, dtype) for each in (x_layout, grad_layout)
        )
        assert_matches_reference(module, x, grad)


@pytest.mark.parametrize("name", SKELETONS)
def test_gradient_in_the_other_layout(backend, name):
    shape = (2, 6, 6, 6)  # equal sizes, so that a mix-up raises nothing
    for layouts in (LAYOUTS, LAYOUTS[::-1]):
        x, grad = (random_input(shape, layout, backend.device) for layout in layouts)
        assert_matches_reference(make(name, shape, backend.device), x, grad)


@both_layouts
@pytest.mark.parametrize("name", OPS)
def test_gradcheck_and_gradgradcheck(backend, name, layout):
    shape = (2, 3, 2, 2)
    module = make(name, shape, backend.device, torch.float64)
    parameters = dict(module.named_parameters())
    x = random_input(shape, layout, backend.device, torch.float64).requires_grad_()

    def function(x, *values):
        return functional_call(module, dict(zip(parameters, values, strict=True)), x)

    inputs, fast = (x, *parameters.values()), backend.name != "cpu"
    assert gradcheck(function, inputs, fast_mode=fast, check_batched_grad=not fast)
    assert backend.calls["backward"]
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", OPS)
def test_each_input_alone_needs_a_gradient(backend, name):
    shape = (2, 5, 3, 3)
    module, x = make(name, shape, backend.device), random_input(shape, device=backend.device)
    for wanted in [x, *module.parameters()]:
        for parameter in module.parameters():
            parameter.requires_grad_(parameter is wanted)
        assert_matches_reference(module, x, x_needs_grad=wanted is x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SKELETONS)
def test_half_parameters(backend, name, dtype):
    shape = (3, 8, 5, 5)
    module = make(name, shape, backend.device).to(dtype)
    assert_matches_reference(module, random_input(shape, "planar", backend.device, dtype))


@both_layouts
@pytest.mark.parametrize("name", SKELETONS)
def test_same_bits_every_time(backend, name, layout):
    shape = (2, 9, 70, 70)
    module = make(name, shape, backend.device)
    x, grad = (random_input(shape, layout, backend.device) for _ in range(2))
    first, second = results(module, x, grad), results(module, x, grad)
    for key in first:
        assert ("bn." in key and key[0] != "d") or torch.equal(first[key], second[key]), key


@pytest.mark.parametrize("name", OPS)
def test_no_grad_gives_the_same_output(backend, name):
    shape = (2, 5, 3, 3)
    module, x = make(name, shape, backend.device), random_input(shape, device=backend.device)
    with torch.no_grad():
        y = module(x)
    assert not y.requires_grad
    assert torch.equal(y, module(x.requires_grad_()))


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, (0, 4, 3, 3)) for name in OPS]
    + [(name, (2, 4, 0, 3)) for name in OPS if "gn_" not in name],  # torch's GroupNorm refuses it
    ids=str,
)
def test_empty_input_gives_zero_gradients(device, name, shape):
    x = torch.empty(shape, device=device)
    module = make(name, shape, device)
    actual = results(module, x, x)
    assert actual["y"].shape == actual["dx"].shape == shape
    for key, _ in module.named_parameters():
        assert not actual[f"d{key}"].any(), key
