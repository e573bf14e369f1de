"""Sizes at which grids, indices and float32 sums run out."""

import copy
from functools import partial

import pytest
import torch
from backends import using
from cases import DTYPES, LAYOUTS, laid_out, make, random_input
from compare import assert_matches_reference, results

import dyrelu_cuda as dy
from dyrelu_cuda import functional

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


@both_layouts
@pytest.mark.parametrize("shape", [(65_600, 2, 3), (2, 65_600, 3)], ids=["samples", "channels"])
def test_more_than_65535(backend, shape, layout):
    x = (
        random_input(shape, layout, backend.device, torch.float64) + 1
    )  # a mean that does not cancel
    modules = [make("max_affine_attention", shape)]
    if not backend.emulated:  # a block for each sample is slow there
        dyrelu = dy.DyReLUB(shape[1], hidden=4)
        modules += [
            dy.DyReLUC(shape[1], hidden=4),
            dy.BatchNormAct(torch.nn.BatchNorm1d(shape[1]), dyrelu),
        ]
    for module in modules:
        assert_matches_reference(module.to(x.device, x.dtype), x)


@both_layouts
@pytest.mark.parametrize("name", ["dyrelu_a", "dyrelu_b", "dyrelu_c"])
def test_samples_taken_in_several_blocks(device, name, layout):
    shape = (16, 16, 81, 81)
    x = random_input(shape, layout, device, torch.float64)
    assert_matches_reference(make(name, shape, device, torch.float64), x)


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(5, 96, 96, 96), (5, 99, 97, 97)], ids=["aligned", "odd"])
@pytest.mark.parametrize("name", ["swish", "swish_channel_beta", "dyrelu_c", "bn_swish"])
def test_streamed_stores_give_the_same_bits(name, shape, dtype, layout, request):
    """Outputs bypass the cache where they are large for the number of threads."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    x = laid_out(torch.randn(shape, dtype=dtype), layout)
    module, grad, outcomes = make(name, shape, dtype=dtype), x.flip(0), []
    for threads in (1, 10):
        torch.set_num_threads(threads)
        outcomes.append(results(copy.deepcopy(module), x, grad))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@both_layouts
@pytest.mark.parametrize("spread", [0.0, 1.0], ids=["constant", "random"])
def test_mean_over_16_million_positions(backend, layout, spread):
    x = laid_out(0.1 + spread * torch.rand(1, 2, 2**24, device=backend.device), layout)
    # The hard gate is linear here, so the output is x * (mean + 3) / 6.
    identity = torch.eye(2, device=backend.device)
    y = functional.squeeze_excite(x, identity, None, identity, None, gate="hard")
    pooled = 6 * y[..., 0].double() / x[..., 0] - 3
    torch.testing.assert_close(pooled, x.double().mean(2), rtol=1e-5, atol=0)


@pytest.mark.huge
@both_layouts
def test_more_than_2_to_the_31_elements(device, layout):
    shape = (2, 8, 2**27 + 9)
    memory = torch.empty(
        shape if layout == "planar" else (2, shape[2], 8), dtype=torch.bfloat16, device=device
    )
    x = (memory if layout == "planar" else memory.transpose(1, 2)).fill_(-1)
    x[-1, -1, -3:] = 4
    slopes = torch.tensor([1.0, 0.5], device=device).repeat(2, 8, 1).requires_grad_()
    with using(device):
        y = functional.max_affine(x, slopes)
        assert y[-1, -1, -4:].tolist() == [-0.5, 4, 4, 4]
        assert y[:, :, :-3].amax() == y[:, :, :-3].amin() == -0.5
        (dslopes,) = torch.autograd.grad(y, slopes, x)
        del y
        flat = functional.leaky_relu(x, 0.25)
    assert dslopes[-1, -1, 0] == 48
    torch.testing.assert_close(dslopes[..., 1], torch.full_like(dslopes[..., 1], shape[2]))
    assert flat[-1, -1, -4:].tolist() == [-0.25, 4, 4, 4]
